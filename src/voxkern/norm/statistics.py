"""Computing a norm's statistics in a pass of their own, and updating its running statistics."""

from typing import Any

import torch
from torch import Tensor

from voxkern.norm.problem import Grouping, Norm
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import custom_op, is_compiling
from voxkern.runtime.precompile import compile_ahead, plan_cache
from voxkern.runtime.tensor_meta import TensorMeta, cache_keys


def fake_statistics(input: Tensor, grouping: Grouping) -> Tensor:
    compile_ahead(_cached_plan, [input], grouping, input.device)
    return grouping.statistics(input.shape).empty(input.device)


@custom_op(
    "statistics(Tensor input, SymInt channel_groups, bool whole_batch) -> Tensor",
    fake_statistics,
)
def compute_statistics(input: Tensor, grouping: Grouping) -> Tensor:
    return _cached_plan(cache_keys([input]), grouping, input.device)(input)[0]


def statistics_unless_given(norm: Norm, input: Tensor, statistics: Tensor | None) -> Tensor:
    if statistics is None:
        return compute_statistics(input.detach(), Grouping.of(norm, input.shape[1]))
    return statistics


def update_running(norm: Norm, input: Tensor, running: Any, statistics: Tensor | None) -> Tensor:
    """Update the running statistics. Returns the input's statistics, computed here unless given.

    The update is hidden from autograd, as PyTorch's is: an earlier call may have saved them.
    """
    mean, variance, momentum = running
    if is_compiling() or not (mean.is_contiguous() and variance.is_contiguous()):
        statistics = statistics_unless_given(norm, input, statistics)
        _update_in_torch(running, statistics, norm.reduced_count(input.shape))
        return statistics
    tensors = input, statistics, mean, variance
    computed = _cached_update(cache_keys(tensors), norm, momentum, input.device)(*tensors)
    return computed[0] if statistics is None else statistics


def _update_in_torch(running: Any, statistics: Tensor, count: int) -> None:
    """Update the running statistics with PyTorch's ops, which a compiler can fuse."""
    momentum, factors = running.momentum, (1, count / (count - 1))
    for old, new, factor in zip(running[:2], statistics[:2].unbind(), factors, strict=True):
        share = momentum * factor
        if new.dim() > 1:
            new, share = (new * (share / new.shape[0])).sum(0), 1
        old = old.detach() if is_compiling() else old.data
        updated = old.float().mul_(1 - momentum).add_(new, alpha=share)
        if old.dtype != torch.float32:
            old.copy_(updated)


@plan_cache
def _cached_plan(tensors: list[TensorMeta], grouping: Grouping, device: torch.device) -> LaunchPlan:
    from voxkern.norm.plan import plan_statistics  # imports Triton, which may be missing

    return plan_statistics(tensors[0], grouping.norm, describe(device))


@plan_cache
def _cached_update(tensors: Any, norm: Norm, momentum: float, device: torch.device) -> LaunchPlan:
    from voxkern.norm.plan import plan_running_update

    return plan_running_update(tensors, norm, momentum, describe(device))
