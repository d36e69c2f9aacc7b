"""The public convolutions: checks, autocast, autograd, and the op that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import reference
from voxkern.conv.arguments import (
    Padding,
    Sizes,
    Window,
    check_tensors,
    parse_window,
    working_dtype,
)
from voxkern.conv.plan import Plan, plan
from voxkern.conv.problem import Problem
from voxkern.runtime import tensors, trace
from voxkern.runtime.backend import LeftToTorch, current_backend, decline
from voxkern.runtime.device import describe, made_current
from voxkern.runtime.layout import Fingerprint, Layout, fingerprint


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

    if reason := tensors.obstacle(input, weight, bias):
        return _leave_to_torch(input, weight, bias, request, decline(backend, reason))
    if needs_gradient:
        input = input.to(dtype)  # what is saved should be the smaller copy
    if torch.compiler.is_compiling():
        if backend == "torch" or (backend == "auto" and not input.is_cuda):
            return reference.convolve(input, weight, bias, window, dtype)
        return torch.ops.voxkern.convolution(input, weight, bias, *window, dtype, backend)  # type: ignore[no-any-return]
    if needs_gradient:
        return _Differentiable.apply(input, weight, bias, request)  # type: ignore[no-any-return]
    return _forward(input, weight, bias, request)


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, request: _Request) -> Tensor:
    device = input.device
    tf32 = request.dtype == torch.float32 and input.is_cuda and _cudnn_allows_tf32()
    bias_key = None if bias is None else fingerprint(bias)
    chosen = _cached_plan(fingerprint(input), fingerprint(weight), bias_key, request, tf32, device)
    if isinstance(chosen, LeftToTorch):
        return _leave_to_torch(input, weight, bias, request, chosen)
    if trace.recording.calls is not None:
        _note(input, weight, request, backend=chosen.backend, kernel=chosen.kernel)
    with made_current(device):
        return chosen(input, weight, bias)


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
    _note(input, weight, request, backend="torch", reason=why.reason)
    return reference.convolve(input, weight, bias, request.window, request.dtype)


def _note(input: Tensor, weight: Tensor, request: _Request, **route: str) -> None:
    if not torch.compiler.is_compiling() and (calls := trace.recording.calls) is not None:
        op, operands = f"conv{weight.dim() - 2}d", trace.operands(request.dtype, input, weight)
        calls.append(trace.Call(op, operands, backward="torch" * request.needs_gradient, **route))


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
        with torch._C.DisableTorchFunctionSubclass():  # a saved activation may stay as it lies
            return _backward(context, grad_output)


def _backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = context.saved_tensors
    wanted, others = context.needs_input_grad[:3], context.needs_input_grad[3:]
    gradients = reference.gradients(grad_output, input, weight, context.window, wanted)
    return gradients + (None,) * len(others)


# Eager calls skip the dispatcher, which would double their host time. Compiled ones use this op.
_library = torch.library.Library("voxkern", "FRAGMENT")
_library.define(
    "convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] before, "
    "int[] after, int[] dilation, int groups, bool replicate, ScalarType dtype, str backend) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def _unflatten(arguments: Sequence[Any]) -> _Request:
    *per_axis, groups, replicate, dtype, backend = arguments
    stride, before, after, dilation = map(tuple, per_axis)
    return _Request(Window(stride, before, after, dilation, groups, replicate), dtype, backend)


def _promised_output(
    input: Tensor, weight: Tensor, bias: Tensor | None, request: _Request
) -> Layout:
    def layout(tensor: Tensor) -> Layout:  # a fake tensor has no address
        return Layout(tensor.shape, tensor.stride(), tensor.dtype)

    operands = layout(input), layout(weight), None if bias is None else layout(bias)
    return Problem(*operands, request.window, request.dtype).output()


def _run_op(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    request = _unflatten(arguments)
    output = _forward(input, weight, bias, request)
    promised = _promised_output(input, weight, bias, request)
    if output.stride() == promised.strides:
        return output
    return promised.empty(input.device).copy_(output)  # PyTorch chose a kernel with its own format


def _fake_op(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return _promised_output(input, weight, bias, _unflatten(arguments)).empty(input.device)


def _save_for_op(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.window = _unflatten(inputs[3:]).window


_library.impl("convolution", _run_op, "CompositeExplicitAutograd")
torch.library.register_fake("voxkern::convolution", _fake_op, lib=_library)
torch.library.register_autograd(
    "voxkern::convolution", _backward, setup_context=_save_for_op, lib=_library
)
