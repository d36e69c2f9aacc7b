"""The gradients of norms and their activations, in Triton, from the input and its statistics.

With x the normalized input, and g the gradient before the activation:

    of the bias      sum(g)
    of the weight    sum(g x)
    of a residual    g
    of the input     (weight g - mean(weight g) - x mean(weight g x)) / deviation

The means span what the statistics do. So one pass sums g and g x for each channel, and a second
writes the input's gradient. With a residual the first pass also writes g, for the second to read.
Tiles are as in portable.py: `axes` has the input, the gradient that comes in, the one that goes
out, and then any further tensor.
"""

import triton
import triton.language as tl

from voxkern.norm.portable import load, locate, per_channel, slope_of, store
from voxkern.runtime.activate import activate_backward
from voxkern.runtime.indexing import tiles_over


@triton.jit
def sum_gradients(
    sums,  # image, split, term, channel. The terms are g, g x, and that of a PReLU's slope.
    of_residual,  # g, written only if `kept` is given
    input,
    gradient,
    weight,
    bias,
    slopes,
    kept,  # the output if KEEPS_OUTPUT, or else the residual
    means,
    variances,
    remainders,
    factors,  # 1 / RMS of each pixel. An RMS norm has it in place of the three before.
    splits,
    space,
    axes,
    eps,
    slope,
    slope_step,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    KEEPS_OUTPUT: tl.constexpr,
    STAGES: tl.constexpr,
):
    program, channel_tiles = tl.program_id(0).to(TILE.index), tiles_over(space[1], TILE.channels)
    channel = program % channel_tiles * TILE.channels + tl.arange(0, TILE.channels)
    row = program // channel_tiles
    image, split = row // splits, row % splits
    gain, shift = _affine(weight, bias, channel, space)
    leak = slope_of(slopes, slope, slope_step, channel, space)
    if factors is None:
        mean, rest, factor = _statistics(means, variances, remainders, image, channel, space, eps)

    of_bias = tl.full(TILE.shape, 0, tl.float32)
    of_weight = tl.full(TILE.shape, 0, tl.float32)
    of_slope = tl.full(TILE.shape, 0, tl.float32)
    for step in tl.range(split, tiles_over(space[0], TILE.pixels), splits, num_stages=STAGES):
        at = (step * TILE.pixels + tl.arange(0, TILE.pixels), channel, image)
        x = load(input, at, space, axes, 0, TILE)
        if factors is None:
            x = tl.where((at[0] < space[0])[:, None], (x - mean - rest) * factor, 0.0)
        else:
            x *= tl.load(factors + at[0], at[0] < space[0], 0.0)[:, None]
        g, values = load(gradient, at, space, axes, 1, TILE), x * gain + shift
        if kept is not None:
            other = load(kept, at, space, axes, 3, TILE)
            values = other if KEEPS_OUTPUT else values + other
        if slopes is not None:
            of_slope += tl.where(values > 0, 0.0, g * values)
        g = activate_backward(g, values, leak, ACTIVATION)
        if kept is not None:
            g = g.to(of_residual.dtype.element_ty).to(tl.float32)  # as the second pass reads it
            store(of_residual, g, at, space, axes, 2, TILE)
        of_bias += g
        of_weight += g * x
    sums += row.to(tl.int64) * (2 + (slopes is not None)) * space[1] + channel
    tl.store(sums, tl.sum(of_bias, 0), channel < space[1])
    tl.store(sums + space[1], tl.sum(of_weight, 0), channel < space[1])
    if slopes is not None:
        tl.store(sums + 2 * space[1], tl.sum(of_slope, 0), channel < space[1])


@triton.jit
def finalize_gradients(
    of_weight,
    of_bias,
    of_slopes,
    group_means,  # mean(weight g) for each image and group, and then mean(weight g x)
    sums,
    weight,
    images,
    splits,
    channels,
    count,  # how many values a group's means average
    GROUP: tl.constexpr,  # channels in a group
    TERMS: tl.constexpr,  # in a row of `sums`
    TILE: tl.constexpr,  # rows of `sums`, groups, channels of a group
):
    """Adds up `sums`. A tile of groups has one program an image, and one for the parameters."""
    program, groups = tl.program_id(0).to(tl.int64), channels // GROUP
    image = program // tl.cdiv(groups, TILE[1]) + (images if group_means is None else 0)
    group = program % tl.cdiv(groups, TILE[1]) * TILE[1] + tl.arange(0, TILE[1])
    first_row = tl.where(image < images, image * splits, 0)
    end_row = tl.minimum(image + 1, images) * splits

    sum_g, sum_gx = tl.zeros(group.shape, tl.float32), tl.zeros(group.shape, tl.float32)
    for first_member in range(0, GROUP, TILE[2]):
        member = (first_member + tl.arange(0, TILE[2]))[None, :]
        channel = group[:, None] * GROUP + member
        exists = (member < GROUP) & (channel < channels)
        lanes, x_lanes = tl.zeros(TILE, tl.float32), tl.zeros(TILE, tl.float32)
        slope_lanes = tl.zeros(TILE, tl.float32)
        for first in range(first_row, end_row, TILE[0]):
            row = (first + tl.arange(0, TILE[0]).to(tl.int64))[:, None, None]
            source = sums + row * TERMS * channels + channel[None]
            inside = (row < end_row) & exists[None]
            lanes += tl.load(source, inside, 0.0)
            x_lanes += tl.load(source + channels, inside, 0.0)
            if of_slopes is not None:
                slope_lanes += tl.load(source + 2 * channels, inside, 0.0)
        g, g_x = tl.sum(lanes, 0), tl.sum(x_lanes, 0)
        if image == images:
            if of_weight is not None:
                tl.store(of_weight + channel, g_x, exists)
            if of_bias is not None:
                tl.store(of_bias + channel, g, exists)
            if of_slopes is not None:
                tl.store(of_slopes + channel, tl.sum(slope_lanes, 0), exists)
        gain = 1.0 if weight is None else tl.load(weight + channel, exists, 0.0).to(tl.float32)
        sum_g += tl.sum(g * gain, 1)
        sum_gx += tl.sum(g_x * gain, 1)
    if group_means is not None:
        group_means += image * 2 * groups + group
        if image < images:
            tl.store(group_means, sum_g / count, group < groups)
            tl.store(group_means + groups, sum_gx / count, group < groups)


