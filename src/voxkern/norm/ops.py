"""The public norms: checks, autocast, autograd, and the op that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.norm import reference
from voxkern.norm.problem import Norm, Problem, check, output_layout
from voxkern.norm.reference import Running
from voxkern.runtime import routing, trace
from voxkern.runtime.arguments import autocast_dtype, check_tensor, distinct_dims, integer, real
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import opaque
from voxkern.runtime.nonlinearity import Activation, Nonlinearity, parse_activation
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
    return _normalize(norm, input, weight, bias)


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
    running = Running(running_mean, running_var, float(momentum) if use_input_stats else None)
    return _normalize(norm, input, weight, bias, running)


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
    running = Running(running_mean, running_var, float(momentum) if training else None)
    return _normalize(norm, input, weight, bias, running)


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
    return _normalize(norm, input, weight, bias)


def normalize_modulated(
    norm: Norm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """For a recipe, which has made sure that our kernels can run and that no gradient is needed."""
    check(norm, input, weight=weight, bias=bias)
    return _run(norm, input.dtype, False, False, input, weight, bias, None, None, scale, shift)[0]


def _normalize(
    norm: Norm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running = _UNTRACKED,
) -> Tensor:
    mean, variance, momentum = running
    check_tensor("input", input)
    check(norm, input, weight=weight, bias=bias, running_mean=mean, running_var=variance)
    _check_statistics(norm, input, running)
    needs_gradient = routing.needs_gradient(input, weight, bias)
    if left := routing.route(input, weight, bias, mean, variance):
        trace.note(norm.op, left, input)
        if needs_gradient and _may_take_our_kernels_later(input, weight, bias, mean, variance):
            return _DifferentiableInTorch.apply(norm, running, input, weight, bias)  # type: ignore[no-any-return]
        return reference.normalize(norm, input, weight, bias, running)

    widens = norm.op == "group_norm" and input.device.type != "cpu" and autocast_dtype(input)
    dtype = torch.float32 if widens else input.dtype
    updates = momentum is not None and mean is not None
    given = (mean, variance) if momentum is None else (None, None)
    if needs_gradient:
        output, *measured = _Differentiable.apply(norm, dtype, updates, input, weight, bias, *given)
    else:
        output, *measured = _forward(norm, dtype, updates, False, input, weight, bias, *given)
    if updates:
        _update(running, measured, norm.measured_count(input))
    return output  # type: ignore[no-any-return]


def _may_take_our_kernels_later(input: Tensor, *others: Tensor | None) -> bool:
    """A checkpoint's recomputation may run under another backend."""
    if torch.compiler.is_compiling() or input.numel() == 0:
        return False
    return not (routing.obstacle(input, *others) or routing.obstacle_on(input.device, "triton"))


def _check_statistics(norm: Norm, input: Tensor, running: Running) -> None:
    mean, variance, momentum = running
    if momentum is None and (mean is None or variance is None):
        raise RuntimeError("running_mean and running_var must be given, or the input's be used")
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must be given together")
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
        new = new.mean(0) if new.dim() > 1 else new
        # Unseen by autograd, as PyTorch's own update is: an earlier call may have saved them.
        kept = kept.detach() if torch.compiler.is_compiling() else kept.data
        kept.copy_(kept.float() * (1 - momentum) + new * (momentum * factor))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, norm: Norm, dtype: torch.dtype, keeps: bool, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        _save(context, norm, *tensors)
        results = _forward(norm, dtype, keeps, True, *tensors)
        context.mark_non_differentiable(*results[1:])
        return tuple(results)

    @staticmethod
    def backward(context: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(context, grad_output), None, None


class _DifferentiableInTorch(torch.autograd.Function):
    """It saves the same tensors as our kernels do, which a checkpoint relies on."""

    @staticmethod
    def forward(context: Any, norm: Norm, running: Running, *operands: Any) -> Tensor:
        _save(context, norm, *operands, *(running[:2] if running.momentum is None else [None] * 2))
        input, weight, bias = operands
        return reference.normalize(norm, input, weight, bias, running).detach()  # not as a view

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(context, grad_output)


def _save(context: Any, norm: Norm, *tensors: Tensor | None) -> None:
    # Copies: a later call may update the running statistics before this one's backward pass.
    given = [None if t is None else t.to(torch.float32, copy=True) for t in tensors[3:]]
    context.save_for_backward(*tensors[:3], *given)
    context.norm = norm


def _gradients(context: Any, grad_output: Tensor) -> list[Tensor | None]:
    *operands, mean, variance = context.saved_tensors
    running = _UNTRACKED if mean is None else Running(mean, variance, None)
    with torch._C.DisableTorchFunctionSubclass():  # a saved activation may stay as it lies
        return reference.gradients(grad_output, context.norm, operands, running)


def _forward(norm: Norm, *arguments: Any) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return _op(norm.op, norm.eps, *norm.activation, norm.groups, norm.dim, *arguments)
    return _run(norm, *arguments)


def _run(
    norm: Norm, dtype: torch.dtype, keeps: bool, needs_gradient: bool, input: Tensor, *others: Any
) -> list[Tensor]:
    """`others` are the rest of a `Problem`'s operands, with or without its last two."""
    per_channel = [None if tensor is None else tensor.contiguous() for tensor in others[:4]]
    operands: tuple[Any, ...]
    operands = input, *per_channel, *(others[4:] or (None, None))
    pipeline = _cached_plan(fingerprints(operands), norm, dtype, keeps, input.device)
    trace.note(norm.op, pipeline, input, backward="torch" * needs_gradient)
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
    output = output_layout(layouts[0], dtype, norm.channels_last)
    return plan(Problem._make([*layouts, norm, output, keeps]), describe(device))


def _fake(op: str, *arguments: Any) -> list[Tensor]:
    dtype, keeps, _, input = arguments[5:9]
    output = output_layout(Layout.of_fake(input), dtype).empty(input.device)
    shape = input.shape[op == "batch_norm" : 2]
    return [output] + [input.new_empty(shape, dtype=torch.float32) for _ in range(2 * keeps)]


@opaque(
    "norm(str op, float eps, str activation, float slope, int groups, int dim, ScalarType dtype, "
    "bool keeps_statistics, bool needs_gradient, Tensor input, Tensor? weight, Tensor? bias, "
    "Tensor? mean, Tensor? variance) -> Tensor[]",
    _fake,
)
def _op(
    op: str, eps: float, name: str, slope: float, groups: int, dim: int, *arguments: Any
) -> list[Tensor]:
    return _run(Norm(op, eps, Nonlinearity(name, slope), groups, dim), *arguments)
