"""Norms, in Triton. Bound by memory: the result takes one read of the input, and one write.

A tile is pixels by channels. `space` counts both. `axes` describes the output, the input and,
where there is one, the residual: each by its pixel, channel and image axes.
"""

import triton
import triton.language as tl

from voxkern.runtime.activate import activate
from voxkern.runtime.indexing import offsets, tiles_over


@triton.jit
def normalize(
    output,
    input,
    weight,
    bias,
    slopes,
    residual,
    means,  # this and the next two: for each image of `axes`, one value a channel
    variances,
    remainders,  # the means' fp32 rounding errors, which matter if a mean dwarfs the deviation
    space,
    axes,
    eps,
    slope,
    slope_step,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL_LAST: tl.constexpr,
):
    # Last tiles first: L2 still holds what was written or read last.
    at = locate((tl.num_programs(0) - 1 - tl.program_id(0)).to(TILE.index), space, TILE)
    channel, image = at[1], at[2]
    values = load(input, at, space, axes, 1, TILE)
    values -= per_channel(means + image * space[1], channel, space)
    if remainders is not None:
        values -= per_channel(remainders + image * space[1], channel, space)
    factor = tl.rsqrt(per_channel(variances + image * space[1], channel, space) + eps)
    if weight is not None:
        factor *= per_channel(weight, channel, space)
    values *= factor
    if bias is not None:
        values += per_channel(bias, channel, space)
    if residual is not None and not RESIDUAL_LAST:
        values += load(residual, at, space, axes, 2, TILE)
    values = activate(values, slope_of(slopes, slope, slope_step, channel, space), ACTIVATION)
    if residual is not None and RESIDUAL_LAST:
        values += load(residual, at, space, axes, 2, TILE)
    store(output, values, at, space, axes, 0, TILE)


