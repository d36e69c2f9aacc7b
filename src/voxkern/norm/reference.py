"""The same norms from PyTorch's own ops: the `torch` backend, and gradients."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.norm.problem import Norm


class Running(NamedTuple):
    """Running statistics. With a momentum a norm updates them. With None it normalizes by them."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    momentum: float | None = 0.0


class Operands(NamedTuple):
    """The tensors of a norm that can have a gradient."""

    input: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    slopes: Tensor | None = None  # PReLU weights, one for each channel
    residual: Tensor | None = None


def normalize(norm: Norm, operands: Operands, running: Running) -> Tensor:
    input, weight, bias, slopes, residual = operands
    if norm.op == "group_norm":
        output = F.group_norm(input, norm.groups, weight, bias, norm.eps)
    elif norm.op == "rms_norm":
        output = _rms_norm(input, weight, bias, norm)
    else:
        mean, variance, momentum = running
        op = F.batch_norm if norm.op == "batch_norm" else F.instance_norm
        training = momentum is not None
        output = op(input, mean, variance, weight, bias, training, momentum or 0.0, norm.eps)
    if residual is not None and not norm.residual_last:
        output = output + residual
    output = norm.activation(output) if slopes is None else F.prelu(output, slopes.to(output.dtype))
    return output + residual if residual is not None and norm.residual_last else output


def gradients(
    grad_output: Tensor, norm: Norm, operands: Operands, running: Running
) -> list[Tensor | None]:
    """The gradient of each operand, from PyTorch's ops in fp32. It can be differentiated again."""
    given = {i: tensor for i, tensor in enumerate(operands) if tensor is not None}

    def forward(tensors: dict[int, Tensor]) -> Tensor:
        # Under a batch of gradients, PyTorch's group norm takes only contiguous tensors.
        wide = {i: tensor.float().contiguous() for i, tensor in tensors.items()}
        return normalize(norm, Operands(wide[0], *map(wide.get, range(1, len(operands)))), running)

    # On the CPU, PyTorch's instance norm of one image misreads a channels-last gradient.
    gradient = grad_output.float().contiguous()
    if torch.compiler.is_dynamo_compiling():  # which cannot trace `autograd.grad`
        (found,) = torch.func.vjp(forward, given)[1](gradient)
    else:  # `vjp` refuses to run under saved-tensor hooks
        twice = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that an operand that was computed from another passes no gradient to it.
            aliases = {
                i: t.view_as(t) if twice and t.requires_grad else t.detach().requires_grad_()
                for i, t in given.items()
            }
            output = forward(aliases)
        results = torch.autograd.grad(output, list(aliases.values()), gradient, create_graph=twice)
        found = dict(zip(aliases, results, strict=True))
    return [found.get(i) for i in range(len(operands))]


def _rms_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    square = values.square().mean(norm.dim, keepdim=True)
    values = values * torch.rsqrt(square.clamp_min(norm.floor) + norm.eps)
    per_channel = [-1] + [1] * (input.dim() - 1 - norm.dim)
    if weight is not None:
        values = values * weight.reshape(per_channel)
    if bias is not None:
        values = values + bias.reshape(per_channel)
    return values.to(input.dtype)
