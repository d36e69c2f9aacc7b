"""The wgrad as an implicit GEMM whose K is the pixels, and whose left operand is gathered.

                          K = pixels ->          out channels
  M = (tap, channel)  +------------------+      +------------+
              |       | input at pixel's |  x   |  gradient  |
              v       | origin + tap     |      +------------+
                      +------------------+

The result is small and K is long, so the kernel uses split-K (see split_k.py). The bias's gradient
is the sum of one operand over the pixels: a further GEMM, with ones.
"""

import triton
import triton.language as tl

from voxkern.conv.portable.gemm import is_below, multiply_add
from voxkern.runtime.indexing import offsets, split, tiles_over


@triton.jit
def weight_gemm(
    splits,  # dense: split, out channel, depth, height, width, in channel
    totals,  # for the bias, or None. Dense: split, and then the channels, or if TOTALS_INPUT, M
    input,
    gradient,
    pixels,  # of the gradient, over the whole batch
    count,  # of splits
    groups,
    out_depth,  # this and the next two: divisors
    out_height,
    out_width,
    in_size,  # this and the next three: depth, height, width
    stride,
    before,
    dilation,
    input_strides,  # image, channel, depth, height, width
    gradient_step,  # between channels
    gradient_axes,  # of its pixels
    FILTER: tl.constexpr,
    GROUP_CHANNELS: tl.constexpr,  # this and the next: of the input, and of the gradient
    VECTORS: tl.constexpr,  # whether each is read along its channels, and not its pixels
    GRADIENT_VECTOR: tl.constexpr,
    PADDED: tl.constexpr,
    TOTALS_INPUT: tl.constexpr,
    TF32: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    INDEX: tl.constexpr,
):
    M: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2] * GROUP_CHANNELS[0]
    M_TILES: tl.constexpr = (M + TILE_M - 1) // TILE_M
    CHANNEL_TILES: tl.constexpr = (GROUP_CHANNELS[1] + TILE_CHANNELS - 1) // TILE_CHANNELS

    # Splits vary slowest, and interleave, so programs that run together share pixels in L2.
    program = tl.program_id(0).to(INDEX)
    m = program % M_TILES * TILE_M + tl.arange(0, TILE_M)
    channel = program // M_TILES % CHANNEL_TILES * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    group = program // (M_TILES * CHANNEL_TILES) % groups
    split = program // (M_TILES * CHANNEL_TILES) // groups

    input_m = _by_channel(m, VECTORS[0])
    tap = input_m // GROUP_CHANNELS[0]
    taps = (tap // (FILTER[1] * FILTER[2]), tap // FILTER[2] % FILTER[1], tap % FILTER[2])
    input_columns = (group * GROUP_CHANNELS[0] + input_m % GROUP_CHANNELS[0]) * input_strides[1]
    for axis in tl.static_range(3):
        input_columns += taps[axis] * dilation[axis] * input_strides[2 + axis]
    gradient_channel = _by_channel(channel, VECTORS[1])
    gradient_columns = (group * GROUP_CHANNELS[1] + gradient_channel) * gradient_step

    acc = tl.zeros((TILE_M, TILE_CHANNELS), tl.float32)
    carry = tl.zeros((TILE_M, TILE_CHANNELS), tl.float32)
    # With so many rows, the bias takes the same kind of mma as the main GEMM. With two, Triton
    # gives an operand too few stages for the asynchronous one.
    ROWS: tl.constexpr = min(TILE_M, 64)
    ones = tl.full((TILE_PIXELS, 16) if TOTALS_INPUT else (ROWS, TILE_PIXELS), 1, tl.float32)
    ones = ones.to(input.dtype.element_ty)
    total = tl.zeros((TILE_M, 16) if TOTALS_INPUT else (ROWS, TILE_CHANNELS), tl.float32)
    for step in range(split, tiles_over(pixels, TILE_PIXELS), count):
        pixel = step * TILE_PIXELS + tl.arange(0, TILE_PIXELS).to(INDEX)

        input_pixel = _by_pixel(pixel, VECTORS[0])
        image, position = _locate(input_pixel, out_depth, out_height, out_width)
        rows, inside = image * input_strides[0], (input_pixel < pixels) & (input_m < M)
        for axis in tl.static_range(3):
            origin = position[axis] * stride[axis] - before[axis]
            rows += origin * input_strides[2 + axis]
            if PADDED[axis]:
                inside &= is_below(origin + taps[axis] * dilation[axis], in_size[axis])
        patches = tl.load(input + (rows + input_columns), inside, 0.0)

        rows = _by_pixel(offsets(pixel, gradient_axes, INDEX, GRADIENT_VECTOR), VECTORS[1])
        inside = (_by_pixel(pixel, VECTORS[1]) < pixels) & (gradient_channel < GROUP_CHANNELS[1])
        dy = tl.load(gradient + (rows + gradient_columns), inside, 0.0)

        left, right = patches.T if VECTORS[0] else patches, dy if VECTORS[1] else dy.T
        acc, carry = multiply_add(left, right, acc, carry, TF32)
        if totals is not None:
            total = tl.dot(left, ones, total) if TOTALS_INPUT else tl.dot(ones, right, total)

    row = (split * groups + group) * GROUP_CHANNELS[1] + channel
    wanted = (m < M)[:, None] & (channel < GROUP_CHANNELS[1])[None, :]
    tl.store(splits + row[None, :] * M + m[:, None], acc, wanted)
    if totals is not None:
        WIDTH: tl.constexpr = M if TOTALS_INPUT else GROUP_CHANNELS[1]
        own, other = (m, channel) if TOTALS_INPUT else (channel, m)
        total = total if TOTALS_INPUT else total.T
        column = tl.arange(0, total.shape[1])[None, :]
        is_first = (own < WIDTH)[:, None] & (column == 0) & (tl.min(other) == 0)
        tl.store(totals + split * WIDTH + own[:, None] + column, total, is_first)


@triton.jit
def _by_pixel(values, VECTORS: tl.constexpr):
    """A warp spreads along a tile's last axis, which should be the one that memory follows."""
    return values[:, None] if VECTORS else values[None, :]


@triton.jit
def _by_channel(values, VECTORS: tl.constexpr):
    return values[None, :] if VECTORS else values[:, None]


@triton.jit
def _locate(pixel, depth, height, width):
    pixel, column = split(pixel, width)
    pixel, row = split(pixel, height)
    image, plane = split(pixel, depth)
    return image, (plane, row, column)