@triton.jit
def rms_normalize(
    output,
    input,
    weight,
    bias,
    space,
    axes,
    eps,
    floor,
    slope,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """Where a pixel's channels take several steps, the second reading comes from the caches."""
    pixel = tl.program_id(0).to(TILE.index) * TILE.pixels + tl.arange(0, TILE.pixels)
    lane, image = tl.arange(0, TILE.channels).to(TILE.index), tl.cast(0, TILE.index)
    steps = tiles_over(space[1], TILE.channels) if TILE.loops else 1
    values = load(input, (pixel, lane, image), space, axes, 1, TILE)
    squares = values * values
    if TILE.loops:
        for step in range(1, steps):
            at = (pixel, step * TILE.channels + lane, image)
            more = load(input, at, space, axes, 1, TILE)
            squares += more * more
    square = tl.sum(squares, 1) / space[1]
    factor = tl.rsqrt(tl.where(square < floor, floor, square) + eps)[:, None]

    for step in range(steps):
        place = (pixel, step * TILE.channels + lane, image)
        scaled = load(input, place, space, axes, 1, TILE) if TILE.loops else values
        scaled *= factor
        if weight is not None:
            scaled *= per_channel(weight, place[1], space)
        if bias is not None:
            scaled += per_channel(bias, place[1], space)
        store(output, activate(scaled, slope, ACTIVATION), place, space, axes, 0, TILE)


@triton.jit
def merge_groups(means, variances, remainders, size, TILE: tl.constexpr):
    """Gives each channel the statistics of its group of `size` channels, in place. Means are summed
    as deltas from the first. Each term is divided before it is added, or the sum could overflow
    where the variance fits.
    """
    start = tl.program_id(0).to(tl.int64) * size
    lane, pivot = tl.arange(0, TILE), tl.load(means + start)
    deltas, squares = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for first in range(0, size, TILE):
        deltas += _deltas(means, remainders, start + first + lane, first + lane < size, pivot)
    mean_delta = tl.sum(deltas) / size
    for first in range(0, size, TILE):
        at, exists = start + first + lane, first + lane < size
        delta = _deltas(means, remainders, at, exists, pivot) - mean_delta
        own = tl.load(variances + at, exists) / size
        squares += tl.where(exists, delta / size * delta + own, 0.0)
    mean, variance = pivot + mean_delta, tl.sum(squares)
    for first in range(0, size, TILE):
        at, exists = start + first + lane, first + lane < size
        tl.store(means + at, mean, exists)
        tl.store(variances + at, variance, exists)
        tl.store(remainders + at, mean_delta - (mean - pivot), exists)


@triton.jit
def _deltas(means, remainders, at, exists, pivot):
    return tl.load(means + at, exists, pivot) - pivot + tl.load(remainders + at, exists, 0.0)


@triton.jit
def update_running(
    running_means,
    running_variances,
    means,
    variances,
    images,  # how many sets of statistics are averaged
    channels,
    decay,
    shares,  # weights of one image's mean and variance. The second also makes it unbiased.
    TILE: tl.constexpr,
):
    """Each term is scaled before it is added, or the sum could overflow. Nothing is subtracted, as
    in `lerp`, which would turn an infinite statistic into NaN.
    """
    channel = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    exists = channel < channels
    for which in tl.static_range(2):
        running = (running_means, running_variances)[which] + channel
        computed = (means, variances)[which] + channel
        total = tl.zeros((TILE,), tl.float32)
        for _ in range(images):
            total += tl.load(computed, exists) * shares[which]
            computed += channels
        tl.store(running, tl.load(running, exists).to(tl.float32) * decay + total, exists)


@triton.jit
def slope_of(slopes, slope, step, channel, space):
    """The negative slope: each channel's PReLU weight if there are any, or else `slope`."""
    if slopes is not None:
        slope = tl.load(slopes + channel * step, channel < space[1], 0.0).to(tl.float32)[None, :]
    return slope


@triton.jit
def locate(program, space, TILE: tl.constexpr):
    """The pixels, channels and image of a program's tile."""
    pixel_tiles = tiles_over(space[0], TILE.pixels)
    channel_tiles = tiles_over(space[1], TILE.channels)
    if TILE.along_channels[0]:  # programs that run together cover whole lines of the output
        channel_tile, pixel_tile = program % channel_tiles, program // channel_tiles % pixel_tiles
    else:
        pixel_tile, channel_tile = program % pixel_tiles, program // pixel_tiles % channel_tiles
    image = program // (pixel_tiles * channel_tiles)
    channel = channel_tile * TILE.channels + tl.arange(0, TILE.channels)
    return (pixel_tile * TILE.pixels + tl.arange(0, TILE.pixels), channel, image)


@triton.jit
def store(tensor, values, at, space, axes, WHICH: tl.constexpr, TILE: tl.constexpr):
    tl.store(tensor + _offsets(at, axes, WHICH, TILE), values, _inside(at, space))


@triton.jit
def load(tensor, at, space, axes, WHICH: tl.constexpr, TILE: tl.constexpr):
    tensor += _offsets(at, axes, WHICH, TILE)
    return tl.load(tensor, _inside(at, space), 0.0).to(tl.float32)


@triton.jit
def _offsets(at, axes, WHICH: tl.constexpr, TILE: tl.constexpr):
    VECTOR: tl.constexpr = TILE.vectors[WHICH]
    ALONG_CHANNELS: tl.constexpr = TILE.along_channels[WHICH]
    pixel = offsets(at[0], axes[WHICH][0], TILE.offset, VECTOR, INNER=not ALONG_CHANNELS)
    channel = offsets(at[1], axes[WHICH][1], TILE.offset, VECTOR, INNER=ALONG_CHANNELS)
    image = offsets(at[2], axes[WHICH][2], TILE.offset, VECTOR)
    return (image + pixel)[:, None] + channel[None, :]


@triton.jit
def _inside(at, space):
    return (at[0] < space[0])[:, None] & (at[1] < space[1])[None, :]


@triton.jit
def per_channel(values, channel, space):
    return tl.load(values + channel, channel < space[1], 0.0).to(tl.float32)[None, :]
