"""Tiles and passes for a reduction and its gradient."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from voxkern.reduce import portable
from voxkern.reduce.problem import Problem
from voxkern.runtime.axes import (
    Axis,
    axes_of,
    extent,
    memory_order,
    merged,
    tile_side,
    vector_width,
    walk,
)
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout, ceil_div, next_power_of_two
from voxkern.runtime.pipeline import Buffer, Pipeline
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_MOST_STEPS = 16  # longer sums in one lane would lose accuracy, and level the GPU's load less well


@dataclass(frozen=True)
class Tile:
    kept: int
    reduced: int
    axis: int  # the reduced one. A warp spreads along the last, where memory is contiguous.
    loops: bool
    split: bool  # into several pieces
    read: int  # elements in one access
    write: int
    index: tl.dtype
    offset: tl.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return (self.kept, self.reduced) if self.axis else (self.reduced, self.kept)


class _Source(NamedTuple):
    """What a pass reads: the input, or the pieces that the pass before it left."""

    layout: Layout
    kept: list[Axis]
    reduced: list[Axis]


class _Pass(NamedTuple):
    source: _Source
    tile: Tile
    warps: int
    piece_length: int

    @property
    def pieces(self) -> int:
        return ceil_div(extent(self.source.reduced), self.piece_length)

    def launch(
        self,
        kernel: Any,
        outputs: list[Buffer | None],
        inputs: list[Buffer | None],
        **arguments: Any,
    ) -> TritonLaunch:
        tile, (_, kept, reduced) = self.tile, self.source
        along_kept = max(
            tile.write if kernel is not portable.spread or not tile.axis else 1,
            1 if tile.axis else tile.read,
        )
        along_reduced = (
            max(tile.read, tile.write if kernel is portable.spread else 1) if tile.axis else 1
        )
        space = (
            Multiple(extent(kept), along_kept),
            Multiple(extent(reduced), along_reduced),
            self.pieces,
            Multiple(self.piece_length, min(tile.reduced, 16)),
        )
        arguments |= {"space": space, "axes": (walk(kept), walk(reduced))} | constants(TILE=tile)
        programs = ceil_div(extent(kept), tile.kept) * self.pieces
        layouts = tuple(buffer and buffer.layout for buffer in (*outputs, *inputs))
        return TritonLaunch(kernel, programs, layouts, arguments, self.warps, outputs=len(outputs))


def plan(problem: Problem, device: Device) -> Pipeline:
    """Its inputs are the tensor, and for "ties" the peaks. `var_mean` has two outputs."""
    peaks = problem.output()._replace(dtype=problem.input.dtype, aligned=False)
    pipeline = Pipeline("triton", problem.input, *[peaks] * (problem.op == "ties"))
    results = [pipeline.output(problem.output()) for _ in range(1 + (problem.op == "var_mean"))]
    source, result_axes = _source_and_result_axes(problem)
    inputs, weight = pipeline.inputs, 1
    while True:
        step = _choose_pass(problem.op, source, device, 1 if pipeline.steps else _MOST_STEPS)
        if step.pieces == 1:
            write = vector_width(problem.output(), result_axes)
            step = step._replace(tile=replace(step.tile, write=write))
            _add(pipeline, problem, step, results, inputs, result_axes, 0, weight)
            return pipeline

        # The longer axis goes innermost, which suits both these stores and the next pass.
        kept, pieces = extent(source.kept), step.pieces
        strides = (1, kept) if kept > pieces else (pieces, 1)
        dtypes = _PARTIAL_DTYPES.get(problem.op, (torch.float32,))
        partials = [pipeline.scratch(Layout((kept, pieces), strides, dtype)) for dtype in dtypes]
        layout = partials[0].layout
        source = _Source(layout, axes_of(layout, [0]), axes_of(layout, [1]))
        _add(pipeline, problem, step, partials, inputs, source.kept, strides[1], weight)
        inputs, weight = partials, weight * step.piece_length


_PARTIAL_DTYPES = {
    "argmax": (torch.float32, torch.int64),
    "argmin": (torch.float32, torch.int64),
    "var_mean": (torch.float32,) * 3,
}


def _add(
    pipeline: Pipeline,
    problem: Problem,
    step: _Pass,
    outputs: list[Any],
    inputs: list[Any],
    out_axes: list[Axis],
    piece_stride: int,
    weight: int,
) -> None:
    """Add one pass. `weight` counts the input's elements behind each element that it reads."""
    op, first, last = problem.op, not pipeline.steps, step.pieces == 1
    arguments: dict[str, Any] = {"out_axes": walk(out_axes), "piece_stride": piece_stride}
    if op == "var_mean":
        kernel, outputs, inputs = portable.moments, [*outputs, None][:3], [*inputs, None, None][:3]
        arguments["weights"] = weight, problem.elements
        arguments["freedom"] = _divisors(problem)[0]
    elif op in ("argmax", "argmin"):
        kernel, outputs, inputs = portable.find, [None, *outputs][-2:], [*inputs, None][:2]
        arguments |= constants(OP=op[-3:])
    else:
        kernel, inputs = portable.fold, [*inputs, None][:2]
        arguments["divisor"] = float(problem.elements if last and op == "mean" else 1)
        counts_ties = first and op == "ties"
        arguments["peak_axes"] = walk(_source_and_result_axes(problem)[1]) if counts_ties else None
        folds = {"amax": "max", "amin": "min", "ties": "ties" if first else "sum"}
        arguments |= constants(OP=folds.get(op, "sum"))
    pipeline.add(step.launch(kernel, outputs, inputs, **arguments), *outputs, *inputs)
    if first:
        pipeline.kernel = f"{kernel.__name__} {step.tile.kept}x{step.tile.reduced}"
        pipeline.kernel += "" if last else f" in {step.pieces} pieces"


