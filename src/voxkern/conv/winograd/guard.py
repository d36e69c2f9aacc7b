"""Keeping Winograd within fp16's range, and telling when it was not.

Powers of two bring each filter's norm, and the largest input that the probes met, to a fixed size.
Nothing rests on the probes being fair here, since every result is checked afterwards. An overflow,
or an infinity or NaN of the user's, arrives there as one. Underflow moves a result by a bounded
amount, so it matters only if a whole window's are small. F(4x4, 3x3) also rounds its products, so
outputs that are far smaller than those would be mostly error. After any of these, the direct kernel
runs the layer again.
"""

import triton
import triton.language as tl

# The exponents that F(4x4, 3x3) gives them. Its input transform grows a value by about 9, which
# leaves room for 128 times the probes' largest.
WEIGHT_EXPONENT, INPUT_EXPONENT = tl.constexpr(14), tl.constexpr(5)
PRODUCT_SCALE = tl.constexpr(2.0**-15)  # from a GEMM's sums to fp16. Products are then near 8.
# The least sum of a window's 36 products, which is about 2^-13 of the usual one. Underflow then
# costs under 2^-11 of an output.
_LEAST_PRODUCTS = tl.constexpr(2.0**-6)
# Its error is 0.16% of a sum of terms with random signs. Promise 2 allows 1.56% of the outputs.
MOST_CANCELLED_TERMS = tl.constexpr(8.0)
# The most for a window's sum of products over its sum of outputs. That is about 3 on Gaussian data,
# and the error grows in proportion.
_MOST_CANCELLATION = tl.constexpr(8.0)
# One flat window's outputs may vanish by chance. So by itself it fails only at this ratio, and only
# if the filters that pass the ratio outnumber the rest by this many.
_MOST_IN_A_WINDOW, _MAJORITY = tl.constexpr(32.0), tl.constexpr(8)


@triton.jit
def has_failed(sums, outputs, filter_scale, scale):
    """Whether a tile of windows and channels needs the direct kernel.

    Each element has three sums of absolute values: of its 36 products, of the `outputs` that they
    give within the image, and of those with the bias and the residual. `scale` gives the first two
    their true size. A cancellation counts before those additions too: a large bias in some channels
    must not hide it in others.
    """
    product_sum, plain_sum, added_sum = sums
    output_sum = tl.where(added_sum < plain_sum * scale, added_sum, plain_sum * scale)
    share = product_sum * outputs * (scale / 16)
    excess = share - output_sum * _MOST_CANCELLATION
    votes = tl.where(outputs > 0, tl.where(share > output_sum * _MOST_IN_A_WINDOW, 1, -1), 0)
    is_large_enough = (product_sum >= _LEAST_PRODUCTS) | (added_sum >= scale * _LEAST_PRODUCTS)
    is_large_enough = is_large_enough & (scale > 0) | (filter_scale == 0)
    is_in_range = is_large_enough & (product_sum < float("inf")) & (scale < float("inf"))
    excess = tl.where(outputs > 0, tl.where(is_in_range, excess, float("inf")), 0.0)
    of_windows = tl.where(tl.sum(votes, 1) > _MAJORITY, float("inf"), tl.sum(excess, 1))
    return ~(tl.sum(of_windows) <= 0)


@triton.jit
def norm_scales(weight, size, pitch, channels, EXPONENT: tl.constexpr, TILE: tl.constexpr):
    """`scales` for a filter's 2-norm, and the `magnitude` of its largest weight."""
    largest, squares = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.float32)
    for first in range(0, size, 8 * TILE):
        at = first + tl.arange(0, 8)[:, None] * TILE + tl.arange(0, TILE)[None, :]
        values = tl.load(weight + at, (at < size) & (at % pitch < channels), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(magnitude(values), 0))
        squares += tl.sum(values * values, 0)
    bits, norm = tl.max(largest), tl.sqrt(tl.sum(squares))
    # Where the squares leave fp32's range, take the norm of a long filter of equal weights.
    is_known = (norm > 2.0**-50) & (norm < float("inf"))
    above_largest = tl.where(is_known, (magnitude(norm) >> 23) - (bits >> 23), 7)
    scale, inverse = scales(bits, EXPONENT - tl.minimum(above_largest, EXPONENT - 2))
    return scale, inverse, bits


@triton.jit
def magnitude(values):
    """The bits of the absolute values. Unlike floats, they have a maximum that keeps a NaN."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scales(largest, exponent):
    """The power of two that gives a `magnitude` this exponent, and its inverse. Both are normal."""
    excess = tl.maximum((largest >> 23) - 127, -100) - exponent
    scale, inverse = (127 - excess) << 23, (127 + excess) << 23
    return scale.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)
