"""halo_wgrad.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple

import torch

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common.boxes import BARRIER_BYTES, WgradArguments
from voxkern.conv.cuda.common.limits import unsupported_halo_wgrad
from voxkern.conv.cuda.hopper.launch import source, wgmma_cycles
from voxkern.conv.operands import in_channel_vectors
from voxkern.conv.problem import WgradProblem
from voxkern.conv.split_k import SplitK, finish_wgrad, split_counts
from voxkern.runtime.cuda.hopper.tensor_map import volume_map
from voxkern.runtime.cuda.hopper.wgmma import wgmma_header
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import SM90, GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_CHUNK_COLUMNS = 8


class HaloWgradTile(NamedTuple):
    """A block's part of the weight, and the chunk of pixels that one stage holds."""

    in_channels: int
    out_channels: int
    depths: int  # taps
    chunk_planes: int
    chunk_rows: int
    stride: int = 1

    def __str__(self) -> str:
        chunk = f"{self.chunk_planes}x{self.chunk_rows}x{_CHUNK_COLUMNS}"
        name = f"{self.in_channels}x{self.out_channels}x{9 * self.depths} over {chunk}"
        return name + " strided" * (self.stride > 1)

    @property
    def consumers(self) -> int:
        return ceil_div(3 * self.depths, min(64 // self.in_channels, 3))

    @property
    def wgmma_columns(self) -> list[int]:
        return [taps * self.out_channels for taps in ((3,) if self.stride == 1 else (2, 1))]

    @property
    def input_box(self) -> tuple[int, ...]:
        """The input pixels of one chunk. At stride 2, even and odd columns load separately."""
        planes = (self.chunk_planes - 1) * self.stride + self.depths
        rows = (self.chunk_rows - 1) * self.stride + 3
        return self.in_channels, _CHUNK_COLUMNS * self.stride, rows, planes

    @property
    def gradient_box(self) -> tuple[int, ...]:
        return self.out_channels, _CHUNK_COLUMNS + 2, self.chunk_rows, self.chunk_planes

    @property
    def stage_bytes(self) -> int:
        return 2 * (math.prod(self.input_box) + math.prod(self.gradient_box))

    @property
    def stages(self) -> int:
        return SM90.shared_bytes // (self.stage_bytes + BARRIER_BYTES)


TILES = (
    HaloWgradTile(16, 16, 1, 1, 16),
    HaloWgradTile(16, 16, 3, 4, 8),
    HaloWgradTile(16, 32, 1, 1, 16),
    HaloWgradTile(16, 32, 3, 4, 8),
    HaloWgradTile(32, 32, 1, 1, 16),
    HaloWgradTile(32, 32, 3, 4, 8),
    HaloWgradTile(64, 32, 1, 1, 8),
    HaloWgradTile(64, 32, 1, 1, 16),
    HaloWgradTile(16, 32, 1, 1, 16, stride=2),
    HaloWgradTile(16, 32, 3, 2, 8, stride=2),
    HaloWgradTile(32, 32, 1, 1, 16, stride=2),
    HaloWgradTile(32, 32, 3, 2, 4, stride=2),
)


class _Chunks(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "in_tiles out_tiles depth_tiles chunks_across chunks_down chunks_deep"),
        *fields(c_int, "chunks splits out_depth in_channels out_channels filter_depth"),
        *fields(c_int, "pad_depth pad_height pad_width"),
        ("group_outputs", Divisor),
        *fields(c_int, "depth_stride last_tap_lead"),
    )


def unsupported(problem: WgradProblem, gpu: GpuSpec) -> str | None:
    if reason := unsupported_halo_wgrad(problem):
        return reason
    return None if tiles(problem) else "has no tile for these strides or groups"


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    return Cost("halo_wgrad", schedule(problem, gpu, tiles(problem)).cycles)


def schedule(
    problem: WgradProblem, gpu: GpuSpec, offered: Sequence[HaloWgradTile]
) -> SplitK[HaloWgradTile]:
    """The fastest tile and number of splits. Split-K divides the chunks."""
    volume = problem.as_volume()
    return min(
        SplitK(_cycles(volume, tile, splits, gpu), tile, splits)
        for tile in offered
        for splits in _split_counts(volume, tile, gpu)
    )


def tiles(problem: WgradProblem) -> list[HaloWgradTile]:
    volume = problem.as_volume()
    (out_channels, _, depth, *_), groups = volume.weight.shape, volume.params.groups
    depth_stride, *strides = volume.params.stride
    return [
        tile
        for tile in TILES
        if tile.depths <= depth
        and strides == [tile.stride] * 2
        and (depth_stride == tile.stride or (tile.chunk_planes == 1 and depth_stride == 1))
        and (groups == 1 or out_channels // groups % tile.out_channels == 0)
    ]


def launches(problem: WgradProblem, gpu: GpuSpec, tile: HaloWgradTile | None = None) -> LaunchPlan:
    _, tile, splits = schedule(problem, gpu, [tile] if tile else tiles(problem))
    volume = problem.as_volume()
    plan = LaunchPlan("hopper", volume.input, volume.gradient)
    input, gradient = (in_channel_vectors(plan, operand) for operand in plan.inputs)
    out_channels, in_channels, filter_depth = volume.weight.shape[:3]
    weight_tiles, chunks = volume.weight_tiles(*tile[:3]), _chunks(volume, tile)
    work = _Chunks(
        *map(Divisor.of, (*weight_tiles, *chunks[:3])),
        *(math.prod(chunks), splits, volume.gradient.shape[2]),
        *(in_channels, out_channels, filter_depth, *volume.params.before),
        Divisor.of(out_channels // volume.params.groups),
        *(volume.params.stride[0], ceil_div(volume.params.before[2] - 2, tile.stride)),
    )
    read = input.layout._replace(shape=(*input.layout.shape[:2], *volume.read_size))
    maps = (
        volume_map(read, tile.input_box, column_step=tile.stride).at,
        volume_map(gradient.layout, tile.gradient_box).at,
    )
    launch = CudaLaunch(
        tile_source(tile, volume.gradient.dtype),
        blocks=math.prod(weight_tiles) * splits,
        threads=128 * tile.consumers + 32,
        shared_bytes=tile.stages * (tile.stage_bytes + BARRIER_BYTES),
        arguments=WgradArguments(*maps, (work,)),
    )
    return finish_wgrad(plan, problem, f"halo_wgrad {tile}", splits, launch, input, gradient)


def tile_source(tile: HaloWgradTile, dtype: torch.dtype) -> Source:
    wgmma = "".join(wgmma_header(n, dtype, transposed=True) for n in tile.wgmma_columns)
    settings = {name.upper(): value for name, value in tile._asdict().items()}
    return source("halo_wgrad", wgmma, STAGES=tile.stages, **settings)


def _chunks(volume: WgradProblem, tile: HaloWgradTile) -> tuple[int, ...]:
    """How many chunks there are across, down, deep, and along the batch."""
    images, _, depth, height, _ = volume.gradient.shape
    across = ceil_div(volume.read_size[2], _CHUNK_COLUMNS * tile.stride)
    return across, ceil_div(height, tile.chunk_rows), ceil_div(depth, tile.chunk_planes), images


def _split_counts(volume: WgradProblem, tile: HaloWgradTile, gpu: GpuSpec) -> set[int]:
    blocks, chunks = math.prod(volume.weight_tiles(*tile[:3])), math.prod(_chunks(volume, tile))
    return split_counts(volume.weight, blocks, chunks, gpu)


def _cycles(volume: WgradProblem, tile: HaloWgradTile, splits: int, gpu: GpuSpec) -> float:
    """Each chunk takes as long as its slowest unit."""
    chunks, loop = _chunks(volume, tile), gpu.loops["halo_wgrad"]
    wgmmas = tile.consumers * tile.chunk_rows / 2 * volume.gradient.shape[2] / chunks[2]
    rows = math.prod(tile.input_box[1:]) + math.prod(tile.gradient_box[1:])
    multiplying = wgmmas * sum(map(wgmma_cycles, tile.wgmma_columns)) + loop.stall_row * rows
    chunk = max(multiplying, loop.tma_row * rows, tile.stage_bytes / loop.l2_bytes)
    storing = loop.epilogue + 9 * math.prod(tile[:3]) * loop.store
    waves = ceil_div(math.prod(volume.weight_tiles(*tile[:3])) * splits, gpu.sms)
    adding = splits * volume.weight.numel / loop.split_sums
    return waves * (ceil_div(math.prod(chunks), splits) * chunk + storing) + adding
