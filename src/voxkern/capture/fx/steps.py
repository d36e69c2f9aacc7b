"""The functions that a rewritten graph calls. Their arguments were checked as it was translated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.conv import forward as conv_forward
from voxkern.fusion.graph import Normalize
from voxkern.norm import forward as norm_forward
from voxkern.norm.reference import Operands, Running
from voxkern.pool.ops import pool
from voxkern.pool.problem import Window
from voxkern.resample import forward as resample_forward
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch, beside_hopper, current_backend, decline

Step = Callable[..., Any]


def labelled(step: Step, layer: str, fused: Sequence[str] = ()) -> Step:
    """For `explain`."""

    def run(*operands: Any, **options: Any) -> Any:
        if trace.recording.calls is None:
            return step(*operands, **options)
        with trace.labelled(layer, " ".join(fused)):
            return step(*operands, **options)

    run.__name__ = run.__qualname__ = step.__name__
    return run


def convolution(request: conv_forward.Request) -> Step:
    requests: dict[tuple[str, bool], conv_forward.Request] = {}
    chosen_backend = beside_hopper if request.window.transposed else current_backend

    def convolve(*operands: Any, passes: tuple[bool, bool] = (False, False)) -> Any:
        key = backend, needs_gradient = chosen_backend(), routing.needs_gradient(*operands)
        if key not in requests:
            requests[key] = request._replace(backend=backend, needs_gradient=needs_gradient)
        return conv_forward.convolve(operands, requests[key], passes)

    return convolve


def normalization(settings: Normalize, dtype: torch.dtype) -> Step:
    norm, momentum, _ = settings

    def normalize(*tensors: Any, passes: tuple[bool] = (False,)) -> Any:
        input, weight, bias, mean, variance, slopes, residual, statistics = tensors
        if slopes is not None:
            slopes = slopes.expand(input.shape[1])
        operands = Operands(input, weight, bias, slopes, residual)
        running = Running(mean, variance, momentum)
        if left := _left_to_torch(input):
            return norm_forward.leave_to_torch(norm, operands, running, left).to(dtype), input
        return norm_forward.normalize(norm, operands, running, dtype, statistics, passes[0])

    return normalize


def max_pooling(window: Window, indices: bool) -> Step:
    def max_pool(input: Tensor, passes: tuple[bool] = (False,)) -> Any:
        volume = input if input.dim() == 5 else input.unsqueeze(2)
        results = pool(volume, window, indices, _left_to_torch(input), passes[0])
        results = [each if input.dim() == 5 else each.squeeze(2) for each in results]
        return tuple(results[:2]) if indices else results[0], results[-1]

    return max_pool


def interpolation(dtype: torch.dtype, factors: Sequence[float] | None, corners: bool) -> Step:
    def interpolate(input: Tensor, size: Sequence[int] | None) -> Tensor:
        volume = input if input.dim() == 5 else input.unsqueeze(2)
        missing = 5 - input.dim()
        if size is None:
            size = list(map(_scaled, input.shape[2:], factors or ()))
        all_factors = factors and (*[1.0] * missing, *factors)
        request = resample_forward.Request((*[1] * missing, *size), dtype, all_factors, corners)  # type: ignore[arg-type]
        result = resample_forward.interpolate(volume, request, _left_to_torch(input))
        return result.squeeze(2) if missing else result

    return interpolate


def _scaled(size: int, factor: float) -> int:
    return size * int(factor) if factor % 1 == 0 else math.floor(size * factor)


def reported(function: Step, op: str, reason: str) -> Step:
    """A convolution that runs as stock."""

    def stock(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)][:2]
        backward = "torch" * result.requires_grad
        trace.note(op, LeftToTorch(reason), *tensors, dtype=result.dtype, backward=backward)
        return result

    return stock


def with_unit_axes(tensor: Tensor, is_unit: Sequence[bool]) -> Tensor:
    """Its other axes stay as they are, whatever their sizes."""
    sizes = iter([size for size in tensor.shape if size != 1])
    return tensor.reshape([1 if unit else next(sizes) for unit in is_unit])


def _left_to_torch(input: Tensor) -> LeftToTorch | None:
    backend = beside_hopper()
    reason = routing.obstacle_on(input.device, backend)
    return decline(backend, reason) if reason else None
