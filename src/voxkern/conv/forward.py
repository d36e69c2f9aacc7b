"""A convolution whose arguments are known to be right: autograd, and the ops that `torch.compile`
sees.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import backward, fused_backward, product, reference
from voxkern.conv.arguments import WINDOW_SCHEMA, Window, op_name, output_shape
from voxkern.conv.plan import Plan, plan
from voxkern.conv.precision import always_runs_on_cudnn, uses_tf32
from voxkern.conv.problem import Problem
from voxkern.norm.problem import Measure
from voxkern.norm.statistics import fake_statistics, measure
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import applier, is_compiling, opaque
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity
from voxkern.runtime.rehearsal import compile_ahead


class Request(NamedTuple):
    """All of a call but its tensors."""

    window: Window
    activation: Nonlinearity
    dtype: torch.dtype
    backend: str
    needs_gradient: bool = False
    channels_last: bool | None = None  # this and the next two are as in `Problem`
    joins_channels: bool = False
    measure: Measure | None = None
    # Only a norm that subtracts each channel's mean reads the result, so the bias's gradient is
    # exactly zero, and needs no pass over memory.
    bias_cancels: bool = False


# Input, weight, bias, earlier and residual.
Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]


def convolve(
    operands: Operands, request: Request, passes: tuple[bool, bool] = (False, False)
) -> tuple[Tensor, Tensor | None, Any, Any]:
    """The result, its statistics or None, and the input and `earlier` for their later readers.

    Where `passes` says so, those readers' gradient comes back through this layer, whose kernel
    adds it to its own.
    """
    sources = [operands[0], operands[3]]
    if request.window.reflect and request.window.phases > 1:
        (operands, request), passes = without_reflection(operands, request), (False, False)
    if not request.needs_gradient:
        output, *measured = _forward(operands, request)
        return output, measured[0] if measured else None, sources[0], sources[1]

    input, weight, bias, earlier, residual = operands
    dtype, activation = request.dtype, request.activation
    if activation != IDENTITY:  # it runs apart, since its gradient needs what went into it
        request = request._replace(activation=IDENTITY, measure=None)
    if input.dtype != dtype:  # the smaller copy is what is saved
        input = input.to(dtype)
    if earlier is not None and earlier.dtype != dtype:
        earlier = earlier.to(dtype)
    passed = [
        position
        for position, tensor in enumerate((input, earlier))
        if passes[position] and tensor is sources[position] and routing.needs_gradient(tensor)
    ]
    output, *others = _differentiable(input, weight, bias, earlier, residual, request, passed)
    for position in passed:
        sources[position] = others.pop(0)
    return activation(output), others[0] if others else None, sources[0], sources[1]


def without_reflection(operands: Operands, request: Request) -> tuple[Operands, Request]:
    """For upsampling, after which no kernel reflects, and for a deterministic fallback."""
    (input, weight, bias, earlier, residual), window = operands, request.window
    if not window.reflect or not (request.needs_gradient or is_compiling() or window.phases > 1):
        return operands, request
    input = reference.joined(input, earlier, request.dtype, request.joins_channels)
    output_shape(input.shape, weight.shape, None, window)  # for its errors
    input, window = reference.reflected(input, window)
    request = request._replace(window=window, joins_channels=False)
    return (input, weight, bias, None, residual), request


def leave_to_torch(operands: Operands, request: Request, why: LeftToTorch) -> Tensor:
    input, weight, bias, earlier, residual = operands
    why = product.unless_imprecise(why, request.dtype)
    _note(operands, request, why)
    if why is product.AS_PRODUCT:
        output = product.convolve(input, weight, bias, _promised(operands, request))
    else:
        input = reference.joined(input, earlier, request.dtype, request.joins_channels)
        output = reference.convolve(input, weight, bias, request.window, request.dtype)
    return reference.finished(output, residual, request.activation)


def _forward(operands: Operands, request: Request) -> list[Tensor]:
    """The result, and then any statistics."""
    if not is_compiling():
        return _run(operands, request)
    arguments = *operands, *request.window.flat, *request.activation, *request[2:7]
    arguments += (request.window.reflect or None,)
    if request.measure is None:
        return [_convolution(*arguments)]
    return _measured_convolution(*arguments, *request.measure)


def _run(operands: Operands, request: Request) -> list[Tensor]:
    input, weight, bias, earlier, residual = operands
    operands = input, weight, None if bias is None else bias.contiguous(), earlier, residual
    device = input.device
    chosen = _cached_plan(fingerprints(operands), request, uses_tf32(request.dtype, device), device)
    if isinstance(chosen, LeftToTorch):
        return [leave_to_torch(operands, request, chosen)]
    _note(operands, request, chosen)
    return chosen(*operands)


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[Fingerprint | None], request: Request, tf32: bool, device: torch.device
) -> Plan:
    problem = _problem([key and Layout(*key) for key in operands], request, tf32)
    return plan(problem, describe(device), request.backend)


def _problem(layouts: Sequence[Any], request: Request, tf32: bool = False) -> Problem:
    input, weight, bias, earlier, residual = layouts
    return Problem(
        *(input, weight, bias, request.window, request.dtype),
        tf32=tf32 and always_runs_on_cudnn(weight.shape, request.window),
        channels_last=request.channels_last,
        earlier=earlier,
        residual=residual,
        activation=request.activation,
        joins_channels=request.joins_channels,
        measure=request.measure,
    )


def _note(operands: Sequence[Any], request: Request, chosen: Plan) -> None:
    if not trace.is_listening():
        return
    (input, weight), window, backends = operands[:2], request.window, ""
    if request.needs_gradient and routing.obstacle(*operands):
        backends = "torch"
    elif request.needs_gradient:
        problem = _problem([None if t is None else Layout.of(t) for t in operands], request)
        wanted = [tensor is not None and tensor.requires_grad for tensor in operands[:4]]
        backends = fused_backward.foreseen(problem, wanted, request.backend, input.device)
    trace.note(op_name(window), chosen, input, weight, dtype=request.dtype, backward=backends)


class _Differentiable(torch.autograd.Function):
    """Every backend comes through here, so a checkpoint's recomputation saves the same tensors."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, ...]:
        input, weight, bias, earlier, residual, request, passed = arguments
        context.save_for_backward(input, weight, earlier)
        context.call = request, passed, None if bias is None else bias.dtype
        output, *measured = _forward((input, weight, bias, earlier, residual), request)
        if passed or measured:
            context.set_materialize_grads(False)
            context.mark_non_differentiable(*measured)
        return output, *[(input, earlier)[position] for position in passed], *measured

    @staticmethod
    def backward(context: Any, gradient: Any, *others: Any) -> tuple[Tensor | None, ...]:
        (request, passed, bias_dtype), needed = context.call, context.needs_input_grad
        added: list[Any] = [None, None]
        for order, position in enumerate(passed):
            added[position] = others[order]
        if gradient is None:
            return added[0], None, None, added[1], None, None, None
        if request.channels_last and is_compiling():  # the compiler's own kernel then writes it so
            gradient = gradient.movedim(1, -1).contiguous().movedim(-1, 1)
        input, weight, earlier = context.saved_tensors
        call = backward.Call(
            request.window, request.backend, bias_dtype, bool(request.channels_last)
        )
        wanted = [needed[0], needed[1], needed[2] and not request.bias_cancels, needed[3]]
        of_parts = (
            fused_backward.of_channel_parts if request.joins_channels else fused_backward.gradients
        )
        found = of_parts(gradient, input, weight, earlier, wanted, added, call)
        if needed[2] and request.bias_cancels:
            found[2] = weight.new_zeros(gradient.shape[1], dtype=bias_dtype)
        return *found, gradient if needed[4] else None, None, None


