"""The same norms from PyTorch's own ops: the `torch` backend, and gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.norm.problem import Norm


class Running(NamedTuple):
    """Running statistics. With a momentum the norm updates them, and without, it uses them."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    momentum: float | None = 0.0


def normalize(
    norm: Norm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    residual: Tensor | None = None,
) -> Tensor:
    if norm.op == "group_norm":
        output = F.group_norm(input, norm.groups, weight, bias, norm.eps)
    elif norm.op == "rms_norm":
        output = _rms_norm(input, weight, bias, norm.eps, norm.dim)
    else:
        mean, variance, momentum = running
        op = F.batch_norm if norm.op == "batch_norm" else F.instance_norm
        measures = momentum is not None
        output = op(input, mean, variance, weight, bias, measures, momentum or 0.0, norm.eps)
    return norm.activation(output if residual is None else (output + residual).to(output.dtype))


def gradients(
    grad_output: Tensor, norm: Norm, operands: Sequence[Tensor | None], running: Running
) -> list[Tensor | None]:
    """Of input, weight and bias, by running PyTorch's op in fp32. They can be differentiated."""

    def forward(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return normalize(norm, input, weight, bias, running)

    return differentiate(forward, operands, grad_output)


def differentiate(
    function: Callable[..., Tensor], operands: Sequence[Tensor | None], grad_output: Tensor
) -> list[Tensor | None]:
    """The gradient of each operand that is there, with the function run on them in fp32."""
    given = {i: tensor for i, tensor in enumerate(operands) if tensor is not None}

    def forward(tensors: dict[int, Tensor]) -> Tensor:
        return function(*[tensors[i].float() if i in given else None for i in range(len(operands))])

    # On the CPU, PyTorch's instance norm of one image misreads a channels-last gradient.
    gradient = grad_output.float().contiguous()
    if torch.compiler.is_compiling():  # which cannot trace `autograd.grad`
        (found,) = torch.func.vjp(forward, given)[1](gradient)
    else:  # `vjp` refuses to run under saved-tensor hooks
        found = _differentiate(forward, given, gradient)
    return [found.get(i) for i in range(len(operands))]


def _differentiate(
    forward: Callable[[dict[int, Tensor]], Tensor], given: dict[int, Tensor], grad_output: Tensor
) -> dict[int, Tensor]:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that an operand that was computed from another passes no gradient on to it.
        aliases = {
            i: t.view_as(t) if again and t.requires_grad else t.detach().requires_grad_()
            for i, t in given.items()
        }
        output = forward(aliases)
    found = torch.autograd.grad(output, list(aliases.values()), grad_output, create_graph=again)
    return dict(zip(aliases, found, strict=True))


def _rms_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dim: int
) -> Tensor:
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    values = values * torch.rsqrt(values.square().mean(dim, keepdim=True) + eps)
    per_channel = [-1] + [1] * (input.dim() - 1 - dim)
    if weight is not None:
        values = values * weight.reshape(per_channel)
    if bias is not None:
        values = values + bias.reshape(per_channel)
    return values.to(input.dtype)
