"""The next norm's statistics, from the partial statistics that a kernel's epilogue writes.

A partial is one channel's sum and sum of squares over the 64 or fewer pixels that a warp stored.
Sums of squares usually lose a small variance under a large mean. These do not: the numbers have 8
or 11 bits, so fp32 adds near ones almost exactly, and the partials are then added in fp64.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.conv.problem import Problem
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants

_ROWS, _COLUMNS = 64, 64  # of fp32 numbers that a program loads at once
_MAX_PARTS = 128
# Partial sums take the scratch memory of a copy of the output. If that copy is made, they get this.
_MAX_BYTES_BESIDE_A_COPY = 2**24


class Partials(NamedTuple):
    """How a kernel deals out tile columns, which are positions in an image through all its planes.

    A group of them writes `group_rows` rows for each image that it reaches into, from the row
    (group + image) * group_rows on. So each image has one run of rows.
    """

    tile_columns: int  # of one image
    full_group: int  # tile columns
    full_groups: int
    small_group: int  # the size of any further groups
    group_rows: int

    def layout(self, problem: Problem) -> TensorMeta:
        images, channels = problem.output().shape[:2]
        left = max(images * self.tile_columns - self.full_groups * self.full_group, 0)
        rows = (self.full_groups + ceil_div(left, self.small_group) + images - 1) * self.group_rows
        return TensorMeta.dense((rows, 2 * channels), torch.float32, channels_last=False)

    def suit(self, problem: Problem) -> bool:
        """Whether the epilogue should write them.

        For tiny images they are more bytes than the output. With a gain, wide tiles spill.
        """
        output = problem.output()
        plain = problem.activation == IDENTITY and not (problem.shuffle or problem.gain)
        is_wanted = plain and problem.grouping and problem.dtype.itemsize == 2
        size = self.layout(problem).nbytes
        fits = size <= output.nbytes and (
            problem.is_channels_last or size <= _MAX_BYTES_BESIDE_A_COPY
        )
        return bool(is_wanted and output.shape[1] % 8 == 0 and fits)


def stats_scale(dtype: torch.dtype) -> float:
    """Scaling keeps bf16 squares finite wherever the square of one ulp is finite."""
    return 2.0**-16 if dtype == torch.bfloat16 else 1.0


def add_statistics(
    plan: LaunchPlan,
    written: Buffer,
    partials: Partials,
    problem: Problem,
    rerun: tuple[Buffer, Buffer] | None = None,
) -> None:
    """Add launches that reduce the partials to a further output: see `Grouping.statistics`.

    `rerun` has the flag that says whether another kernel wrote the output again, and that output.
    """
    (images, channels, *size), (rows, columns) = problem.output().shape, written.layout.shape
    parts = min(ceil_div(rows, 2 * _ROWS * images), _MAX_PARTS)
    sums = TensorMeta.dense((images, parts, columns), torch.float64, channels_last=False)
    arguments = {
        "pixels": math.prod(size),
        "scale": stats_scale(problem.dtype),
        "tile_columns": (partials.tile_columns, partials.full_group, partials.small_group),
        "full_groups": partials.full_groups,
        "group_rows": partials.group_rows,
        "parts": parts,
        "columns": Multiple(columns, 16),
    } | constants(ROWS=_ROWS, COLUMNS=_COLUMNS)
    buffers = (summed := plan.scratch(sums)), written, *(rerun or (None, None))
    tensors = tuple(buffer and buffer.layout for buffer in buffers)
    programs = images * parts * ceil_div(columns, _COLUMNS)
    plan.add(TritonLaunch(sum_partials, programs, tensors, arguments, warps=8), *buffers)

    assert problem.grouping
    result = problem.grouping.statistics(problem.output().shape)
    groups, whole_batch = problem.grouping
    together = images if whole_batch else 1  # their parts then count as those of one image
    arguments = {
        "images": images // together,
        "parts": parts * together,
        "groups": groups,
        "members": channels // groups,
        "pixels": math.prod(size) * together,
        "scale": stats_scale(problem.dtype),
    } | constants(PARTS=_MAX_PARTS, MEMBERS=16)
    programs = images // together * groups
    launch = TritonLaunch(finish_statistics, programs, (result, sums), arguments, warps=4)
    plan.add(launch, plan.output(result), summed)


@triton.jit
def sum_partials(
    sums,  # image, part, column
    partials,
    failed,  # if this flag is set, the partials are stale, and `output` itself is read
    output,
    pixels,
    scale,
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
    if failed is not None and tl.load(failed) != 0:
        for start in range(part * ROWS, pixels, parts * ROWS):
            pixel = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
            source = output + (image * pixels + pixel) * (columns // 2) + column[None, :] // 2
            stored = tl.load(source, (pixel < pixels) & (column < columns)[None, :], 0.0)
            values = stored.to(tl.float32).to(tl.float64) * scale
            total += tl.where(column[None, :] % 2 == 0, values, values * values)
        end = first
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
