"""Adding up, in a fixed order, sums that a kernel took in pieces so as to fill the GPU."""

import math
from typing import Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from voxkern.runtime.device import Device
from voxkern.runtime.launch import Launch
from voxkern.runtime.layout import Layout, ceil_div, next_power_of_two
from voxkern.runtime.pipeline import Buffer, Pipeline
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_MOST_BYTES = 96 * 2**20

AnyTile = TypeVar("AnyTile")


class InPieces(NamedTuple, Generic[AnyTile]):
    """A schedule: a kernel's tile, and how many pieces its sums are cut into."""

    cycles: float  # by the kernel's model
    tile: AnyTile
    pieces: int


def most_pieces(result: Layout) -> int:
    return max(_MOST_BYTES // (4 * result.numel), 1)


def piece_counts(result: Layout, blocks: int, steps: int, device: Device) -> set[int]:
    """Those that fill a whole number of waves, with `blocks` for each. No piece is empty."""
    most = min(steps, most_pieces(result))
    return {min(max(waves * device.processors // blocks, 1), most) for waves in range(1, 6)}


def add_piece_sums(
    pipeline: Pipeline, result: Buffer, count: int, launch: Launch, *operands: Buffer | None
) -> None:
    """`launch` writes `count` dense, channels-last fp32 results, and then takes the operands."""
    pieces = pipeline.scratch(Layout((count * result.layout.numel,), (1,), torch.float32))
    pipeline.add(launch, pieces, *operands)

    out_channels, in_channels, *size = result.layout.shape
    taps = math.prod(size)
    # Threads share out the pieces only where they are many, which means a small weight.
    tile_pieces, unroll = (1, 1) if count < 3 else (1, 4) if count < 24 else (32, 1)
    step, tile_taps = tile_pieces * unroll, min(next_power_of_two(taps), 32)
    tile_channels = min(next_power_of_two(in_channels), 4096 // (step * tile_taps))
    tile_channels = max(tile_channels, min(next_power_of_two(in_channels), 8))
    arguments = {
        "count": count,
        "out_channels": out_channels,
        "in_channels": Multiple(in_channels, math.gcd(in_channels, 4)),
    } | constants(
        TAPS=taps,
        CHANNELS_LAST=not result.layout.is_dense(channels_last=False),
        TILE=(tile_pieces, tile_taps, tile_channels),
        UNROLL=unroll,
        INDEX=index_type((count + step) * result.layout.numel),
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
    UNROLL: tl.constexpr,
    INDEX: tl.constexpr,
):
    program, channel_tiles = tl.program_id(0).to(INDEX), tl.cdiv(in_channels, TILE[2])
    channel = (program % channel_tiles * TILE[2] + tl.arange(0, TILE[2]))[None, :]
    program //= channel_tiles
    tap = (program % tl.cdiv(TAPS, TILE[1]) * TILE[1] + tl.arange(0, TILE[1]))[:, None]
    row = program // tl.cdiv(TAPS, TILE[1]) * TAPS * in_channels
    at, exists = row + tap * in_channels + channel, (tap < TAPS) & (channel < in_channels)

    sums = tl.zeros(TILE, tl.float32)
    for first in range(0, count, UNROLL * TILE[0]):
        for step in tl.static_range(UNROLL):
            piece = (first + step * TILE[0] + tl.arange(0, TILE[0]).to(INDEX))[:, None, None]
            source = pieces + piece * out_channels * TAPS * in_channels + at[None]
            sums += tl.load(source, (piece < count) & exists[None], 0.0)
    tl.store(
        result + (at if CHANNELS_LAST else row + channel * TAPS + tap), tl.sum(sums, 0), exists
    )
