"""Changing the order of a tensor's axes in memory. Its gradient gets the original order back."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.runtime import routing, trace
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import fast_apply, is_compiling
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_key


def reordered(tensor: Tensor, inner_first: Sequence[int], copies: bool = False) -> Tensor:
    """A dense copy in this memory order. Without `copies`, a match is returned as it is."""
    if is_compiling():  # the compiler fuses the copy into a neighbour, or finds that it needs none
        return _copied(tensor, inner_first, in_torch=True)
    if not copies and tensor.stride() == _strides(tensor.shape, inner_first):
        return tensor
    if routing.needs_gradient(tensor):
        return _differentiable(tensor, inner_first)  # type: ignore[no-any-return]
    return _copied(tensor, inner_first)


def with_its_own_gradient_order(tensor: Tensor) -> Tensor:
    """The same tensor, whose gradient is put into its memory order, whatever a reader sends."""
    if is_compiling() or not routing.needs_gradient(tensor):
        return tensor
    return _differentiable(tensor, None)  # type: ignore[no-any-return]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, inner_first: Sequence[int] | None) -> Tensor:
        context.inner_first = _order(tensor.shape, tensor.stride())
        return tensor if inner_first is None else _copied(tensor, inner_first)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not internals.has_storage(gradient) or routing.unsupported(gradient, any_dtype=True):
            order = context.inner_first[::-1]  # as for a batch of gradients, in PyTorch's own ops
            back = [order.index(axis) for axis in range(len(order))]
            return gradient.permute(order).contiguous().permute(back), None
        return reordered(gradient, context.inner_first), None


_differentiable = fast_apply(_Differentiable)


def _copied(tensor: Tensor, inner_first: Sequence[int], in_torch: bool = False) -> Tensor:
    if in_torch or tensor.dim() < 2 or tensor.numel() == 0 or routing.cannot_run_triton(tensor):
        layout = TensorMeta.ordered(tensor.shape, tensor.dtype, inner_first)
        return layout.empty(tensor.device).copy_(tensor)
    plan = _cached_plan(cache_key(tensor), inner_first)
    trace.note("copy", plan, tensor, fused="layout")
    return plan(tensor)[0]


@functools.lru_cache(maxsize=4096)
def _strides(shape: Sequence[int], inner_first: Sequence[int]) -> tuple[int, ...]:
    return TensorMeta.ordered(shape, torch.float32, inner_first).strides


@functools.lru_cache(maxsize=4096)
def _order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return TensorMeta(shape, strides, torch.float32).inner_first()


@functools.lru_cache(maxsize=4096)
def _cached_plan(source: CacheKey, inner_first: Sequence[int]) -> LaunchPlan:
    from voxkern.permute.plan import plan  # imports Triton, which may be missing

    layout = TensorMeta(*source)
    return plan(layout, TensorMeta.ordered(layout.shape, layout.dtype, inner_first))
