"""Layers with at most four channels on both sides, such as the last of a U-Net with two classes.

A GEMM would pad them to sixteen and more. Here a lane owns a pixel, and multiplies it by scalars.
The bound is the count of loads, nearly all of which hit L1.
"""

import triton
import triton.language as tl

from voxkern.conv.portable.gemm import is_below
from voxkern.runtime.activate import activate
from voxkern.runtime.indexing import split, tiles_over


@triton.jit
def few_channels(
    output,
    input,
    weight,  # dense: out channel, depth, height, width, in channel
    bias,
    residual,  # dense and channels-last
    pixels,
    out_size,  # as divisors
    in_size,
    before,
    input_strides,  # this and the next: image, channel, depth, height, width
    output_strides,
    slope,
    FILTER: tl.constexpr,
    INPUTS: tl.constexpr,  # this and the next: channels
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    TAPS: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2]
    pixel = tl.program_id(0).to(INDEX) * TILE + tl.arange(0, TILE)
    image, position = _locate(tl.minimum(pixel, pixels - 1), out_size)
    acc = ()
    for _ in tl.static_range(OUTPUTS):
        acc += (tl.zeros((TILE,), tl.float32),)
    for line in range(FILTER[0] * FILTER[1]):
        source, inside = _line(input, image, position, line, in_size, before, input_strides, FILTER)
        for tap in tl.static_range(tl.constexpr(FILTER[2])):
            for channel in tl.static_range(INPUTS):
                column = position[2] + (tap - before[2])
                values = _load(source, inside, column, channel, in_size, input_strides)
                k, added = (line * FILTER[2] + tap) * INPUTS + channel, ()
                for out in tl.static_range(OUTPUTS):
                    factor = tl.load(weight + out * TAPS * INPUTS + k).to(tl.float32)
                    added += (acc[out] + values * factor,)
                acc = added

    output += _offset(image, position, output_strides)
    for out in tl.static_range(OUTPUTS):
        result = acc[out]
        if bias is not None:
            result += tl.load(bias + out).to(tl.float32)
        if residual is not None:
            result += tl.load(residual + pixel * OUTPUTS + out, pixel < pixels).to(tl.float32)
        result = activate(result, slope, ACTIVATION)
        tl.store(output + tl.cast(out, INDEX) * output_strides[1], result, pixel < pixels)


@triton.jit
def few_channels_wgrad(
    splits,  # split, out channel, depth, height, width, in channel
    input,
    gradient,
    pixels,
    count,  # of the splits
    out_size,  # as divisors
    in_size,
    before,
    input_strides,
    gradient_strides,
    FILTER: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A program takes one row of the filter. A split's programs share their pixels in L2."""
    LINES: tl.constexpr = FILTER[0] * FILTER[1]
    LINE_K: tl.constexpr = FILTER[2] * INPUTS
    split, line = tl.program_id(0).to(INDEX) // LINES, tl.program_id(0) % LINES
    acc = ()
    for _ in tl.static_range(LINE_K * OUTPUTS):
        acc += (tl.zeros((TILE,), tl.float32),)
    for step in range(split, tiles_over(pixels, TILE), count):
        pixel = step * TILE + tl.arange(0, TILE)
        image, position = _locate(tl.minimum(pixel, pixels - 1), out_size)
        outputs, at = (), _offset(image, position, gradient_strides)
        for out in tl.static_range(OUTPUTS):
            address = gradient + at + tl.cast(out, INDEX) * gradient_strides[1]
            outputs += (tl.load(address, pixel < pixels, 0.0).to(tl.float32),)
        source, inside = _line(input, image, position, line, in_size, before, input_strides, FILTER)
        added = ()
        for k in tl.static_range(LINE_K):
            column = position[2] + (k // INPUTS - before[2])
            read = inside & (pixel < pixels)
            values = _load(source, read, column, k % INPUTS, in_size, input_strides)
            for out in tl.static_range(OUTPUTS):
                added += (acc[k * OUTPUTS + out] + values * outputs[out],)
        acc = added

    splits += (split * OUTPUTS * LINES + line) * LINE_K
    for k in tl.static_range(LINE_K):
        for out in tl.static_range(OUTPUTS):
            total = tl.sum(acc[k * OUTPUTS + out])
            tl.store(splits + out * LINES * LINE_K + k, total)


@triton.jit
def _locate(pixel, out_size):
    rest, column = split(pixel, out_size[2])
    rest, row = split(rest, out_size[1])
    image, plane = split(rest, out_size[0])
    return image, (plane, row, column)


@triton.jit
def _offset(image, position, strides):
    spatial = position[0] * strides[2] + position[1] * strides[3] + position[2] * strides[4]
    return image * strides[0] + spatial


@triton.jit
def _line(input, image, position, line, in_size, before, strides, FILTER: tl.constexpr):
    """The address of the input row under one row of the filter, and whether it is in bounds."""
    plane = position[0] + (line // FILTER[1] - before[0])
    row = position[1] + (line % FILTER[1] - before[1])
    source = input + (image * strides[0] + plane * strides[2] + row * strides[3])
    return source, is_below(plane, in_size[0]) & is_below(row, in_size[1])


@triton.jit
def _load(source, inside, column, channel, in_size, strides):
    at = column * strides[4] + tl.cast(channel, column.dtype) * strides[1]
    return tl.load(source + at, inside & is_below(column, in_size[2]), 0.0).to(tl.float32)
