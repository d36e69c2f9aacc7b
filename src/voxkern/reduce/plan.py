"""The passes of a reduction, and of its gradient."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from voxkern.reduce import portable
from voxkern.reduce.problem import Problem
from voxkern.reduce.tiling import PassInput, ReduceTiling, first_pass, single_step, variance_pass
from voxkern.runtime.axes import Axis, axes_of, extent, memory_order, vector_width, walk
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_SPLIT_DTYPES = {  # of a split's partial results. Other ops have one, in fp32.
    "argmax": (torch.float32, torch.int64),
    "argmin": (torch.float32, torch.int64),
    "var_mean": (torch.float32,) * 3,
}


class _ReducePass(NamedTuple):
    source: PassInput
    tiling: ReduceTiling
    inputs: list[Any]
    outputs: list[Any]
    out_axes: list[Axis]  # for the kept index
    split_stride: int
    weight: int  # how many input elements each value that this pass reads stands for


def plan(problem: Problem, gpu: GpuSpec) -> LaunchPlan:
    """The plan takes the tensor, and for "ties" the extrema. `var_mean` has two outputs."""
    extrema = problem.output()._replace(dtype=problem.input.dtype, aligned=False)
    plan = LaunchPlan("triton", problem.input, *[extrema] * (problem.op == "ties"))
    results = [plan.output(problem.output()) for _ in range(1 + (problem.op == "var_mean"))]
    plan.kernel = add_reduction(plan, problem, gpu, plan.inputs, results)
    return plan


def add_reduction(
    plan: LaunchPlan,
    problem: Problem,
    gpu: GpuSpec,
    inputs: list[Any],
    results: list[Any],
    widest: int | None = None,
) -> str:
    """Add a reduction's passes to a plan, and return the name of their kernel and tile.

    `widest` limits the kept side of a variance's tile, and so the first pass's splits.
    """
    source, weight = _input_source(problem), 1
    if problem.op == "var_mean":
        tiling = variance_pass(source, gpu, _max_steps(problem), widest)
    else:
        tiling = first_pass(source, gpu, _max_steps(problem))
    name = f"{tiling.tile.kept}x{tiling.tile.reduced}"
    name += f" in {tiling.splits} splits" * tiling.tile.is_split

    while tiling.tile.is_split:
        # The longer axis goes innermost, which suits both these stores and the next pass.
        shape = kept, splits = extent(source.kept), tiling.splits
        strides = (1, kept) if kept > splits else (splits, 1)
        dtypes = _SPLIT_DTYPES.get(problem.op, (torch.float32,))
        outputs = [plan.scratch(TensorMeta(shape, strides, dtype)) for dtype in dtypes]
        layout = outputs[0].layout
        partials = PassInput(layout, axes_of(layout, [0]), axes_of(layout, [1]))
        step = _ReducePass(source, tiling, inputs, outputs, partials.kept, strides[1], weight)
        _add(plan, problem, step)
        source, inputs, weight = partials, outputs, weight * tiling.split_length
        tiling = single_step(source)

    out_axes = _result_axes(problem)
    write = min(vector_width(problem.output(), out_axes), tiling.tile.kept)
    tiling = tiling._replace(tile=replace(tiling.tile, write=write))
    kernel = _add(plan, problem, _ReducePass(source, tiling, inputs, results, out_axes, 0, weight))
    return f"{kernel.__name__} {name}"


def _max_steps(problem: Problem) -> int:
    """A lane adds one element after another, so its error grows with their number."""
    if problem.input.dtype.itemsize == 2:
        return 256
    return 16 if problem.op == "var_mean" else 64


def _add(plan: LaunchPlan, problem: Problem, step: _ReducePass) -> Any:
    """Add one pass, and return its kernel."""
    op, inputs, outputs, tile = problem.op, step.inputs, step.outputs, step.tiling.tile
    arguments: dict[str, Any] = {"out_axes": walk(step.out_axes), "split_stride": step.split_stride}
    if op == "var_mean":
        kernel, outputs, inputs = portable.moments, [*outputs, None][:3], [*inputs, None, None][:3]
        # A lane's squares about an outlier are up to twice its steps times the whole split's.
        steps = step.tiling.split_length // tile.reduced
        covered = min(step.weight * step.tiling.split_length, problem.elements)
        root = next_power_of_two(math.isqrt(max(covered, 4 * steps) - 1) + 1)
        arguments |= {
            "weights": (step.weight, problem.elements),
            "scales": (1 / root, float(root)),
            "freedom": None if tile.is_split else problem.freedom,
        }
    elif op in ("argmax", "argmin"):
        kernel, outputs, inputs = portable.arg_reduce, [None, *outputs][-2:], [*inputs, None][:2]
        arguments |= constants(OP=op.removeprefix("arg"))
    else:
        kernel, inputs = portable.reduce, [*inputs, None][:2]
        combine = "ties" if inputs[1] else {"amax": "max", "amin": "min"}.get(op, "sum")
        arguments |= constants(OP=combine) | {
            "extrema_axes": inputs[1] and walk(_result_axes(problem)),
            "divisor": float(problem.elements if op == "mean" and not tile.is_split else 1),
        }
    vectors = max(tile.write, 1 if tile.axis else tile.read), tile.read if tile.axis else 1
    _launch(plan, kernel, step.source, step.tiling, vectors, outputs, inputs, arguments)
    return kernel


def plan_gradient(problem: Problem, per_result: tuple[torch.dtype | None, ...]) -> LaunchPlan:
    """The plan takes the tensor, then `reduce_backward`'s four per-result ones, of these dtypes."""
    result = problem.output()._replace(aligned=False)
    layouts = [result._replace(dtype=dtype) if dtype else None for dtype in per_result]
    plan = LaunchPlan("triton", problem.input, *layouts)
    gradient = plan.output(problem.gradient())
    groups = (memory_order(problem.input, dims) for dims in (problem.kept_dims, problem.dims))
    written = [axes_of(gradient.layout, dims) for dims in groups]

    source = _input_source(problem)
    tiling = single_step(source)
    tile = tiling.tile
    widest = vector_width(gradient.layout, written[tile.axis], written[1 - tile.axis])
    write = min(widest, tile.shape[1])
    offset = index_type(problem.input.span, gradient.layout.span)
    tiling = tiling._replace(tile=replace(tile, write=write, offset=offset))
    vector = max(tile.read, write)
    arguments = {
        "out_axes": tuple(map(walk, written)),
        "kept_axes": walk(_result_axes(problem)),
        "divisors": (problem.freedom, float(problem.elements)),
    }
    vectors = (1, vector) if tile.axis else (vector, 1)
    kernel = portable.reduce_backward
    _launch(plan, kernel, source, tiling, vectors, [gradient], plan.inputs, arguments)
    return plan


