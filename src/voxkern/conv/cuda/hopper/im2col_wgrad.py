"""im2col_wgrad.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple

import torch

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common.boxes import BARRIER_BYTES, WgradArguments
from voxkern.conv.cuda.common.limits import unsupported_size
from voxkern.conv.cuda.common.tile import CONSUMERS
from voxkern.conv.cuda.hopper.gather import Im2col, Im2colArgument
from voxkern.conv.cuda.hopper.launch import CLUSTER, THREADS, source
from voxkern.conv.operands import channels_last_copy, in_channel_vectors
from voxkern.conv.problem import WgradProblem, is_ready
from voxkern.conv.split_k import SplitK, finish_wgrad, split_counts
from voxkern.runtime.cuda.hopper.tensor_map import TensorMap
from voxkern.runtime.cuda.hopper.wgmma import wgmma_header
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import SM90, GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_SLICE = 64  # channels of one tap
_RUN = 64  # pixels


class Im2colWgradTile(NamedTuple):
    """A block's part of the weight."""

    slices: int
    out_channels: int

    def __str__(self) -> str:
        return f"{self.slices * _SLICE}x{self.out_channels}"

    @property
    def stage_bytes(self) -> int:
        return 2 * _RUN * (self.slices * _SLICE + self.out_channels) + BARRIER_BYTES

    @property
    def stages(self) -> int:
        return SM90.shared_bytes // self.stage_bytes


_SIZES = (2, 128), (2, 192), (2, 256), (4, 128), (4, 192)
TILES = tuple(Im2colWgradTile(*sizes) for sizes in _SIZES)


class _Slices(ctypes.Structure):
    _fields_ = (
        ("gather", Im2colArgument),
        *fields(Divisor, "slice_tiles out_tiles tap_slices"),
        *fields(c_int, "runs splits in_channels out_channels taps"),
    )


def unsupported(problem: WgradProblem, gpu: GpuSpec) -> str | None:
    if problem.dtype.itemsize > 2:
        return "takes only the 16 bits that wgmma can transpose"
    return unsupported_size(problem) or _gather(problem).unsupported()


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    stride = problem.params.stride
    reads_once = max(stride) > 1 and stride == problem.weight.shape[2:]
    return Cost("im2col_wgrad", schedule(problem, gpu, TILES).cycles, "patches" * reads_once)


def schedule(
    problem: WgradProblem, gpu: GpuSpec, tiles: Sequence[Im2colWgradTile]
) -> SplitK[Im2colWgradTile]:
    """The fastest tile and number of splits. Split-K divides the runs of pixels."""
    return min(
        SplitK(_cycles(problem, tile, splits, gpu), tile, splits)
        for tile in tiles
        for splits in split_counts(problem.weight, _blocks(problem, tile), _runs(problem), gpu)
    )


def launches(
    problem: WgradProblem, gpu: GpuSpec, tile: Im2colWgradTile | None = None, splits: int = 0
) -> LaunchPlan:
    best = schedule(problem, gpu, [tile] if tile else TILES)
    tile, splits = best.tile, splits or best.splits
    volume, gather, dtype = problem.as_volume(), _gather(problem), problem.gradient.dtype
    plan = LaunchPlan("hopper", volume.input, volume.gradient)
    input, gradient = plan.inputs
    input = in_channel_vectors(plan, input)
    if not (gradient.layout.aligned and is_ready(gradient.layout, dtype)):
        gradient = channels_last_copy(plan, gradient, dtype)

    out_channels, in_channels, *size = volume.weight.shape
    work = _Slices(
        gather.argument(),
        *map(Divisor.of, (*_weight_tiles(problem, tile), ceil_div(in_channels, _SLICE))),
        *(_runs(problem), splits, in_channels, out_channels, math.prod(size)),
    )
    gradient_map = TensorMap(
        dtype,
        sizes=(out_channels, gather.pixels, 1),
        strides=(out_channels, 0),
        box=(_SLICE, _RUN // CLUSTER, 1),
    )
    input_map = gather.input_map(input.layout, _SLICE, _RUN)
    launch = CudaLaunch(
        tile_source(tile, dtype),
        blocks=_blocks(problem, tile) * splits,
        threads=THREADS,
        shared_bytes=tile.stages * tile.stage_bytes,
        arguments=WgradArguments(input_map.at, gradient_map.at, (work,)),
    )
    return finish_wgrad(plan, problem, f"im2col_wgrad {tile}", splits, launch, input, gradient)


def tile_source(tile: Im2colWgradTile, dtype: torch.dtype) -> Source:
    wgmma = wgmma_header(tile.out_channels, dtype, transposed=True)
    sizes = {"OWN_SLICES": tile.slices // CONSUMERS, "OUT_CHANNELS": tile.out_channels}
    return source("im2col_wgrad", wgmma, STAGES=tile.stages, **sizes)


def _gather(problem: WgradProblem) -> Im2col:
    volume = problem.as_volume()
    return Im2col(volume.params, volume.weight.shape, volume.gradient.shape)


def _runs(problem: WgradProblem) -> int:
    return ceil_div(problem.gradient.numel // problem.weight.shape[0], _RUN)


def _weight_tiles(problem: WgradProblem, tile: Im2colWgradTile) -> tuple[int, int]:
    """How many tiles cover the slices (in whole clusters), and how many the output channels."""
    out_channels, in_channels, *size = problem.weight.shape
    slices = math.prod(size) * ceil_div(in_channels, _SLICE)
    clusters = ceil_div(slices, CLUSTER * tile.slices)
    return CLUSTER * clusters, ceil_div(out_channels, tile.out_channels)


def _blocks(problem: WgradProblem, tile: Im2colWgradTile) -> int:
    """How many blocks each split has."""
    return math.prod(_weight_tiles(problem, tile))


def _cycles(problem: WgradProblem, tile: Im2colWgradTile, splits: int, gpu: GpuSpec) -> float:
    """Each run of pixels takes as long as its slowest unit, and all together as long as DRAM."""
    waves, loop = ceil_div(_blocks(problem, tile) * splits, gpu.sms), gpu.loops["im2col_wgrad"]
    multiplying = tile.slices * _RUN // 16 * tile.out_channels / 2
    run = max(multiplying, loop.tma_row * (tile.slices * _SLICE + tile.out_channels))
    reading = gpu.dram_cycles(problem.traffic - problem.weight.nbytes)
    storing = waves * tile.slices * _SLICE * tile.out_channels * loop.store
    adding = splits * problem.weight.numel / loop.split_sums
    return max(waves * ceil_div(_runs(problem), splits) * run, reading) + storing + adding