_differentiable = applier(_Differentiable)


def _unflatten(arguments: Sequence[Any]) -> tuple[Any, Request]:
    window, activation = Window(*arguments[5:14]), Nonlinearity(*arguments[14:16])
    window = window._replace(reflect=arguments[21] or ())
    request = Request(window, activation, *arguments[16:21])
    if arguments[22:]:
        request = request._replace(measure=Measure(*arguments[22:]))
    return arguments[:5], request


def _promised(operands: Operands, request: Request) -> Layout:
    return _problem([None if t is None else Layout.of_fake(t) for t in operands], request).output()


def _fakes(*arguments: Any) -> list[Tensor]:
    operands, request = _unflatten(arguments)
    device = operands[0].device
    compile_ahead(_cached_plan, operands, request, uses_tf32(request.dtype, device), device)
    output = _promised(operands, request).empty(device)
    return [output, fake_statistics(output, *request.measure)] if request.measure else [output]


_SCHEMA = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor? earlier, Tensor? residual, "
    f"{WINDOW_SCHEMA}, str activation, float slope, ScalarType dtype, str backend, "
    "bool needs_gradient, bool? channels_last=None, bool joins_channels=False, "
    "bool[]? reflect=None"
)


@opaque(f"convolution({_SCHEMA}) -> Tensor", lambda *arguments: _fakes(*arguments)[0])
def _convolution(*arguments: Any) -> Tensor:
    operands, request = _unflatten(arguments)
    return _promised(operands, request).holding(_run(operands, request)[0])


@opaque(
    f"measured_convolution({_SCHEMA}, int groups_measured=1, bool whole_batch=False) -> Tensor[]",
    _fakes,
)
def _measured_convolution(*arguments: Any) -> list[Tensor]:
    operands, request = _unflatten(arguments)
    output, *measured = _run(operands, request)
    output = _promised(operands, request).holding(output)
    assert request.measure
    return [output, measured[0] if measured else measure(output, request.measure)]
