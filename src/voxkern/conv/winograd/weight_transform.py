"""From a filter's 3x3 taps to its 36 points, and the scales of both operands."""

import triton
import triton.language as tl

from voxkern.conv.winograd.guard import (
    INPUT_EXPONENT,
    MOST_CANCELLED_TERMS,
    WEIGHT_EXPONENT,
    norm_scales,
    scales,
)
from voxkern.conv.winograd.points import weight_points
from voxkern.conv.winograd.probes import cancels, largest_input


@triton.jit
def transform_weight(
    points,  # point, depth tap, out channel, in channel
    filter_scales,  # undo each filter's scaling. A filter of zeros has 0.
    input_scales,  # the input's scale, and its inverse
    failed,
    weight,  # dense: out channel, depth, height, width, in channel
    probes,
    filters,  # a program for each. One more, if it is launched, reads the probes.
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,  # channels, rounded up to whole vectors
    TILE: tl.constexpr,
):
    out_channel = tl.program_id(0).to(tl.int64)
    if out_channel == filters:
        scale, inverse = scales(largest_input(probes), INPUT_EXPONENT)
        tl.store(input_scales, scale)
        tl.store(input_scales + 1, inverse)
        tl.store(failed, cancels(probes, MOST_CANCELLED_TERMS))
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
