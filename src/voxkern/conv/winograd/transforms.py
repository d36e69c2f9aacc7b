"""The three transforms of F(4x4, 3x3).

    input, 6x6 pixels  --transform_input-->   36 points  |  a GEMM for   --transform_output-->
    weight, 3x3 taps   --transform_weight-->  36 points  |  each point         4x4 pixels

A window is the 6x6 pixels under 4x4 outputs. Depth is not transformed: a depth tap is the same
matrix, one plane further on. fp16 has three more bits than bf16, and they pay for what the
transforms lose.
"""

import triton
import triton.language as tl

from voxkern.conv.portable.gemm import is_below
from voxkern.conv.winograd.guard import (
    INPUT_EXPONENT,
    PRODUCT_SCALE,
    WEIGHT_EXPONENT,
    has_failed,
    largest_sampled,
    magnitude,
    scales,
)
from voxkern.conv.winograd.points import column_of, input_points, output_pixels, weight_points
from voxkern.runtime.activate import activate
from voxkern.runtime.indexing import split


@triton.jit
def transform_weight(
    points,  # point, depth tap, out channel, in channel
    filter_scales,  # undo each filter's scaling. A filter of zeros has 0.
    input_scales,  # the input's scale, and its inverse
    failed,
    weight,  # dense: out channel, depth, height, width, in channel
    input,
    filters,  # a program for each. One more, if it is launched, samples the input.
    in_shape,
    input_strides,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,  # channels, rounded up to whole vectors
    TILE: tl.constexpr,
):
    out_channel = tl.program_id(0).to(tl.int64)
    if out_channel == filters:
        sampled = largest_sampled(input, in_shape, input_strides, CHANNELS)
        scale, inverse = scales(sampled, INPUT_EXPONENT)
        tl.store(input_scales, scale)
        tl.store(input_scales + 1, inverse)
        tl.store(failed, 0)
    else:
        SIZE: tl.constexpr = DEPTH * 9 * CHANNELS
        weight += out_channel * SIZE
        largest = tl.zeros((8 * TILE,), tl.int32)
        for first in range(0, SIZE, 8 * TILE):
            at = first + tl.arange(0, 8 * TILE)
            largest = tl.maximum(largest, magnitude(tl.load(weight + at, at < SIZE, 0.0)))
        bits = tl.max(largest)
        scale, inverse = scales(bits, WEIGHT_EXPONENT)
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


@triton.jit
def transform_input(
    points,  # point, row, channel. A row is one window of one plane.
    input,
    earlier,  # the planes before the input's
    input_scales,
    rows,
    first_window,
    windows,  # in this slab. This and `grid` are divisors.
    grid,  # an image's windows down, and across
    in_size,  # with the earlier planes
    before,  # the depth's is zero unless that padding is written out here
    input_strides,
    earlier_strides,
    earlier_size,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,
    REPLICATE: tl.constexpr,  # this and the next, for each axis, as in `ConvParams`
    REFLECT: tl.constexpr,
    TILE: tl.constexpr,  # rows, channels
    INDEX: tl.constexpr,
):
    row, channel = _tile(PITCH, TILE, INDEX)
    image, plane, top, left = _locate(tl.minimum(row, rows - 1), first_window, windows, grid)
    plane, _ = _padded(plane - before[0], in_size[0], REPLICATE[0], REFLECT[0])
    source = input + (image * input_strides[0] + channel * input_strides[1])
    down, across = input_strides[3], input_strides[4]
    if earlier is None:
        source += plane * input_strides[2]
    else:
        other = image * earlier_strides[0] + channel * earlier_strides[1]
        source = tl.where(
            plane < earlier_size,
            earlier + (other + plane * earlier_strides[2]),
            source + (plane - earlier_size) * input_strides[2],
        )
        down = tl.where(plane < earlier_size, earlier_strides[3], down)
        across = tl.where(plane < earlier_size, earlier_strides[4], across)

    scale, lines = tl.load(input_scales), ()
    for i in tl.static_range(6):
        y, has_y = _padded(top + i - before[1], in_size[1], REPLICATE[1], REFLECT[1])
        pixels = ()
        for j in tl.static_range(6):
            x, has_x = _padded(left + j - before[2], in_size[2], REPLICATE[2], REFLECT[2])
            inside = has_y & has_x & (channel < CHANNELS)
            pixels += (
                tl.load(source + (y * down + x * across), inside, 0.0).to(tl.float32) * scale,
            )
        lines += (input_points(pixels),)
    target, exists = points + (row * PITCH + channel), (row < rows) & (channel < PITCH)
    for j in tl.static_range(6):
        column = input_points(column_of(lines, j))
        for i in tl.static_range(6):
            at_point = target + tl.cast(rows, INDEX) * ((i * 6 + j) * PITCH)
            tl.store(at_point, column[i].to(tl.float16), exists)


