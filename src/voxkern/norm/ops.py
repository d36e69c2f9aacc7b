"""The public norms, and their checks."""

import torch
from torch import Tensor

from voxkern.norm.forward import normalize, run_fallback
from voxkern.norm.problem import Norm, check
from voxkern.norm.reference import Operands, Running
from voxkern.runtime import routing
from voxkern.runtime.activation import ActivationArgument, parse_activation
from voxkern.runtime.arguments import autocast_dtype, check_tensor, distinct_dims, integer, real

_NO_RUNNING = Running()


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationArgument = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, then the activation. It keeps channels-last.

    activation: "silu", "relu", "gelu", "leaky_relu" or ("leaky_relu", slope).
    """
    groups = integer("num_groups", num_groups, 1)
    norm = Norm("group_norm", real("eps", eps), parse_activation(activation), groups)
    return _check_and_run(norm, Operands(input, weight, bias))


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
    activation: ActivationArgument = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, then the activation. It keeps channels-last."""
    norm = Norm("instance_norm", real("eps", eps), parse_activation(activation))
    rate = real("momentum", momentum) if use_input_stats else None
    running = Running(running_mean, running_var, rate)
    return _check_and_run(norm, Operands(input, weight, bias), running)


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
    activation: ActivationArgument = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then the activation. It keeps channels-last."""
    norm = Norm("batch_norm", real("eps", eps), parse_activation(activation))
    running = Running(running_mean, running_var, real("momentum", momentum) if training else None)
    return _check_and_run(norm, Operands(input, weight, bias), running)


def rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    dim: int = 1,
    activation: ActivationArgument = None,
) -> Tensor:
    """activation(input / sqrt(mean(input², dim) + eps) * weight + bias), in the input's type.

    `weight` and `bias` have one value for per index of `dim`. It keeps channels-last.
    """
    check_tensor("input", input)
    (dim,) = distinct_dims("dim", [dim], max(input.dim(), 1))
    norm = Norm("rms_norm", real("eps", eps), parse_activation(activation), dim=dim)
    return _check_and_run(norm, Operands(input, weight, bias))


def _check_and_run(norm: Norm, operands: Operands, running: Running = _NO_RUNNING) -> Tensor:
    (input, weight, bias, _, _), (mean, variance, _) = operands, running
    check_tensor("input", input)
    check(norm, input, weight=weight, bias=bias, running_mean=mean, running_var=variance)
    _check_statistics(norm, input, running)
    if fallback := routing.route(*operands, mean, variance):
        return run_fallback(norm, operands, running, fallback)
    widens = norm.op == "group_norm" and input.device.type != "cpu" and autocast_dtype(input)
    return normalize(norm, operands, running, torch.float32 if widens else input.dtype)[0]


def _check_statistics(norm: Norm, input: Tensor, running: Running) -> None:
    mean, variance, momentum = running
    if momentum is None and (mean is None or variance is None):
        raise RuntimeError("running_mean and running_var must be given, or the input's be used")
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must be given together")
    if routing.needs_gradient(mean, variance):
        raise RuntimeError(f"{norm.op} is not differentiable in running_mean or running_var")
    uses_input_stats = momentum is not None and norm.op in ("batch_norm", "instance_norm")
    if norm.op == "batch_norm" and (norm.eps < 0 or (uses_input_stats and norm.eps == 0)):
        raise ValueError(f"eps must be positive, or 0 outside training, but got {norm.eps}")
    one_a_group = norm.op == "group_norm" and input.numel() == norm.groups
    if one_a_group or (uses_input_stats and norm.reduced_count(input.shape) == 1):
        per, shape = "group" if one_a_group else "channel", tuple(input.shape)
        raise ValueError(
            f"{norm.op} needs more than one value a {per}, but input has shape {shape}"
        )
