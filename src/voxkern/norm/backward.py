"""A norm's backward pass, and the op by which `torch.compile` sees it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.norm import reference
from voxkern.norm.problem import Backward, Norm, what_is_kept
from voxkern.norm.reference import Operands, Running
from voxkern.runtime import routing, trace
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import flat_op
from voxkern.runtime.precompile import compile_ahead
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_keys

_TENSORS = 10  # of a `Backward`


def saved(norm: Norm, operands: Operands, given: Sequence[Any], output: Tensor) -> list[Any]:
    """What `gradients` needs. `given` are a mean and a variance, or two None."""
    choices = {"output": output, "residual": operands.residual, None: None}
    kept = choices[what_is_kept(norm, operands.slopes, operands.residual)]
    # Copies: a later call may update the running statistics before this one's backward pass.
    copies = [None if each is None else each.to(torch.float32, copy=True) for each in given]
    return [*operands[:4], *copies, kept]


def gradients(
    gradient: Tensor,
    added: Tensor | None,
    norm: Norm,
    tensors: Sequence[Any],
    measured: Sequence[Tensor] | None,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Of the five `Operands`, with `added` in the input's. `tensors` are those that were saved,
    and `measured` is None after PyTorch's forward pass.
    """
    input, weight, bias, slopes, mean, variance, kept = tensors
    if kept is None and not any(needed[:4]):
        return [None, None, None, None, gradient]
    if measured is None or routing.backward_needs_torch(gradient, added):
        found = _in_torch(gradient, norm, tensors)
        found[0] = found[0] if added is None else found[0] + added
    else:
        statistics = measured[0] if measured else None
        operands = input, gradient, weight, bias, mean, variance, slopes, statistics, kept, added
        results = list(_gradients(*operands, tuple(needed[:4]), *norm.flat))
        found = [results.pop(0) if wish else None for wish in needed[:4]]
        found.append(gradient if kept is None else results[0])
    return [each if wish else None for each, wish in zip(found, needed, strict=True)]


def _in_torch(gradient: Tensor, norm: Norm, tensors: Sequence[Any]) -> list[Any]:
    input, weight, bias, slopes, mean, variance, kept = tensors
    if what_is_kept(norm, slopes, kept) == "output":
        gradient, kept = norm.activation.gradient_by_result(gradient, kept), None
        norm = norm._replace(activation=IDENTITY)
    running = Running() if mean is None else Running(mean, variance, None)
    operands = Operands(input, weight, bias, slopes, kept)
    found = reference.gradients(gradient, norm, operands, running)
    return [*found[:4], gradient if kept is None else found[4]]


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    tensors: Sequence[CacheKey | None], call: Sequence[Any], device: torch.device
) -> LaunchPlan:
    from voxkern.norm.backward_plan import plan_backward  # imports Triton, which may be missing

    return plan_backward(
        _problem([key and TensorMeta(*key) for key in tensors], call), describe(device)
    )


def _problem(layouts: Sequence[Any], call: Sequence[Any]) -> Backward:
    return Backward(Norm.from_flat(*call[1:]), call[0], *layouts)


def _fake(*arguments: Any) -> list[Tensor]:
    compile_ahead(_cached_plan, arguments[:_TENSORS], arguments[_TENSORS:], arguments[0].device)
    layouts = [None if each is None else TensorMeta.of_fake(each) for each in arguments[:_TENSORS]]
    results = _problem(layouts, arguments[_TENSORS:]).results()
    return [layout.empty(arguments[0].device) for layout in results if layout]


@flat_op(
    "norm_gradients(Tensor input, Tensor gradient, Tensor? weight, Tensor? bias, Tensor? mean, "
    "Tensor? variance, Tensor? slopes, Tensor? statistics, Tensor? kept, Tensor? added, "
    "bool[] wanted, str op, float eps, str activation, float slope, int groups, int dim, "
    "float floor, bool residual_last) -> Tensor[]",
    _fake,
)
def _gradients(input: Tensor, gradient: Tensor, *arguments: Any) -> list[Tensor]:
    per_channel = [None if tensor is None else tensor.contiguous() for tensor in arguments[:4]]
    tensors: Any = input, gradient, *per_channel, *arguments[4:8]
    plan = _cached_plan(cache_keys(tensors), arguments[8:], input.device)
    trace.note(f"{arguments[9]} gradients", plan, input)
    return plan(*tensors)
