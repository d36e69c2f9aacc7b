"""The weight's points for F(m, 3) along depth, laid out for halo_fp16.cu, and its scales."""

import triton
import triton.language as tl

from voxkern.conv.winograd.guard import norm_scales, scales
from voxkern.conv.winograd.probes import cancels, largest_input

STEP_CHANNELS = tl.constexpr(32)  # 64 bytes of fp16
# See guard.py. The transforms grow a filter by up to 2.1, and the input by up to 5.5. Either way,
# there is room for about 100 times the probes' largest.
_WEIGHT_EXPONENT, _INPUT_EXPONENT, _NARROWED_EXPONENT = map(tl.constexpr, (13, 6, 8))
_MOST_CANCELLED_TERMS = tl.constexpr(16.0)  # as the error is under half of F(4x4, 3x3)'s
# The least size of a window's largest output, which is 2^-15 to 2^-18 of the usual one. The
# underflow of operands then costs under 2^-11 of it. Products stay in fp32.
LEAST_OUTPUT = 4.0


@triton.jit
def transform_taps(
    points,  # as the kernel's shared memory will hold them, in the order that it asks for them
    restoring,  # each filter's factor, which undoes both scales, and its bias
    input_scale,
    failed,
    weight,  # channels-last
    bias,
    probes,
    filters,  # there is a program for each, and for those that fill the last tile
    channels,
    pitch,  # of the weight's taps
    DEPTH: tl.constexpr,
    INNER: tl.constexpr,  # the inner points
    FACTORS: tl.constexpr,  # `Matrices.weight`, or None
    TILE_FILTERS: tl.constexpr,
    LANE_RUN: tl.constexpr,  # as in epilogue.cuh
    VECTORS: tl.constexpr,  # of eight channels, at a time
):
    out_channel = tl.program_id(0).to(tl.int64)
    is_real, size = out_channel < filters, DEPTH * 9 * pitch
    weight += out_channel * size
    scale, inverse, bits = norm_scales(
        weight, tl.where(is_real, size, 0), pitch, channels, _WEIGHT_EXPONENT, 8 * VECTORS
    )
    EXPONENT: tl.constexpr = _NARROWED_EXPONENT if FACTORS is None else _INPUT_EXPONENT
    of_input, input_inverse = scales(largest_input(probes), EXPONENT)
    if out_channel == 0:
        tl.store(input_scale, of_input)
        tl.store(failed, 0 if FACTORS is None else cancels(probes, _MOST_CANCELLED_TERMS))

    # A NaN fails the kernel's checks, and zero passes them.
    factor = inverse * input_inverse
    is_usable = (bits < 0x7F800000) & (factor > 0) & (factor < float("inf"))
    factor = tl.where(bits == 0, 0.0, tl.where(is_usable, factor, float("nan")))
    offset = 0.0 if bias is None else tl.load(bias + out_channel, is_real, 0.0).to(tl.float32)
    lane, within = out_channel // LANE_RUN % 4, out_channel % LANE_RUN
    column = out_channel - lane * LANE_RUN - within + within // 2 * 8 + lane * 2 + within % 2
    tl.store(restoring + 2 * column, factor)
    tl.store(restoring + 2 * column + 1, offset)

    SWEPT: tl.constexpr = DEPTH if FACTORS is None else INNER + 2
    TAP: tl.constexpr = TILE_FILTERS * STEP_CHANNELS
    row, steps = (column % TILE_FILTERS).to(tl.int32), tl.cdiv(channels, STEP_CHANNELS)
    points += out_channel // TILE_FILTERS * SWEPT * steps * 9 * TAP + row * STEP_CHANNELS
    place = tl.arange(0, 8)[None, :]
    for first in range(0, steps * 9 * 4, VECTORS):
        index = first + tl.arange(0, VECTORS)[:, None]
        vector, tap, step = index % 4, index // 4 % 9, index // (4 * 9)
        channel = step * STEP_CHANNELS + vector * 8 + place
        if FACTORS is None:  # a vector takes four channels from each half of the step
            channel = step * STEP_CHANNELS + vector * 4 + place // 4 * 16 + place % 4
        source, exists = weight + tap * pitch + channel, is_real & (channel < channels)
        taps = ()
        for plane in tl.static_range(DEPTH):
            taps += (tl.load(source + plane * 9 * pitch, exists, 0.0).to(tl.float32) * scale,)
        swizzled = (vector ^ row // 2 % 4) * 8 + place
        for point in tl.static_range(SWEPT):
            if FACTORS is None:
                value = taps[point]
            else:
                value = taps[0] * FACTORS[3 * point] + taps[1] * FACTORS[3 * point + 1]
                value += taps[2] * FACTORS[3 * point + 2]
            order = step * INNER + point if point < INNER else point * steps + step
            target = points + (order * 9 + tap).to(tl.int64) * TAP + swizzled
            tl.store(target, value.to(tl.float16), step < steps)
