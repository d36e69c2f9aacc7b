"""The public convolutions: checks, autocast, autograd, and the op that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import backward, product, reference
from voxkern.conv.arguments import (
    WINDOW_SCHEMA,
    Padding,
    PaddingMode,
    Window,
    check_fused,
    check_tensors,
    op_name,
    output_shape,
    parse_transposed_window,
    parse_window,
    working_dtype,
)
from voxkern.conv.plan import Plan, plan
from voxkern.conv.precision import always_runs_on_cudnn, uses_tf32
from voxkern.conv.problem import Problem
from voxkern.runtime import routing, trace
from voxkern.runtime.arguments import Sizes
from voxkern.runtime.backend import LeftToTorch, current_backend, decline
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import applier, opaque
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
    return convolve(input, weight, bias, window, *fused, cast_weight=cast_weight)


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
    return convolve(input, weight, bias, parse_transposed_window(weight.shape[2:], *geometry))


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
    return convolve(input, weight, bias, parse_transposed_window(weight.shape[2:], *geometry))


class _Request(NamedTuple):
    """All of a call but its tensors."""

    window: Window
    activation: Nonlinearity
    dtype: torch.dtype
    backend: str
    channels_last: bool | None = None
    needs_gradient: bool = False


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
    channels_last: bool | None = None,
    bias_cancels: bool = False,
) -> Tensor:
    """`channels_last` sets the format of our kernels' result, which is otherwise PyTorch's.

    `bias_cancels` promises that only a norm that subtracts each channel's mean reads the result.
    The bias's gradient is then exactly zero, and needs no pass over memory.
    """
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
    if window.reflect and (needs_gradient or torch.compiler.is_compiling() or window.phases > 1):
        input = reference.joined(input, earlier, dtype)
        output_shape(input.shape, weight.shape, None, window)  # for its errors
        input, window = reference.reflected(input, window)
        operands = input, weight, bias, None, residual
    request = _Request(window, activation, dtype, backend, channels_last, needs_gradient)

    if reason := routing.obstacle(*operands):
        return _leave_to_torch(operands, request, decline(backend, reason))
    if torch.compiler.is_compiling() and (reason := routing.obstacle_on(input.device, backend)):
        return _leave_to_torch(operands, request, decline(backend, reason))
    if needs_gradient:
        return _differentiably(operands, request, bias_cancels)
    return _forward(operands, request)


def _forward(operands: _Operands, request: _Request) -> Tensor:
    if torch.compiler.is_compiling():
        window, activation, dtype, backend, _, needs_gradient = request
        return _convolution(*operands, *window.flat, *activation, dtype, backend, needs_gradient)
    return _run(operands, request)


def _run(operands: _Operands, request: _Request) -> Tensor:
    input, weight, bias, earlier, residual = operands
    operands = input, weight, _packed(bias), earlier, residual
    chosen = _plan_for(operands, request)
    if isinstance(chosen, LeftToTorch):
        return _leave_to_torch(operands, request, chosen)
    _note(operands, request, chosen)
    return chosen(*operands)[0]


def _packed(per_channel: Tensor | None) -> Tensor | None:
    return None if per_channel is None else per_channel.contiguous()


def _plan_for(operands: Sequence[Any], request: _Request) -> Plan:
    device = operands[0].device
    return _cached_plan(fingerprints(operands), request, uses_tf32(request.dtype, device), device)


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[Fingerprint | None], request: _Request, tf32: bool, device: torch.device
) -> Plan:
    problem = _problem([key and Layout(*key) for key in operands], request, tf32)
    return plan(problem, describe(device), request.backend)


def _problem(layouts: Sequence[Any], request: _Request, tf32: bool = False) -> Problem:
    input, weight, bias, earlier, residual = layouts
    window, activation, dtype, _, channels_last, _ = request
    fused = earlier, residual, activation
    tf32 = tf32 and always_runs_on_cudnn(weight.shape, window)
    return Problem(input, weight, bias, window, dtype, tf32, channels_last, *fused)


def _leave_to_torch(operands: _Operands, request: _Request, why: LeftToTorch) -> Tensor:
    input, weight, bias, earlier, residual = operands
    why = product.unless_imprecise(why, request.dtype)
    _note(operands, request, why)
    if why is product.AS_PRODUCT:
        output = product.convolve(input, weight, bias, _promised(operands, request))
    else:
        input = reference.joined(input, earlier, request.dtype)
        output = reference.convolve(input, weight, bias, request.window, request.dtype)
    return reference.finished(output, residual, request.activation)


def _note(operands: Sequence[Any], request: _Request, chosen: Plan) -> None:
    if torch.compiler.is_compiling() or trace.recording.calls is None:
        return
    (input, weight), window, backends = operands[:2], request.window, ""
    if request.needs_gradient and routing.obstacle(*operands):
        backends = "torch"
    elif request.needs_gradient:
        problem = _problem([None if t is None else Layout.of(t) for t in operands], request)
        wanted = [tensor is not None and tensor.requires_grad for tensor in operands[:4]]
        backends = backward.foreseen(problem, wanted, request.backend, input.device)
    trace.note(op_name(window), chosen, input, weight, dtype=request.dtype, backward=backends)


def _differentiably(operands: _Operands, request: _Request, bias_cancels: bool) -> Tensor:
    """The activation runs apart, since its gradient needs what went into it."""
    input, weight, bias, earlier, residual = operands
    dtype, activation = request.dtype, request.activation
    if input.dtype != dtype:  # the smaller copy is what is saved
        input = input.to(dtype)
    if activation != IDENTITY:
        request = request._replace(activation=IDENTITY)
    return activation(
        _differentiable(input, weight, bias, earlier, residual, request, bias_cancels)
    )


class _Differentiable(torch.autograd.Function):
    """Every backend comes through here, so a checkpoint's recomputation saves the same tensors."""

    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        earlier: Tensor | None,
        residual: Tensor | None,
        request: _Request,
        bias_cancels: bool,
    ) -> Tensor:
        context.save_for_backward(input, weight, earlier)
        context.call = (
            request.window,
            request.backend,
            None if bias is None else bias.dtype,
            bias_cancels,
        )
        return _forward((input, weight, bias, earlier, residual), request)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight, earlier), needed = context.saved_tensors, context.needs_input_grad
        with torch._C.DisableTorchFunctionSubclass():  # a saved activation may stay as it lies
            found = backward.gradients(gradient, input, weight, earlier, needed[:4], *context.call)
        return *found, gradient if needed[4] else None, None, None


_differentiable = applier(_Differentiable)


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
    f"{WINDOW_SCHEMA}, str activation, float slope, ScalarType dtype, str backend, "
    "bool needs_gradient) -> Tensor",
    _fake,
)
def _convolution(*arguments: Any) -> Tensor:
    operands, request = _unflatten(arguments)
    return _promised(operands, request).holding(_run(operands, request))
