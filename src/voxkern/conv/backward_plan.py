"""A convolution's gradients as problems for the selector. Those that are ours share one plan."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxkern.conv.params import ConvParams
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.conv.select import Plan, select
from voxkern.reduce.problem import Problem as Reduction
from voxkern.runtime.backend import Fallback, Refusal
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.routing import unsupported_gpu
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta


class Backward(NamedTuple):
    """The backward pass of a convolution that is padded with zeros, and does not upsample."""

    gradient: TensorMeta  # of the output
    input: TensorMeta  # of the gradient's type
    weight: TensorMeta
    params: ConvParams
    dtypes: Sequence[torch.dtype | None]  # of the input, weight and bias gradients that are wanted
    tf32: bool = False
    added: TensorMeta | None = None  # the input's gradient from its other readers

    @property
    def is_channels_last(self) -> bool:
        """Whether the input's gradient is."""
        return self.input.looks_channels_last() or self.weight.looks_channels_last()

    def results(self) -> list[TensorMeta | None]:
        """The weight's gradient has the weight's format, which spares autograd and DDP a copy."""
        formats = self.is_channels_last, self.weight.looks_channels_last(), False
        shapes = self.input.shape, self.weight.shape, self.gradient.shape[1:2]
        return [
            None if dtype is None else TensorMeta.dense(shape, dtype, channels_last=last)
            for shape, dtype, last in zip(shapes, self.dtypes, formats, strict=True)
        ]

    def dgrad(self, dtype: torch.dtype) -> Problem:
        operands = self.gradient, self.weight, None, self._dgrad_params
        return Problem(*operands, dtype, self.tf32, self.is_channels_last, is_dgrad=True)

    def wgrad(self, weight: TensorMeta, bias: TensorMeta | None) -> WgradProblem:
        if self.params.transposed:
            swapped = self.gradient, self.input, weight, self._dgrad_params
            return WgradProblem(*swapped, self.tf32, bias, is_transposed=True)
        return WgradProblem(self.input, self.gradient, weight, self.params, self.tf32, bias)

    @property
    def _dgrad_params(self) -> ConvParams:
        sizes = (operand.shape[2:] for operand in (self.weight, self.input, self.gradient))
        return self.params.for_dgrad(*sizes)


class BackwardPlan(NamedTuple):
    plan: LaunchPlan  # from gradient, input and weight to the results of the parts that are ours
    parts: Sequence[Plan | None]  # for the input, the weight and the bias, which may share one
    adds: bool = False  # `plan` also takes `added`, and its dgrad kernel adds that


def plan_backward(problem: Backward, gpu: GpuSpec, backend: str) -> BackwardPlan:
    plan = LaunchPlan(backend, problem.gradient, problem.input, problem.weight)
    empty = problem.gradient.numel == 0 or problem.input.numel == 0
    if reason := "the result is empty" if empty else unsupported_gpu(gpu, backend):
        return BackwardPlan(plan, [Fallback(reason) if each else None for each in problem.dtypes])
    from voxkern.permute.plan import copy_launch

    gradient, input, weight = plan.inputs
    dense = TensorMeta.dense(problem.gradient.shape, problem.gradient.dtype, channels_last=True)
    parts = _is_worth_one_copy(problem) and _parts(problem._replace(gradient=dense), gpu, backend)
    if parts and all(isinstance(part, LaunchPlan) for part in parts[:2]):
        source, gradient, problem = gradient, plan.scratch(dense), problem._replace(gradient=dense)
        plan.add(copy_launch(dense, source.layout), gradient, source)
    else:
        parts = _parts(problem, gpu, backend)

    dgrad: list[Buffer | None] = [gradient, weight]
    if problem.added and problem.dtypes[0] and isinstance(parts[0], LaunchPlan):
        fused = problem.dgrad(problem.dtypes[0])._replace(residual=problem.added)
        adding = _select(fused, gpu, backend)
        # A pass costs less than a change to a kernel that suits the layer less.
        if isinstance(adding, LaunchPlan) and adding.family == parts[0].family:
            parts[0] = adding
            dgrad += None, None, plan.add_input(problem.added)

    wgrad = (gradient, input) if problem.params.transposed else (input, gradient)
    operands = dgrad, wgrad, (gradient,)
    # A plan that serves both the weight and the bias runs once, on the weight's operands.
    ours = {part: operands[parts.index(part)] for part in parts if isinstance(part, LaunchPlan)}
    outputs = {part: list(map(plan.output, part.outputs)) for part in ours}
    for part in reversed(ours):  # dgrad last, so that its reader finds it in L2
        plan.include(part, *ours[part], outputs=outputs[part])
    return BackwardPlan(plan, parts, adds=len(dgrad) > 2)


def _parts(problem: Backward, gpu: GpuSpec, backend: str) -> list[Plan | None]:
    from voxkern.reduce.plan import plan as plan_reduction

    of_input, of_weight, of_bias = problem.results()
    dgrad = of_input and _select(problem.dgrad(of_input.dtype), gpu, backend)
    wgrad = of_weight and _select(problem.wgrad(of_weight, of_bias), gpu, backend)
    if isinstance(wgrad, LaunchPlan) and len(wgrad.outputs) > 1:
        return [dgrad, wgrad, wgrad]
    summed = (0, *range(2, len(problem.gradient.shape)))
    reduction = of_bias and Reduction("sum", problem.gradient, summed, False, of_bias.dtype)
    return [dgrad, wgrad, reduction and plan_reduction(reduction, gpu)]


def _select(problem: Problem | WgradProblem, gpu: GpuSpec, backend: str) -> Plan:
    try:
        return select(problem, gpu, backend)
    except Refusal:  # the forced backend took the forward pass, and that call cannot fail now
        return select(problem, gpu, "triton")


def _is_worth_one_copy(problem: Backward) -> bool:
    """Whether dgrad and wgrad would otherwise each copy a gradient that they cannot read."""
    gradient = problem.gradient
    whole_vectors = gradient.shape[1] % gradient.vector == 0
    return all(problem.dtypes[:2]) and whole_vectors and not gradient.has_channel_vectors()
