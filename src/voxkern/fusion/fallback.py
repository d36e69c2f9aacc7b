"""The steps of a program that PyTorch runs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxkern.conv import cublas, reference
from voxkern.fusion.convolution import Conv
from voxkern.runtime.backend import Fallback
from voxkern.runtime.builtin import aten, ops
from voxkern.runtime.tensor_meta import TensorMeta


def convolve(
    conv: Conv,
    why: Fallback,
    result: TensorMeta,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    earlier: Tensor | None,
    residual: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
) -> list[Tensor]:
    """Run a fused convolution unfused: the rules expected our kernel, but not this layout."""
    dtype = result.dtype
    with conv.cudnn.in_force(), torch.autocast(input.device.type, enabled=False):
        input = reference.joined(input, earlier, dtype, conv.joins_channels)
        if cublas.unless_imprecise(why, dtype) is cublas.AS_GEMM:
            output = cublas.convolve(input, weight, bias, conv.params, result)
        else:
            if not result.is_dense(channels_last=False):  # cuDNN's result then needs no copy
                weight = TensorMeta.dense(weight.shape, dtype, channels_last=True).holding(weight)
            output = reference.convolve(input, weight, bias, conv.params, dtype)
        if conv.rms_norm:
            mean = output.float().square().mean(1, keepdim=True).clamp_min(conv.rms_norm.floor)
            output = output * ops.rsqrt(mean + conv.rms_norm.eps)
        if gain is not None:
            output = output * gain.view(-1, *[1] * (output.dim() - 2))
        if shift is not None:
            output = output + shift.view(-1, *[1] * (output.dim() - 2))
        if conv.shuffle:
            output = _shuffled(output, conv.shuffle).reshape(result.shape)
        return [in_layout(result, reference.finished(output, residual, conv.activation))]


def _shuffled(output: Tensor, factors: Sequence[int]) -> Tensor:
    """A pixel shuffle as a view, in which each spatial axis is still split into two."""
    rank = len(factors)
    pairs = [dim for axis in range(rank) for dim in (2 + rank + axis, 1 + axis)]
    return output.view(len(output), *factors, -1, *output.shape[2:]).permute(0, 1 + rank, *pairs)


def pad(
    sides: Sequence[tuple[int, int]], mode: str, result: TensorMeta, input: Tensor
) -> list[Tensor]:
    with torch.autocast(input.device.type, enabled=False):
        padded = aten.pad(input, [side for pair in sides[:1:-1] for side in pair], mode)
    return [in_layout(result, padded)]


def in_layout(layout: TensorMeta, tensor: Tensor) -> Tensor:
    """Give a PyTorch result the planned layout. Other strides on unit axes need no copy."""
    axes = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in axes):
        tensor = tensor.as_strided(*layout[:2])
    return layout.holding(tensor)
