"""Average pooling of a volume: autograd, and the ops that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.permute.reorder import reordered
from voxkern.pool.problem import Window, output_shape
from voxkern.resample.problem import Average
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import Fallback
from voxkern.runtime.builtin import aten
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import applier, flat_op
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_key

_METHOD = "int[] size, int[] stride, int[] padding, bool counts_padding"
_CHANNELS_LAST = 1, 4, 3, 2, 0


class Request(NamedTuple):
    method: Average
    ceil_mode: bool
    # With a depth of one. PyTorch's 3D op refuses some windows that its 2D op takes.
    is_image: bool

    def in_torch(self, suffix: str, *volumes: Tensor) -> Tensor:
        """In fp32, as the CPU has no other type in 3D."""
        *sizes, counts_padding = self.method
        op = getattr(aten, f"avg_pool{3 - self.is_image}d{suffix}")
        tensors = [(each.squeeze(2) if self.is_image else each).float() for each in volumes]
        window = [each[self.is_image :] for each in sizes]
        result: Tensor = op(*tensors, *window, self.ceil_mode, counts_padding, None)
        return (result.unsqueeze(2) if self.is_image else result).to(volumes[0].dtype)


def average_pool(
    input: Tensor, request: Request, left: Fallback | None, passes: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the input for its later readers. With `passes`, their gradient comes back
    through this layer, whose kernel adds it to its own.
    """
    if not routing.needs_gradient(input):
        return _forward(input, request, left), input
    results = _differentiable(input, request, left, passes)
    return results[0], results[1] if passes else input


def _forward(input: Tensor, request: Request, left: Fallback | None) -> Tensor:
    if left:
        trace.note("average_pool", left, input)
        return request.in_torch("", input).detach()  # not as a view
    window = Window(*request.method[:3], (1, 1, 1), request.ceil_mode)
    return _pool(input, output_shape(input.shape, window), *request.method)


class _Differentiable(torch.autograd.Function):
    """It saves no tensor on any backend, so a checkpoint may recompute with another."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, request: Request, left: Fallback | None, passes: bool
    ) -> tuple[Tensor, ...]:
        context.call = request, left, input.shape
        context.set_materialize_grads(False)
        return _forward(input, request, left), *[input] * passes

    @staticmethod
    def backward(context: Any, gradient: Any, added: Any = None) -> tuple[Tensor | None, ...]:
        (request, left, shape), found = context.call, added
        if gradient is not None and (left or routing.backward_needs_torch(gradient, added)):
            like_input = torch.empty((), device=gradient.device).expand(shape)
            found = request.in_torch("_backward", gradient, like_input)
            found = found if added is None else found + added
        elif gradient is not None:
            found = _backward(gradient, tuple(shape), added, *request.method)
        return found, None, None, None


_differentiable = applier(_Differentiable)


def _fake(source: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return TensorMeta.dense(shape, source.dtype, channels_last=True).empty(source.device)


@flat_op(f"average_pool(Tensor input, SymInt[] shape, {_METHOD}) -> Tensor", _fake)
def _pool(input: Tensor, shape: tuple[int, ...], *method: Any) -> Tensor:
    plan = _cached_plan(cache_key(input), shape, method)
    trace.note("average_pool", plan, input)
    return plan(input)[0]


@flat_op(
    f"average_pool_gradient(Tensor gradient, SymInt[] shape, Tensor? added, {_METHOD}) -> Tensor",
    _fake,
)
def _backward(
    gradient: Tensor, shape: tuple[int, ...], added: Tensor | None, *method: Any
) -> Tensor:
    if added is not None:
        added = reordered(added.detach(), _CHANNELS_LAST, copies=not TensorMeta.of(added).aligned)
    adds = added is not None
    plan = _cached_gradient_plan(cache_key(gradient), shape, method, adds)
    trace.note("average_pool gradient", plan, gradient, fused="add" * adds)
    return plan(gradient, added)[0]


@functools.lru_cache(maxsize=4096)
def _cached_plan(input: CacheKey, shape: tuple[int, ...], method: tuple[Any, ...]) -> LaunchPlan:
    from voxkern.resample.plan import plan  # imports Triton, which may be missing

    source = TensorMeta(*input)
    return plan(source, TensorMeta.dense(shape, source.dtype, channels_last=True), Average(*method))


@functools.lru_cache(maxsize=4096)
def _cached_gradient_plan(
    gradient: CacheKey, shape: tuple[int, ...], method: tuple[Any, ...], adds: bool
) -> LaunchPlan:
    from voxkern.resample.plan import plan_average_gradient

    source = TensorMeta(*gradient)
    result = TensorMeta.dense(shape, source.dtype, channels_last=True)
    return plan_average_gradient(source, result, Average(*method), adds)
