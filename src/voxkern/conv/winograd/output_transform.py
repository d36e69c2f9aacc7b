"""From a window's 36 products to its 4x4 outputs, with the epilogue. Bound by memory."""

import triton
import triton.language as tl

from voxkern.conv.winograd.guard import (
    PRODUCT_SCALE,
    has_failed,
)
from voxkern.conv.winograd.input_transform import locate_window
from voxkern.conv.winograd.points import column_of, output_pixels
from voxkern.runtime.activate import activate


@triton.jit
def transform_output(
    output,  # dense and channels-last
    failed,
    partials,  # of the next norm's statistics: a tile's windows are a group, and a plane is a row
    pixel_squares,  # tile of channels, plane, window, pixel: see `sum_squares`
    products,  # point, row, channel
    filter_scales,
    input_scales,
    bias,
    residual,  # laid out like the output
    gain,
    shift,
    first_window,
    windows,
    grid,
    out_size,
    all_windows,
    first_filter,
    filters,  # in this slab
    pitch,
    slope,
    OUT_CHANNELS: tl.constexpr,
    SHUFFLE: tl.constexpr,  # as in `Problem`, with ones for none
    ACTIVATION: tl.constexpr,
    STATS_SCALE: tl.constexpr,
    TILE: tl.constexpr,  # windows of one plane, and channels
    INDEX: tl.constexpr,
):
    program, across = tl.program_id(0).to(INDEX), tl.cdiv(pitch, TILE[1])
    plane, first = (program // across) % out_size[0], program // across // out_size[0] * TILE[0]
    window = first + tl.arange(0, TILE[0])[:, None]
    lane = program % across * TILE[1] + tl.arange(0, TILE[1])
    exists = (window < windows) & (lane < filters)[None, :]
    column = tl.broadcast_to(lane[None, :], TILE)  # so that every load has one layout
    source = products + ((plane * windows + window) * pitch + column)
    point_step = tl.cast(windows, INDEX) * out_size[0] * pitch
    lines, product_sum = (), 0.0
    for i in tl.static_range(6):
        line = ()
        for j in tl.static_range(6):
            line += (tl.load(source + (i * 6 + j) * point_step, exists, 0.0).to(tl.float32),)
            product_sum += tl.abs(line[j])
        lines += (output_pixels(line),)

    filter_scale = tl.load(filter_scales + column, exists, 0.0)
    scale = filter_scale * (tl.load(input_scales + 1) * (1 / PRODUCT_SCALE))
    offset = _per_filter(bias, first_filter + column, exists, 0.0)
    factor = _per_filter(gain, first_filter + column, exists, 1.0)
    term = _per_filter(shift, first_filter + column, exists, 0.0)
    image, top, left = locate_window(first_window + window, grid)
    corner, down, right = _places(image, plane, top, left, out_size, OUT_CHANNELS, SHUFFLE)
    corner += _from_corner(first_filter + lane, out_size, OUT_CHANNELS, SHUFFLE)[None, :]
    residuals = ()
    if residual is not None:  # before any store, or each load would wait for the one before it
        for pixel in tl.static_range(16):
            inside = exists & (top + pixel % 4 < out_size[1]) & (left + pixel // 4 < out_size[2])
            at = corner + (down * (pixel % 4) + right * (pixel // 4))
            residuals += (tl.load(residual + at, inside),)
    plain_sum, added_sum, total, squares, of_pixels = 0.0, 0.0, 0.0, 0.0, 0.0
    for j in tl.static_range(4):
        pixels = output_pixels(column_of(lines, j))
        for i in tl.static_range(4):
            at = corner + (i * down + j * right)
            inside = exists & (top + i < out_size[1]) & (left + j < out_size[2])
            value = pixels[i] * scale + offset
            if gain is not None:
                value = value * factor + term
            if residual is not None:
                value += residuals[4 * j + i].to(tl.float32)
            plain_sum += tl.where(inside, tl.abs(pixels[i]), 0.0)
            added_sum += tl.where(inside, tl.abs(value), 0.0)
            value = activate(value, slope, ACTIVATION)
            tl.store(output + at, value.to(output.dtype.element_ty), inside)
            if partials is not None:
                stored = tl.where(inside, _as_bfloat16(value) * STATS_SCALE, 0.0)
                total, squares = total + stored, squares + stored * stored
            if pixel_squares is not None:
                stored = tl.where(inside, _as_bfloat16(value), 0.0)
                of_pixel = tl.sum(stored * stored, 1, keep_dims=True)
                of_pixels = tl.where(column % TILE[1] == 4 * j + i, of_pixel, of_pixels)
    outputs = tl.minimum(out_size[1] - top, 4) * tl.minimum(out_size[2] - left, 4)
    outputs = tl.where(exists, outputs.to(tl.float32), 0.0)
    sums = product_sum, plain_sum, added_sum / tl.abs(factor)
    tl.store(failed, 1, has_failed(sums, outputs, filter_scale, scale))

    if pixel_squares is not None:
        part = first_filter // TILE[1] + program % across
        row = (tl.cast(part, tl.int64) * out_size[0] + plane) * all_windows + first_window + window
        pixel = tl.arange(0, TILE[1])[None, :]
        tl.store(pixel_squares + (row * 16 + pixel), of_pixels, (window < windows) & (pixel < 16))
    if partials is not None:
        first += first_window
        last = tl.minimum(first + TILE[0], first_window + windows) - 1
        for each in range(locate_window(first, grid)[0], locate_window(last, grid)[0] + 1):
            row = (tl.cast(first // TILE[0], tl.int64) + each) * out_size[0] + plane
            target = partials + 2 * (row * OUT_CHANNELS + first_filter + lane)
            tl.store(target, tl.sum(tl.where(image == each, total, 0.0), 0), lane < filters)
            tl.store(target + 1, tl.sum(tl.where(image == each, squares, 0.0), 0), lane < filters)


@triton.jit
def sum_squares(
    sums,  # one for each pixel of the output
    pixel_squares,
    failed,  # if this flag is set, those are stale, and `output` itself is read
    output,
    pixels,
    out_size,
    all_windows,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
):
    pixel = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    exists, total = pixel < pixels, tl.zeros((TILE,), tl.float32)
    if tl.load(failed) != 0:
        for first in range(0, CHANNELS, 16):
            channel = first + tl.arange(0, 16)[None, :]
            source = output + (pixel[:, None] * CHANNELS + channel)
            values = tl.load(source, exists[:, None] & (channel < CHANNELS), 0.0).to(tl.float32)
            total += tl.sum(values * values, 1)
    else:
        line, x = pixel // out_size[2], pixel % out_size[2]
        plane, y = line // out_size[1], line % out_size[1]
        window = plane // out_size[0] * tl.cdiv(out_size[1], 4) + y // 4
        row = plane % out_size[0] * all_windows + window * tl.cdiv(out_size[2], 4) + x // 4
        for _ in range(PARTS):
            total += tl.load(pixel_squares + (row * 16 + x % 4 * 4 + y % 4), exists, 0.0)
            row += tl.cast(all_windows, tl.int64) * out_size[0]
    tl.store(sums + pixel, total, exists)


@triton.jit
def _places(image, plane, top, left, out_size, FILTERS: tl.constexpr, SHUFFLE: tl.constexpr):
    """The offset of a pixel's first filter, and the steps to the pixels below it and beside it."""
    RIGHT: tl.constexpr = FILTERS // (SHUFFLE[0] * SHUFFLE[1])
    down = tl.cast(out_size[2], image.dtype) * (RIGHT * SHUFFLE[1])
    row = (image * out_size[0] + plane) * SHUFFLE[0] * out_size[1] + top
    return row * down + left * RIGHT, down, RIGHT


@triton.jit
def _from_corner(filter, out_size, FILTERS: tl.constexpr, SHUFFLE: tl.constexpr):
    """Each filter's offset from the first one's. Shuffled channels come in multiples of eight."""
    RIGHT: tl.constexpr = FILTERS // (SHUFFLE[0] * SHUFFLE[1])
    if RIGHT < FILTERS:
        line = filter // RIGHT
        line = line // SHUFFLE[1] * (out_size[1] * SHUFFLE[1]) + line % SHUFFLE[1]
        filter = tl.max_contiguous(
            tl.multiple_of(line * out_size[2] * RIGHT + filter % RIGHT, 8), 8
        )
    return filter


@triton.jit
def _per_filter(values, filter, exists, otherwise):
    if values is not None:
        otherwise = tl.load(values + filter, exists, otherwise).to(tl.float32)
    return otherwise


@triton.jit
def _as_bfloat16(values):
    return values.to(tl.bfloat16).to(tl.float32)
