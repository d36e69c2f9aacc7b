"""From a filter's 3x3 taps to its 36 points, and the scales of both operands."""

import triton
import triton.language as tl

from voxkern.conv.winograd.guard import (
    INPUT_EXPONENT,
    WEIGHT_EXPONENT,
    magnitude,
    norm_scales,
    sample,
    scales,
)
from voxkern.conv.winograd.points import weight_points


@triton.jit
def transform_weight(
    points,  # point, depth tap, out channel, in channel
    filter_scales,  # undo each filter's scaling. A filter of zeros has 0.
    input_scales,  # the input's scale, and its inverse
    failed,
    weight,  # dense: out channel, depth, height, width, in channel
    input,
    operands,  # this and the two after `input_strides` are the prologue's
    filters,  # a program for each. One more, if it is launched, samples the input.
    in_shape,
    input_strides,
    operand_strides,
    scalars,
    PROLOGUE: tl.constexpr,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,  # channels, rounded up to whole vectors
    TILE: tl.constexpr,
):
    out_channel = tl.program_id(0).to(tl.int64)
    if out_channel == filters:
        sampled, places = sample(input, in_shape, input_strides, CHANNELS)
        if PROLOGUE is not None:
            sampled = PROLOGUE(sampled, operands, operand_strides, scalars, places, True)
        scale, inverse = scales(tl.max(magnitude(sampled)), INPUT_EXPONENT)
        tl.store(input_scales, scale)
        tl.store(input_scales + 1, inverse)
        tl.store(failed, 0)
    else:
        SIZE: tl.constexpr = DEPTH * 9 * CHANNELS
        weight += out_channel * SIZE
        scale, inverse, bits = norm_scales(weight, SIZE, 1, 1, WEIGHT_EXPONENT, TILE)
        tl.store(filter_scales + out_channel, tl.where(bits == 0, 0.0, inverse))

        tap_step = tl.cast(filters, tl.int64) * PITCH
        for first in range(0, DEPTH * PITCH, TILE):
            index = first + tl.arange(0, TILE)
            tap, channel = index // PITCH, index % PITCH
            source, exists = weight + tap * 9 * CHANNELS + channel, index < DEPTH * PITCH
            is_real = exists if CHANNELS == PITCH else exists & (channel < CHANNELS)
            lines = ()
            for y in tl.static_range(3):
                taps = ()
                for x in tl.static_range(3):
                    value = tl.load(source + (y * 3 + x) * CHANNELS, is_real, 0.0)
                    taps += (value.to(tl.float32) * scale,)
                lines += (weight_points(taps),)
            target = points + tap * tap_step + out_channel * PITCH + channel
            for x in tl.static_range(6):
                column = weight_points((lines[0][x], lines[1][x], lines[2][x]))
                for y in tl.static_range(6):
                    at_point = target + (y * 6 + x) * DEPTH * tap_step
                    tl.store(at_point, column[y].to(tl.float16), exists)
