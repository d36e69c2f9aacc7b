"""halo_conv.cu as a candidate: what it supports, what it costs, and with which tile."""

import functools
import math
from collections.abc import Sequence

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common.limits import unsupported_size, unsupported_type
from voxkern.conv.cuda.common.schedule import Schedule, Work, tile_schedules
from voxkern.conv.cuda.common.tile import CONSUMERS, WgmmaTile
from voxkern.conv.cuda.hopper.halo_launch import halo_launch
from voxkern.conv.cuda.hopper.launch import wgmma_cycles
from voxkern.conv.operands import MAX_GAP_BYTES, KernelOperands, gap_bytes
from voxkern.conv.problem import Problem
from voxkern.conv.statistics import add_statistics
from voxkern.runtime.launch import MAX_COUNT
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec, MainLoop
from voxkern.runtime.tensor_meta import VECTOR_BYTES, ceil_div

# Few tiles mean few compiles. Each of these is the fastest on some range of channels and sizes.
_DENSE_TILES = (
    WgmmaTile(16, 1, 128),
    WgmmaTile(16, 4, 32),
    WgmmaTile(16, 4, 32, marching=True),
    WgmmaTile(16, 4, 64, marching=True),
    WgmmaTile(32, 1, 128),
    WgmmaTile(32, 4, 64),
    WgmmaTile(32, 4, 64, marching=True),
    WgmmaTile(48, 2, 64),
    WgmmaTile(48, 4, 32),
    WgmmaTile(64, 1, 128),
    WgmmaTile(64, 2, 64),
    WgmmaTile(64, 3, 64),
    WgmmaTile(80, 2, 32),
    WgmmaTile(80, 2, 64),
    WgmmaTile(96, 3, 64),
    WgmmaTile(128, 1, 128),
    WgmmaTile(128, 3, 32),
    WgmmaTile(128, 3, 128),
    WgmmaTile(160, 2, 64),
    WgmmaTile(192, 2, 128),
)
# Folded and pointwise filters are a small share of a model's time, and get fewer.
_OTHER_SIZES = (32, 4, 64), (96, 3, 64), (128, 1, 128), (128, 3, 128)
# Larger filters gain from a halo where they are thin. The im2col kernel suits the wide ones.
_LARGE_FILTER_SIZES = (16, 4, 32), (32, 4, 64), (64, 3, 64)
TILES = (
    *_DENSE_TILES,
    *(WgmmaTile(*sizes, side=side) for side in (2, 1) for sizes in _OTHER_SIZES),
    *(WgmmaTile(*sizes, side=side) for side in (5, 7) for sizes in _LARGE_FILTER_SIZES),
)


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    params, volume = problem.params, problem.as_volume()
    _, in_channels, depth, *plane = volume.weight.shape
    vector = VECTOR_BYTES // problem.dtype.itemsize
    if reason := unsupported_size(problem) or unsupported_type(problem):
        return reason
    if plane not in ([1, 1], [3, 3], [5, 5], [7, 7]) or (depth > 3 and params.phases > 1):
        return f"takes no {'x'.join(map(str, problem.weight.shape[2:]))} filter"
    if max(*params.stride, *params.in_dilation, *params.dilation) > 1:
        return "takes only stride 1 and dilation 1"
    gaps = gap_bytes(problem.joined_shape, problem.dtype)
    if in_channels % vector and (params.phases > 1 or gaps > MAX_GAP_BYTES):
        return f"takes this layer only with input channels in multiples of {vector}"
    if "reflect" in volume.params.modes[1:] and _needs_border(volume):
        return "reflects rows and columns only alike, by one pixel, under a 3x3 filter"
    if _needs_border(volume) and _bordered_bytes(volume) > _room_for_a_copy(volume):
        return "would write out more replicate padding than its scratch memory holds"
    if params.upsample[-2:] != (1, 1) and (
        params.upsample[-2:] != (2, 2) or plane != [3, 3] or _needs_border(volume)
    ):
        return "upsamples rows and columns only together, under a 3x3 filter padded alike"
    if problem.rms_norm and problem.residual:
        return "fuses an RMS norm or a residual, but not both"
    if not tiles(problem):
        return "has no tile for the channels of these groups, or of this cat, shuffle or norm"
    if _max_work_tiles(Work.of(problem)) > MAX_COUNT:
        return "counts this layer's patches in 32 bits, and they are too many"
    return problem.unsupported_join


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    """The kernel skips input planes that are only zero padding."""
    work, pads = Work.of(problem), problem.params.as_volume().padding[0]
    skipped = sum(max(pad, 0) for pad in pads) / (work.filter_depth * work.out_size[0])
    cycles = schedule(problem, gpu, None).cycles * max(1 - skipped, 1 / 3)
    is_ragged = work.out_channels % 8 or work.pixel_bytes % VECTOR_BYTES
    regime = "ragged" if is_ragged else "1x1" * (work.filter_side == work.filter_depth == 1)
    return Cost("halo_conv", cycles, regime)


