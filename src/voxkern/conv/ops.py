"""The public convolutions: checks, autocast, autograd, and the op that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import reference
from voxkern.conv.arguments import (
    Padding,
    PaddingMode,
    Window,
    check_fused,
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
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import opaque
from voxkern.runtime.nonlinearity import IDENTITY, SILU, Activation, Nonlinearity, parse_activation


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
    return convolve(input, weight, bias, window, *fused, cast_weight=cast_weight)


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
    padding_mode: "zeros" or "replicate", or one of them for each axis.
    cast_weight: accept a weight and bias of another floating type, and compute in the input's.
    residual: a tensor of the result's shape, to add to it.
    activation: "silu", "relu", "gelu", "leaky_relu" or ("leaky_relu", slope).
    """
    check_tensors(3, input, weight, bias)
    window = parse_window(
        weight.shape[2:], stride, padding, dilation, groups, padding_mode, upsample
    )
    fused = earlier, residual, parse_activation(activation)
    return convolve(input, weight, bias, window, *fused, cast_weight=cast_weight)


class _Request(NamedTuple):
    """All of a call but its tensors."""

    window: Window
    activation: Nonlinearity
    dtype: torch.dtype
    backend: str
    prefer_channels_last: bool = False
    needs_gradient: bool = False
    rms_eps: float | None = None


# Input, weight, bias, earlier and residual.
_Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    earlier: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Nonlinearity = IDENTITY,
    *,
    cast_weight: bool = False,
    prefer_channels_last: bool = False,
) -> Tensor:
    """With `prefer_channels_last`, our kernels skip their copy to a channels-first result."""
    if earlier is not None or residual is not None:
        check_fused(input, weight, window, earlier, residual)
        if earlier is not None and earlier.shape[-3] == 0:
            earlier = None
    if input.dim() < weight.dim():
        earlier, residual = [None if t is None else t[None] for t in (earlier, residual)]
        batched = input[None], weight, bias, window, earlier, residual, activation
        return convolve(*batched, cast_weight=cast_weight).squeeze(0)
    operands = input, weight, bias, earlier, residual
    dtype, backend = working_dtype(input, weight, bias, cast_weight), current_backend()
    needs_gradient = routing.needs_gradient(*operands)
    request = _Request(window, activation, dtype, backend, prefer_channels_last, needs_gradient)

    if reason := routing.obstacle(*operands):
        return _leave_to_torch(operands, request, decline(backend, reason))
    if torch.compiler.is_compiling() and (reason := routing.obstacle_on(input.device, backend)):
        return _leave_to_torch(operands, request, decline(backend, reason))
    return _differentiably(operands, request) if needs_gradient else _forward(operands, request)


def convolve_and_normalize(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    earlier: Tensor | None,
    gain: Tensor | None,
    eps: float,
) -> Tensor | None:
    """For a recipe: the convolution, an RMS norm and SiLU in one kernel, or None if none can."""
    check_fused(input, weight, window, earlier, None)
    if gain is not None and (gain.shape, gain.device) != (weight.shape[:1], input.device):
        return None
    dtype = working_dtype(input, weight, bias, cast_weight=False)
    request = _Request(window, SILU, dtype, current_backend(), True, rms_eps=eps)
    operands = input, weight, _packed(bias), earlier, None, _packed(gain)
    chosen = _plan_for(operands, request)
    if isinstance(chosen, LeftToTorch):
        return None
    _note(input, weight, request, chosen)
    return chosen(*operands)[0]


def _differentiably(operands: _Operands, request: _Request) -> Tensor:
    """PyTorch's backward kernels know no fusions, so those are separate ops here."""
    input, weight, bias, earlier, residual = operands
    window, dtype = request.window, request.dtype
    input = reference.joined(input, earlier, dtype).to(dtype)  # the smaller copy is what is saved
    window_alone = window._replace(upsample=(1,) * len(window.upsample))
    alone = request._replace(window=window_alone, activation=IDENTITY)
    output = _Differentiable.apply(reference.upsampled(input, window), weight, bias, alone)
    return reference.finished(output, residual, request.activation)


