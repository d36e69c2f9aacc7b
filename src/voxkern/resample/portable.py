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
                at, share = _neighbours(at, steps[axis], starts[axis], in_size[axis])
                upper = _tap_on(axis, tap, TAPS)
                weight *= tl.where(upper == 1, share, 1 - share)
                at = tl.minimum(at + upper, in_size[axis] - 1)
            offset += at * strides[2 + axis]
        sums += tl.load(input + offset, exists, 0.0).to(tl.float32) * weight
    tl.store(output + pixel * channels + channel, sums, exists)


@triton.jit
def interpolate_backward(
    output,
    input,  # the gradient, of the output's size on all axes but AXIS
    pixels,
    channels,
    out_size,  # as divisors
    in_size,
    strides,
    step,
    start,
    rate,  # 1 / step, or 0
    reach,  # how many of the gradient's pixels may have read one pixel
    size,  # of the output, along AXIS
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Each input pixel gathers from the output pixels that read it, so no atomics are needed."""
    pixel, channel, image, position = _locate(pixels, channels, out_size, TILE, INDEX)
    input += image * strides[0] + channel * strides[1]
    for axis in tl.static_range(3):
        if axis != AXIS:
            input += position[axis] * strides[2 + axis]
    own = position[AXIS]
    exists = (pixel < pixels) & (channel < channels)
    first = tl.maximum((own.to(tl.float32) - 1 - start) * rate, 0.0).to(INDEX)
    sums = tl.zeros(TILE, tl.float32)
    for turn in range(reach):
        at = first + turn
        lower, share = _neighbours(at, step, start, size)
        upper = tl.minimum(lower + 1, size - 1)
        weight = tl.where(lower == own, 1 - share, 0.0) + tl.where(upper == own, share, 0.0)
        reads = (at < in_size[AXIS]) & ((lower == own) | (upper == own))
        sums += tl.load(input + at * strides[2 + AXIS], exists & reads, 0.0).to(tl.float32) * weight
    tl.store(output + pixel * channels + channel, sums, exists)


@triton.jit
def _neighbours(at, step, start, size):
    """The lower of the two inputs that an output reads, and the upper one's share."""
    place = tl.maximum(at.to(tl.float32) * step + start, 0.0)
    lower = tl.minimum(place.to(at.dtype), size - 1)
    return lower, place - lower.to(tl.float32)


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
        count *= _count(first, TAPS[axis], in_size[axis], padding[axis] * COUNTS_PADDING)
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
def average_pool_backward(
    output,
    input,  # the gradient
    added,  # laid out like the output
    pixels,
    channels,
    out_size,  # as divisors
    in_size,
    strides,
    size,  # of the output
    padding,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    READERS: tl.constexpr,  # for each axis, the most windows that hold one pixel
    COUNTS_PADDING: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    pixel, channel, image, position = _locate(pixels, channels, out_size, TILE, INDEX)
    input += image * strides[0] + channel * strides[1]
    exists = (pixel < pixels) & (channel < channels)
    sums = tl.zeros(TILE, tl.float32)
    if added is not None:
        sums += tl.load(added + pixel * channels + channel, exists, 0.0).to(tl.float32)
    for reader in tl.static_range(READERS[0] * READERS[1] * READERS[2]):
        offset, count, reads = 0, 1, pixel < pixels
        for axis in tl.static_range(3):
            at = (position[axis] + padding[axis]) // STRIDE[axis] - _tap_on(axis, reader, READERS)
            first = at * STRIDE[axis] - padding[axis]
            reads &= (at >= 0) & (at < in_size[axis]) & (position[axis] - first < TAPS[axis])
            count *= _count(first, TAPS[axis], size[axis], padding[axis] * COUNTS_PADDING)
            offset += at * strides[2 + axis]
        share = 1 / tl.where(reads, count, 1).to(tl.float32)
        sums += tl.load(input + offset, exists & reads, 0.0).to(tl.float32) * share
    tl.store(output + pixel * channels + channel, sums, exists)


@triton.jit
def _count(first, taps, size, margin):
    """How many of a window's pixels along one axis its average divides by."""
    return tl.minimum(first + taps, size + margin) - tl.maximum(first, -margin)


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
