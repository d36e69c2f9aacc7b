"""The public norms: checks, autocast, autograd, and the op that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.norm import backward, reference
from voxkern.norm.problem import NORM_SCHEMA, Norm, Problem, check, output_layout, statistics_layout
from voxkern.norm.reference import Running
from voxkern.runtime import routing, trace
from voxkern.runtime.arguments import autocast_dtype, check_tensor, distinct_dims, integer, real
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import applier, opaque
from voxkern.runtime.nonlinearity import IDENTITY, Activation, parse_activation
from voxkern.runtime.pipeline import Pipeline

_UNTRACKED = Running()


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, then the activation. Channels-last stays so.

    activation: "silu", "relu", "gelu", "leaky_relu" or ("leaky_relu", slope).
    """
    groups = integer("num_groups", num_groups, 1)
    norm = Norm("group_norm", real("eps", eps), parse_activation(activation), groups)
    return normalize(norm, input, weight, bias)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, then the activation. Channels-last stays so."""
    norm = Norm("instance_norm", real("eps", eps), parse_activation(activation))
    running = Running(
        running_mean, running_var, real("momentum", momentum) if use_input_stats else None
    )
    return normalize(norm, input, weight, bias, running)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then the activation. Channels-last stays so."""
    norm = Norm("batch_norm", real("eps", eps), parse_activation(activation))
    running = Running(running_mean, running_var, real("momentum", momentum) if training else None)
    return normalize(norm, input, weight, bias, running)


def rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    dim: int = 1,
    activation: Activation = None,
) -> Tensor:
    """activation(input / sqrt(mean(input², dim) + eps) * weight + bias), in the input's type.

    `weight` and `bias` have one value for each index of `dim`. Channels-last stays so.
    """
    check_tensor("input", input)
    (dim,) = distinct_dims("dim", [dim], max(input.dim(), 1))
    norm = Norm("rms_norm", real("eps", eps), parse_activation(activation), dim=dim)
    return normalize(norm, input, weight, bias)


def normalize(
    norm: Norm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running = _UNTRACKED,
    residual: Tensor | None = None,
) -> Tensor:
    """A `residual` is added before the activation, which must then be a ReLU or a leaky one."""
    mean, variance, momentum = running
    check_tensor("input", input)
    check(norm, input, weight=weight, bias=bias, running_mean=mean, running_var=variance)
    _check_statistics(norm, input, running)
    operands = input, weight, bias, residual
    needs_gradient = routing.needs_gradient(*operands)
    if left := routing.route(*operands, mean, variance):
        trace.note(norm.op, left, input)
        if needs_gradient and routing.may_be_recomputing(*operands, mean, variance):
            return _DifferentiableInTorch.apply(*operands, norm, running)  # type: ignore[no-any-return]
        return reference.normalize(norm, input, weight, bias, running, residual)

    widens = norm.op == "group_norm" and input.device.type != "cpu" and autocast_dtype(input)
    dtype = torch.float32 if widens else input.dtype
    updates = momentum is not None and mean is not None
    given = (mean, variance) if momentum is None else (None, None)
    if needs_gradient:
        output, *measured = _differentiable(*operands, norm, dtype, updates, *given)
    else:
        output, *measured = _forward(norm, dtype, updates, False, *operands[:3], *given, residual)
    if updates:
        _update(running, measured[0][:2].unbind(), norm.measured_count(input))
    return output  # type: ignore[no-any-return]


def _check_statistics(norm: Norm, input: Tensor, running: Running) -> None:
    mean, variance, momentum = running
    if momentum is None and (mean is None or variance is None):
        raise RuntimeError("running_mean and running_var must be given, or the input's be used")
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must be given together")
    if routing.needs_gradient(mean, variance):
        raise RuntimeError(f"{norm.op} is not differentiable in running_mean or running_var")
    measures = momentum is not None and norm.op in ("batch_norm", "instance_norm")
    if norm.op == "batch_norm" and (norm.eps < 0 or (measures and norm.eps == 0)):
        raise ValueError(f"eps must be positive, or 0 outside training, but got {norm.eps}")
    if norm.op == "group_norm" and input.numel() == norm.groups:
        raise ValueError(
            f"group_norm needs more than one value a group, but input has shape "
            f"{tuple(input.shape)}"
        )
    if measures and norm.measured_count(input) == 1:
        raise ValueError(
            f"{norm.op} needs more than one value a channel, but input has shape "
            f"{tuple(input.shape)}"
        )


