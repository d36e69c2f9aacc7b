"""The public convolutions, and their checks."""

import torch
from torch import Tensor

from voxkern.conv import forward
from voxkern.conv.arguments import (
    Padding,
    PaddingMode,
    Window,
    check_fused,
    check_tensors,
    parse_transposed_window,
    parse_window,
    working_dtype,
)
from voxkern.runtime import routing
from voxkern.runtime.arguments import Sizes
from voxkern.runtime.backend import current_backend, decline
from voxkern.runtime.nonlinearity import IDENTITY, Activation, Nonlinearity, parse_activation


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    cast_weight: bool = False,
    upsample: Sizes = 1,
    residual: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """`torch.nn.functional.conv2d`, with the additions that `conv3d` describes."""
    check_tensors(2, input, weight, bias)
    window = parse_window(
        weight.shape[2:], stride, padding, dilation, groups, padding_mode, upsample
    )
    fused = None, residual, parse_activation(activation)
    return _checked(input, weight, bias, window, *fused, cast_weight=cast_weight)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    cast_weight: bool = False,
    earlier: Tensor | None = None,
    upsample: Sizes = 1,
    residual: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """`torch.nn.functional.conv3d`, with additions. They apply in this order:

    earlier: frames that come before the input's, as if joined to it by `torch.cat`.
    upsample: 1 or 2 for each axis. Nearest upsampling, folded into the filter.
    padding: an axis may also take a (before, after) pair.
    padding_mode: "zeros", "replicate" or "reflect", or one of them for each axis.
    cast_weight: accept a weight and bias of another floating type, and compute in the input's.
    residual: a tensor of the result's shape, to add to it.
    activation: "silu", "relu", "gelu", "leaky_relu" or ("leaky_relu", slope).
    """
    check_tensors(3, input, weight, bias)
    window = parse_window(
        weight.shape[2:], stride, padding, dilation, groups, padding_mode, upsample
    )
    fused = earlier, residual, parse_activation(activation)
    return _checked(input, weight, bias, window, *fused, cast_weight=cast_weight)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`."""
    check_tensors(2, input, weight, bias)
    geometry = stride, padding, output_padding, groups, dilation
    return _checked(input, weight, bias, parse_transposed_window(weight.shape[2:], *geometry))


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`."""
    check_tensors(3, input, weight, bias)
    geometry = stride, padding, output_padding, groups, dilation
    return _checked(input, weight, bias, parse_transposed_window(weight.shape[2:], *geometry))


def _checked(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    earlier: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Nonlinearity = IDENTITY,
    *,
    cast_weight: bool = False,
) -> Tensor:
    if earlier is not None or residual is not None:
        check_fused(input, weight, window, earlier, residual)
        if earlier is not None and earlier.shape[-3] == 0:
            if routing.needs_gradient(earlier):  # it adds zero, and so gets its empty gradient
                input = input + earlier.sum()
            earlier = None
    if input.dim() < weight.dim():
        earlier, residual = [None if t is None else t[None] for t in (earlier, residual)]
        batched = input[None], weight, bias, window, earlier, residual, activation
        return _checked(*batched, cast_weight=cast_weight).squeeze(0)
    operands = input, weight, bias, earlier, residual
    dtype, backend = working_dtype(input, weight, bias, cast_weight), current_backend()
    needs_gradient = routing.needs_gradient(*operands)
    request = forward.Request(window, activation, dtype, backend, needs_gradient)
    reason = routing.obstacle(*operands)
    if not reason and torch.compiler.is_compiling():
        reason = routing.obstacle_on(input.device, backend)
    if reason:
        why = decline(backend, reason)
        return forward.leave_to_torch(*forward.without_reflection(operands, request), why)
    return forward.convolve(operands, request)[0]
