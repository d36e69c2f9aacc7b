"""The public convolutions, and their checks."""

import torch
from torch import Tensor

from voxkern.conv import forward
from voxkern.conv.arguments import (
    Padding,
    PaddingMode,
    check_algorithm,
    check_fused,
    check_tensors,
    parse_params,
    parse_transposed_params,
    working_dtype,
)
from voxkern.conv.forward import Operands
from voxkern.conv.params import ConvParams
from voxkern.runtime import routing
from voxkern.runtime.activation import IDENTITY, Activation, ActivationArgument, parse_activation
from voxkern.runtime.arguments import Sizes
from voxkern.runtime.backend import current_backend, fall_back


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
    activation: ActivationArgument = None,
    algorithm: str = "direct",
) -> Tensor:
    """`torch.nn.functional.conv2d`, with the additions that `conv3d` describes."""
    check_tensors(2, input, weight, bias)
    params = parse_params(
        weight.shape[2:], stride, padding, dilation, groups, padding_mode, upsample
    )
    operands = Operands(input, weight, bias, None, residual)
    return _convolve(operands, params, parse_activation(activation), cast_weight, algorithm)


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
    activation: ActivationArgument = None,
    algorithm: str = "direct",
) -> Tensor:
    """`torch.nn.functional.conv3d`, with additions. They apply in this order:

    earlier: frames that come before the input's, as if joined to it by `torch.cat`.
    upsample: 1 or 2 for each axis. Nearest upsampling, folded into the filter.
    padding: an axis may also take a (before, after) pair.
    padding_mode: "zeros", "replicate" or "reflect", or one of them for each axis.
    cast_weight: accept a weight and bias of another floating type, and compute in the input's.
    residual: a tensor of the result's shape, to add to it.
    activation: "silu", "relu", "gelu", "leaky_relu" or ("leaky_relu", slope).

    algorithm: "direct", or "winograd" for a bf16 layer of 3x3 filters, which is faster if large.
    """
    check_tensors(3, input, weight, bias)
    params = parse_params(
        weight.shape[2:], stride, padding, dilation, groups, padding_mode, upsample
    )
    operands = Operands(input, weight, bias, earlier, residual)
    return _convolve(operands, params, parse_activation(activation), cast_weight, algorithm)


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
    params = parse_transposed_params(weight.shape[2:], *geometry)
    return _convolve(Operands(input, weight, bias), params, IDENTITY, cast_weight=False)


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
    params = parse_transposed_params(weight.shape[2:], *geometry)
    return _convolve(Operands(input, weight, bias), params, IDENTITY, cast_weight=False)


def _convolve(
    operands: Operands,
    params: ConvParams,
    activation: Activation,
    cast_weight: bool,
    algorithm: str = "direct",
) -> Tensor:
    """Finish the checks, give an unbatched call its batch axis, and run it."""
    input, weight, bias, earlier, residual = operands
    if earlier is not None or residual is not None:
        check_fused(input, weight, params, earlier, residual)
    if earlier is not None and earlier.shape[-3] == 0:
        if routing.needs_gradient(earlier):  # it adds zero, and so gets its empty gradient
            input = input + earlier.sum()
        operands, earlier = Operands(input, weight, bias, None, residual), None
    if is_unbatched := input.dim() < weight.dim():
        earlier, residual = [None if t is None else t[None] for t in (earlier, residual)]
        operands = Operands(input[None], weight, bias, earlier, residual)

    dtype, backend = working_dtype(input, weight, bias, cast_weight), current_backend()
    check_algorithm(algorithm, weight.shape, params, dtype)
    needs_gradient = routing.needs_gradient(*operands)
    request = forward.Request(
        params, activation, dtype, backend, needs_gradient, algorithm=algorithm
    )
    reason = routing.unsupported(*operands)
    if not reason and torch.compiler.is_compiling():
        reason = routing.unsupported_on(input.device, backend)
    if reason:
        why = fall_back(backend, reason)
        output = forward.run_fallback(*forward.without_reflection(operands, request), why)
    else:
        output = forward.convolve(operands, request)[0]
    return output.squeeze(0) if is_unbatched else output
