"""Average pooling of a volume: autograd, and the custom ops."""

import functools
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
from voxkern.runtime.library import custom_op, fast_apply
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_key

Shape = tuple[int, ...]
_REST = "SymInt[] shape, int[] size, int[] stride, int[] padding, bool counts_padding"
_CHANNELS_LAST = 1, 4, 3, 2, 0


class Request(NamedTuple):
    method: Average
    ceil_mode: bool
    # A 2D pooling, run as depth 1. PyTorch's 3D op refuses some windows that its 2D op takes.
    is_image: bool

    def in_torch(self, suffix: str, *volumes: Tensor) -> Tensor:
        """Run PyTorch's `avg_pool` op with this suffix, in fp32: 3D on the CPU has no 16 bits."""
        *sizes, counts_padding = self.method
        op = getattr(aten, f"avg_pool{3 - self.is_image}d{suffix}")
        tensors = [(each.squeeze(2) if self.is_image else each).float() for each in volumes]
        window = [each[self.is_image :] for each in sizes]
        result: Tensor = op(*tensors, *window, self.ceil_mode, counts_padding, None)
        return (result.unsqueeze(2) if self.is_image else result).to(volumes[0].dtype)


def average_pool(
    input: Tensor, request: Request, fallback: Fallback | None, passes: bool
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the input for its later readers. With `passes`, their gradient comes
    back through this layer, whose kernel adds it to its own.
    """
    if not routing.needs_gradient(input):
        return _forward(input, request, fallback), input
    results = _differentiable(input, request, fallback, passes)
    return results[0], results[1] if passes else input


def _forward(input: Tensor, request: Request, fallback: Fallback | None) -> Tensor:
    if fallback:
        trace.note("average_pool", fallback, input)
        return request.in_torch("", input).detach()  # not as a view
    window = Window(*request.method[:3], (1, 1, 1), request.ceil_mode)
    return _pool(input, output_shape(input.shape, window), request.method)


class _Differentiable(torch.autograd.Function):
    """Saves no tensor on any backend, so a checkpoint may recompute with another."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, request: Request, fallback: Fallback | None, passes: bool
    ) -> tuple[Tensor, ...]:
        context.call = request, fallback, input.shape
        context.set_materialize_grads(False)
        return _forward(input, request, fallback), *[input] * passes

    @staticmethod
    def backward(context: Any, gradient: Any, added: Any = None) -> tuple[Tensor | None, ...]:
        (request, fallback, shape), found = context.call, added
        if gradient is not None and (fallback or routing.backward_needs_torch(gradient, added)):
            like_input = torch.empty((), device=gradient.device).expand(shape)
            found = request.in_torch("_backward", gradient, like_input)
            found = found if added is None else found + added
        elif gradient is not None:
            found = _backward(gradient, tuple(shape), added, request.method)
        return found, None, None, None


_differentiable = fast_apply(_Differentiable)


def _fake(input: Tensor, shape: Shape, **_: object) -> Tensor:
    return TensorMeta.dense(shape, input.dtype, channels_last=True).empty(input.device)


@custom_op(f"average_pool(Tensor input, {_REST}) -> Tensor", _fake)
def _pool(input: Tensor, shape: Shape, method: Average) -> Tensor:
    plan = _cached_plan(cache_key(input), shape, method, False, False)
    trace.note("average_pool", plan, input)
    return plan(input)[0]


@custom_op(f"average_pool_gradient(Tensor input, Tensor? added, {_REST}) -> Tensor", _fake)
def _backward(input: Tensor, shape: Shape, added: Tensor | None, method: Average) -> Tensor:
    """Here `input` is the output's gradient, and `shape` is that of the forward pass's input."""
    if added is not None:
        added = reordered(added.detach(), _CHANNELS_LAST, copies=not TensorMeta.of(added).aligned)
    plan = _cached_plan(cache_key(input), shape, method, True, added is not None)
    trace.note("average_pool gradient", plan, input, fused="add" * (added is not None))
    return plan(input, added)[0]


@functools.lru_cache(maxsize=4096)
def _cached_plan(key: CacheKey, shape: Shape, pool: Average, back: bool, adds: bool) -> LaunchPlan:
    from voxkern.resample import plan  # imports Triton, which may be missing

    source = TensorMeta(*key)
    result = TensorMeta.dense(shape, source.dtype, channels_last=True)
    if back:
        return plan.plan_average_gradient(source, result, pool, adds)
    return plan.plan(source, result, pool)
