"""halo_conv.cu as a candidate: what it supports, what it costs, and with which tile."""

import functools
import math

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common import halo
from voxkern.conv.cuda.common.schedule import Schedule, Work, tile_schedules
from voxkern.conv.cuda.common.tile import CONSUMERS, PatchTile
from voxkern.conv.cuda.hopper.halo_launch import halo_launch
from voxkern.conv.cuda.hopper.launch import wgmma_cycles
from voxkern.conv.operands import MAX_GAP_BYTES, KernelOperands, gap_bytes
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec, MainLoop
from voxkern.runtime.tensor_meta import VECTOR_BYTES, ceil_div

# Few tiles mean few compiles. Each of these is the fastest on some range of channels and sizes.
_DENSE_TILES = (
    PatchTile(16, 1, 128),
    PatchTile(16, 4, 32),
    PatchTile(16, 4, 32, marching=True),
    PatchTile(16, 4, 64, marching=True),
    PatchTile(32, 1, 128),
    PatchTile(32, 4, 64),
    PatchTile(32, 4, 64, marching=True),
    PatchTile(48, 2, 64),
    PatchTile(48, 4, 32),
    PatchTile(64, 1, 128),
    PatchTile(64, 2, 64),
    PatchTile(64, 3, 64),
    PatchTile(80, 2, 32),
    PatchTile(80, 2, 64),
    PatchTile(96, 3, 64),
    PatchTile(128, 1, 128),
    PatchTile(128, 3, 32),
    PatchTile(128, 3, 128),
    PatchTile(160, 2, 64),
    PatchTile(192, 2, 128),
)
# Folded and pointwise filters are a small share of a model's time, and get fewer.
_OTHER_SIZES = (32, 4, 64), (96, 3, 64), (128, 1, 128), (128, 3, 128)
# Larger filters gain from a halo where they are thin. The im2col kernel suits the wide ones.
_LARGE_FILTER_SIZES = (16, 4, 32), (32, 4, 64), (64, 3, 64)
TILES = (
    *_DENSE_TILES,
    *(PatchTile(*sizes, side=side) for side in (2, 1) for sizes in _OTHER_SIZES),
    *(PatchTile(*sizes, side=side) for side in (5, 7) for sizes in _LARGE_FILTER_SIZES),
)


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    volume = problem.as_volume()
    if (reason := halo.unsupported(problem, TILES)) or not _needs_border(volume):
        return reason
    if "reflect" in volume.params.modes[1:]:
        return "reflects rows and columns only alike, by one pixel, under a 3x3 filter"
    if _bordered_bytes(volume) > _room_for_a_copy(volume):
        return "would write out more replicate padding than its scratch memory holds"
    if volume.params.upsample[1:] != (1, 1):
        return "upsamples rows and columns only where they are padded alike"
    return None


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    work = Work.of(problem)
    cycles = schedule(problem, gpu, None).cycles * halo.share_of_planes(problem)
    is_ragged = work.out_channels % 8 or work.pixel_bytes % VECTOR_BYTES
    regime = "ragged" if is_ragged else "1x1" * (work.filter_side == work.filter_depth == 1)
    return Cost("halo_conv", cycles, regime)


@functools.lru_cache(maxsize=1)  # `cost` and `launches` both ask
def schedule(problem: Problem, gpu: GpuSpec, tile: PatchTile | None) -> Schedule:
    """The fastest schedule with the given tile, or with any tile if that is None."""
    work, loop = Work.of(problem), gpu.loops["halo_conv"]
    return min(
        min(tile_schedules(work, each, gpu.sms, functools.partial(_pass_cycles, loop, work, each)))
        for each in ([tile] if tile else halo.fitting_tiles(problem, TILES))
    )


def _pass_cycles(loop: MainLoop, work: Work, tile: PatchTile, patches: int) -> float:
    """Each step of the main loop takes as long as its slowest unit."""
    steps = ceil_div(work.pixel_bytes, tile.pixel_bytes) * work.filter_depth // tile.stacked_planes
    wgmmas = CONSUMERS * patches * tile.plane_taps * tile.pixel_bytes // 32
    rows = tile.plane_taps * tile.columns + CONSUMERS * patches * tile.halo**2
    multiplying = wgmmas * wgmma_cycles(tile.columns) + loop.stall_row * rows
    tma, l2 = loop.tma_row * rows, rows * tile.pixel_bytes / loop.l2_bytes
    barriers = loop.barrier * tile.plane_taps / tile.stage_taps
    epilogue = loop.store * patches * tile.out_channels + loop.epilogue
    return steps * max(multiplying, tma, l2, barriers) + epilogue


def launches(problem: Problem, gpu: GpuSpec, tile: PatchTile | None = None) -> LaunchPlan:
    chosen = schedule(problem, gpu, tile)

    def launch_of(operands: KernelOperands) -> CudaLaunch:
        return halo_launch(operands.problem, operands.weight.layout, chosen, gpu.sms)

    return halo.plan(problem, chosen, kernel_operands, launch_of)


def kernel_operands(problem: Problem) -> KernelOperands:
    border = _needs_border(problem.as_volume())
    return KernelOperands("hopper", problem, pads_channels=True, needs_border=border)


def _needs_border(volume: Problem) -> bool:
    """Whether the padding of rows and columns must be written out in a copy of the input.

    The fix-up warps pad rows and columns alike, and only from an edge within a 3x3 halo.
    """
    padding, replicate = volume.params.padding[1:], volume.params.replicate[1:]
    side, modes = volume.weight.shape[3], volume.params.modes[1:]
    if "reflect" in modes and (side != 3 or "replicate" in modes or max(map(max, padding)) > 1):
        return True
    return any(replicate) and any(
        side > 3 or max(sides) >= (side if replicated else 1)
        for sides, replicated in zip(padding, replicate, strict=True)
    )


def _bordered_bytes(volume: Problem) -> int:
    images, channels, depth, *plane = volume.joined_shape
    sides = (n + sum(pads) for n, pads in zip(plane, volume.params.padding[1:], strict=True))
    shape = images, channels, depth, *sides
    return math.prod(shape) * volume.dtype.itemsize + gap_bytes(shape, volume.dtype)


def _room_for_a_copy(volume: Problem) -> int:
    """The scratch bytes allowed for a padded input. A channels-last output leaves it more."""
    elements = math.prod(volume.joined_shape) + volume.is_channels_last * volume.output().numel
    return elements * volume.dtype.itemsize + MAX_GAP_BYTES