def _update(running: Any, measured: Sequence[Tensor], count: int) -> None:
    """As in PyTorch, the running variance is unbiased, and an instance norm averages its images."""
    momentum = running.momentum
    for kept, new, factor in zip(running[:2], measured, (1, count / (count - 1)), strict=True):
        share = momentum * factor
        if new.dim() > 1:  # scaled first, or the sum could overflow
            new, share = (new * (share / new.shape[0])).sum(0), 1
        # Unseen by autograd, as PyTorch's own update is: an earlier call may have saved them.
        kept = kept.detach() if torch.compiler.is_compiling() else kept.data
        # Not `lerp`, which subtracts, and so turns an infinite statistic into NaN.
        updated = kept.float().mul_(1 - momentum).add_(new, alpha=share)
        if kept.dtype != torch.float32:
            kept.copy_(updated)


class _Differentiable(torch.autograd.Function):
    """The statistics are no saved tensors, so a checkpoint may recompute on another backend."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, ...]:
        input, weight, bias, residual, norm, dtype, updates, mean, variance = arguments
        measures = mean is None and norm.op != "rms_norm"
        tensors = input, weight, bias, mean, variance
        output, *measured = _forward(norm, dtype, measures, True, *tensors, residual)
        _save(context, norm, tensors, None if residual is None else output)
        context.measured = measured
        if not updates:
            return (output,)
        context.mark_non_differentiable(*measured)
        return output, *measured

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(context, gradient, context.measured), None, None, None, None, None


_differentiable = applier(_Differentiable)


class _DifferentiableInTorch(torch.autograd.Function):
    """It saves the same tensors as our kernels do, which a checkpoint relies on."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        input, weight, bias, residual, norm, running = arguments
        output = reference.normalize(
            norm, input, weight, bias, running, residual
        ).detach()  # not as a view
        given = running[:2] if running.momentum is None else (None, None)
        _save(context, norm, (input, weight, bias, *given), None if residual is None else output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(context, gradient, None), None, None


def _save(context: Any, norm: Norm, tensors: Sequence[Any], output: Tensor | None) -> None:
    # Copies: a later call may update the running statistics before this one's backward pass.
    given = [None if t is None else t.to(torch.float32, copy=True) for t in tensors[3:]]
    context.save_for_backward(*tensors[:3], *given, output)
    context.norm = norm


def _gradients(context: Any, gradient: Tensor, measured: Any) -> list[Tensor | None]:
    """Of the input, the weight, the bias and the residual."""
    *operands, mean, variance, output = context.saved_tensors
    norm, needed = context.norm, context.needs_input_grad
    with torch._C.DisableTorchFunctionSubclass():  # a saved activation may stay as it lies
        if output is not None:  # the next layer saves it anyway, unlike the residual
            gradient = norm.activation.gradient_by_result(gradient, output)
            norm = norm._replace(activation=IDENTITY)
        found = backward.gradients(gradient, norm, operands, (mean, variance), measured, needed[:3])
    return [*found, gradient if needed[3] else None]


def _forward(norm: Norm, *arguments: Any) -> list[Tensor]:
    """The last argument is a residual. Only recipes have one, and they are never compiled."""
    if torch.compiler.is_compiling():
        return _op(*norm.flat, *arguments[:-1])
    return _run(norm, *arguments)


def _run(
    norm: Norm, dtype: torch.dtype, keeps: bool, needs_gradient: bool, input: Tensor, *others: Any
) -> list[Tensor]:
    """`others` are the rest of a `Problem`'s operands."""
    per_channel = [None if tensor is None else tensor.contiguous() for tensor in others[:4]]
    operands: Any = input, *per_channel, *others[4:]
    pipeline = _cached_plan(fingerprints(operands), norm, dtype, keeps, input.device)
    trace.note(norm.op, pipeline, input, backward="triton" * needs_gradient)
    return pipeline(*operands)


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[Fingerprint | None],
    norm: Norm,
    dtype: torch.dtype,
    keeps: bool,
    device: torch.device,
) -> Pipeline:
    from voxkern.norm.plan import plan  # imports Triton, which may be missing

    layouts: list[Any] = [key and Layout(*key) for key in operands]
    output = output_layout(layouts[0], dtype)
    return plan(Problem._make([*layouts, norm, output, keeps]), describe(device))


def _fake(op: str, *arguments: Any) -> list[Tensor]:
    dtype, keeps, _, input = arguments[5:9]
    output = output_layout(Layout.of_fake(input), dtype).empty(input.device)
    return [output, statistics_layout(op, input.shape).empty(input.device)] if keeps else [output]


@opaque(
    f"norm({NORM_SCHEMA}, ScalarType dtype, bool keeps_statistics, bool needs_gradient, "
    "Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance) -> Tensor[]",
    _fake,
)
def _op(*arguments: Any) -> list[Tensor]:
    return _run(Norm.from_flat(*arguments[:6]), *arguments[6:], None)