def _launch(
    plan: LaunchPlan,
    kernel: Any,
    source: PassInput,
    tiling: ReduceTiling,
    vectors: tuple[int, int],  # what the kept and the reduced count are multiples of
    outputs: list[Any],
    inputs: list[Any],
    arguments: dict[str, Any],
) -> None:
    tile, kept, reduced = tiling.tile, extent(source.kept), extent(source.reduced)
    split_length = Multiple(tiling.split_length, min(tile.reduced, 16))
    space = Multiple(kept, vectors[0]), Multiple(reduced, vectors[1]), tiling.splits, split_length
    axes = walk(source.kept), walk(source.reduced)
    arguments = arguments | constants(TILE=tile) | {"space": space, "axes": axes}
    programs = ceil_div(kept, tile.kept) * tiling.splits
    layouts = tuple(buffer and buffer.layout for buffer in (*outputs, *inputs))
    launch = TritonLaunch(kernel, programs, layouts, arguments, tiling.warps, outputs=len(outputs))
    plan.add(launch, *outputs, *inputs)


def _input_source(problem: Problem) -> PassInput:
    """Axes are walked in the order of memory, unless an index must count them in their own."""
    input, indexed = problem.input, problem.op in ("argmax", "argmin")
    reduced = problem.dims[::-1] if indexed else memory_order(input, problem.dims)
    kept = memory_order(input, problem.kept_dims)
    return PassInput(input, axes_of(input, kept), axes_of(input, reduced))


def _result_axes(problem: Problem) -> list[Axis]:
    results = problem._replace(keepdim=True).output()
    return axes_of(results, memory_order(problem.input, problem.kept_dims))
