"""Running any of the selector's candidates on a problem, whether or not it would be chosen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import voxkern
from voxkern.bench.cases.convolutions import Convolution
from voxkern.conv import cublas, forward, reference
from voxkern.conv.backward_plan import Backward
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.conv.select import Plan
from voxkern.norm.statistics import compute_statistics
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta

AnyProblem = Problem | WgradProblem


def problem_of(case: Convolution, tf32: bool) -> Problem:
    """The forward pass, also of a backward case. `tf32` is whether float32 may drop to that."""
    dtype, last = case.torch_dtype, case.layout == "channels_last"
    input = TensorMeta.dense(case.input, dtype, channels_last=last)
    stored = getattr(torch, case.weight_dtype or case.dtype)
    weight = TensorMeta.dense(case.weight, stored, channels_last=last)
    bias = TensorMeta.flat(case.output[1], dtype) if case.bias else None
    return Problem(input, weight, bias, case.params, dtype, tf32 and dtype == torch.float32)


def gradients_of(layer: Problem) -> tuple[Problem, WgradProblem]:
    backward = Backward(layer.output(), layer.input, layer.weight, layer.params, (), layer.tf32)
    return backward.dgrad(layer.dtype), backward.wgrad(layer.weight, None)


def random_operands(problem: AnyProblem, device: torch.device) -> list[Any]:
    operands = problem.operands if isinstance(problem, Problem) else problem[:3]
    tensors: list[Any] = [each and each.empty(device) for each in operands]
    generator = torch.Generator(device).manual_seed(0)
    for tensor in filter(torch.is_tensor, tensors):
        tensor.new_empty(0).set_(tensor.untyped_storage()).normal_(generator=generator)
    return tensors


def runner(problem: AnyProblem, plan: Plan, tensors: Sequence[Any]) -> Callable[[], Tensor]:
    """With the pass for any sums that the problem asks for, and the kernel does not return."""

    def run() -> Tensor:
        if isinstance(plan, LaunchPlan):
            results = plan(*tensors[: len(plan.inputs)])
        elif isinstance(problem, Problem):
            request = forward.Request(problem.params, problem.activation, problem.dtype, "auto")
            request = request._replace(
                channels_last=problem.channels_last, joins_channels=problem.joins_channels
            )
            results = [forward.run_fallback(forward.Operands(*tensors), request, plan)]
        elif plan is cublas.AS_GEMM:
            results = [cublas.wgrad(tensors[1], tensors[0], problem.weight)]
        else:
            found: Any = reference.gradients(
                tensors[1], tensors[0], tensors[2], problem.params, [False, True, False]
            )
            results = [problem.weight.holding(found[1])]
        if len(results) == 1 and isinstance(problem, Problem) and problem.grouping:
            compute_statistics(results[0], problem.grouping)
        elif len(results) == 1 and isinstance(problem, WgradProblem) and problem.bias:
            summed = tensors[not problem.is_transposed]
            voxkern.sum(summed, (0, *range(2, summed.dim())), dtype=problem.bias.dtype)
        return results[0]

    return run
