"""Keeping Winograd within fp16's range, and telling when it was not.

Powers of two bring each filter's largest weight, and the largest of a sample of the input, to a
fixed size. Nothing rests on the sample being fair, since every product is checked afterwards. An
overflow, or an infinity or NaN of the user's, arrives there as one. Underflow moves a product by a
bounded amount, so it matters only if all 36 are small. After either, the direct kernel runs the
layer again.
"""

import triton
import triton.language as tl

# The exponents that the largest values get. The weight's transform grows a value by at most 1.8,
# and the input's by about 9, which leaves room for 128 times the sample's largest.
WEIGHT_EXPONENT, INPUT_EXPONENT = tl.constexpr(14), tl.constexpr(5)
PRODUCT_SCALE = tl.constexpr(2.0**-20)  # from a GEMM's sums to fp16. Products are then near 8.
# The least sum of a window's 36 products, which is about 2^-13 of the usual one. Underflow then
# costs under 2^-11 of an output.
_LEAST_PRODUCTS = tl.constexpr(2.0**-6)
_SAMPLE_PIXELS, _SAMPLE_CHANNELS = tl.constexpr(128), tl.constexpr(32)


@triton.jit
def has_failed(product_sum, filter_scale, scale):
    """From the sum of 36 absolute products, and the factor that gives them their true size."""
    is_large_enough = (product_sum >= _LEAST_PRODUCTS) & (scale > 0) | (filter_scale == 0)
    return ~(is_large_enough & (product_sum < float("inf")) & (scale < float("inf")))


@triton.jit
def largest_sampled(input, shape, strides, CHANNELS: tl.constexpr):
    """The largest `magnitude` of some pixels, which the golden ratio spreads over all axes."""
    index = tl.arange(0, _SAMPLE_PIXELS).to(tl.int64)[:, None]
    pixels = tl.cast(shape[0], tl.int64) * shape[1] * shape[2] * shape[3]
    pixel = (index * 40503 % 65536 * pixels) >> 16
    channel = (index * _SAMPLE_CHANNELS + tl.arange(0, _SAMPLE_CHANNELS)[None, :]) % CHANNELS
    at = channel * strides[1]
    for axis in tl.static_range(3, 0, -1):
        at += pixel % shape[axis] * strides[1 + axis]
        pixel //= shape[axis]
    return tl.max(magnitude(tl.load(input + (pixel * strides[0] + at))))


@triton.jit
def magnitude(values):
    """The bits of the absolute values. Unlike floats, they have a maximum that keeps a NaN."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scales(largest, EXPONENT: tl.constexpr):
    """The power of two that gives a `magnitude` this exponent, and its inverse. Both are normal."""
    excess = tl.maximum((largest >> 23) - 127, -100) - EXPONENT
    scale, inverse = (127 - excess) << 23, (127 + excess) << 23
    return scale.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)
