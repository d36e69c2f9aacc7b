"""What Winograd's two candidates share: their limits, and the cost of a layer by its slabs."""

import functools
import math
from collections.abc import Callable, Iterator

import torch

from voxkern.conv.cost import Cost, Pass
from voxkern.conv.operands import KernelOperands
from voxkern.conv.portable import implicit_gemm_plan as direct
from voxkern.conv.problem import Problem
from voxkern.conv.winograd.launches import Multiply, SlabPlanner
from voxkern.conv.winograd.slabs import Products, fitting_slabs
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec

_SPARE_BYTES = 255 * 2**20  # beyond a copy of each operand. The last MiB is for scales and gaps.
_MAX_SLAB_BYTES = 2**31  # larger slabs gain nothing, and would need 64-bit offsets


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    params = problem.params
    steps = *params.stride, *params.dilation, *params.in_dilation, params.phases, params.groups
    if problem.dtype != torch.bfloat16 or problem.weight.shape[-2:] != (3, 3) or max(steps) > 1:
        return "takes only 3x3 filters in bfloat16, with no stride, dilation, upsampling or groups"
    if problem.prologue and (problem.joins_channels or problem.input.dtype != problem.dtype):
        return "runs a pass only over a whole input of its own type"
    if reason := direct.unsupported(problem, gpu):
        return reason
    # A prologue has no fallback, so its support must not depend on the operands' layouts.
    least = fitting_slabs(Products.of(problem.as_volume()), _SPARE_BYTES)
    fits = any(least) if problem.prologue else _slabs(problem)
    return None if fits else "needs too much scratch memory for even one window"


def cheapest(
    kernel: str, problem: Problem, gpu: GpuSpec, cycles_of: Callable[[Products], float]
) -> tuple[Cost, Products]:
    """The slab that costs least, if its GEMMs take these cycles."""
    whole, options = Products.of(problem.as_volume()), []
    for slab in _slabs(problem):
        count = math.prod(whole.slab_counts(slab))
        passes = (*_passes(problem, whole, slab), *[(kernel, 0)] * (count - 1))
        traffic = count * sum(layout.nbytes for layout in slab.layouts)
        options.append((Cost(kernel, count * cycles_of(slab), "", passes, traffic), slab))
    return min(options, key=lambda option: option[0].cycles(gpu))


def launches(
    backend: str, kernel: str, problem: Problem, gpu: GpuSpec, slab: Products, multiply: Multiply
) -> LaunchPlan:
    operands = _operands(backend, problem)
    volume = operands.problem._replace(weight=operands.weight.layout, channels_last=True)
    if not _sums(problem):
        volume = volume._replace(grouping=None, sums_squares=False)
    copied = volume.input != problem.as_volume().input
    plan = SlabPlanner(volume, slab, multiply, copied, gpu).plan()
    return operands.finish(f"winograd {kernel}", plan, *operands.of_prologue)


def _passes(problem: Problem, whole: Products, slab: Products) -> Iterator[Pass]:
    """Where the filters are cut, each slab of windows must transform the weight anew."""
    of_windows, of_filters = whole.slab_counts(slab)
    input, weight, products = (layout.nbytes for layout in slab.layouts)
    read = math.prod(problem.joined_shape) * problem.dtype.itemsize
    written = problem.output().nbytes * (1 + bool(problem.residual))
    count = of_windows * of_filters
    name = "transform_input" + " fused" * bool(problem.prologue)
    yield from [(name, input + read / of_windows)] * of_windows
    yield from [("transform_weight", weight * 1.25)] * (count if of_filters > 1 else 1)
    yield from [("transform_output", products + written / count)] * count
    yield from [("write_input skipped", 0)] * bool(problem.prologue)
    yield from (("probe", 0), ("implicit_gemm skipped", 0))


def _sums(problem: Problem) -> bool:
    """Whether partial sums may take the scratch memory that a copy of the output would."""
    return bool(problem.summed) and problem.is_channels_last


def _operands(backend: str, problem: Problem) -> KernelOperands:
    return KernelOperands(backend, problem, reads_vectors=direct.has_vectors(problem))


@functools.lru_cache(maxsize=1)  # each function of both candidates asks
def _slabs(problem: Problem) -> list[Products]:
    """The points may take the scratch memory that copies of the operands have left."""
    copies = sum(tensor.numel for tensor in filter(None, problem.operands[:5]))
    copies += problem.output().numel * (not _sums(problem))
    budget = _SPARE_BYTES + copies * problem.dtype.itemsize
    budget -= _operands("triton", problem).scratch_bytes
    return list(fitting_slabs(Products.of(problem.as_volume()), min(budget, _MAX_SLAB_BYTES)))
