"""The same convolution from PyTorch's own ops: the `torch` backend, gradients, and the truth."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.conv.arguments import Window, output_shape
from voxkern.runtime.nonlinearity import Nonlinearity


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, dtype: torch.dtype
) -> Tensor:
    if input.dtype != dtype:
        input = input.to(dtype)
    if weight.dtype != dtype:
        weight = weight.to(dtype)
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    input, padding = upsampled(input, window), window.before
    if window.needs_padded_copy:
        input, padding = _pad(input, window), (0,) * len(padding)
    op = F.conv2d if weight.dim() == 4 else F.conv3d
    return op(input, weight, bias, window.stride, padding, window.dilation, window.groups)


def gradients(
    grad_output: Tensor, input: Tensor, weight: Tensor, window: Window, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of input, weight and bias. They can be differentiated again. `window` does not upsample."""
    zeros, dtype = (0,) * len(window.stride), grad_output.dtype
    copied = window.needs_padded_copy
    grad_input, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
        grad_output,
        (_pad(input, window) if copied else input).to(dtype),
        weight.to(dtype),
        [weight.shape[0]],
        window.stride,
        zeros if copied else window.before,
        window.dilation,
        False,
        zeros,
        window.groups,
        wanted,
    )
    if copied and wanted[0]:
        grad_input = _unpad(grad_input, window)
    return (
        grad_input if wanted[0] else None,
        grad_weight if wanted[1] else None,
        grad_bias if wanted[2] else None,
    )


def exact(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """In float64, as one matrix product per tap: PyTorch's own would unfold the input."""
    images, out_channels, *size = output_shape(input.shape, weight.shape, None, window)
    groups = window.groups
    padded = _pad(upsampled(input.double(), window), window).unflatten(1, (groups, -1))
    padded = padded.movedim((1, 2), (0, -1)).contiguous()  # group, image, space..., channel
    filters = weight.double().unflatten(0, (groups, -1)).transpose(1, 2)
    sums = padded.new_zeros(groups, images, *size, out_channels // groups)
    for tap in itertools.product(*map(range, weight.shape[2:])):
        reached = [
            slice(at * dilation, at * dilation + (count - 1) * stride + 1, stride)
            for at, dilation, count, stride in zip(
                tap, window.dilation, size, window.stride, strict=True
            )
        ]
        pixels = padded[:, :, *reached].flatten(1, -2)
        sums.flatten(1, -2).baddbmm_(pixels, filters[..., *tap].contiguous())
    result: Tensor = sums.movedim(0, -2).flatten(-2)
    return (result if bias is None else result + bias.double()).movedim(-1, 1)


def joined(input: Tensor, earlier: Tensor | None, dtype: torch.dtype) -> Tensor:
    return input if earlier is None else torch.cat([earlier.to(dtype), input.to(dtype)], 2)


def upsampled(input: Tensor, window: Window) -> Tensor:
    if max(window.upsample) == 1:
        return input
    size = [n * factor for n, factor in zip(input.shape[2:], window.upsample, strict=True)]
    with torch.autocast(input.device.type, enabled=False):  # which would widen it
        result: Tensor = F.interpolate(input, size)
    return result


def finished(output: Tensor, residual: Tensor | None, activation: Nonlinearity) -> Tensor:
    return activation(output if residual is None else output + residual.to(output.dtype))


def _pad(input: Tensor, window: Window) -> Tensor:
    for mode, replicate in (("replicate", True), ("constant", False)):
        axes = zip(window.padding[::-1], window.replicate[::-1], strict=True)
        sides = [side if kind == replicate else 0 for pair, kind in axes for side in pair]
        if any(sides):
            input = F.pad(input, sides, mode)
    return input


def _unpad(gradient: Tensor, window: Window) -> Tensor:
    """The gradient of `_pad`. PyTorch's own for replicate padding is not deterministic."""
    for axis, (before, after) in enumerate(window.padding, start=2):
        size = gradient.shape[axis] - before - after
        head, gradient, tail = gradient.split([before, size, after], axis)
        if window.replicate[axis - 2]:
            gradient = gradient.clone()
            gradient.select(axis, 0).add_(head.sum(axis))
            gradient.select(axis, -1).add_(tail.sum(axis))
    return gradient
