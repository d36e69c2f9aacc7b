"""A few of the layer's outputs, worked out exactly before it runs in fp16.

They give the input's size, for its scale. And they show whether the layer's terms cancel, as under
filters that reject a large mean: a transform's error goes with the terms, and not with their sum.
"""

import triton
import triton.language as tl

from voxkern.conv.portable.gemm import is_below
from voxkern.conv.winograd.guard import magnitude

PROBES = tl.constexpr(64)
_STEPS = tl.constexpr((1, 19, 27, 11))  # a lattice that is even in any two axes
# One probe is tiny at four times the cancellation that fails them all together. One or two are so
# by chance, and a fifth of them fail the layer.
_FAR_SMALLER, _MOST_TINY = tl.constexpr(4.0), tl.constexpr(12)


@triton.jit
def probe(
    probes,  # for each: its output's square, the sum of its terms' squares, and its largest input
    input,
    earlier,
    weight,  # channels-last
    operands,  # this and the two after `earlier_size` are the prologue's
    out_shape,
    channels,
    pitch,  # of the weight's taps
    in_size,  # with the earlier planes
    before,
    input_strides,
    earlier_strides,
    earlier_size,
    operand_strides,
    scalars,
    PROLOGUE: tl.constexpr,
    DEPTH: tl.constexpr,
    REPLICATE: tl.constexpr,
    JOINS_CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
):
    index, position = tl.program_id(0).to(tl.int64), ()
    for axis in tl.static_range(4):
        size = out_shape[axis + (axis > 0)]
        position += ((index * _STEPS[axis] % PROBES * size + index * 101 % size) // PROBES,)
    tap = tl.arange(0, 16)[:, None]
    y, has_y = _nearest(position[2] + tap // 3 - before[1], in_size[1], REPLICATE[1])
    x, has_x = _nearest(position[3] + tap % 3 - before[2], in_size[2], REPLICATE[2])
    weight += (index * out_shape[1] // PROBES * DEPTH * 9 + tap) * pitch

    total, squares = tl.zeros((16,), tl.float64), tl.zeros((16,), tl.float64)
    largest = tl.zeros((16,), tl.int32)
    for first in range(0, channels, TILE):
        channel = first + tl.arange(0, TILE)[None, :].to(tl.int64)
        exists = (tap < 9) & (channel < channels)
        for depth in tl.static_range(DEPTH):
            plane, has_plane = _nearest(position[1] + depth - before[0], in_size[0], REPLICATE[0])
            at = position[0], channel, plane, y, x
            source, is_own = input + _offset(at, input_strides), exists
            if earlier is not None:
                is_early = at[2 - JOINS_CHANNELS] < earlier_size
                source -= tl.cast(earlier_size, tl.int64) * input_strides[2 - JOINS_CHANNELS]
                source = tl.where(is_early, earlier + _offset(at, earlier_strides), source)
                at, is_own = (
                    (at[0], channel, tl.maximum(plane - earlier_size, 0), y, x),
                    exists & ~is_early,
                )
            values = tl.load(source, exists, 0.0).to(tl.float32)
            if PROLOGUE is not None:
                passed = PROLOGUE(
                    values, operands, operand_strides, scalars, at, channel < channels
                )
                values = tl.where(is_own, passed, values)
            taps = tl.load(weight + (depth * 9 * pitch + channel), exists, 0.0).to(tl.float32)
            terms = values.to(tl.float64) * taps.to(tl.float64)
            # A tap that meets only padding here meets data elsewhere in the window.
            total += tl.sum(tl.where(has_plane & has_y & has_x, terms, 0.0), 1)
            squares += tl.sum(terms * terms, 1)
            largest = tl.maximum(largest, tl.max(magnitude(values), 1))
    output = tl.sum(total)
    tl.store(probes + index, output * output)
    tl.store(probes + PROBES + index, tl.sum(squares))
    tl.store(probes + 2 * PROBES + index, tl.max(largest).to(tl.float64))


@triton.jit
def largest_input(probes):
    """As a `magnitude`."""
    return tl.max(tl.load(probes + 2 * PROBES + tl.arange(0, PROBES))).to(tl.int32)


@triton.jit
def cancels(probes, FACTOR: tl.constexpr):
    """Whether the outputs are this many times smaller than with terms of random signs.

    A few large outputs would hide the rest, so it also counts those that are far smaller still.
    """
    outputs = tl.load(probes + tl.arange(0, PROBES)) * (FACTOR * FACTOR)
    terms = tl.load(probes + PROBES + tl.arange(0, PROBES))
    tiny = tl.sum((outputs * (_FAR_SMALLER * _FAR_SMALLER) < terms).to(tl.int32))
    return ((tl.sum(outputs) < tl.sum(terms)) | (tiny > _MOST_TINY)).to(tl.int32)


@triton.jit
def _nearest(position, size, REPLICATE: tl.constexpr):
    """The nearest pixel, and whether it stands at the position. A reflected one is near enough."""
    return tl.minimum(tl.maximum(position, 0), size - 1), is_below(position, size) | REPLICATE


@triton.jit
def _offset(at, strides):
    offset = at[0] * strides[0]
    for axis in tl.static_range(1, 5):
        offset += at[axis] * strides[axis]
    return offset
