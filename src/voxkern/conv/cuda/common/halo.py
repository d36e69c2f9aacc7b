"""What the halo convolutions of every generation share: their layers, arguments and statistics."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_int
from typing import Any

from voxkern.conv.cuda.common.epilogue import Shuffle
from voxkern.conv.cuda.common.limits import unsupported_size, unsupported_type
from voxkern.conv.cuda.common.schedule import Schedule, Work
from voxkern.conv.cuda.common.tile import PATCH, PatchTile
from voxkern.conv.operands import MAX_GAP_BYTES, KernelOperands, gap_bytes
from voxkern.conv.problem import Problem
from voxkern.conv.statistics import add_statistics
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch import MAX_COUNT
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import VECTOR_BYTES, ceil_div


class _Schedule(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "channel_tiles segments patches_across patches_down"),
        *fields(c_int, "work_tiles tile_columns out_depth segment_planes full_groups"),
    )


class _ConvParams(ctypes.Structure):
    _fields_ = (
        *fields(c_int, "in_depth in_height in_width in_channels earlier_size filter_depth"),
        *fields(c_int, "pad_depth pad_height pad_width folded_depth replicate_depth"),
        ("group_outputs", Divisor),
    )


def unsupported(problem: Problem, tiles: Sequence[PatchTile]) -> str | None:
    params = problem.params
    _, in_channels, depth, *plane = problem.weight.as_volume().shape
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
    if params.upsample[-2:] != (1, 1) and (params.upsample[-2:] != (2, 2) or plane != [3, 3]):
        return "upsamples rows and columns only together, under a 3x3 filter"
    if problem.rms_norm and problem.residual:
        return "fuses an RMS norm or a residual, but not both"
    if not fitting_tiles(problem, tiles):
        return "has no tile for the channels of these groups, or of this cat, shuffle or norm"
    work = Work.of(problem)
    channel_tiles = ceil_div(work.out_channels, min(tile.out_channels for tile in tiles))
    if work.tile_columns * work.out_size[0] * work.phases * channel_tiles > MAX_COUNT:
        return "counts this layer's patches in 32 bits, and they are too many"
    return problem.unsupported_join


def fitting_tiles(problem: Problem, tiles: Sequence[PatchTile]) -> list[PatchTile]:
    work = Work.of(problem)
    min_channels = 0 if problem.rms_norm is None else work.out_channels
    first_bytes = problem.joins_channels * problem.earlier_size * problem.dtype.itemsize
    return [
        tile
        for tile in tiles
        if tile.side == work.filter_side
        and tile.out_channels >= min_channels
        and (not problem.shuffle or problem.shuffled_output().shape[1] % tile.out_channels == 0)
        and first_bytes % tile.pixel_bytes == 0
        and (work.filter_depth == 3 or not tile.marching)
        and (problem.params.groups == 1 or _divides_groups(tile, problem))
    ]


def _divides_groups(tile: PatchTile, problem: Problem) -> bool:
    """Zero weights would not shut out another group's channels: an infinite one gives NaN."""
    out_channels, in_channels = problem.weight.shape[:2]
    whole_blocks = in_channels * problem.dtype.itemsize % tile.pixel_bytes == 0
    return whole_blocks and out_channels // problem.params.groups % tile.out_channels == 0


def share_of_planes(problem: Problem) -> float:
    """Of those under the filter, that a kernel multiplies. It skips what is only zero padding."""
    work, pads = Work.of(problem), problem.params.as_volume().padding[0]
    skipped = sum(max(pad, 0) for pad in pads) / (work.filter_depth * work.out_size[0])
    return max(1 - skipped, 1 / 3)


def plan(
    problem: Problem,
    schedule: Schedule,
    operands_of: Callable[[Problem], KernelOperands],
    launch_of: Callable[[KernelOperands], CudaLaunch],
) -> LaunchPlan:
    """The copies, the kernel, and the sum of any partial statistics that it writes."""
    partials = schedule.partials(Work.of(problem))
    if not partials.suit(problem):
        problem = problem._replace(grouping=None)
    launch = launch_of(operands := operands_of(problem))
    name = f"{launch.name} {schedule.tile}" + " with rms_norm" * (problem.rms_norm is not None)
    if not problem.grouping:
        return operands.finish(name, launch, operands.scales, None)
    written = operands.scratch(partials.layout(problem))
    whole = operands.finish(name, launch, operands.scales, written)
    add_statistics(whole, written, partials, problem)
    return whole


def schedule_argument(volume: Problem, schedule: Schedule) -> ctypes.Structure:
    work = Work.of(volume)
    depth, height, width = work.out_size
    return _Schedule(
        channel_tiles=Divisor.of(ceil_div(work.out_channels, schedule.tile.out_channels)),
        segments=Divisor.of(ceil_div(depth, schedule.segment_planes)),
        patches_across=Divisor.of(ceil_div(width, PATCH)),
        patches_down=Divisor.of(ceil_div(height, PATCH)),
        work_tiles=schedule.work_tiles,
        tile_columns=work.tile_columns,
        out_depth=depth,
        segment_planes=schedule.segment_planes,
        full_groups=schedule.full_groups,
    )


def params_argument(volume: Problem) -> ctypes.Structure:
    work, params = Work.of(volume), volume.params
    return _ConvParams(
        *volume.joined_shape[2:],
        volume.weight.shape[1],
        volume.earlier_size,
        work.filter_depth,
        *params.before,
        folded_depth=params.upsample[0] - 1,
        replicate_depth=params.replicate[0],
        group_outputs=Divisor.of(work.out_channels // params.groups),
    )


def epilogue_fields(volume: Problem, prefetches: bool = False) -> tuple[Any, ...]:
    """Those after the addresses."""
    planes, rows, columns = volume.shuffle or (1, 1, 1)
    channels = volume.shuffled_output().shape[1]
    row_stride = rows * Work.of(volume).out_size[2] * columns * channels
    shuffle = Shuffle(*map(Divisor.of, (channels, columns, rows)), planes, row_stride)
    scalars = volume.activation.slope, *(volume.rms_norm or (0.0, 0.0)), prefetches
    return *volume.output().shape[1:], *scalars, shuffle