def plan_gradient(
    problem: Problem, device: Device, per_kept: tuple[torch.dtype | None, ...]
) -> Pipeline:
    """Its inputs are the tensor, then those of `portable.spread` that have a value per result."""
    result = problem.output()._replace(aligned=False)
    layouts = [dtype and result._replace(dtype=dtype) for dtype in per_kept]
    pipeline = Pipeline("triton", problem.input, *layouts)
    gradient = pipeline.output(problem.gradient())
    source, result_axes = _source_and_result_axes(problem)
    groups = (problem.kept_dims, problem.dims)
    written = [axes_of(gradient.layout, memory_order(problem.input, dims)) for dims in groups]
    step = _choose_pass("gradient", source, device, 1)
    write = vector_width(gradient.layout, written[step.tile.axis], written[1 - step.tile.axis])
    offset = index_type(problem.input.span, gradient.layout.span)
    launch = step._replace(tile=replace(step.tile, write=write, offset=offset)).launch(
        portable.spread,
        [gradient],
        pipeline.inputs,
        out_axes=tuple(map(walk, written)),
        kept_axes=walk(result_axes),
        divisors=_divisors(problem),
    )
    pipeline.add(launch, gradient, *pipeline.inputs)
    return pipeline


def _divisors(problem: Problem) -> tuple[float, float]:
    return float(max(problem.elements - problem.correction, 0)), float(problem.elements)


def _source_and_result_axes(problem: Problem) -> tuple[_Source, list[Axis]]:
    """Axes are walked in the order of memory, unless an index must count them in their own."""
    input = problem.input
    kept = memory_order(input, problem.kept_dims)
    indexed = problem.op in ("argmax", "argmin")
    reduced = problem.dims[::-1] if indexed else memory_order(input, problem.dims)
    results = problem._replace(keepdim=True).output()
    return _Source(input, axes_of(input, kept), axes_of(input, reduced)), axes_of(results, kept)


def _choose_pass(op: str, source: _Source, device: Device, most_steps: int) -> _Pass:
    layout, kept, reduced = source
    kept_count, count = extent(kept), extent(reduced)
    kept_stride, reduced_stride = (
        merged(axes)[0].stride or layout.span for axes in (kept, reduced)
    )
    read = vector_width(layout, reduced, kept)
    # A short row that is no vector is better summed within a thread than across a warp.
    axis = int(kept_count == 1 or (reduced_stride < kept_stride and (count > 8 or read == count)))
    if not axis:
        read = vector_width(layout, kept, reduced)
    tile_kept, tile_reduced, warps = _tile_shape(op, kept_count, count, axis, most_steps)

    kept_tiles, all_steps = ceil_div(kept_count, tile_kept), ceil_div(count, tile_reduced)
    steps = _steps(kept_tiles, all_steps, device, most_steps)
    piece_length = steps * tile_reduced
    index = index_type(kept_count + tile_kept, count + piece_length)
    offset = index_type(layout.span, layout.numel)
    tile = Tile(tile_kept, tile_reduced, axis, steps > 1, steps < all_steps, read, 1, index, offset)
    return _Pass(source, tile, warps, piece_length)


def _tile_shape(
    op: str, kept: int, reduced: int, axis: int, most_steps: int
) -> tuple[int, int, int]:
    """Kept indices, reduced indices, and warps."""
    elements = 2048
    if axis or most_steps == 1:
        tile_reduced = (
            tile_side(reduced, elements)
            if most_steps > 1
            else min(next_power_of_two(reduced), elements)
        )
        if not axis:
            tile_reduced = min(tile_reduced, elements // min(next_power_of_two(kept), 16))
    else:
        tile_reduced = min(next_power_of_two(reduced), elements // tile_side(kept, 128))
    return elements // tile_reduced, tile_reduced, 4


def _steps(kept_tiles: int, all_steps: int, device: Device, most_steps: int) -> int:
    """A second pass costs as much as a few steps, and is worth it to fill the GPU."""
    if all_steps <= most_steps and (all_steps <= 4 or kept_tiles >= 4 * device.processors):
        return all_steps
    return min(max(all_steps * kept_tiles // (16 * device.processors), 1), most_steps, all_steps)
