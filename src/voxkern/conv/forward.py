"""A convolution whose arguments are checked: autograd, the plan cache, and the custom ops.

An eager call goes straight down this file: `convolve`, `_forward`, `_run`, and the plan's launches.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import backward, cublas, fused_backward, reference
from voxkern.conv.fused_backward import of_channel_parts
from voxkern.conv.params import PARAMS_SCHEMA, ConvParams, op_name, output_shape
from voxkern.conv.precision import always_runs_on_cudnn, autocast_only_to, uses_tf32
from voxkern.conv.problem import Problem
from voxkern.conv.select import Plan, select
from voxkern.norm.problem import Grouping
from voxkern.norm.statistics import compute_statistics, fake_statistics
from voxkern.runtime import routing, trace
from voxkern.runtime.activation import IDENTITY, Activation
from voxkern.runtime.backend import Fallback
from voxkern.runtime.device import describe
from voxkern.runtime.library import custom_op, fast_apply, is_compiling
from voxkern.runtime.precompile import compile_ahead
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_keys


class Request(NamedTuple):
    """A convolution call without its tensors."""

    params: ConvParams
    activation: Activation
    dtype: torch.dtype
    backend: str
    needs_gradient: bool = False
    channels_last: bool | None = None  # this and the next two are as in `Problem`
    joins_channels: bool = False
    grouping: Grouping | None = None
    # Only a norm that subtracts each channel's mean reads the result, so the bias's gradient is
    # exactly zero, and needs no pass over memory.
    bias_cancels: bool = False
    algorithm: str = "direct"  # of the forward pass


class Operands(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    earlier: Tensor | None = None
    residual: Tensor | None = None


def convolve(
    operands: Operands, request: Request, passes: tuple[bool, bool] = (False, False)
) -> tuple[Tensor, Tensor | None, Any, Any]:
    """The result, its statistics or None, and the input and `earlier` for their later readers.

    Where `passes` says so, those readers' gradient comes back through this layer, whose kernel
    adds it to its own.
    """
    sources = [operands.input, operands.earlier]
    if request.params.reflect and request.params.phases > 1:
        (operands, request), passes = without_reflection(operands, request), (False, False)
    if not request.needs_gradient:
        output, *statistics = _forward(operands, request)
        return output, statistics[0] if statistics else None, sources[0], sources[1]

    input, weight, bias, earlier, residual = operands
    dtype, activation = request.dtype, request.activation
    if activation != IDENTITY:  # it runs apart, since its gradient needs what went into it
        request = request._replace(activation=IDENTITY, grouping=None)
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
    """Write reflect padding out, where no kernel fuses it: after upsampling, and in a fallback that
    needs a gradient, as PyTorch's own is not deterministic.
    """
    (input, weight, bias, earlier, residual), params = operands, request.params
    if not params.reflect or not (request.needs_gradient or is_compiling() or params.phases > 1):
        return operands, request
    input = reference.joined(input, earlier, request.dtype, request.joins_channels)
    output_shape(input.shape, weight.shape, None, params)  # for its errors
    input, params = reference.reflected(input, params)
    request = request._replace(params=params, joins_channels=False)
    return Operands(input, weight, bias, None, residual), request


def run_fallback(operands: Operands, request: Request, why: Fallback) -> Tensor:
    input, weight, bias, earlier, residual = operands
    why = cublas.unless_imprecise(why, request.dtype)
    _note(operands, request, why)
    if why is cublas.AS_GEMM:
        output = cublas.convolve(input, weight, bias, request.params, _promised(operands, request))
    else:
        input = reference.joined(input, earlier, request.dtype, request.joins_channels)
        output = reference.convolve(input, weight, bias, request.params, request.dtype)
    return reference.finished(output, residual, request.activation)


def _forward(operands: Operands, request: Request) -> list[Tensor]:
    """The result, and then the statistics of `request.grouping`, if a kernel has fused them."""
    if not is_compiling():
        return _run(operands, request)
    if request.grouping is None:
        return [_convolution(operands, request)]
    return _convolution_with_statistics(operands, request)


def _run(operands: Operands, request: Request) -> list[Tensor]:
    input, bias = operands.input, operands.bias
    if bias is not None and not bias.is_contiguous():
        operands = operands._replace(bias=bias.contiguous())
    device = input.device
    chosen = _cached_plan(cache_keys(operands), request, uses_tf32(request.dtype, device), device)
    if isinstance(chosen, Fallback):
        with autocast_only_to(request.dtype, input):
            return [run_fallback(operands, request, chosen)]
    _note(operands, request, chosen)
    return chosen(*operands)


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[CacheKey | None], request: Request, tf32: bool, device: torch.device
) -> Plan:
    problem = _problem([key and TensorMeta(*key) for key in operands], request, tf32)
    return select(problem, describe(device), request.backend)


def _problem(layouts: Sequence[Any], request: Request, tf32: bool = False) -> Problem:
    input, weight, bias, earlier, residual = layouts
    return Problem(
        *(input, weight, bias, request.params, request.dtype),
        tf32=tf32 and always_runs_on_cudnn(weight.shape, request.params),
        channels_last=request.channels_last,
        earlier=earlier,
        residual=residual,
        activation=request.activation,
        joins_channels=request.joins_channels,
        grouping=request.grouping,
        algorithm=request.algorithm,
    )


def _note(operands: Operands, request: Request, chosen: Plan) -> None:
    if not trace.is_listening():
        return
    (input, weight), params, backends = operands[:2], request.params, ""
    if request.needs_gradient and routing.unsupported(*operands):
        backends = "torch"
    elif request.needs_gradient:
        problem = _problem([None if t is None else TensorMeta.of(t) for t in operands], request)
        wanted = [tensor is not None and tensor.requires_grad for tensor in operands[:4]]
        backends = fused_backward.planned_backends(problem, wanted, request.backend, input.device)
    trace.note(op_name(params), chosen, input, weight, dtype=request.dtype, backward=backends)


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
        request: Request,
        passed: Sequence[int],
    ) -> tuple[Tensor | None, ...]:
        context.save_for_backward(input, weight, earlier)
        context.call = request, passed, None if bias is None else bias.dtype
        output, *statistics = _forward(Operands(input, weight, bias, earlier, residual), request)
        if passed or statistics:
            context.set_materialize_grads(False)
            context.mark_non_differentiable(*statistics)
        return output, *[(input, earlier)[position] for position in passed], *statistics

    @staticmethod
    def backward(
        context: Any, gradient: Tensor | None, *others: Tensor
    ) -> tuple[Tensor | None, ...]:
        (request, passed, bias_dtype), needed = context.call, context.needs_input_grad
        added: list[Tensor | None] = [None, None]
        for order, position in enumerate(passed):
            added[position] = others[order]
        if gradient is None:
            return added[0], None, None, added[1], None, None, None
        if request.channels_last and is_compiling():  # the compiler's own kernel then writes it so
            gradient = gradient.movedim(1, -1).contiguous().movedim(-1, 1)
        given = fused_backward.Given(gradient, *context.saved_tensors)
        layer = backward.Layer(
            request.params, request.backend, bias_dtype, bool(request.channels_last)
        )
        wanted = [needed[0], needed[1], needed[2] and not request.bias_cancels, needed[3]]
        of_parts = of_channel_parts if request.joins_channels else fused_backward.gradients
        with autocast_only_to(gradient.dtype, gradient):
            found = of_parts(given, wanted, added, layer)
        if needed[2] and request.bias_cancels:
            found[2] = given.weight.new_zeros(gradient.shape[1], dtype=bias_dtype)
        return *found, gradient if needed[4] else None, None, None


_differentiable = fast_apply(_Differentiable)


def _promised(operands: Operands, request: Request) -> TensorMeta:
    """The result, with the strides that the custom op's fake reports."""
    return _problem(
        [None if t is None else TensorMeta.of_fake(t) for t in operands], request
    ).output()


