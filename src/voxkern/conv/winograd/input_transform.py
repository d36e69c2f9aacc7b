"""From windows of 6x6 pixels to their 36 points, after any prologue. Bound by memory."""

import triton
import triton.language as tl

from voxkern.conv.portable.gemm import is_below
from voxkern.conv.winograd.points import column_of, input_points
from voxkern.runtime.indexing import split


@triton.jit
def transform_input(
    points,  # point, row, channel. A row is one window of one plane.
    input,
    earlier,  # the planes, or if JOINS_CHANNELS the channels, before the input's
    input_scales,
    operands,
    rows,
    first_window,
    windows,  # in this slab. This and `grid` are divisors.
    grid,  # an image's windows down, and across
    in_size,  # with the earlier planes
    before,  # the depth's is zero unless that padding is written out here
    input_strides,
    earlier_strides,
    earlier_size,
    operand_strides,
    scalars,
    PROLOGUE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,
    REPLICATE: tl.constexpr,  # this and the next, for each axis, as in `ConvParams`
    REFLECT: tl.constexpr,
    JOINS_CHANNELS: tl.constexpr,
    TILE: tl.constexpr,  # rows, channels
    INDEX: tl.constexpr,
):
    program = tl.program_id(0).to(INDEX)
    ACROSS: tl.constexpr = (PITCH + TILE[1] - 1) // TILE[1]
    row, channel = program // ACROSS * TILE[0], program % ACROSS * TILE[1] + tl.arange(0, TILE[1])
    if TILE[0] > 1:  # with one, positions are scalars, and so is an operand for each pixel
        row, channel = row + tl.arange(0, TILE[0])[:, None], channel[None, :]
    plane, window = split(tl.minimum(row, rows - 1), windows)
    image, top, left = locate_window(first_window + window, grid)
    plane, _ = _padded(plane - before[0], in_size[0], REPLICATE[0], REFLECT[0])
    source = input + (image * input_strides[0] + channel * input_strides[1])
    source += plane * input_strides[2]
    down, across, has_channel = input_strides[3], input_strides[4], channel < CHANNELS
    if earlier is not None:
        is_early = (channel if JOINS_CHANNELS else plane) < earlier_size
        other = image * earlier_strides[0] + channel * earlier_strides[1]
        source -= tl.cast(earlier_size, INDEX) * input_strides[2 - JOINS_CHANNELS]
        source = tl.where(is_early, earlier + (other + plane * earlier_strides[2]), source)
        down = tl.where(is_early, earlier_strides[3], down)
        across = tl.where(is_early, earlier_strides[4], across)
        plane = tl.maximum(plane - earlier_size, 0)

    scale, lines = tl.load(input_scales), ()
    for i in tl.static_range(6):
        y, has_y = _padded(top + i - before[1], in_size[1], REPLICATE[1], REFLECT[1])
        pixels = ()
        for j in tl.static_range(6):
            x, has_x = _padded(left + j - before[2], in_size[2], REPLICATE[2], REFLECT[2])
            inside = has_y & has_x & has_channel
            value = tl.load(source + (y * down + x * across), inside, 0.0).to(tl.float32)
            if PROLOGUE is not None:
                at = image, channel, plane, tl.where(has_y, y, 0), tl.where(has_x, x, 0)
                passed = PROLOGUE(value, operands, operand_strides, scalars, at, has_channel)
                value = tl.where(inside if earlier is None else inside & ~is_early, passed, value)
            pixels += (value * scale,)
        lines += (input_points(pixels),)
    target, exists = points + (row * PITCH + channel), (row < rows) & (channel < PITCH)
    for j in tl.static_range(6):
        column = input_points(column_of(lines, j))
        for i in tl.static_range(6):
            at_point = target + tl.cast(rows, INDEX) * ((i * 6 + j) * PITCH)
            tl.store(at_point, column[i].to(tl.float16), exists)


@triton.jit
def write_input(
    written,  # dense and channels-last. It may be `input` itself.
    only_if,
    input,
    operands,
    pixels,
    in_size,
    input_strides,
    operand_strides,
    scalars,
    PROLOGUE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
):
    """The prologue by itself, for a rerun. It mostly returns at once, so its grid is small."""
    if tl.load(only_if) == 0:
        return
    for first in range(
        tl.program_id(0).to(tl.int64) * TILE[0], pixels, tl.num_programs(0) * TILE[0]
    ):
        wanted = first + tl.arange(0, TILE[0])[:, None]
        pixel = tl.minimum(wanted, pixels - 1)
        line, plane = pixel // in_size[2], pixel // in_size[2] // in_size[1]
        for start in range(0, CHANNELS, TILE[1]):
            channel = start + tl.arange(0, TILE[1])[None, :].to(tl.int64)
            at = (
                plane // in_size[0],
                channel,
                plane % in_size[0],
                line % in_size[1],
                pixel % in_size[2],
            )
            source, exists = input, channel < CHANNELS
            for axis in tl.static_range(5):
                source += at[axis] * input_strides[axis]
            values = tl.load(source, exists, 0.0).to(tl.float32)
            values = PROLOGUE(values, operands, operand_strides, scalars, at, exists)
            tl.store(written + (pixel * CHANNELS + channel), values, exists & (wanted < pixels))


@triton.jit
def locate_window(window, grid):
    """A window's image, and its first output pixel."""
    window, x = split(window, grid[1])
    image, y = split(window, grid[0])
    return image, 4 * y, 4 * x


@triton.jit
def _padded(position, size, REPLICATE: tl.constexpr, REFLECT: tl.constexpr):
    """The pixel that stands at a position, and whether one does. A window may pass the padding."""
    exists = is_below(position, size) | REPLICATE
    if REFLECT:
        position = size - 1 - tl.abs(size - 1 - tl.abs(position))
    if REPLICATE:
        position = tl.minimum(tl.maximum(position, 0), size - 1)
    return position, exists
