"""The public convolutions: checks, autocast, autograd, and the op that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import reference
from voxkern.conv.arguments import (
    Padding,
    Window,
    check_tensors,
    parse_window,
    working_dtype,
)
from voxkern.conv.plan import Plan, plan
from voxkern.conv.problem import Problem
from voxkern.runtime import routing, trace
from voxkern.runtime.arguments import Sizes
from voxkern.runtime.backend import LeftToTorch, current_backend, decline
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprint
from voxkern.runtime.library import opaque


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    cast_weight: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv2d`, with the additions that `conv3d` describes."""
    check_tensors(2, input, weight, bias)
    window = parse_window(weight.shape[2:], stride, padding, dilation, groups, padding_mode)
    return convolve(input, weight, bias, window, cast_weight=cast_weight)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    cast_weight: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv3d`, with three additions.

    padding: an axis may also take a (before, after) pair.
    padding_mode: "zeros" or "replicate".
    cast_weight: accept a weight and bias of another floating type, and compute in the input's.
    """
    check_tensors(3, input, weight, bias)
    window = parse_window(weight.shape[2:], stride, padding, dilation, groups, padding_mode)
    return convolve(input, weight, bias, window, cast_weight=cast_weight)


class _Request(NamedTuple):
    """All of a call but its tensors."""

    window: Window
    dtype: torch.dtype
    backend: str
    prefer_channels_last: bool = False
    needs_gradient: bool = False


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    *,
    cast_weight: bool = False,
    prefer_channels_last: bool = False,
) -> Tensor:
    """With `prefer_channels_last`, our kernels skip their copy to a channels-first result."""
    if input.dim() < weight.dim():
        return convolve(input[None], weight, bias, window, cast_weight=cast_weight).squeeze(0)
    dtype, backend = working_dtype(input, weight, bias, cast_weight), current_backend()
    needs_gradient = torch.is_grad_enabled() and (
        input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    request = _Request(window, dtype, backend, prefer_channels_last, needs_gradient)

    if reason := routing.obstacle(input, weight, bias):
        return _leave_to_torch(input, weight, bias, request, decline(backend, reason))
    if torch.compiler.is_compiling() and (reason := routing.obstacle_on(input.device, backend)):
        return _leave_to_torch(input, weight, bias, request, decline(backend, reason))
    if needs_gradient:
        input = input.to(dtype)  # what is saved should be the smaller copy
        return _Differentiable.apply(input, weight, bias, request)  # type: ignore[no-any-return]
    return _forward(input, weight, bias, request)


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, request: _Request) -> Tensor:
    if torch.compiler.is_compiling():
        window, dtype, backend, _, needs_gradient = request
        return _convolution(input, weight, bias, *window, dtype, backend, needs_gradient)
    return _run(input, weight, bias, request)


def _run(input: Tensor, weight: Tensor, bias: Tensor | None, request: _Request) -> Tensor:
    tf32 = request.dtype == torch.float32 and input.is_cuda and _cudnn_allows_tf32()
    bias = None if bias is None else bias.contiguous()
    keys = fingerprint(input), fingerprint(weight), None if bias is None else fingerprint(bias)
    chosen = _cached_plan(*keys, request, tf32, input.device)
    if isinstance(chosen, LeftToTorch):
        return _leave_to_torch(input, weight, bias, request, chosen)
    if trace.recording.calls is not None:
        _note(input, weight, request, chosen)
    return chosen(input, weight, bias)[0]


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    input: Fingerprint,
    weight: Fingerprint,
    bias: Fingerprint | None,
    request: _Request,
    tf32: bool,
    device: torch.device,
) -> Plan:
    operands = Layout(*input), Layout(*weight), bias and Layout(*bias)
    problem = Problem(*operands, request.window, request.dtype, tf32, request.prefer_channels_last)
    return plan(problem, describe(device), request.backend)


def _cudnn_allows_tf32() -> bool:
    # `allow_tf32` raises once a program has used the newer setting, but this one reflects both.
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def _leave_to_torch(
    input: Tensor, weight: Tensor, bias: Tensor | None, request: _Request, why: LeftToTorch
) -> Tensor:
    _note(input, weight, request, why)
    return reference.convolve(input, weight, bias, request.window, request.dtype)


def _note(input: Tensor, weight: Tensor, request: _Request, chosen: Plan) -> None:
    op, backward = "conv2d" if weight.dim() == 4 else "conv3d", "torch" * request.needs_gradient
    trace.note(op, chosen, input, weight, dtype=request.dtype, backward=backward)


class _Differentiable(torch.autograd.Function):
    """Every backend comes through here, so a checkpoint's recomputation saves the same tensors."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, weight: Tensor, bias: Tensor | None, request: _Request
    ) -> Tensor:
        context.save_for_backward(input, weight)
        context.window = request.window
        return _forward(input, weight, bias, request)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        wanted = context.needs_input_grad[:3]
        with torch._C.DisableTorchFunctionSubclass():  # a saved activation may stay as it lies
            return *reference.gradients(grad_output, input, weight, context.window, wanted), None


def _unflatten(arguments: Sequence[Any]) -> _Request:
    *window, dtype, backend, needs_gradient = arguments
    return _Request(Window(*window), dtype, backend, needs_gradient=needs_gradient)


def _promised(input: Tensor, weight: Tensor, bias: Tensor | None, request: _Request) -> Layout:
    operands = (
        Layout.of_fake(input),
        Layout.of_fake(weight),
        None if bias is None else Layout.of_fake(bias),
    )
    return Problem(*operands, request.window, request.dtype).output()


def _fake(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return _promised(input, weight, bias, _unflatten(arguments)).empty(input.device)


@opaque(
    "convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] before, "
    "int[] after, int[] dilation, int groups, bool replicate, ScalarType dtype, str backend, "
    "bool needs_gradient) -> Tensor",
    _fake,
)
def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    request = _unflatten(arguments)
    output = _run(input, weight, bias, request)
    promised = _promised(input, weight, bias, request)
    if output.stride() == promised.strides:
        return output
    return promised.empty(input.device).copy_(output)  # PyTorch chose a kernel with its own format