@triton.jit
def normalize_backward(
    output,
    input,
    gradient,
    weight,
    bias,
    slopes,
    added,
    means,
    variances,
    remainders,
    group_means,  # None where the statistics were given, and so do not depend on the input
    space,
    axes,
    eps,
    slope,
    slope_step,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUP: tl.constexpr,
):
    # Last tiles first: L2 still holds what the first pass read last.
    at = locate((tl.num_programs(0) - 1 - tl.program_id(0)).to(TILE.index), space, TILE)
    x, g = load(input, at, space, axes, 0, TILE), load(gradient, at, space, axes, 1, TILE)
    gain, shift = _affine(weight, bias, at[1], space)
    mean, remainder, factor = _statistics(means, variances, remainders, at[2], at[1], space, eps)
    x = (x - mean - remainder) * factor
    leak = slope_of(slopes, slope, slope_step, at[1], space)
    result = activate_backward(g, x * gain + shift, leak, ACTIVATION) * gain
    if group_means is not None:
        groups = space[1] // GROUP if GROUP > 1 else space[1]
        group_means += at[2].to(tl.int64) * 2 * groups + (at[1] // GROUP if GROUP > 1 else at[1])
        result -= tl.load(group_means, at[1] < space[1], 0.0)[None, :]
        result -= x * tl.load(group_means + groups, at[1] < space[1], 0.0)[None, :]
    result *= factor
    if added is not None:
        result += load(added, at, space, axes, 3, TILE)
    store(output, result, at, space, axes, 2, TILE)


@triton.jit
def rms_normalize_backward(
    output,
    factors,
    input,
    gradient,
    weight,
    bias,
    added,
    space,
    axes,
    eps,
    floor,
    slope,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """Has no mean(weight g) term, and mean(weight g x) spans one pixel. Rereads hit the caches."""
    pixel = tl.program_id(0).to(TILE.index) * TILE.pixels + tl.arange(0, TILE.pixels)
    lane, image = tl.arange(0, TILE.channels).to(TILE.index), tl.cast(0, TILE.index)
    steps = tiles_over(space[1], TILE.channels) if TILE.loops else 1
    squares = tl.zeros(pixel.shape, tl.float32)
    for step in range(steps):
        values = load(input, (pixel, step * TILE.channels + lane, image), space, axes, 0, TILE)
        squares += tl.sum(values * values, 1)
    floored = squares / space[1] < floor
    factor = tl.rsqrt(tl.where(floored, floor, squares / space[1]) + eps)

    if output is not None:
        mean_gx = tl.zeros(pixel.shape, tl.float32)
        for writing in tl.static_range(2):
            for step in range(steps):
                at = (pixel, step * TILE.channels + lane, image)
                gain, shift = _affine(weight, bias, at[1], space)
                x = load(input, at, space, axes, 0, TILE) * factor[:, None]
                g = load(gradient, at, space, axes, 1, TILE)
                g = activate_backward(g, x * gain + shift, slope, ACTIVATION) * gain
                if writing:
                    g = (g - x * tl.where(floored, 0.0, mean_gx)[:, None]) * factor[:, None]
                    if added is not None:
                        g += load(added, at, space, axes, 3, TILE)
                    store(output, g, at, space, axes, 2, TILE)
                else:
                    mean_gx += tl.sum(g * x, 1) / space[1]
    if factors is not None:
        tl.store(factors + pixel, factor, pixel < space[0])


@triton.jit
def _affine(weight, bias, channel, space):
    gain = 1.0 if weight is None else per_channel(weight, channel, space)
    return gain, 0.0 if bias is None else per_channel(bias, channel, space)


@triton.jit
def _statistics(means, variances, remainders, image, channel, space, eps):
    first = image * space[1]
    remainder = 0.0 if remainders is None else per_channel(remainders + first, channel, space)
    factor = tl.rsqrt(per_channel(variances + first, channel, space) + eps)
    return per_channel(means + first, channel, space), remainder, factor
