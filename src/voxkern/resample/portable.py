"""Resampling, in Triton. Bound by memory: neighbouring outputs share their inputs in the caches.

A tile is output pixels by channels. The output is dense and channels-last.
"""

import triton
import triton.language as tl

from voxkern.runtime.indexing import split, tiles_over


@triton.jit
def interpolate(
    output,
    input,
    pixels,
    channels,
    out_size,  # as divisors
    in_size,
    strides,  # of the input: image, channel, depth, height, width
    steps,
    starts,
    TAPS: tl.constexpr,  # for each axis: 2, or 1 where it stays as it is
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    pixel, channel, image, position = _locate(pixels, channels, out_size, TILE, INDEX)
    input += image * strides[0] + channel * strides[1]
    exists = (pixel < pixels) & (channel < channels)
    sums = tl.zeros(TILE, tl.float32)
    for tap in tl.static_range(TAPS[0] * TAPS[1] * TAPS[2]):
        offset, weight = 0, 1.0
        for axis in tl.static_range(3):
            at = position[axis]
            if TAPS[axis] == 2:
                place = tl.maximum(at.to(tl.float32) * steps[axis] + starts[axis], 0.0)
                at = tl.minimum(place.to(INDEX), in_size[axis] - 1)
                share = place - at.to(tl.float32)
                upper = _tap_on(axis, tap, TAPS)
                weight *= tl.where(upper == 1, share, 1 - share)
                at = tl.minimum(at + upper, in_size[axis] - 1)
            offset += at * strides[2 + axis]
        sums += tl.load(input + offset, exists, 0.0).to(tl.float32) * weight
    tl.store(output + pixel * channels + channel, sums, exists)


@triton.jit
def average_pool(
    output,
    input,
    pixels,
    channels,
    out_size,  # as divisors
    in_size,
    strides,  # of the input: image, channel, depth, height, width
    stride,
    padding,
    TAPS: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    pixel, channel, image, position = _locate(pixels, channels, out_size, TILE, INDEX)
    input += image * strides[0] + channel * strides[1]
    exists = (pixel < pixels) & (channel < channels)
    origin, count = (), 1
    for axis in tl.static_range(3):
        first = position[axis] * stride[axis] - padding[axis]
        margin = padding[axis] * COUNTS_PADDING
        count *= tl.minimum(first + TAPS[axis], in_size[axis] + margin) - tl.maximum(first, -margin)
        origin += (first,)
    sums = tl.zeros(TILE, tl.float32)
    for tap in tl.static_range(TAPS[0] * TAPS[1] * TAPS[2]):
        offset, inside = 0, exists
        for axis in tl.static_range(3):
            at = origin[axis] + _tap_on(axis, tap, TAPS)
            inside &= (at >= 0) & (at < in_size[axis])
            offset += at * strides[2 + axis]
        sums += tl.load(input + offset, inside, 0.0).to(tl.float32)
    tl.store(output + pixel * channels + channel, sums / tl.cast(count, tl.float32), exists)


@triton.jit
def _locate(pixels, channels, out_size, TILE: tl.constexpr, INDEX: tl.constexpr):
    """The tile's pixels and channels, and each pixel's image and position."""
    program, channel_tiles = tl.program_id(0).to(INDEX), tiles_over(channels, TILE[1])
    pixel = (program // channel_tiles * TILE[0] + tl.arange(0, TILE[0]))[:, None]
    channel = (program % channel_tiles * TILE[1] + tl.arange(0, TILE[1]))[None, :]
    rest, column = split(pixel, out_size[2])
    rest, row = split(rest, out_size[1])
    image, plane = split(rest, out_size[0])
    return pixel, channel, image, (plane, row, column)


@triton.jit
def _tap_on(AXIS: tl.constexpr, tap, TAPS: tl.constexpr):
    for inner in tl.static_range(AXIS + 1, 3):
        tap //= TAPS[inner]
    return tap % TAPS[AXIS]
