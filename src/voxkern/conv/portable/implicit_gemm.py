"""Convolution as a matrix product whose left operand is gathered, never stored.

                       (tap, channel) ->          out channels
            pixels   +------------------+       +------------+
              |      | input at pixel's |   x   |  weight    |
              v      | origin + tap     |       +------------+
                     +------------------+

Taps and channels form one axis, so three input channels fill a step as well as three hundred do.
Each input element is fetched once per tap, so wide layers are bound by L2, not by tensor cores.
"""

import triton
import triton.language as tl


@triton.jit
def implicit_gemm(
    output,  # dense and channels-last
    input,
    weight,  # dense: out channel, depth, height, width, in channel
    bias,
    pixels,  # of the output, over the whole batch
    groups,
    group_out_channels,
    out_size,  # this and the next four: depth, height, width
    in_size,
    stride,
    before,
    dilation,
    input_strides,  # image, channel, depth, height, width
    FILTER: tl.constexpr,
    GROUP_IN_CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,  # per axis: whether a tap can fall outside the input
    REPLICATE: tl.constexpr,
    TF32: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_TERMS: tl.constexpr,
    INDEX: tl.constexpr,
):
    TERMS: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2] * GROUP_IN_CHANNELS
    COMPENSATED: tl.constexpr = input.dtype.element_ty == tl.float32 and not TF32

    # Channel tiles vary fastest, so programs that run together share their input in L2.
    program = tl.program_id(0).to(INDEX)
    channel_tiles = tl.cdiv(group_out_channels, TILE_CHANNELS)
    group_channel = program % channel_tiles * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    group = program // channel_tiles % groups
    pixel = program // channel_tiles // groups * TILE_PIXELS + tl.arange(0, TILE_PIXELS)

    # Rows and columns past the end repeat the last one, which spares the loop their masks.
    rest = tl.minimum(pixel, pixels - 1)[:, None]
    left = rest % out_size[2] * stride[2] - before[2]
    rest //= out_size[2]
    top = rest % out_size[1] * stride[1] - before[1]
    rest //= out_size[1]
    front = rest % out_size[0] * stride[0] - before[0]
    origin = (front, top, left)
    rows = rest // out_size[0] * input_strides[0] + group * GROUP_IN_CHANNELS * input_strides[1]
    if not REPLICATE:
        rows += front * input_strides[2] + top * input_strides[3] + left * input_strides[4]
    filters = group * group_out_channels + tl.minimum(group_channel, group_out_channels - 1)

    sums = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    lost = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    lane = tl.arange(0, TILE_TERMS).to(INDEX)
    for first in range(0, TERMS, TILE_TERMS):
        term = first + lane
        if GROUP_IN_CHANNELS % TILE_TERMS == 0:  # one tap for the whole step: scalar arithmetic
            tap = first // GROUP_IN_CHANNELS
            channel = tl.multiple_of(first % GROUP_IN_CHANNELS, TILE_TERMS) + lane[None, :]
        else:
            tap = term[None, :] // GROUP_IN_CHANNELS
            channel = term[None, :] % GROUP_IN_CHANNELS
        taps = (tap // (FILTER[1] * FILTER[2]), tap // FILTER[2] % FILTER[1], tap % FILTER[2])
        exists = (term < TERMS) | (TERMS % TILE_TERMS == 0)

        offset = channel * input_strides[1]
        inside = exists[None, :]
        for axis in tl.static_range(3):
            shift = tl.cast(taps[axis], INDEX) * dilation[axis]
            if REPLICATE:
                at = tl.minimum(tl.maximum(origin[axis] + shift, 0), in_size[axis] - 1)
                offset += at * input_strides[2 + axis]
            else:
                offset += shift * input_strides[2 + axis]
                if PADDED[axis]:
                    inside &= _is_below(origin[axis] + shift, in_size[axis])
        patches = tl.load(input + (rows + offset), inside, 0.0)
        weights = tl.load(weight + (filters[None, :] * TERMS + term[:, None]), exists[:, None], 0.0)

        if COMPENSATED:  # Kahan's sum: a plain one would drift by the root of the filter's size
            part = tl.dot(patches, weights, lost, input_precision="ieee")
            total = sums + part
            lost = tl.where(tl.abs(total) < float("inf"), part - (total - sums), 0.0)
            sums = total
        else:
            sums = tl.dot(patches, weights, sums)

    if bias is not None:
        sums += tl.load(bias + filters).to(tl.float32)[None, :]
    out_channel = group * group_out_channels + group_channel
    output += pixel[:, None] * (groups * group_out_channels) + out_channel[None, :]
    wanted = (pixel < pixels)[:, None] & (group_channel < group_out_channels)[None, :]
    tl.store(output, sums.to(output.dtype.element_ty), wanted)


@triton.jit
def _is_below(coordinate, size):
    """0 <= coordinate < size, in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if coordinate.dtype == tl.int64 else tl.uint32
    return coordinate.to(UNSIGNED) < tl.cast(size, UNSIGNED)
