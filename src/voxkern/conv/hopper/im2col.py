"""Which convolutions im2col_conv.cu takes, with which tile, and its launch."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple, Self

from voxkern.conv.hopper.gather import CLUSTER, Gather, GatherArgument
from voxkern.conv.hopper.halo import type_obstacle
from voxkern.conv.hopper.launch import THREADS, ForwardArguments, fields, source
from voxkern.conv.hopper.tile import BARRIER_BYTES, CONSUMERS, PATCH, Tile
from voxkern.conv.operands import Operands
from voxkern.conv.pieces import InPieces, most_pieces
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.hopper.limits import MOST_SHARED_BYTES
from voxkern.runtime.hopper.nvrtc import Source
from voxkern.runtime.hopper.tensor_map import TensorMap
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.nonlinearity import IDENTITY
from voxkern.runtime.pipeline import Pipeline

TILES = tuple(
    Tile(*sizes, side=1)
    for sizes in (
        (32, 2, 64),
        (64, 1, 128),
        (64, 2, 64),
        (64, 2, 128),
        (96, 2, 64),
        (96, 2, 128),
        (128, 1, 128),
        (128, 2, 64),
        (128, 2, 128),
        (128, 3, 128),
        (160, 1, 128),
        (160, 2, 128),
        (192, 1, 128),
        (192, 2, 128),
        (256, 1, 128),
    )
)

_MOST_PIECES = 9


class Work(NamedTuple):
    pixels: int  # of the output
    out_channels: int
    pixel_bytes: int  # of the input
    taps: int

    @classmethod
    def of(cls, problem: Problem) -> Self:
        out_channels, in_channels, *size = problem.weight.shape
        pixels = problem.output().numel // out_channels
        return cls(pixels, out_channels, in_channels * problem.dtype.itemsize, math.prod(size))

    def tile_pairs(self, tile: Tile) -> int:
        return ceil_div(self.pixels, CLUSTER * tile_pixels(tile)) * self.channel_tiles(tile)

    def channel_tiles(self, tile: Tile) -> int:
        return ceil_div(self.out_channels, tile_channels(tile))

    def channel_blocks(self, tile: Tile) -> int:
        return ceil_div(self.pixel_bytes, tile.pixel_bytes)


class _Runs(ctypes.Structure):
    _fields_ = (
        ("gather", GatherArgument),
        *fields(Divisor, "channel_tiles pieces"),
        *fields(c_int, "items pixels channel_blocks taps piece_taps"),
    )


def obstacle(problem: Problem) -> str | None:
    """Why the kernel cannot take this problem, which is not transposed."""
    if reason := type_obstacle(problem) or _gather(problem).obstacle():
        return reason
    if problem.needs_halos:
        return "Hopper fuses earlier frames, replicate padding and upsampling only at stride 1"
    return None


def handicap(problem: Problem) -> str | None:
    """TMA takes as long over a short pixel as over a long one, and does so for every tap."""
    work = Work.of(problem)
    if work.pixel_bytes < 64 and work.taps > 1:
        return f"{problem.weight.shape[1]} input channels are too few for Hopper to gather"
    return None


def schedules(
    problem: Problem, device: Device, tiles: Sequence[Tile] = TILES
) -> list[InPieces[Tile]]:
    """The fastest first. The pieces are of the taps."""
    work = Work.of(problem)
    plain = not (problem.residual or problem.gain) and problem.activation == IDENTITY
    most = min(most_pieces(problem.output()), _MOST_PIECES) if plain else 1
    counts = {ceil_div(work.taps, ceil_div(work.taps, n)) for n in range(1, most + 1)}
    return sorted(
        InPieces(_cycles(work, tile, pieces, device.processors // CLUSTER), tile, pieces)
        for tile in tiles
        for pieces in counts
    )


def plan(problem: Problem, device: Device, schedule: InPieces[Tile]) -> Pipeline:
    _, tile, pieces = schedule
    operands, work = Operands("hopper", problem), Work.of(problem)
    operands.copy_inputs_unless(Layout.has_channel_vectors)
    gather, items = _gather(problem), work.tile_pairs(tile) * pieces
    runs = _Runs(
        gather.argument(),
        *map(Divisor.of, (work.channel_tiles(tile), pieces)),
        *(items, work.pixels, work.channel_blocks(tile), work.taps, ceil_div(work.taps, pieces)),
    )
    clusters = min(items, device.processors // CLUSTER)
    launch = launch_of(tile_source(tile, problem), tile, operands.problem, gather, runs, clusters)
    name = f"im2col_conv {tile_name(tile)}" + f" in {pieces} pieces" * (pieces > 1)
    return operands.finish(name, launch, pieces=pieces)


def launch_of(
    code: Source,
    tile: Tile,
    volume: Problem,
    gather: Gather,
    items: ctypes.Structure,
    clusters: int,
) -> CudaLaunch:
    """For either kernel of im2col.cuh."""
    out_channels, in_channels, *size = volume.weight.shape
    block, taps = tile.pixel_bytes // volume.dtype.itemsize, math.prod(size)
    weight_map = TensorMap(
        volume.dtype,
        sizes=(in_channels, out_channels, taps),
        strides=(taps * in_channels, in_channels),
        box=(block, tile_channels(tile) // CLUSTER, 1),
    )
    input_map = gather.input_map(volume.input, block, tile_pixels(tile))
    return CudaLaunch(
        code,
        blocks=CLUSTER * clusters,
        threads=THREADS,
        shared_bytes=_stages(tile) * _stage_bytes(tile),
        arguments=ForwardArguments.of(volume, input_map, weight_map, items),
    )


def tile_source(tile: Tile, problem: Problem, kernel: str = "im2col_conv") -> Source:
    return source(tile, problem._replace(measure=None), kernel, (_stages(tile),) * 2)


def tile_name(tile: Tile) -> str:
    return f"{tile_pixels(tile)}x{tile_channels(tile)}x{tile.pixel_bytes}B"


def tap_cycles(work: Work, tile: Tile, busy: float) -> float:
    """A step takes as long as its slowest unit. The constants are fitted to an H100's times.

    `busy` is the share of the GPU that competes for L2.
    """
    blocks = work.channel_blocks(tile)
    wgmmas = CONSUMERS * tile.patches * tile.pixel_bytes // 32
    loaded_rows = tile_pixels(tile) + tile_channels(tile) / CLUSTER
    multiplying = wgmmas * max(tile.columns / 2, 16 + tile.columns / 4) + 0.08 * loaded_rows
    tma = 2 * tile_pixels(tile) + 1.4 * tile_channels(tile)
    l2 = loaded_rows * work.pixel_bytes / blocks / 33 * min(busy, 1)
    return blocks * max(multiplying, tma, l2)


def storing_cycles(tile: Tile, in_pieces: bool = False) -> float:
    return (30 if in_pieces else 19) * tile.patches * tile.out_channels + 300


def _cycles(work: Work, tile: Tile, pieces: int, clusters: int) -> float:
    items = work.tile_pairs(tile) * pieces
    multiplying = ceil_div(work.taps, pieces) * tap_cycles(work, tile, items / clusters)
    adding = 4000 + pieces * work.pixels * work.out_channels / 600 if pieces > 1 else 0
    return ceil_div(items, clusters) * (multiplying + storing_cycles(tile, pieces > 1)) + adding


def _gather(problem: Problem) -> Gather:
    volume = problem.as_volume()
    return Gather(volume.window, volume.weight.shape, volume.output().shape)


def tile_pixels(tile: Tile) -> int:
    return CONSUMERS // _channel_shares(tile) * tile.patches * PATCH**2


def tile_channels(tile: Tile) -> int:
    return _channel_shares(tile) * tile.out_channels


def _channel_shares(tile: Tile) -> int:
    return CONSUMERS if tile.patches == 3 else 1


def _stage_bytes(tile: Tile) -> int:
    return (tile_pixels(tile) + tile_channels(tile)) * tile.pixel_bytes + BARRIER_BYTES


def _stages(tile: Tile) -> int:
    return MOST_SHARED_BYTES // _stage_bytes(tile)