@functools.lru_cache(maxsize=4096)
def _cached_promise(operands: Sequence[CacheKey | None], request: Request) -> TensorMeta:
    return _problem([key and TensorMeta(*key) for key in operands], request).output()


def _fakes(operands: Operands, request: Request) -> list[Tensor]:
    device = operands.input.device
    compile_ahead(_cached_plan, operands, request, uses_tf32(request.dtype, device), device)
    output = _promised(operands, request).empty(device)
    return [output, fake_statistics(output, request.grouping)] if request.grouping else [output]


_SCHEMA = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor? earlier, Tensor? residual, "
    f"{PARAMS_SCHEMA}, str activation, float slope, ScalarType dtype, str backend, "
    "bool needs_gradient, bool? channels_last=None, bool joins_channels=False, "
    "bool[]? reflect=None"
)
_FIELDS = {"spread": "in_dilation", "activation": "name"}


@custom_op(
    f'convolution({_SCHEMA}, str algorithm="direct") -> Tensor',
    lambda operands, request: _fakes(operands, request)[0],
    **_FIELDS,
)
def _convolution(operands: Operands, request: Request) -> Tensor:
    return _cached_promise(cache_keys(operands), request).holding(_run(operands, request)[0])


@custom_op(
    f"convolution_with_statistics({_SCHEMA}, int channel_groups=1, bool whole_batch=False, "
    'str algorithm="direct") -> Tensor[]',
    _fakes,
    **_FIELDS,
)
def _convolution_with_statistics(operands: Operands, request: Request) -> list[Tensor]:
    assert request.grouping
    output, *fused = _run(operands, request)
    output = _cached_promise(cache_keys(operands), request).holding(output)
    return [output, fused[0] if fused else compute_statistics(output, request.grouping)]
