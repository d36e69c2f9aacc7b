"""mma_conv.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxkern.conv.cost import Cost, overlapped
from voxkern.conv.cuda.ampere.limits import LDMATRIX_CYCLES, MMA_FLOPS, SHARED_BYTES
from voxkern.conv.cuda.common import halo
from voxkern.conv.cuda.common.epilogue import Addresses, epilogue_settings, is_ragged, lane_run
from voxkern.conv.cuda.common.geometry import Volume, unsupported_strides, volume_argument
from voxkern.conv.cuda.common.schedule import Schedule, Work, tile_schedules
from voxkern.conv.cuda.common.tile import CONSUMERS, PatchTile
from voxkern.conv.operands import KernelOperands
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta, ceil_div

_WARPS = CONSUMERS * 4
_PIXEL_BYTES = 32
_MAX_STAGES = 4
_FLAG_BYTES = 16  # after the stages: whether folded filters were scaled

# Output channels and patches, for each side of the filter. Wider tiles would not fit two stages.
_SIZES = {
    3: ((16, 4), (32, 1), (32, 4), (48, 4), (64, 1), (64, 4), (80, 3), (96, 3), (128, 2)),
    2: ((32, 4), (64, 1), (96, 3), (128, 2)),
    1: ((32, 4), (64, 1), (96, 3), (128, 2)),
    5: ((16, 4), (32, 2)),
    7: ((16, 2),),
}
TILES = (
    *(PatchTile(*size, _PIXEL_BYTES, marching=True) for size in ((16, 4), (32, 3))),
    *(PatchTile(*size, _PIXEL_BYTES, side=side) for side in _SIZES for size in _SIZES[side]),
)


class _Operands(ctypes.Structure):
    _fields_ = (
        ("input", Volume),
        ("earlier", Volume),
        ("weight", ctypes.c_void_p),
        ("tap_step", ctypes.c_int),
    )


@dataclass(frozen=True)
class _Arguments:
    input: TensorMeta
    earlier: TensorMeta | None
    tap_step: int
    epilogue: tuple[Any, ...]
    rest: tuple[ctypes.Structure, ...]

    def __call__(self, *addresses: Any) -> tuple[Any, ...]:
        at = Addresses(*addresses)
        input = volume_argument(self.input, at.input)
        earlier = volume_argument(self.earlier, at.earlier) if self.earlier else input
        operands = _Operands(input, earlier, at.weight, self.tap_step)
        return operands, at.epilogue(*self.epilogue), *self.rest


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    if problem.params.reflect and problem.params.phases > 1:
        return "does not reflect an upsampled input"
    read = [volume for volume in (problem.input, problem.earlier, problem.weight) if volume]
    return halo.unsupported(problem, _tiles(problem)) or unsupported_strides(read)


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    return Cost("mma_conv", schedule(problem, gpu, None).cycles * halo.share_of_planes(problem))


@functools.lru_cache(maxsize=1)  # `cost` and `launches` both ask
def schedule(problem: Problem, gpu: GpuSpec, tile: PatchTile | None) -> Schedule:
    """The fastest schedule with the given tile, or with any tile if that is None."""
    work = Work.of(problem)
    return min(
        min(tile_schedules(work, each, gpu.sms, functools.partial(_pass_cycles, gpu, work, each)))
        for each in ([tile] if tile else halo.fitting_tiles(problem, _tiles(problem)))
    )


def shrunk(tile: PatchTile, problem: Problem) -> PatchTile:
    """Rounding to TF32 takes registers from the accumulators, and storing channels singly more."""
    if is_ragged(problem):
        tile = tile._replace(out_channels=min(tile.out_channels, 64))
    elif problem.dtype.itemsize == 2:
        return tile
    return tile._replace(patches=min(tile.patches, 192 // tile.out_channels))


def _tiles(problem: Problem) -> list[PatchTile]:
    return [shrunk(tile, problem) for tile in TILES]


def _pass_cycles(gpu: GpuSpec, work: Work, tile: PatchTile, patches: int) -> float:
    """Tensor cores and shared memory overlap in part, as one warp's instructions feed both."""
    loop, warp_taps = gpu.loops["mma_conv"], _WARPS * tile.plane_taps
    steps = ceil_div(work.pixel_bytes, _PIXEL_BYTES) * work.filter_depth // tile.stacked_planes
    multiplying = warp_taps * patches * tile.columns / 8 * MMA_FLOPS / gpu.mma_flops
    reading = warp_taps * (patches + tile.columns / 16) * LDMATRIX_CYCLES
    copying = loop.copied_row * CONSUMERS * patches * tile.halo**2
    copying += loop.copied_weight_row * tile.plane_taps * tile.columns
    step = overlapped(multiplying, reading + copying)
    return steps * step + loop.store * patches * tile.out_channels + loop.epilogue


def launches(problem: Problem, gpu: GpuSpec, tile: PatchTile | None = None) -> LaunchPlan:
    chosen = schedule(problem, gpu, tile)

    def launch_of(operands: KernelOperands) -> CudaLaunch:
        volume, tile = operands.problem, chosen.tile
        tap_step = ceil_div(Work.of(volume).pixel_bytes, VECTOR_BYTES) * VECTOR_BYTES
        rest = halo.schedule_argument(volume, chosen), halo.params_argument(volume)
        epilogue = halo.epilogue_fields(volume)
        arguments = _Arguments(volume.input, volume.earlier, tap_step, epilogue, rest)
        code, size = tile_source(tile, volume, gpu), _stages(tile) * _stage_bytes(tile)
        blocks = min(chosen.work_tiles, gpu.sms)
        return CudaLaunch(code, blocks, 32 * _WARPS, size + _FLAG_BYTES, arguments)

    operands_of = functools.partial(KernelOperands, "ampere", pads_channels=True)
    return halo.plan(problem, chosen, operands_of, launch_of)


def tile_source(tile: PatchTile, problem: Problem, gpu: GpuSpec) -> Source:
    depth, rows, columns = problem.params.as_volume().modes
    run = lane_run(problem)
    return Source.of(
        Path(__file__).with_suffix(".cu"),
        gpu,
        **epilogue_settings(problem)
        | tile.settings
        | {"LANE_RUN": 2 if tile.out_channels % (4 * run) else run},
        STAGES=_stages(tile),
        RAGGED_INPUT=problem.weight.shape[1] * problem.dtype.itemsize % VECTOR_BYTES > 0,
        JOINS_CHANNELS=problem.joins_channels,
        REFLECTS_DEPTH=depth == "reflect",
        REFLECTS_ROWS=rows == "reflect",
        REFLECTS_COLUMNS=columns == "reflect",
        REPLICATES_ROWS=rows != "constant",
        REPLICATES_COLUMNS=columns != "constant",
    )


def _stage_bytes(tile: PatchTile) -> int:
    return CONSUMERS * tile.patches * tile.halo_stride + tile.plane_taps * tile.tap_bytes


def _stages(tile: PatchTile) -> int:
    return min((SHARED_BYTES - _FLAG_BYTES) // _stage_bytes(tile), _MAX_STAGES)
