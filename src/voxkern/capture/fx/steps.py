"""The functions that a rewritten graph calls. Their arguments were checked as it was translated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.capture.calls.resampling import is_exact_factor
from voxkern.conv import forward as conv_forward
from voxkern.fusion.graph import NormSettings
from voxkern.norm import forward as norm_forward
from voxkern.norm.reference import Operands, Running
from voxkern.pool.ops import pool
from voxkern.pool.problem import Window
from voxkern.resample import average, linear
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import Fallback, beside_cuda, current_backend, fall_back

Step = Callable[..., Any]


def labelled(step: Step, layer: str, fused: Sequence[str] = ()) -> Step:
    """Wrap a step so that `explain` shows its layer and the ops that were fused into it."""

    def run(*operands: Any, **options: Any) -> Any:
        if trace.recording.calls is None:
            return step(*operands, **options)
        with trace.labelled(layer, " ".join(fused)):
            return step(*operands, **options)

    run.__name__ = run.__qualname__ = step.__name__
    return run


def convolution(request: conv_forward.Request) -> Step:
    requests: dict[tuple[str, bool], conv_forward.Request] = {}

    def convolve(*operands: Any, passes: tuple[bool, bool] = (False, False)) -> Any:
        key = chosen, needs_gradient = current_backend(), routing.needs_gradient(*operands)
        if key not in requests:
            backend = request.params.backend_in_a_model(chosen, operands[1].shape)
            algorithm = "direct" if needs_gradient else "any"
            requests[key] = request._replace(
                backend=backend, needs_gradient=needs_gradient, algorithm=algorithm
            )
        return conv_forward.convolve(conv_forward.Operands(*operands), requests[key], passes)

    return convolve


def normalization(settings: NormSettings, dtype: torch.dtype) -> Step:
    norm, momentum, _ = settings

    def normalize(*tensors: Any, passes: tuple[bool] = (False,)) -> Any:
        input, weight, bias, mean, variance, slopes, residual, statistics = tensors
        if slopes is not None:
            slopes = slopes.expand(input.shape[1])
        operands = Operands(input, weight, bias, slopes, residual)
        running = Running(mean, variance, momentum)
        if left := _fallback_for(input):
            return norm_forward.run_fallback(norm, operands, running, left).to(dtype), input
        return norm_forward.normalize(norm, operands, running, dtype, statistics, passes[0])

    return normalize


def max_pooling(window: Window, indices: bool) -> Step:
    def max_pool(input: Tensor, passes: tuple[bool] = (False,)) -> Any:
        volume = input if input.dim() == 5 else input.unsqueeze(2)
        results = pool(volume, window, indices, _fallback_for(input), passes[0])
        results = [each if input.dim() == 5 else each.squeeze(2) for each in results]
        return tuple(results[:2]) if indices else results[0], results[-1]

    return max_pool


def average_pooling(request: average.Request, dtype: torch.dtype) -> Step:
    def average_pool(input: Tensor, passes: tuple[bool] = (False,)) -> Any:
        volume = (input.unsqueeze(2) if request.is_image else input).to(dtype)
        adds = passes[0] and input.dtype == dtype  # the CPU's autocast widens it
        results = average.average_pool(volume, request, _fallback_for(input), adds)
        output, passed = [each.squeeze(2) if request.is_image else each for each in results]
        return output, passed if adds else input

    return average_pool


def interpolation(dtype: torch.dtype, factors: Sequence[float] | None, corners: bool) -> Step:
    def interpolate(input: Tensor, size: Sequence[int] | None) -> Tensor:
        volume = input if input.dim() == 5 else input.unsqueeze(2)
        missing = 5 - input.dim()
        if size is None:
            size = list(map(_scaled, input.shape[2:], factors or ()))
        all_factors = factors and (*[1.0] * missing, *factors)
        request = linear.Request((*[1] * missing, *size), dtype, all_factors, corners)  # type: ignore[arg-type]
        result = linear.interpolate(volume, request, _fallback_for(input))
        return result.squeeze(2) if missing else result

    return interpolate


def _scaled(size: int, factor: float) -> int:
    return size * int(factor) if factor % 1 == 0 else math.floor(size * factor)


def reported(function: Step, op: str, reason: str) -> Step:
    """Wrap a convolution that PyTorch runs, so that `explain` lists it with the reason."""

    def stock(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)][:2]
        backward = "torch" * result.requires_grad
        trace.note(op, Fallback(reason), *tensors, dtype=result.dtype, backward=backward)
        return result

    return stock


def with_unit_axes(tensor: Tensor, is_unit: Sequence[bool]) -> Tensor:
    """Reshape so that just these axes have size 1. The others keep their sizes, in order."""
    sizes = iter([size for size in tensor.shape if size != 1])
    return tensor.reshape([1 if unit else next(sizes) for unit in is_unit])


def repeated(tensor: Tensor, factors: Sequence[int]) -> Tensor:
    """Repeat each element by a factor for each axis. Nearest upsampling keeps channels-last, but
    picks its pixels in fp32, which is exact only for some factors and sizes.
    """
    axes = list(zip(tensor.shape, factors, strict=True))
    is_exact = all(n == 1 or (is_exact_factor(n) and size * n < 2**22) for size, n in axes)
    if is_exact and len(axes) in (4, 5) and max(factors[:2]) == 1:
        upsampled = F.interpolate(tensor, None, [float(factor) for factor in factors[2:]])
        return upsampled.to(tensor.dtype)  # autocast may widen it
    for axis, factor in enumerate(factors):
        tensor = tensor.repeat_interleave(factor, axis) if factor > 1 else tensor
    return tensor


def _fallback_for(input: Tensor) -> Fallback | None:
    backend = beside_cuda()
    reason = routing.unsupported_on(input.device, backend)
    return fall_back(backend, reason) if reason else None
