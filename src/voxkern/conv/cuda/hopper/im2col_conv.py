"""im2col_conv.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import functools
import math
from ctypes import c_int
from typing import NamedTuple, Self

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common.boxes import BARRIER_BYTES
from voxkern.conv.cuda.common.limits import unsupported_size, unsupported_type
from voxkern.conv.cuda.common.tile import CONSUMERS, PATCH, PatchTile
from voxkern.conv.cuda.hopper.gather import Im2col, Im2colArgument
from voxkern.conv.cuda.hopper.launch import (
    CLUSTER,
    THREADS,
    ForwardArguments,
    forward_source,
    wgmma_cycles,
)
from voxkern.conv.operands import KernelOperands
from voxkern.conv.problem import Problem
from voxkern.conv.split_k import SplitK, max_splits
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.cuda.hopper.tensor_map import TensorMap
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import SM90, GpuSpec, MainLoop
from voxkern.runtime.tensor_meta import ceil_div

# (output channels, patches, bytes of input channels per stage)
_NARROW = (32, 2, 64), (64, 1, 128), (64, 2, 64), (64, 2, 128), (96, 2, 64), (96, 2, 128)
_MEDIUM = (128, 1, 128), (128, 2, 64), (128, 2, 128), (128, 3, 128)
_WIDE = (160, 1, 128), (160, 2, 128), (192, 1, 128), (192, 2, 128), (256, 1, 128)
TILES = tuple(PatchTile(*sizes, side=1) for sizes in _NARROW + _MEDIUM + _WIDE)
_MAX_SPLITS = 9


class Im2colWork(NamedTuple):
    pixels: int  # of the output
    out_channels: int
    pixel_bytes: int  # of the input
    taps: int

    @classmethod
    def of(cls, problem: Problem) -> Self:
        out_channels, in_channels, *size = problem.weight.shape
        pixels = problem.output().numel // out_channels
        return cls(pixels, out_channels, in_channels * problem.dtype.itemsize, math.prod(size))

    def tile_pairs(self, tile: PatchTile) -> int:
        return ceil_div(self.pixels, CLUSTER * tile_pixels(tile)) * self.channel_tiles(tile)

    def channel_tiles(self, tile: PatchTile) -> int:
        return ceil_div(self.out_channels, tile_channels(tile))

    def channel_blocks(self, tile: PatchTile) -> int:
        return ceil_div(self.pixel_bytes, tile.pixel_bytes)


class _Runs(ctypes.Structure):
    _fields_ = (
        ("gather", Im2colArgument),
        *fields(Divisor, "channel_tiles splits"),
        *fields(c_int, "work_tiles pixels channel_blocks taps split_taps"),
    )


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    reason = unsupported_size(problem) or unsupported_type(problem)
    return reason or _gather(problem).unsupported() or problem.unsupported_without_halos


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    is_1x1, is_strided = max(problem.weight.shape[2:]) == 1, max(problem.params.stride) > 1
    regime = "1x1" if is_1x1 else "strided" * is_strided
    return Cost("im2col_conv", schedule(problem, gpu, None).cycles, regime)


@functools.lru_cache(maxsize=1)  # `cost` and `launches` both ask
def schedule(problem: Problem, gpu: GpuSpec, tile: PatchTile | None) -> SplitK[PatchTile]:
    """The fastest tile (unless one is given) and number of splits. Split-K divides the taps."""
    work = Im2colWork.of(problem)
    plain = not (problem.residual or problem.gain) and problem.activation == IDENTITY
    most = min(max_splits(problem.output()), _MAX_SPLITS) if plain else 1
    counts = {ceil_div(work.taps, ceil_div(work.taps, n)) for n in range(1, most + 1)}
    return min(
        SplitK(_cycles(gpu, work, each, splits), each, splits)
        for each in ([tile] if tile else TILES)
        for splits in counts
    )


def launches(
    problem: Problem, gpu: GpuSpec, tile: PatchTile | None = None, splits: int = 0
) -> LaunchPlan:
    best = schedule(problem, gpu, tile)
    tile, splits = best.tile, splits or best.splits
    operands, work = KernelOperands("hopper", problem), Im2colWork.of(problem)
    gather, work_tiles = _gather(problem), work.tile_pairs(tile) * splits
    divisors = map(Divisor.of, (work.channel_tiles(tile), splits))
    k_loop = work.channel_blocks(tile), work.taps, ceil_div(work.taps, splits)
    runs = _Runs(gather.argument(), *divisors, work_tiles, work.pixels, *k_loop)
    clusters = min(work_tiles, gpu.sms // CLUSTER)
    launch = launch_of(tile_source(tile, problem), tile, operands.problem, gather, runs, clusters)
    name = f"im2col_conv {tile_name(tile)}" + f" split-K {splits}" * (splits > 1)
    return operands.finish(name, launch, splits=splits)


def launch_of(
    code: Source,
    tile: PatchTile,
    volume: Problem,
    gather: Im2col,
    work: ctypes.Structure,
    clusters: int,
) -> CudaLaunch:
    """Build the launch of im2col_conv.cu or im2col_transposed.cu."""
    out_channels, in_channels, *size = volume.weight.shape
    block, taps = tile.pixel_bytes // volume.dtype.itemsize, math.prod(size)
    weight_map = TensorMap(
        volume.dtype,
        sizes=(in_channels, out_channels, taps),
        strides=(taps * in_channels, in_channels),
        box=(block, tile_channels(tile) // CLUSTER, 1),
    )
    input_map = gather.input_map(volume.input, block, tile_pixels(tile))
    arguments = ForwardArguments.of(volume, input_map, weight_map, work)
    shared_bytes = _stages(tile) * _stage_bytes(tile)
    return CudaLaunch(code, CLUSTER * clusters, THREADS, shared_bytes, arguments)


def tile_source(tile: PatchTile, problem: Problem, kernel: str = "im2col_conv") -> Source:
    return forward_source(kernel, tile, problem._replace(grouping=None), (_stages(tile),) * 2)


def tile_name(tile: PatchTile) -> str:
    return f"{tile_pixels(tile)}x{tile_channels(tile)}x{tile.pixel_bytes}B"


def tap_cycles(loop: MainLoop, work: Im2colWork, tile: PatchTile, busy: float) -> float:
    """Each step of the main loop takes as long as its slowest unit.

    `busy` is the share of the GPU that competes for L2.
    """
    blocks = work.channel_blocks(tile)
    wgmmas = CONSUMERS * tile.patches * tile.pixel_bytes // 32
    rows = tile_pixels(tile) + tile_channels(tile) / CLUSTER
    multiplying = wgmmas * wgmma_cycles(tile.columns) + loop.stall_row * rows
    tma = loop.tma_row * tile_pixels(tile) + loop.tma_weight_row * tile_channels(tile)
    l2 = rows * work.pixel_bytes / blocks / loop.l2_bytes * min(busy, 1)
    return blocks * max(multiplying, tma, l2)


def epilogue_cycles(loop: MainLoop, tile: PatchTile, is_split: bool = False) -> float:
    store = loop.split_store if is_split else loop.store
    return store * tile.patches * tile.out_channels + loop.epilogue


def _cycles(gpu: GpuSpec, work: Im2colWork, tile: PatchTile, splits: int) -> float:
    loop, clusters = gpu.loops["im2col_conv"], gpu.sms // CLUSTER
    work_tiles = work.tile_pairs(tile) * splits
    multiplying = ceil_div(work.taps, splits) * tap_cycles(loop, work, tile, work_tiles / clusters)
    each = multiplying + epilogue_cycles(loop, tile, splits > 1)
    adding = loop.split_launch + splits * work.pixels * work.out_channels / loop.split_sums
    return ceil_div(work_tiles, clusters) * each + adding * (splits > 1)


def _gather(problem: Problem) -> Im2col:
    volume = problem.as_volume()
    return Im2col(volume.params, volume.weight.shape, volume.output().shape)


def tile_pixels(tile: PatchTile) -> int:
    return CONSUMERS // _channel_shares(tile) * tile.patches * PATCH**2


def tile_channels(tile: PatchTile) -> int:
    return _channel_shares(tile) * tile.out_channels


def _channel_shares(tile: PatchTile) -> int:
    return CONSUMERS if tile.patches == 3 else 1


def _stage_bytes(tile: PatchTile) -> int:
    return (tile_pixels(tile) + tile_channels(tile)) * tile.pixel_bytes + BARRIER_BYTES


def _stages(tile: PatchTile) -> int:
    return SM90.shared_bytes // _stage_bytes(tile)
