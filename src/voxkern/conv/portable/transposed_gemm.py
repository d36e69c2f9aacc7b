"""Strided transposed convolutions, which are also the dgrads of strided layers.

    dilated input   a  .  b  .      The stride dilates the input, with gaps. Outputs whose
    phase 0         w0 w1 w2        positions are equal modulo the stride have one phase, and read
    phase 1            w0 w1 w2     pixels with the same taps: here (w0, w2), and w1 alone.

Each phase is a dense GEMM over its own taps, so no gap is ever multiplied. Both kernels take the
flipped weight, dense: out channel, depth, height, width, in channel. Outputs are channels-last.
"""

import triton
import triton.language as tl

from voxkern.conv.portable.gemm import is_below, multiply_add
from voxkern.runtime.indexing import tiles_over


@triton.jit
def phased_gemm(
    output,
    input,
    weight,
    bias,
    residual,  # laid out like the output
    pixels,  # of one phase of the output, over the whole batch
    groups,
    out_size,  # this and the next three: depth, height, width
    in_size,
    start,  # the first output's first tap lies at `start` * stride + `lag` in the dilated input
    lag,
    input_strides,  # image, channel, depth, height, width
    FILTER: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    PERIOD: tl.constexpr,  # the distance between the taps of one phase
    PHASES: tl.constexpr,  # the stride, less those phases that lie far past a small output
    GROUP_CHANNELS: tl.constexpr,  # in and out
    TF32: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_K: tl.constexpr,
    INDEX: tl.constexpr,
):
    K: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2] * GROUP_CHANNELS[0]
    TAP_STEPS: tl.constexpr = (GROUP_CHANNELS[0] + TILE_K - 1) // TILE_K
    CHANNEL_TILES: tl.constexpr = (GROUP_CHANNELS[1] + TILE_CHANNELS - 1) // TILE_CHANNELS
    ALL_PHASES: tl.constexpr = PHASES[0] * PHASES[1] * PHASES[2]

    # Phases run together, so they share their input in L2, and their stores merge there.
    program = tl.program_id(0).to(INDEX)
    channel = program % CHANNEL_TILES * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    group, program = program // CHANNEL_TILES % groups, program // CHANNEL_TILES // groups
    phase = program % ALL_PHASES
    phases = (phase // (PHASES[1] * PHASES[2]), phase // PHASES[2] % PHASES[1], phase % PHASES[2])
    pixel = (program // ALL_PHASES * TILE_PIXELS + tl.arange(0, TILE_PIXELS))[:, None]
    image, position = _locate(tl.minimum(pixel, pixels - 1), out_size, STRIDE)

    rows = image * input_strides[0] + group * GROUP_CHANNELS[0] * input_strides[1]
    first_taps, counts, origin, steps = (), (), (), TAP_STEPS
    for axis in tl.static_range(3):
        ahead, first = phases[axis] + lag[axis], tl.cast(FILTER[axis], INDEX)
        for tap in tl.static_range(tl.constexpr(min(PERIOD[axis], FILTER[axis]))):
            first = tl.where((ahead + tap * DILATION[axis]) % STRIDE[axis] == 0, tap, first)
        count = tl.cdiv(tl.maximum(FILTER[axis] - first, 0), PERIOD[axis])
        first_taps += (first,)
        counts += (count,)
        steps *= count
        origin += (position[axis] + start[axis] + (ahead + first * DILATION[axis]) // STRIDE[axis],)
        rows += origin[axis] * input_strides[2 + axis]
    filters = group * GROUP_CHANNELS[1] + tl.minimum(channel, GROUP_CHANNELS[1] - 1)

    acc = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    carry = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    for step in range(steps):
        k = step % TAP_STEPS * TILE_K + tl.arange(0, TILE_K).to(INDEX)
        exists = (k < GROUP_CHANNELS[0]) | (GROUP_CHANNELS[0] % TILE_K == 0)
        rest, inside, moved, flat_tap = step // TAP_STEPS, exists[None, :], 0, 0
        for axis in tl.static_range(3):
            rest, own = _next_digit(
                rest, counts[axis], tl.constexpr(FILTER[axis] <= 2 * PERIOD[axis])
            )
            move = own * (PERIOD[axis] * DILATION[axis] // STRIDE[axis])
            inside &= is_below(origin[axis] + move, in_size[axis])
            moved += move * input_strides[2 + axis]
            flat_tap = flat_tap * FILTER[axis] + first_taps[axis] + own * PERIOD[axis]
        patches = tl.load(input + (rows + (moved + k * input_strides[1])[None, :]), inside, 0.0)
        at = filters[None, :] * K + (flat_tap * GROUP_CHANNELS[0] + k)[:, None]
        weights = tl.load(weight + at, exists[:, None], 0.0)
        acc, carry = multiply_add(patches, weights, acc, carry, TF32)

    if bias is not None:
        acc += tl.load(bias + filters).to(tl.float32)[None, :]
    wanted = (pixel < pixels) & (channel < GROUP_CHANNELS[1])[None, :]
    for axis in tl.static_range(3):
        place = position[axis] * STRIDE[axis] + phases[axis]
        image, wanted = image * out_size[axis] + place, wanted & (place < out_size[axis])
    at = (image * groups + group) * GROUP_CHANNELS[1] + channel[None, :]
    _store(output, residual, at, acc, wanted)


@triton.jit
def scattered_gemm(
    output,
    input,
    weight,
    bias,
    residual,  # laid out like the output
    pixels,  # of the input, over the whole batch
    out_size,
    input_strides,
    FILTER: tl.constexpr,
    GROUP_CHANNELS: tl.constexpr,  # of the only group
    TF32: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_K: tl.constexpr,
    INDEX: tl.constexpr,
):
    """For a filter that equals its stride: a phase is one tap, so all are columns of one GEMM."""
    TAPS: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2]
    COLUMNS: tl.constexpr = TAPS * GROUP_CHANNELS[1]
    COLUMN_TILES: tl.constexpr = (COLUMNS + TILE_CHANNELS - 1) // TILE_CHANNELS

    program = tl.program_id(0).to(INDEX)
    column = (program % COLUMN_TILES * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, :]
    tap, channel = column // GROUP_CHANNELS[1] % TAPS, column % GROUP_CHANNELS[1]
    taps = (tap // (FILTER[1] * FILTER[2]), tap // FILTER[2] % FILTER[1], tap % FILTER[2])
    pixel = (program // COLUMN_TILES * TILE_PIXELS + tl.arange(0, TILE_PIXELS))[:, None]
    image, position = _locate(tl.minimum(pixel, pixels - 1), out_size, FILTER)

    rows, block, within = image * input_strides[0], image, 0
    for axis in tl.static_range(3):
        rows += position[axis] * input_strides[2 + axis]
        block = block * out_size[axis] + position[axis] * FILTER[axis]
        within = within * out_size[axis] + taps[axis]
    weight += (channel * TAPS + (TAPS - 1 - tap)) * GROUP_CHANNELS[0]

    acc = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    carry = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    for first in range(0, GROUP_CHANNELS[0], TILE_K):
        k = first + tl.arange(0, TILE_K).to(INDEX)
        exists = (k < GROUP_CHANNELS[0]) | (GROUP_CHANNELS[0] % TILE_K == 0)
        patches = tl.load(input + (rows + k[None, :] * input_strides[1]), exists[None, :], 0.0)
        weights = tl.load(weight + k[:, None], exists[:, None], 0.0)
        acc, carry = multiply_add(patches, weights, acc, carry, TF32)

    if bias is not None:
        acc += tl.load(bias + channel).to(tl.float32)
    at = block * GROUP_CHANNELS[1] + (within * GROUP_CHANNELS[1] + channel)
    _store(output, residual, at, acc, (pixel < pixels) & (column < COLUMNS))


@triton.jit
def _store(output, residual, at, acc, wanted):
    if residual is not None:
        acc += tl.load(residual + at, wanted).to(tl.float32)
    tl.store(output + at, acc.to(output.dtype.element_ty), wanted)


@triton.jit
def _locate(pixel, out_size, STRIDE: tl.constexpr):
    """The image of a phase's pixel, and its position within the phase."""
    position = ()
    for axis in tl.static_range(2, -1, -1):
        size = tiles_over(tl.cast(out_size[axis], pixel.dtype), STRIDE[axis])
        position += (pixel % size,)
        pixel //= size
    return pixel, (position[2], position[1], position[0])


@triton.jit
def _next_digit(number, base, BINARY: tl.constexpr):
    """divmod(number, base). A phase seldom has over two taps on an axis, and then only shifts."""
    base = tl.maximum(base, 1)
    if BINARY:
        rest, digit = number >> (base - 1), number & (base - 1)
    else:
        rest, digit = number // base, number % base
    return rest, digit
