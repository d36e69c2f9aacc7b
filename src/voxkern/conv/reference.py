"""The same convolution from PyTorch's own ops: the `torch` backend, and its gradients."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.conv.params import ConvParams
from voxkern.runtime.activation import Activation
from voxkern.runtime.builtin import aten, ops


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, params: ConvParams, dtype: torch.dtype
) -> Tensor:
    if input.dtype != dtype:
        input = input.to(dtype)
    if weight.dtype != dtype:
        weight = weight.to(dtype)
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    if params.transposed:
        transposed = ops.conv_transpose2d if weight.dim() == 4 else ops.conv_transpose3d
        geometry = *params.for_torch(weight.shape[2:]), params.groups, params.dilation
        return cast(Tensor, transposed(input, weight, bias, *geometry))
    input, padding = upsampled(input, params), params.before
    if params.needs_padded_copy:
        input, padding = pad(input, params), (0,) * len(padding)
    op = ops.conv2d if weight.dim() == 4 else ops.conv3d
    return cast(
        Tensor, op(input, weight, bias, params.stride, padding, params.dilation, params.groups)
    )


def gradients(
    gradient: Tensor, input: Tensor, weight: Tensor, params: ConvParams, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The differentiable input, weight and bias gradients of a layer that pads with zeros."""
    zeros, given = (0,) * len(params.stride), gradient
    padded = params.needs_padded_copy and not params.transposed
    stride, padding, output_padding = params.for_torch(weight.shape[2:])
    if padded:
        padding = zeros
    elif params.transposed and (
        min(*padding, *output_padding) < 0 or any(map(operator.ge, output_padding, stride))
    ):
        # PyTorch takes the result with no padding, of which this one is a crop or an extension.
        crops = zip(padding[::-1], output_padding[::-1], strict=True)
        gradient = aten.pad(gradient, [n for crop, more in crops for n in (crop, crop - more)])
        padding = output_padding = zeros
    found = torch.ops.aten.convolution_backward(
        gradient,
        (pad(input, params) if padded else input).to(gradient.dtype),
        weight.to(gradient.dtype),
        [gradient.shape[1]],
        *(stride, padding, params.dilation, params.transposed, output_padding, params.groups),
        wanted,
    )
    results: list[Any] = [
        result if wish else None for result, wish in zip(found, wanted, strict=True)
    ]
    if gradient is not given and wanted[2]:  # the bias also reaches outputs that no tap does
        results[2] = given.sum((0, *range(2, given.dim())))
    if padded and wanted[0]:
        for axis, before in enumerate(params.before, start=2):
            results[0] = results[0].narrow(axis, before, input.shape[axis])
    return results


def joined(
    input: Tensor, earlier: Tensor | None, dtype: torch.dtype, joins_channels: bool = False
) -> Tensor:
    if earlier is None:
        return input if input.dtype == dtype else input.to(dtype)
    return cast(Tensor, ops.cat([earlier.to(dtype), input.to(dtype)], 1 if joins_channels else 2))


def upsampled(input: Tensor, params: ConvParams) -> Tensor:
    if max(params.upsample) == 1:
        return input
    factors = [float(factor) for factor in params.upsample]  # a trace would fix sizes
    kind = input.device.type  # autocast would widen the result, and refuses "meta"
    with nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
        nearest = aten.upsample_nearest2d if len(factors) == 2 else aten.upsample_nearest3d
        result: Tensor = nearest(input, None, factors)
    return result


def finished(output: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    return activation(output if residual is None else output + residual.to(output.dtype))


def pad(input: Tensor, params: ConvParams) -> Tensor:
    for mode in ("reflect", "replicate", "constant"):
        axes = zip(params.padding[::-1], params.modes[::-1], strict=True)
        sides = [side if kind == mode else 0 for pair, kind in axes for side in pair]
        if any(sides):
            # Only `F.pad` knows of a deterministic gradient.
            input = (F.pad if input.requires_grad else aten.pad)(input, sides, mode)
    return input


def reflected(input: Tensor, params: ConvParams) -> tuple[Tensor, ConvParams]:
    """Write out the upsampling and reflect padding. Return that input, and the parameters left.

    It uses slices, since the gradient of PyTorch's own reflect padding is not deterministic.
    """
    input, rank = upsampled(input, params), len(params.stride)
    before, after, replicate = list(params.before), list(params.after), list(params.replicate)
    for i in range(rank):
        if params.modes[i] == "reflect":
            head = input.narrow(2 + i, 1, before[i]).flip(2 + i)
            tail = input.narrow(2 + i, input.shape[2 + i] - 1 - after[i], after[i]).flip(2 + i)
            input = torch.cat([head, input, tail], 2 + i)
            before[i], after[i], replicate[i] = 0, 0, False
    moves = params.stride, tuple(before), tuple(after), params.dilation, params.groups
    return input, ConvParams(*moves, tuple(replicate), (1,) * rank, params.in_dilation)
