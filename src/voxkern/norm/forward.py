"""A norm whose arguments are known to be right: autograd, and the op that `torch.compile` sees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from voxkern.norm import backward, reference
from voxkern.norm.problem import Norm, Problem, output_layout, statistics_layout
from voxkern.norm.reference import Operands, Running
from voxkern.norm.statistics import statistics_unless_given, track
from voxkern.runtime import routing, trace
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.backend import Fallback
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import applier, flat_op, is_compiling
from voxkern.runtime.precompile import compile_ahead
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_keys


def normalize(
    norm: Norm,
    operands: Operands,
    running: Running,
    dtype: torch.dtype,
    statistics: Tensor | None = None,
    passes_input: bool = False,
) -> tuple[Tensor, Tensor]:
    """The result, and the input for its later readers. With `passes_input`, their gradient comes
    back through this norm, whose kernel adds it to its own.

    `statistics` are the input's, if the layer before has measured them.
    """
    input, (mean, variance, momentum) = operands.input, running
    given = (mean, variance) if momentum is None else (None, None)
    tracks = momentum is not None and mean is not None
    needs_gradient = routing.needs_gradient(*operands)
    tracks_last = needs_gradient and _tracks_after_saving(norm, running)
    if tracks_last:
        statistics = statistics_unless_given(norm, input, statistics)
    elif tracks:
        statistics = track(norm, input, running, statistics)
    if not needs_gradient:
        return _forward(norm, dtype, False, operands, given, statistics)[0], input
    passes = passes_input and input.requires_grad
    results = _differentiable(*operands, *given, statistics, norm, dtype, passes)
    if tracks_last:
        track(norm, input, running, statistics)
    return results[0], results[1] if passes else input


def run_fallback(norm: Norm, operands: Operands, running: Running, why: Fallback) -> Tensor:
    trace.note(norm.op, why, operands.input)
    if not (
        routing.needs_gradient(*operands) and routing.may_be_recomputing(*operands, *running[:2])
    ):
        return reference.normalize(norm, operands, running)
    if not _tracks_after_saving(norm, running):
        return _in_torch(*operands, norm, running)
    mean, variance, momentum = cast(tuple[Tensor, Tensor, float], running)
    updated = mean.clone(), variance.clone()
    output = _in_torch(*operands, norm, Running(*updated, momentum))
    for buffer, values in zip((mean, variance), updated, strict=True):
        buffer.copy_(values)
    return output


def _tracks_after_saving(norm: Norm, running: Running) -> bool:
    """A checkpoint's recomputation stops at the last tensor that is saved. PyTorch's instance norm
    has not updated its statistics by then, unless an activation follows.
    """
    tracks = running.momentum is not None and running.mean is not None
    return tracks and norm.op == "instance_norm" and norm.activation == IDENTITY


class _Differentiable(torch.autograd.Function):
    """The statistics are no saved tensors, so a checkpoint may recompute on another backend."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, ...]:
        operands, given = Operands(*arguments[:5]), arguments[5:7]
        statistics, norm, dtype, passes_input = arguments[7:]
        output, *measured = _forward(norm, dtype, True, operands, given, statistics)
        context.save_for_backward(*backward.saved(norm, operands, given, output))
        context.call = norm, measured if statistics is None else [statistics]
        if not passes_input:
            return (output,)
        context.set_materialize_grads(False)
        return output, operands.input

    @staticmethod
    def backward(context: Any, gradient: Any, added: Any = None) -> tuple[Tensor | None, ...]:
        (norm, measured), needed = context.call, context.needs_input_grad[:5]
        found = [added, None, None, None, None]
        if gradient is not None:
            found = backward.gradients(
                gradient, added, norm, context.saved_tensors, measured, needed
            )
        return *found, *[None] * 6


_differentiable = applier(_Differentiable)


class _DifferentiableInTorch(torch.autograd.Function):
    """It saves the same tensors as our kernels do, which a checkpoint relies on."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        operands, (context.norm, running) = Operands(*arguments[:5]), arguments[5:]
        output = reference.normalize(context.norm, operands, running).detach()  # not as a view
        given = running[:2] if running.momentum is None else (None, None)
        context.save_for_backward(*backward.saved(context.norm, operands, given, output))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = context.saved_tensors, context.needs_input_grad[:5]
        return *backward.gradients(gradient, None, context.norm, tensors, None, needed), None, None


_in_torch: Callable[..., Tensor] = _DifferentiableInTorch.apply


def _forward(
    norm: Norm,
    dtype: torch.dtype,
    needs_gradient: bool,
    operands: Operands,
    given: Sequence[Tensor | None],
    statistics: Tensor | None,
) -> list[Tensor]:
    """The result, and then any statistics that it has measured for its backward pass."""
    keeps = needs_gradient and given[0] is None and statistics is None and norm.op != "rms_norm"
    tensors = *operands[:3], *given, *operands[3:], statistics
    if is_compiling():
        return _op(*norm.flat[:6], dtype, keeps, needs_gradient, *tensors, *norm.flat[6:])
    return _run(norm, dtype, keeps, needs_gradient, *tensors)


def _run(
    norm: Norm, dtype: torch.dtype, keeps: bool, needs_gradient: bool, input: Any, *others: Any
) -> list[Tensor]:
    """`others` are the rest of a `Problem`'s operands."""
    per_channel = [None if tensor is None else tensor.contiguous() for tensor in others[:4]]
    operands: Any = input, *per_channel, *others[4:]
    plan = _cached_plan(cache_keys(operands), norm, dtype, keeps, input.device)
    trace.note(norm.op, plan, input, backward="triton" * needs_gradient)
    return plan(*operands)


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[CacheKey | None],
    norm: Norm,
    dtype: torch.dtype,
    keeps: bool,
    device: torch.device,
) -> LaunchPlan:
    from voxkern.norm.plan import plan  # imports Triton, which may be missing

    layouts: list[Any] = [key and TensorMeta(*key) for key in operands]
    return plan(Problem(norm, output_layout(layouts[0], dtype), keeps, *layouts), describe(device))


def _fake(op: str, *arguments: Any) -> list[Tensor]:
    dtype, keeps, _, input = arguments[5:9]
    norm = Norm.from_flat(op, *arguments[:5], *arguments[-2:])
    compile_ahead(_cached_plan, arguments[8:-2], norm, dtype, keeps, input.device)
    output = output_layout(TensorMeta.of_fake(input), dtype).empty(input.device)
    return [output, statistics_layout(op, input.shape).empty(input.device)] if keeps else [output]


@flat_op(
    "norm(str op, float eps, str activation, float slope, int groups, int dim, ScalarType dtype, "
    "bool keeps_statistics, bool needs_gradient, Tensor input, Tensor? weight, Tensor? bias, "
    "Tensor? mean, Tensor? variance, Tensor? slopes=None, Tensor? residual=None, "
    "Tensor? statistics=None, float floor=0., bool residual_last=False) -> Tensor[]",
    _fake,
)
def _op(*arguments: Any) -> list[Tensor]:
    return _run(Norm.from_flat(*arguments[:6], *arguments[-2:]), *arguments[6:-2])