def _forward(operands: _Operands, request: _Request) -> Tensor:
    if torch.compiler.is_compiling():
        window, activation, dtype, backend, _, needs_gradient, _ = request
        return _convolution(*operands, *window, *activation, dtype, backend, needs_gradient)
    return _run(operands, request)


def _run(operands: _Operands, request: _Request) -> Tensor:
    input, weight, bias, earlier, residual = operands
    operands = input, weight, _packed(bias), earlier, residual
    chosen = _plan_for(operands, request)
    if isinstance(chosen, LeftToTorch):
        return _leave_to_torch(operands, request, chosen)
    if trace.recording.calls is not None:
        _note(input, weight, request, chosen)
    return chosen(*operands)[0]


def _packed(per_channel: Tensor | None) -> Tensor | None:
    return None if per_channel is None else per_channel.contiguous()


def _plan_for(operands: Sequence[Any], request: _Request) -> Plan:
    input = operands[0]
    tf32 = request.dtype == torch.float32 and input.is_cuda and _cudnn_allows_tf32()
    return _cached_plan(fingerprints(operands), request, tf32, input.device)


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[Fingerprint | None], request: _Request, tf32: bool, device: torch.device
) -> Plan:
    problem = _problem([key and Layout(*key) for key in operands], request, tf32)
    return plan(problem, describe(device), request.backend)


def _problem(layouts: Sequence[Any], request: _Request, tf32: bool = False) -> Problem:
    input, weight, bias, earlier, residual, *gain = layouts
    window, activation, dtype, _, channels_last, _, rms_eps = request
    fused: tuple[Any, ...] = earlier, residual, activation, rms_eps, *gain
    return Problem(input, weight, bias, window, dtype, tf32, channels_last, *fused)


def _cudnn_allows_tf32() -> bool:
    # `allow_tf32` raises once a program has used the newer setting, but this one reflects both.
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def _leave_to_torch(operands: _Operands, request: _Request, why: LeftToTorch) -> Tensor:
    input, weight, bias, earlier, residual = operands
    _note(input, weight, request, why)
    input = reference.joined(input, earlier, request.dtype)
    output = reference.convolve(input, weight, bias, request.window, request.dtype)
    return reference.finished(output, residual, request.activation)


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
        return _forward((input, weight, bias, None, None), request)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        wanted = context.needs_input_grad[:3]
        with torch._C.DisableTorchFunctionSubclass():  # a saved activation may stay as it lies
            return *reference.gradients(grad_output, input, weight, context.window, wanted), None


def _unflatten(arguments: Sequence[Any]) -> tuple[Any, _Request]:
    *window, name, slope, dtype, backend, needs_gradient = arguments[5:]
    activation = Nonlinearity(name, slope)
    request = _Request(Window(*window), activation, dtype, backend, needs_gradient=needs_gradient)
    return arguments[:5], request


def _promised(operands: _Operands, request: _Request) -> Layout:
    return _problem([None if t is None else Layout.of_fake(t) for t in operands], request).output()


def _fake(*arguments: Any) -> Tensor:
    return _promised(*_unflatten(arguments)).empty(arguments[0].device)


@opaque(
    "convolution(Tensor input, Tensor weight, Tensor? bias, Tensor? earlier, Tensor? residual, "
    "int[] stride, int[] before, int[] after, int[] dilation, int groups, bool[] replicate, "
    "int[] upsample, str activation, float slope, ScalarType dtype, str backend, "
    "bool needs_gradient) -> Tensor",
    _fake,
)
def _convolution(*arguments: Any) -> Tensor:
    operands, request = _unflatten(arguments)
    output, promised = _run(operands, request), _promised(operands, request)
    if output.stride() == promised.strides:
        return output
    return promised.empty(output.device).copy_(output)  # PyTorch chose a kernel with its own format
