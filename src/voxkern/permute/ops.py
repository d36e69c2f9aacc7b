"""`permute`, and layout changes for the rest of the library."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.runtime import routing, trace
from voxkern.runtime.arguments import check_tensor, distinct_dims
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import custom_op, fast_apply
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_key


def permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    """`torch.permute`, but into a new contiguous tensor. Every bit is kept."""
    check_tensor("input", input)
    if not isinstance(dims, (tuple, list)):
        raise TypeError(f"dims must be a sequence of integers, but got {dims!r}")
    if len(dims) != input.dim():
        raise RuntimeError(f"dims={dims} must name each axis of shape {tuple(input.shape)}")
    order = distinct_dims("dims", dims, input.dim())
    if fallback := routing.route(input, any_dtype=True):
        trace.note("permute", fallback, input)
        return _reference(input, order)
    if routing.needs_gradient(input):
        return _differentiable(input, order)  # type: ignore[no-any-return]
    return _permute(input, order, False)


def _reference(input: Tensor, dims: tuple[int, ...]) -> Tensor:
    return input.permute(dims).clone(memory_format=torch.contiguous_format)


def _fake(input: Tensor, dims: tuple[int, ...], needs_gradient: bool) -> Tensor:
    return input.new_empty([input.shape[dim] for dim in dims])


@custom_op("permute(Tensor input, int[] dims, bool needs_gradient) -> Tensor", _fake)
def _permute(input: Tensor, dims: tuple[int, ...], needs_gradient: bool) -> Tensor:
    plan = _cached_plan(cache_key(input), dims)
    trace.note("permute", plan, input, backward="triton" * needs_gradient)
    return plan(input)[0]


@functools.lru_cache(maxsize=4096)
def _cached_plan(input: CacheKey, dims: Sequence[int]) -> LaunchPlan:
    from voxkern.permute.plan import plan  # imports Triton, which may be missing

    shape, strides = (tuple(values[dim] for dim in dims) for values in input[:2])
    return plan(TensorMeta(shape, strides, *input[2:]))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, dims: tuple[int, ...]) -> Tensor:
        context.inverse = tuple([dims.index(dim) for dim in range(len(dims))])
        return _permute(input, dims, True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if routing.backward_needs_torch(gradient, any_dtype=True):
            return _reference(gradient, context.inverse), None
        return _permute(gradient, context.inverse, False), None


_differentiable = fast_apply(_Differentiable)


def contiguous(tensor: Tensor) -> Tensor:
    """Like `Tensor.contiguous`, but unit axes also get dense strides, and autograd is skipped."""
    if tensor.is_contiguous():
        dense = TensorMeta.dense(tensor.shape, tensor.dtype, channels_last=False)
        return tensor.as_strided(dense.shape, dense.strides)
    if routing.cannot_run_triton(tensor):
        return tensor.contiguous()
    return _cached_plan(cache_key(tensor), range(tensor.dim()))(tensor)[0]
