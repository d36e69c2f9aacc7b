"""Plans for a copy from any strides to a tensor that is dense, or has gaps."""

import itertools
import math
import operator
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
import triton.language as tl

from voxkern.permute.portable import copy_tiles
from voxkern.runtime.axes import Axis, axes_of, memory_order, merged, tile_side, vector_width, walk
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TILE_BYTES = 16 * 1024
_LONG_RUN_BYTES = 64  # DRAM's burst: scattered runs of this length are read at full speed
_SHUFFLE_COLUMNS = 512


@dataclass(frozen=True)
class CopyTile:
    columns: int
    rows: int
    transposed: bool  # the source is contiguous along the rows
    rows_first: bool  # the order of programs
    read: int  # elements in one access
    write: int
    index: tl.dtype
    offset: tl.dtype


def plan(source: TensorMeta, result: TensorMeta | None = None) -> LaunchPlan:
    """Plan to copy a non-empty tensor into `result`, which by default is contiguous."""
    plan = LaunchPlan("triton", source)
    result = result or TensorMeta.dense(source.shape, source.dtype, channels_last=False)
    launch = copy_launch(result, source)
    plan.add(launch, plan.output(result), *plan.inputs)
    tile = launch.arguments["TILE"].value
    plan.kernel = f"copy_tiles {tile.rows}x{tile.columns}" + " transposed" * tile.transposed
    return plan


def copy_launch(
    target: TensorMeta,
    source: TensorMeta,
    *,
    border: Sequence[tuple[int, int]] = (),
    flipped: Container[int] = (),
    round_to_tf32: bool = False,
) -> TritonLaunch:
    """The copy casts between floating types, and replicates edges into the last axes' `border`."""
    borders = [(0, 0)] * (len(target.shape) - len(border)) + list(border)
    flips = [dim in flipped for dim in range(len(borders))]
    source_axes = list(map(Axis, target.shape, source.strides, borders, flips))
    groups = _group_axes(target, source)
    if shuffles := not groups[1] and _is_shuffle(source, groups[0]):
        groups = (*_split_columns(target, groups[0]), groups[2])
    columns, rows, batch = (math.prod(target.shape[dim] for dim in group) for group in groups)
    written = [axes_of(target, group) for group in groups]
    read = [[source_axes[dim] for dim in group] for group in groups]

    transposed = bool(groups[1]) and memory_order(source, range(len(borders)))[:1] == groups[1][:1]
    read_width = vector_width(source, read[transposed], read[not transposed], read[2])
    write_width = vector_width(target, *written)
    widths = read_width, write_width
    tile_columns, tile_rows, warps = _tile_shape(columns, rows, target.dtype.itemsize, min(widths))
    if shuffles:
        elements, tile_columns = tile_columns * tile_rows, tile_side(columns, _SHUFFLE_COLUMNS)
        tile_rows = min(elements // tile_columns, next_power_of_two(rows))
    rows_first = rows < columns  # programs that run together then cover long runs on both sides
    index = index_type(columns + tile_columns, rows + tile_rows)
    offset = index_type(source.span, target.span)
    tile = CopyTile(tile_columns, tile_rows, transposed, rows_first, *widths, index, offset)
    arguments = {
        "columns": Multiple(columns, write_width if transposed else max(read_width, write_width)),
        "rows": Multiple(rows, read_width if transposed else 1),
        "target_axes": tuple(map(walk, written)),
        "source_axes": tuple(map(walk, read)),
    } | constants(TILE=tile, ROUND_TO_TF32=round_to_tf32)
    tensors = target, source
    if source.dtype == target.dtype and not round_to_tf32:  # one kernel for all types of a size
        bits = _BITS[source.dtype.itemsize]
        tensors = target._replace(dtype=bits), source._replace(dtype=bits)
    programs = batch * ceil_div(columns, tile_columns) * ceil_div(rows, tile_rows)
    return TritonLaunch(copy_tiles, programs, tensors, arguments, warps)


def _group_axes(target: TensorMeta, source: TensorMeta) -> tuple[list[int], list[int], list[int]]:
    """Columns, rows and batch, each innermost first. Both sides should get long runs."""
    dims = range(len(target.shape))
    inner_first = memory_order(target, dims)
    free = list(inner_first)
    columns: list[int] = []
    rows: list[int] = []

    def size(group: list[int]) -> int:
        return math.prod(target.shape[dim] for dim in group)

    def run(group: list[int]) -> int:
        """How many contiguous elements of the source these axes cover."""
        length = 1
        for dim in memory_order(source, group):
            length *= source.shape[dim] if source.strides[dim] == length else 1
        return length

    while free and size(columns) * target.dtype.itemsize < VECTOR_BYTES:
        columns.append(free.pop(0))
    if run(columns) * source.dtype.itemsize < _LONG_RUN_BYTES:
        rows = memory_order(source, free)[:1]
        free = [dim for dim in free if dim not in rows]

    while True:  # the shorter group takes the axis that continues it
        growth = [(columns, dim) for dim in inner_first[len(columns) :][:1] if dim in free]
        if rows:
            stride = source.strides[rows[-1]] * source.shape[rows[-1]]
            growth += [(rows, dim) for dim in free if source.strides[dim] == stride]
        # 64-bit division is slow, so a group stops short of needing it.
        growth = [(group, dim) for group, dim in growth if size([*group, dim]) < 2**30]
        if not growth:
            # As in a channels-last pixel shuffle, each group may block the other while both are
            # short. A small tile keeps too few loads in flight.
            while rows and free and size([*columns, *rows]) < 2048 and size(free[:1]) < 2**18:
                columns.append(free.pop(0))
            return columns, rows, free
        group, dim = min(growth, key=lambda choice: size(choice[0]))
        group.append(dim)
        free.remove(dim)


def _is_shuffle(source: TensorMeta, columns: list[int]) -> bool:
    """Whether, as in a pixel shuffle, each single element would take a division for every axis."""
    axes = merged(axes_of(source, columns))
    return len(axes) > 4 and axes[0].stride != 1


def _split_columns(target: TensorMeta, dims: list[int]) -> tuple[list[int], list[int]]:
    """The outer axes become rows, whose offsets all columns share."""
    sizes = itertools.accumulate((target.shape[dim] for dim in dims), operator.mul)
    count = 1 + sum(size < 2 * _SHUFFLE_COLUMNS for size in sizes)
    return dims[:count], dims[count:]


def _tile_shape(columns: int, rows: int, itemsize: int, vector: int) -> tuple[int, int, int]:
    """Columns, rows and warps. The shorter side gets whole cache lines, and the longer the rest."""
    elements, warps = (min(_TILE_BYTES // itemsize, 8192), 8) if vector > 1 else (4096, 4)
    shorter = tile_side(min(columns, rows), max(128 // itemsize, 64))
    longer = min(elements // shorter, next_power_of_two(max(columns, rows)))
    return (longer, shorter, warps) if rows < columns else (shorter, longer, warps)
