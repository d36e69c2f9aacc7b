"""Convolution as an implicit GEMM: its left operand is gathered, never stored.

                    K = (tap, channel) ->         out channels
            pixels   +------------------+       +------------+
              |      | input at pixel's |   x   |  weight    |
              v      | origin + tap     |       +------------+
                     +------------------+

Taps and channels form one K axis, so three input channels fill a step as well as three hundred do.
Each input element is fetched once per tap, so wide layers are bound by L2, not by tensor cores.
With upsampling, a program's pixels all have one parity, and so share a folded filter (see fold.py).
"""

import triton
import triton.language as tl

from voxkern.conv.portable.gemm import is_below, multiply_add
from voxkern.runtime.activate import activate
from voxkern.runtime.indexing import tiles_over


@triton.jit
def implicit_gemm(
    output,  # dense and channels-last
    input,
    weight,  # dense: parity, out channel, depth, height, width, in channel
    bias,
    earlier,  # the planes, or if JOINS_CHANNELS the channels, before the input's
    residual,  # laid out like the output
    gain,  # this and the next two have a value for each out channel
    shift,
    scales,  # of folded filters
    only_if,  # a flag that an earlier kernel sets, if this one is to run at all
    pixels,  # of one phase of the output, over the whole batch
    groups,
    group_out_channels,
    out_size,  # this and the next four: depth, height, width
    in_size,  # with the earlier planes
    stride,
    before,
    dilation,
    input_strides,  # this and the next: image, channel, depth, height, width
    earlier_strides,
    earlier_size,
    slope,
    FILTER: tl.constexpr,  # once folded
    GROUP_IN_CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,  # this and the next three, per axis. Whether a tap can fall outside.
    REPLICATE: tl.constexpr,
    REFLECT: tl.constexpr,
    UPSAMPLE: tl.constexpr,
    SHUFFLE: tl.constexpr,  # or None. It leaves the result's channels in multiples of eight.
    JOINS_CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TF32: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_K: tl.constexpr,
    INDEX: tl.constexpr,
):
    K: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2] * GROUP_IN_CHANNELS
    PHASES: tl.constexpr = UPSAMPLE[0] * UPSAMPLE[1] * UPSAMPLE[2]

    if only_if is not None and tl.load(only_if) == 0:
        return

    # Channel tiles vary fastest, then phases, so programs that run together share input in L2.
    program = tl.program_id(0).to(INDEX)
    channel_tiles = tl.cdiv(group_out_channels, TILE_CHANNELS)
    group_channel = program % channel_tiles * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    group = program // channel_tiles % groups
    phase = program // channel_tiles // groups % PHASES
    pixel = program // channel_tiles // groups // PHASES * TILE_PIXELS + tl.arange(0, TILE_PIXELS)

    # Rows and columns past the end repeat the last one, which spares the loop their masks.
    image, position = _locate(tl.minimum(pixel, pixels - 1)[:, None], phase, out_size, UPSAMPLE)
    origin, parity = (), 0
    for axis in tl.static_range(3):
        origin += ((position[axis] * stride[axis] - before[axis]) >> (UPSAMPLE[axis] - 1),)
        if UPSAMPLE[axis] > 1:
            parity = parity * 2 + ((_phase_on(axis, phase, UPSAMPLE) - before[axis]) & 1)
    first_channel = group * GROUP_IN_CHANNELS
    rows = _rows(image, first_channel, origin, input_strides, REPLICATE)
    if earlier is not None:
        rows -= tl.cast(earlier_size, INDEX) * input_strides[2 - JOINS_CHANNELS]
        earlier_rows = _rows(image, first_channel, origin, earlier_strides, REPLICATE)
    filters = group * group_out_channels + tl.minimum(group_channel, group_out_channels - 1)
    weight += tl.cast(parity, INDEX) * groups * group_out_channels * K

    acc = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    carry = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    lane = tl.arange(0, TILE_K).to(INDEX)
    for first in range(0, K, TILE_K):
        k = first + lane
        if GROUP_IN_CHANNELS % TILE_K == 0:  # one tap for the whole step: scalar arithmetic
            tap = first // GROUP_IN_CHANNELS
            channel = tl.multiple_of(first % GROUP_IN_CHANNELS, TILE_K) + lane[None, :]
        else:
            tap = k[None, :] // GROUP_IN_CHANNELS
            channel = k[None, :] % GROUP_IN_CHANNELS
        taps = (tap // (FILTER[1] * FILTER[2]), tap // FILTER[2] % FILTER[1], tap % FILTER[2])
        exists = (k < K) | (K % TILE_K == 0)

        moves = ()  # per axis, from where `rows` point
        inside = exists[None, :]
        for axis in tl.static_range(3):
            move = tl.cast(taps[axis], INDEX) * dilation[axis]
            if REFLECT[axis]:
                last = in_size[axis] - 1
                move = last - tl.abs(last - tl.abs(origin[axis] + move))
            elif REPLICATE[axis]:
                move = tl.minimum(tl.maximum(origin[axis] + move, 0), in_size[axis] - 1)
            elif PADDED[axis]:
                inside &= is_below(origin[axis] + move, in_size[axis])
            moves += (move,)
        source = input + (rows + _offset(channel, moves, input_strides))
        if earlier is not None:
            if JOINS_CHANNELS:
                joined = channel
            else:
                joined = moves[0] if REPLICATE[0] else origin[0] + moves[0]
            other = earlier + (earlier_rows + _offset(channel, moves, earlier_strides))
            source = tl.where(joined < earlier_size, other, source)
        patches = tl.load(source, inside, 0.0)
        weights = tl.load(weight + filters[None, :] * K + k[:, None], exists[:, None], 0.0)
        acc, carry = multiply_add(patches, weights, acc, carry, TF32)

    if scales is not None:
        acc *= tl.load(scales + filters)[None, :]
    if bias is not None:
        acc += tl.load(bias + filters).to(tl.float32)[None, :]
    if gain is not None:
        acc *= tl.load(gain + filters).to(tl.float32)[None, :]
    if shift is not None:
        acc += tl.load(shift + filters).to(tl.float32)[None, :]
    stored = pixel < pixels
    if PHASES > 1:
        pixel, position = _locate(pixel, phase, out_size, UPSAMPLE)
        for axis in tl.static_range(3):
            pixel = pixel * out_size[axis] + position[axis]
            stored &= position[axis] < out_size[axis]
    out_channel = group * group_out_channels + group_channel
    if SHUFFLE is None:
        at = pixel[:, None] * (groups * group_out_channels) + out_channel[None, :]
    else:
        at = _shuffled(pixel, out_channel, group_out_channels, out_size, SHUFFLE)
    wanted = stored[:, None] & (group_channel < group_out_channels)[None, :]
    if residual is not None:
        acc += tl.load(residual + at, wanted).to(tl.float32)
    tl.store(output + at, activate(acc, slope, ACTIVATION).to(output.dtype.element_ty), wanted)


@triton.jit
def _locate(pixel, phase, out_size, UPSAMPLE: tl.constexpr):
    """The image of a phase's pixel, and its position in the output."""
    position = ()
    for axis in tl.static_range(2, -1, -1):
        size = tiles_over(out_size[axis], UPSAMPLE[axis])
        position += (pixel % size * UPSAMPLE[axis] + _phase_on(axis, phase, UPSAMPLE),)
        pixel //= size
    return pixel, (position[2], position[1], position[0])


@triton.jit
def _shuffled(pixel, out_channel, out_channels, out_size, SHUFFLE: tl.constexpr):
    """Offsets in the shuffled result: each pixel's corner, plus each filter's place from there."""
    channels = out_channels // (SHUFFLE[0] * SHUFFLE[1] * SHUFFLE[2])
    corner, position = _locate(pixel, 0, out_size, (1, 1, 1))
    place = 0
    for axis in tl.static_range(3):
        corner = (corner * out_size[axis] + position[axis]) * SHUFFLE[axis]
        place *= out_size[axis] * SHUFFLE[axis]
        place += _phase_on(axis, out_channel // channels, SHUFFLE)
    place = tl.max_contiguous(tl.multiple_of(place * channels + out_channel % channels, 8), 8)
    return tl.multiple_of(corner * channels, 8)[:, None] + place[None, :]


@triton.jit
def _phase_on(AXIS: tl.constexpr, phase, UPSAMPLE: tl.constexpr):
    for inner in tl.static_range(AXIS + 1, 3):
        phase //= UPSAMPLE[inner]
    return phase % UPSAMPLE[AXIS]


@triton.jit
def _rows(image, channel, origin, strides, REPLICATE: tl.constexpr):
    """The part of each pixel's offset that no tap changes."""
    rows = image * strides[0] + channel * strides[1]
    for axis in tl.static_range(3):
        if not REPLICATE[axis]:
            rows += origin[axis] * strides[2 + axis]
    return rows


@triton.jit
def _offset(channel, moves, strides):
    return channel * strides[1] + (
        moves[0] * strides[2] + moves[1] * strides[3] + moves[2] * strides[4]
    )
