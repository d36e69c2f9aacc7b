"""A norm's statistics on their own, and the running ones that follow them."""

import functools
from typing import Any

import torch
from torch import Tensor

from voxkern.norm.problem import Grouping, Norm
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import flat_op, is_compiling
from voxkern.runtime.precompile import compile_ahead
from voxkern.runtime.tensor_meta import TensorMeta, cache_keys


def compute_statistics(input: Tensor, wanted: Grouping) -> Tensor:
    return _statistics(input, *wanted)


def statistics_unless_given(norm: Norm, input: Tensor, statistics: Tensor | None) -> Tensor:
    if statistics is None:
        return compute_statistics(input.detach(), Grouping.of(norm, input.shape[1]))
    return statistics


def track(norm: Norm, input: Tensor, running: Any, statistics: Tensor | None) -> Tensor:
    """Update the running statistics, and return the input's, which are measured unless given.

    The update is hidden from autograd, as PyTorch's is: an earlier call may have saved them.
    """
    mean, variance, momentum = running
    if is_compiling() or not (mean.is_contiguous() and variance.is_contiguous()):
        statistics = statistics_unless_given(norm, input, statistics)
        _update_in_torch(running, statistics, norm.measured_count(input.shape))
        return statistics
    tensors = input, statistics, mean, variance
    measured = _cached_tracking(cache_keys(tensors), norm, momentum, input.device)(*tensors)
    return measured[0] if statistics is None else statistics


def _update_in_torch(running: Any, statistics: Tensor, count: int) -> None:
    """As `portable.update_running`, in ops that a compiler can fuse."""
    momentum, factors = running.momentum, (1, count / (count - 1))
    for kept, new, factor in zip(running[:2], statistics[:2].unbind(), factors, strict=True):
        share = momentum * factor
        if new.dim() > 1:
            new, share = (new * (share / new.shape[0])).sum(0), 1
        kept = kept.detach() if is_compiling() else kept.data
        updated = kept.float().mul_(1 - momentum).add_(new, alpha=share)
        if kept.dtype != torch.float32:
            kept.copy_(updated)


@functools.lru_cache(maxsize=4096)
def _cached_tracking(tensors: Any, norm: Norm, momentum: float, device: torch.device) -> LaunchPlan:
    from voxkern.norm.plan import plan_tracking  # imports Triton, which may be missing

    return plan_tracking(
        [key and TensorMeta(*key) for key in tensors], norm, momentum, describe(device)
    )


def fake_statistics(input: Tensor, *wanted: Any) -> Tensor:
    compile_ahead(_cached_statistics, [input], wanted, input.device)
    return Grouping(*wanted).statistics(input.shape).empty(input.device)


@flat_op("statistics(Tensor input, SymInt groups, bool whole_batch) -> Tensor", fake_statistics)
def _statistics(input: Tensor, *wanted: Any) -> Tensor:
    return _cached_statistics(cache_keys([input]), wanted, input.device)(input)[0]


@functools.lru_cache(maxsize=4096)
def _cached_statistics(input: Any, wanted: Any, device: torch.device) -> LaunchPlan:
    from voxkern.norm.plan import plan_statistics

    return plan_statistics(TensorMeta(*input[0]), Grouping(*wanted).norm, describe(device))
