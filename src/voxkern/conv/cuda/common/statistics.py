"""The next norm's statistics, from the partial statistics that the halo kernel's epilogue writes.

A partial is one channel's sum and sum of squares over the 64 or fewer pixels that a warp stored.
Sums of squares usually lose a small variance under a large mean. These do not: the numbers have 8
or 11 bits, so fp32 adds near ones almost exactly, and the partials are then added in fp64.

Rows of partials come in this order: group of tile columns plus image, plane, phase, warp. So each
image has one run of rows, also where a group reaches into two.
"""

import math

import torch
import triton
import triton.language as tl

from voxkern.conv.cuda.common.schedule import Schedule, Work
from voxkern.conv.cuda.common.tile import CONSUMERS
from voxkern.conv.problem import Problem
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants

_WARPS = CONSUMERS * 4
_ROWS, _COLUMNS = 64, 64  # of fp32 numbers that a program loads at once
_MAX_PARTS = 128


def stats_scale(dtype: torch.dtype) -> float:
    """Scaling keeps bf16 squares finite wherever the square of one ulp is finite."""
    return 2.0**-16 if dtype == torch.bfloat16 else 1.0


def can_fuse(problem: Problem, schedule: Schedule) -> bool:
    """Whether the epilogue should write partial statistics.

    For tiny images they are more bytes than a separate pass reads. With a gain, wide tiles spill.
    """
    output = problem.output()
    plain = problem.activation == IDENTITY and not (problem.shuffle or problem.gain)
    fewer_bytes = 2 * partials_layout(problem, schedule).numel <= output.numel
    return plain and output.shape[1] % 8 == 0 and problem.dtype.itemsize == 2 and fewer_bytes


def partials_layout(problem: Problem, schedule: Schedule) -> TensorMeta:
    work, size = Work.of(problem), CONSUMERS * schedule.tile.patches
    small_groups = ceil_div(max(work.tile_columns - schedule.full_groups * size, 0), CONSUMERS)
    rows = (schedule.full_groups + small_groups + work.images - 1) * _group_rows(work)
    return TensorMeta.dense((rows, 2 * work.out_channels), torch.float32, channels_last=False)


def _group_rows(work: Work) -> int:
    return work.out_size[0] * work.phases * _WARPS


def add_statistics(
    plan: LaunchPlan, partials: Buffer, problem: Problem, schedule: Schedule
) -> None:
    """Add launches that reduce the partials to a further output: see `Grouping.statistics`."""
    work, shape, (rows, columns) = Work.of(problem), problem.output().shape, partials.layout.shape
    parts = min(ceil_div(rows, 2 * _ROWS * work.images), _MAX_PARTS)
    sums = TensorMeta.dense((work.images, parts, columns), torch.float64, channels_last=False)
    full_group = CONSUMERS * schedule.tile.patches
    arguments = {
        "tile_columns": (work.tile_columns // work.images, full_group, CONSUMERS),
        "full_groups": schedule.full_groups,
        "group_rows": _group_rows(work),
        "parts": parts,
        "columns": Multiple(columns, 16),
    } | constants(ROWS=_ROWS, COLUMNS=_COLUMNS)
    programs = work.images * parts * ceil_div(columns, _COLUMNS)
    launch = TritonLaunch(sum_partials, programs, (sums, partials.layout), arguments, warps=8)
    plan.add(launch, partial := plan.scratch(sums), partials)

    assert problem.grouping
    result, (groups, whole_batch) = problem.grouping.statistics(shape), problem.grouping
    together = work.images if whole_batch else 1  # their parts then count as those of one image
    arguments = {
        "images": work.images // together,
        "parts": parts * together,
        "groups": groups,
        "members": shape[1] // groups,
        "pixels": math.prod(shape[2:]) * together,
        "scale": stats_scale(problem.dtype),
    } | constants(PARTS=_MAX_PARTS, MEMBERS=16)
    programs = work.images // together * groups
    launch = TritonLaunch(finish_statistics, programs, (result, sums), arguments, warps=4)
    plan.add(launch, plan.output(result), partial)


@triton.jit
def sum_partials(
    sums,  # image, part, column
    partials,
    tile_columns,  # of an image, of a full group and of a small one
    full_groups,
    group_rows,
    parts,
    columns,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program, column_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(columns, COLUMNS)
    column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    part, image = program // column_tiles % parts, program // column_tiles // parts
    first = (_group(image * tile_columns[0], tile_columns, full_groups) + image) * group_rows
    last_column = (image + 1) * tile_columns[0] - 1
    end = (_group(last_column, tile_columns, full_groups) + image + 1) * group_rows
    total = tl.zeros((ROWS, COLUMNS), tl.float64)
    for start in range(first + part * ROWS, end, parts * ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (row < end) & (column < columns)[None, :]
        total += tl.load(partials + row * columns + column[None, :], inside, 0.0).to(tl.float64)
    tl.store(sums + (image * parts + part) * columns + column, tl.sum(total, 0), column < columns)


@triton.jit
def _group(tile_column, tile_columns, full_groups):
    """The group that holds a tile column, as `Schedule::group` in schedule.cuh finds it."""
    full = tl.minimum(tile_column // tile_columns[1], full_groups)
    return tl.where(
        full < full_groups, full, full + (tile_column - full * tile_columns[1]) // tile_columns[2]
    )


@triton.jit
def finish_statistics(
    statistics,
    sums,
    images,
    parts,
    groups,
    members,  # the channels of a group
    pixels,
    scale,
    PARTS: tl.constexpr,
    MEMBERS: tl.constexpr,
):
    program, channels = tl.program_id(0).to(tl.int64), tl.cast(groups, tl.int64) * members
    part, lane = tl.arange(0, PARTS)[:, None], tl.arange(0, MEMBERS)
    sums += 2 * ((program // groups * parts + part) * channels + program % groups * members)
    plain, squares = tl.zeros((PARTS, MEMBERS), tl.float64), tl.zeros((PARTS, MEMBERS), tl.float64)
    for first in range(0, members, MEMBERS):
        member = first + lane[None, :]
        for skipped in range(0, parts, PARTS):
            inside = (skipped + part < parts) & (member < members)
            source = sums + 2 * (skipped * channels + member)
            plain += tl.load(source, inside, 0.0)
            squares += tl.load(source + 1, inside, 0.0)
    count, unit = tl.cast(pixels, tl.float64) * members, tl.cast(scale, tl.float64)
    mean = tl.sum(plain) / count / unit
    variance = tl.sum(squares) / count / (unit * unit) - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)  # `maximum` would drop a NaN
    rounded = mean.to(tl.float32)
    remainder = mean - rounded.to(tl.float64)
    for first in range(0, members, MEMBERS):
        at, exists = statistics + program * members + first + lane, first + lane < members
        tl.store(at, rounded, exists)
        tl.store(at + images * channels, variance.to(tl.float32), exists)
        tl.store(at + 2 * images * channels, remainder.to(tl.float32), exists)
