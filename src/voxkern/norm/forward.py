"""A norm whose arguments are checked: autograd, the plan cache, and the custom op."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from voxkern.norm import backward, reference
from voxkern.norm.problem import Norm, Problem, output_layout, statistics_meta
from voxkern.norm.reference import Operands, Running
from voxkern.norm.statistics import statistics_unless_given, update_running
from voxkern.runtime import routing, trace
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.arguments import all_contiguous
from voxkern.runtime.backend import Fallback
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import custom_op, fast_apply
from voxkern.runtime.precompile import compile_ahead, plan_cache
from voxkern.runtime.tensor_meta import TensorMeta, cache_keys


class Request(NamedTuple):
    norm: Norm
    dtype: torch.dtype  # of the result
    keeps_statistics: bool = False  # as in `Problem`
    needs_gradient: bool = False


class _Given(NamedTuple):
    """Statistics that the kernel need not compute, as in `Problem`."""

    mean: Tensor | None
    variance: Tensor | None
    statistics: Tensor | None


def normalize(
    norm: Norm,
    operands: Operands,
    running: Running,
    dtype: torch.dtype,
    statistics: Tensor | None = None,  # of the input, if the previous layer computed them
    passes_input: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the input for its later readers. With `passes_input`, their gradient
    comes back through this norm, whose kernel adds it to its own.
    """
    input, (mean, variance, momentum) = operands.input, running
    needs_gradient = routing.needs_gradient(*operands)
    updates_last = needs_gradient and _updates_after_saving(norm, running)
    if updates_last:
        statistics = statistics_unless_given(norm, input, statistics)
    elif momentum is not None and mean is not None:
        statistics = update_running(norm, input, running, statistics)
    fixed = (mean, variance) if momentum is None else (None, None)
    given = _Given(*fixed, statistics)
    if not needs_gradient:
        return _run(operands, given, Request(norm, dtype))[0], input
    keeps = given.mean is None and statistics is None and norm.op != "rms_norm"
    passes = passes_input and input.requires_grad
    results = _differentiable(Request(norm, dtype, keeps, True), given, passes, *operands)
    if updates_last:
        update_running(norm, input, running, statistics)
    return results[0], results[1] if passes else input


def run_fallback(norm: Norm, operands: Operands, running: Running, why: Fallback) -> Tensor:
    trace.note(norm.op, why, operands.input)
    mean, variance, momentum = cast(tuple[Tensor, Tensor, float], running)
    needs_gradient = routing.needs_gradient(*operands)
    if not (needs_gradient and routing.may_be_recomputing(*operands, mean, variance)):
        return reference.normalize(norm, operands, running)
    if not _updates_after_saving(norm, running):
        return cast(Tensor, _DifferentiableInTorch.apply(norm, running, *operands))
    copies = mean.clone(), variance.clone()
    output: Tensor = _DifferentiableInTorch.apply(norm, Running(*copies, momentum), *operands)
    mean.copy_(copies[0])
    variance.copy_(copies[1])
    return output


def _updates_after_saving(norm: Norm, running: Running) -> bool:
    """A checkpoint's recomputation stops at the last tensor that is saved. PyTorch's instance norm
    has not updated its running statistics by then, unless an activation follows.
    """
    updates = running.momentum is not None and running.mean is not None
    return updates and norm.op == "instance_norm" and norm.activation == IDENTITY


class _Differentiable(torch.autograd.Function):
    """Statistics stay out of the saved tensors, so a checkpoint may recompute on any backend."""

    @staticmethod
    def forward(context: Any, request: Request, given: _Given, passes: bool, *tensors: Any) -> Any:
        operands, norm = Operands(*tensors), request.norm
        output, *computed = _run(operands, given, request)
        saved = backward.saved(norm, operands, output, given.mean, given.variance)
        context.save_for_backward(*saved)
        context.call = norm, computed[0] if computed else given.statistics
        if not passes:
            return (output,)
        context.set_materialize_grads(False)
        return output, operands.input

    @staticmethod
    def backward(context: Any, gradient: Any, added: Any = None) -> tuple[Tensor | None, ...]:
        (norm, statistics), found = context.call, [added, None, None, None, None]
        if gradient is not None:
            saved, needed = backward.Saved(*context.saved_tensors), context.needs_input_grad[3:]
            found = backward.gradients(gradient, saved, norm, needed, statistics, added)
        return None, None, None, *found


_differentiable = fast_apply(_Differentiable)


class _DifferentiableInTorch(torch.autograd.Function):
    """PyTorch's norm, saving the same tensors as our kernels do, which a checkpoint relies on."""

    @staticmethod
    def forward(context: Any, norm: Norm, running: Running, *tensors: Any) -> Tensor:
        operands, context.norm = Operands(*tensors), norm
        output = reference.normalize(norm, operands, running).detach()  # not as a view
        given = (running.mean, running.variance) if running.momentum is None else (None, None)
        context.save_for_backward(*backward.saved(norm, operands, output, *given))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = backward.Saved(*context.saved_tensors), context.needs_input_grad[2:]
        return None, None, *backward.gradients(gradient, saved, context.norm, needed, in_torch=True)


def _fake(operands: Operands, given: _Given, request: Request) -> list[Tensor]:
    input, device = TensorMeta.of_fake(operands.input), operands.input.device
    compile_ahead(_cached_plan, (*operands, *given), request, device)
    results = [output_layout(input, request.dtype), statistics_meta(request.norm.op, input.shape)]
    return [result.empty(device) for result in results[: 1 + request.keeps_statistics]]


@custom_op(
    "norm(str op, float eps, str activation, float slope, int groups, int dim, ScalarType dtype, "
    "bool keeps_statistics, bool needs_gradient, Tensor input, Tensor? weight, Tensor? bias, "
    "Tensor? mean, Tensor? variance, Tensor? slopes=None, Tensor? residual=None, "
    "Tensor? statistics=None, float floor=0., bool residual_last=False) -> Tensor[]",
    _fake,
    activation="name",
)
def _run(operands: Operands, given: _Given, request: Request) -> list[Tensor]:
    """Returns the result, and then the statistics if the request keeps them."""
    (input, weight, bias, slopes, residual), (mean, variance, statistics) = operands, given
    weight, bias, mean, variance = all_contiguous(weight, bias, mean, variance)
    tensors = input, weight, bias, slopes, residual, mean, variance, statistics
    plan = _cached_plan(cache_keys(tensors), request, input.device)
    trace.note(request.norm.op, plan, input, backward="triton" * request.needs_gradient)
    return plan(*tensors)


@plan_cache
def _cached_plan(tensors: list[Any], request: Request, device: torch.device) -> LaunchPlan:
    from voxkern.norm.plan import plan  # imports Triton, which may be missing

    output = output_layout(tensors[0], request.dtype)
    return plan(Problem(request.norm, output, request.keeps_statistics, *tensors), describe(device))
