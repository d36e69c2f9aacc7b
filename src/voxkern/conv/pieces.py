"""Adding up, in a fixed order, sums that a kernel took in pieces so as to fill the GPU."""

import math

import torch
import triton
import triton.language as tl

from voxkern.runtime.launch import Launch
from voxkern.runtime.layout import Layout, ceil_div, next_power_of_two
from voxkern.runtime.pipeline import Buffer, Pipeline
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_MOST_BYTES = 96 * 2**20


def most_pieces(result: Layout) -> int:
    return max(_MOST_BYTES // (4 * result.numel), 1)


def add_piece_sums(
    pipeline: Pipeline, result: Buffer, count: int, launch: Launch, *operands: Buffer | None
) -> None:
    """`launch` writes `count` dense, channels-last fp32 results, and then takes the operands."""
    pieces = pipeline.scratch(Layout((count * result.layout.numel,), (1,), torch.float32))
    pipeline.add(launch, pieces, *operands)

    out_channels, in_channels, *size = result.layout.shape
    taps = math.prod(size)
    tile_pieces = 1 if count < 3 else 4 if count < 24 else 32  # many pieces mean a small weight
    tile_taps = min(next_power_of_two(taps), 32)
    tile_channels = min(next_power_of_two(in_channels), 4096 // (tile_pieces * tile_taps))
    tile_channels = max(tile_channels, min(next_power_of_two(in_channels), 8))
    arguments = {
        "count": count,
        "out_channels": out_channels,
        "in_channels": Multiple(in_channels, math.gcd(in_channels, 4)),
    } | constants(
        TAPS=taps,
        CHANNELS_LAST=not result.layout.is_dense(channels_last=False),
        TILE=(tile_pieces, tile_taps, tile_channels),
        INDEX=index_type((count + tile_pieces) * result.layout.numel),
    )
    programs = out_channels * ceil_div(taps, tile_taps) * ceil_div(in_channels, tile_channels)
    tensors = result.layout, pieces.layout
    pipeline.add(TritonLaunch(sum_pieces, programs, tensors, arguments, warps=8), result, pieces)


@triton.jit
def sum_pieces(
    result,  # dense
    pieces,
    count,
    out_channels,
    in_channels,
    TAPS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TILE: tl.constexpr,  # pieces, taps, in channels
    INDEX: tl.constexpr,
):
    program, channel_tiles = tl.program_id(0).to(INDEX), tl.cdiv(in_channels, TILE[2])
    channel = (program % channel_tiles * TILE[2] + tl.arange(0, TILE[2]))[None, :]
    program //= channel_tiles
    tap = (program % tl.cdiv(TAPS, TILE[1]) * TILE[1] + tl.arange(0, TILE[1]))[:, None]
    row = program // tl.cdiv(TAPS, TILE[1]) * TAPS * in_channels
    at, exists = row + tap * in_channels + channel, (tap < TAPS) & (channel < in_channels)

    sums = tl.zeros(TILE, tl.float32)
    for first in range(0, count, TILE[0]):
        piece = (first + tl.arange(0, TILE[0]).to(INDEX))[:, None, None]
        source = pieces + piece * out_channels * TAPS * in_channels + at[None]
        sums += tl.load(source, (piece < count) & exists[None], 0.0)
    tl.store(
        result + (at if CHANNELS_LAST else row + channel * TAPS + tap), tl.sum(sums, 0), exists
    )