@triton.jit
def transform_output(
    output,  # channels-last. This, `bias` and `residual` start at the slab's first channel.
    failed,
    products,  # point, row, channel
    filter_scales,
    input_scales,
    bias,
    residual,  # laid out like the output
    rows,
    first_window,
    windows,
    grid,
    out_size,
    channels,  # in this slab
    pitch,
    slope,
    OUT_CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    row, channel = _tile(pitch, TILE, INDEX)
    exists = (row < rows) & (channel < channels)
    channel = tl.broadcast_to(channel, TILE)  # so that every load has one layout
    source, point_step = products + (row * pitch + channel), tl.cast(rows, INDEX) * pitch
    lines, product_sum = (), 0.0
    for i in tl.static_range(6):
        line = ()
        for j in tl.static_range(6):
            line += (tl.load(source + (i * 6 + j) * point_step, exists, 0.0).to(tl.float32),)
            product_sum += tl.abs(line[j])
        lines += (output_pixels(line),)

    filter_scale = tl.load(filter_scales + channel, exists, 0.0)
    scale = filter_scale * (tl.load(input_scales + 1) * (1 / PRODUCT_SCALE))
    offset = 0.0
    if bias is not None:
        offset = tl.load(bias + channel, exists).to(tl.float32)
    image, plane, top, left = _locate(row, first_window, windows, grid)
    corner = ((image * out_size[0] + plane) * out_size[1] + top) * out_size[2] + left
    output_sum, outputs = 0.0, 0.0
    for j in tl.static_range(4):
        column = output_pixels(column_of(lines, j))
        for i in tl.static_range(4):
            at = (corner + i * tl.cast(out_size[2], INDEX) + j) * OUT_CHANNELS + channel
            inside = exists & (top + i < out_size[1]) & (left + j < out_size[2])
            value = column[i] * scale + offset
            if residual is not None:
                value += tl.load(residual + at, inside).to(tl.float32)
            output_sum += tl.where(inside, tl.abs(value), 0.0)
            outputs += inside.to(tl.float32)
            tl.store(
                output + at, activate(value, slope, ACTIVATION).to(output.dtype.element_ty), inside
            )
    tl.store(failed, 1, has_failed(product_sum, output_sum, outputs, filter_scale, scale))


@triton.jit
def _tile(pitch, TILE: tl.constexpr, INDEX: tl.constexpr):
    """The program's rows and channels."""
    program, across = tl.program_id(0).to(INDEX), tl.cdiv(pitch, TILE[1])
    row = program // across * TILE[0] + tl.arange(0, TILE[0])
    channel = program % across * TILE[1] + tl.arange(0, TILE[1])
    return row[:, None], channel[None, :]


@triton.jit
def _locate(row, first_window, windows, grid):
    """A row's image and plane, and its window's first output pixel."""
    plane, window = split(row, windows)
    window, x = split(first_window + window, grid[1])
    image, y = split(window, grid[0])
    return image, plane, 4 * y, 4 * x


@triton.jit
def _padded(position, size, REPLICATE: tl.constexpr, REFLECT: tl.constexpr):
    """The pixel that stands at a position, and whether one does. A window may pass the padding."""
    exists = is_below(position, size) | REPLICATE
    if REFLECT:
        position = size - 1 - tl.abs(size - 1 - tl.abs(position))
    if REPLICATE:
        position = tl.minimum(tl.maximum(position, 0), size - 1)
    return position, exists