@functools.lru_cache(maxsize=1)  # `cost` and `launches` both ask
def schedule(problem: Problem, gpu: GpuSpec, tile: WgmmaTile | None) -> Schedule:
    """The fastest schedule with the given tile, or with any tile if that is None."""
    work, loop = Work.of(problem), gpu.loops["halo_conv"]
    return min(
        min(tile_schedules(work, each, gpu.sms, functools.partial(_pass_cycles, loop, work, each)))
        for each in ([tile] if tile else tiles(problem))
    )


def _pass_cycles(loop: MainLoop, work: Work, tile: WgmmaTile, patches: int) -> float:
    """Each step of the main loop takes as long as its slowest unit."""
    steps = ceil_div(work.pixel_bytes, tile.pixel_bytes) * work.filter_depth // tile.stacked_planes
    wgmmas = CONSUMERS * patches * tile.plane_taps * tile.pixel_bytes // 32
    rows = tile.plane_taps * tile.columns + CONSUMERS * patches * tile.halo**2
    multiplying = wgmmas * wgmma_cycles(tile.columns) + loop.stall_row * rows
    tma, l2 = loop.tma_row * rows, rows * tile.pixel_bytes / loop.l2_bytes
    barriers = loop.barrier * tile.plane_taps / tile.stage_taps
    epilogue = loop.store * patches * tile.out_channels + loop.epilogue
    return steps * max(multiplying, tma, l2, barriers) + epilogue


def launches(problem: Problem, gpu: GpuSpec, tile: WgmmaTile | None = None) -> LaunchPlan:
    chosen = schedule(problem, gpu, tile)
    partials = chosen.partials(Work.of(problem))
    if not partials.suit(problem):
        problem = problem._replace(grouping=None)
    operands = kernel_operands(problem)
    launch = halo_launch(operands.problem, operands.weight.layout, chosen, gpu.sms)
    name = f"halo_conv {chosen.tile}" + " with rms_norm" * (problem.rms_norm is not None)
    if not problem.grouping:
        return operands.finish(name, launch, operands.scales, None)
    written = operands.scratch(partials.layout(problem))
    plan = operands.finish(name, launch, operands.scales, written)
    add_statistics(plan, written, partials, problem)
    return plan


def kernel_operands(problem: Problem) -> KernelOperands:
    border = _needs_border(problem.as_volume())
    return KernelOperands("hopper", problem, pads_channels=True, needs_border=border)


def tiles(problem: Problem, among: Sequence[WgmmaTile] = TILES) -> list[WgmmaTile]:
    work = Work.of(problem)
    min_channels = 0 if problem.rms_norm is None else work.out_channels
    first_bytes = problem.joins_channels * problem.earlier_size * problem.dtype.itemsize
    return [
        tile
        for tile in among
        if tile.side == work.filter_side
        and tile.out_channels >= min_channels
        and (not problem.shuffle or problem.shuffled_output().shape[1] % tile.out_channels == 0)
        and first_bytes % tile.pixel_bytes == 0
        and (work.filter_depth == 3 or not tile.marching)
        and (problem.params.groups == 1 or _divides_groups(tile, problem))
    ]


def _max_work_tiles(work: Work) -> int:
    """An upper bound on the work tiles of any schedule."""
    channel_tiles = ceil_div(work.out_channels, min(tile.out_channels for tile in TILES))
    return work.tile_columns * work.out_size[0] * work.phases * channel_tiles


def _divides_groups(tile: WgmmaTile, problem: Problem) -> bool:
    """Zero weights would not shut out another group's channels: an infinite one gives NaN."""
    out_channels, in_channels = problem.weight.shape[:2]
    whole_blocks = in_channels * problem.dtype.itemsize % tile.pixel_bytes == 0
    return whole_blocks and out_channels // problem.params.groups % tile.out_channels == 0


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
