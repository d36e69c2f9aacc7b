"""Linear upsampling of a volume: autograd, and the custom op."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.resample.problem import Linear
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import Fallback
from voxkern.runtime.builtin import aten
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import custom_op, fast_apply
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_key


class Request(NamedTuple):
    size: tuple[int, ...]  # of the result
    dtype: torch.dtype
    factors: tuple[float, ...] | None  # scale factors. If given, they and not `size` space pixels.
    align_corners: bool


def interpolate(input: Tensor, request: Request, fallback: Fallback | None) -> Tensor:
    """Saves no tensor, and nor does PyTorch's op, so a checkpoint may recompute with either."""
    if fallback:
        trace.note("interpolate", fallback, input)
        size, dtype, factors, align_corners = request
        result = aten.upsample_trilinear3d(input.to(dtype), size, align_corners, *factors or ())
        return result.to(dtype)  # type: ignore[no-any-return]
    if routing.needs_gradient(input):
        return _differentiable(input, request)  # type: ignore[no-any-return]
    return _resample(input, False, request)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, request: Request) -> Tensor:
        context.call = request, input.shape, input.dtype
        return _resample(input, False, request)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (size, _, factors, align_corners), shape, dtype = context.call
        if routing.backward_needs_torch(gradient):
            geometry = size, shape, align_corners, *(factors or ())
            return aten.upsample_trilinear3d_backward(gradient, *geometry), None
        request = Request(tuple(shape[2:]), dtype, factors, align_corners)
        return _resample(gradient, True, request), None


_differentiable = fast_apply(_Differentiable)


def _result(input: TensorMeta, request: Request) -> TensorMeta:
    return TensorMeta.dense((*input.shape[:2], *request.size), request.dtype, channels_last=True)


def _fake(input: Tensor, back: bool, request: Request) -> Tensor:
    return _result(TensorMeta.of_fake(input), request).empty(input.device)


@custom_op(
    "interpolate(Tensor input, bool back, SymInt[] size, ScalarType dtype, float[]? factors, "
    "bool align_corners) -> Tensor",
    _fake,
)
def _resample(input: Tensor, back: bool, request: Request) -> Tensor:
    """With `back`, `input` is the output's gradient, and `request` describes the result."""
    plan = _cached_plan(cache_key(input), back, request)
    trace.note("interpolate gradient" if back else "interpolate", plan, input)
    return plan(input)[0]


@functools.lru_cache(maxsize=4096)
def _cached_plan(input: CacheKey, back: bool, request: Request) -> LaunchPlan:
    from voxkern.resample import plan  # imports Triton, which may be missing

    source = TensorMeta(*input)
    old, new = (source.shape[2:], request.size)[:: -1 if back else 1]
    method = Linear.of(old, new, request.factors, request.align_corners)
    planner = plan.plan_linear_gradient if back else plan.plan
    return planner(source, _result(source, request), method)
