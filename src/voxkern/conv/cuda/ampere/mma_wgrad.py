"""mma_wgrad.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from functools import partial
from pathlib import Path
from typing import NamedTuple

from voxkern.conv.cost import Cost, overlapped
from voxkern.conv.cuda.ampere.limits import LDMATRIX_CYCLES, MMA_FLOPS, SHARED_BYTES
from voxkern.conv.cuda.common.boxes import BARRIER_BYTES, WgradArguments, box_settings
from voxkern.conv.cuda.common.geometry import WARP, unsupported_strides, volume_argument
from voxkern.conv.cuda.common.limits import unsupported_halo_wgrad
from voxkern.conv.operands import in_channel_vectors
from voxkern.conv.problem import WgradProblem
from voxkern.conv.split_k import SplitK, finish_wgrad, max_splits, split_counts
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_CHUNK_COLUMNS = 16
_LOADER_WARPS = 4


class MmaWgradTile(NamedTuple):
    """A block's part of the weight, and the rows of the chunk that one stage holds."""

    in_channels: int
    out_channels: int
    depths: int  # taps
    bands: int
    band_rows: int

    def __str__(self) -> str:
        weights = f"{self.in_channels}x{self.out_channels}x{9 * self.depths}"
        return f"{weights} over {self.rows}x{_CHUNK_COLUMNS}"

    @property
    def rows(self) -> int:
        return self.bands * self.band_rows

    @property
    def consumer_warps(self) -> int:
        return self.in_channels // 16 * self.out_channels // 16 * self.depths * self.bands

    @property
    def stage_bytes(self) -> int:
        input = (self.rows + 2) * (_CHUNK_COLUMNS + 2) * self.in_channels
        return 2 * (input + self.depths * self.rows * _CHUNK_COLUMNS * self.out_channels)

    @property
    def stages(self) -> int:
        return SHARED_BYTES // (self.stage_bytes + BARRIER_BYTES)


# Each has eight or twelve consumer warps, as an SM has four tensor cores.
TILES = (
    MmaWgradTile(16, 16, 1, 8, 4),
    MmaWgradTile(16, 16, 3, 4, 4),
    MmaWgradTile(16, 32, 3, 2, 4),
    MmaWgradTile(32, 16, 3, 2, 8),
    MmaWgradTile(32, 32, 1, 2, 8),
    MmaWgradTile(32, 32, 3, 1, 8),
    MmaWgradTile(64, 32, 1, 1, 8),
)


class _ChunkWork(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "in_tiles out_tiles depth_tiles chunks_across chunks_down chunks_deep"),
        *fields(c_int, "chunks splits turns longer_blocks in_channels out_channels filter_depth"),
        *fields(c_int, "pad_depth pad_height pad_width"),
        ("group_outputs", Divisor),
    )


def unsupported(problem: WgradProblem, gpu: GpuSpec) -> str | None:
    if reason := unsupported_halo_wgrad(problem) or unsupported_strides(problem[:2]):
        return reason
    if max(problem.params.stride) > 1 or not tiles(problem):
        return "has no tile for these strides or groups"
    return None


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    return Cost("mma_wgrad", schedule(problem, gpu, tiles(problem)).cycles)


def tiles(problem: WgradProblem) -> list[MmaWgradTile]:
    (out_channels, _, depth, *_), groups = problem.weight.as_volume().shape, problem.params.groups
    return [
        tile
        for tile in TILES
        if tile.depths <= depth
        and tile.bands <= max_splits(problem.weight)
        and (groups == 1 or out_channels // groups % tile.out_channels == 0)
    ]


def schedule(
    problem: WgradProblem, gpu: GpuSpec, offered: Sequence[MmaWgradTile]
) -> SplitK[MmaWgradTile]:
    """The fastest tile and number of splits. Split-K divides the chunks."""
    volume, found = problem.as_volume(), []
    for tile in offered:
        blocks, chunks = math.prod(volume.weight_tiles(*tile[:3])), math.prod(_chunks(volume, tile))
        most = min(chunks, max_splits(volume.weight) // tile.bands)
        for splits in split_counts(volume.weight, blocks, most, gpu):
            own = ceil_div(chunks, splits) * _chunk_cycles(tile, gpu) + _store_cycles(tile, gpu)
            adding = splits * tile.bands * volume.weight.numel / gpu.loops["mma_wgrad"].split_sums
            found.append(SplitK(ceil_div(blocks * splits, gpu.sms) * own + adding, tile, splits))
    return min(found)


def launches(problem: WgradProblem, gpu: GpuSpec, tile: MmaWgradTile | None = None) -> LaunchPlan:
    _, tile, splits = schedule(problem, gpu, [tile] if tile else tiles(problem))
    volume = problem.as_volume()
    plan = LaunchPlan("ampere", volume.input, volume.gradient)
    input, gradient = (in_channel_vectors(plan, operand) for operand in plan.inputs)
    out_channels, in_channels, filter_depth = volume.weight.shape[:3]
    weight_tiles, chunks = volume.weight_tiles(*tile[:3]), _chunks(volume, tile)
    turns, longer_splits = divmod(math.prod(chunks), splits)
    work = _ChunkWork(
        *map(Divisor.of, (*weight_tiles, *chunks[:3])),
        *(math.prod(chunks), splits, turns, longer_splits * math.prod(weight_tiles)),
        *(in_channels, out_channels, filter_depth),
        *volume.params.before,
        Divisor.of(out_channels // volume.params.groups),
    )
    read = input.layout._replace(shape=(*input.layout.shape[:2], *volume.read_size))
    sources = partial(volume_argument, read), partial(volume_argument, gradient.layout)
    launch = CudaLaunch(
        tile_source(tile, volume, gpu),
        blocks=math.prod(weight_tiles) * splits,
        threads=(tile.consumer_warps + _LOADER_WARPS) * WARP,
        shared_bytes=tile.stages * (tile.stage_bytes + BARRIER_BYTES),
        arguments=WgradArguments(*sources, (work,)),
    )
    name = f"mma_wgrad {tile}"
    return finish_wgrad(plan, problem, name, splits * tile.bands, launch, input, gradient)


def tile_source(tile: MmaWgradTile, problem: WgradProblem, gpu: GpuSpec) -> Source:
    settings = {name.upper(): value for name, value in tile._asdict().items()}
    settings |= box_settings(problem[:2], gpu)
    path = Path(__file__).with_suffix(".cu")
    return Source.of(path, gpu, Element=problem.dtype, STAGES=tile.stages, **settings)


def _chunks(volume: WgradProblem, tile: MmaWgradTile) -> tuple[int, ...]:
    """How many chunks there are across, down, deep, and along the batch."""
    images, _, _, height, width = volume.gradient.shape
    return ceil_div(width, _CHUNK_COLUMNS), ceil_div(height, tile.rows), volume.read_size[0], images


def _chunk_cycles(tile: MmaWgradTile, gpu: GpuSpec) -> float:
    multiplying = tile.consumer_warps * tile.band_rows * 18 * MMA_FLOPS / gpu.mma_flops
    reading = tile.consumer_warps * (4 * tile.band_rows + 6) * LDMATRIX_CYCLES
    loading = tile.stage_bytes / 32 * gpu.loops["mma_wgrad"].copied_row
    return overlapped(multiplying, reading + loading)


def _store_cycles(tile: MmaWgradTile, gpu: GpuSpec) -> float:
    loop = gpu.loops["mma_wgrad"]
    return loop.epilogue + tile.consumer_warps * 9 * 16 * 16 * loop.store
