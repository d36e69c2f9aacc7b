"""A norm's backward pass, and its custom op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.norm import reference
from voxkern.norm.problem import Backward, Norm, saved_for_activation
from voxkern.norm.reference import Operands, Running
from voxkern.runtime import routing, trace
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.arguments import all_contiguous
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import custom_op
from voxkern.runtime.precompile import compile_ahead, plan_cache
from voxkern.runtime.tensor_meta import TensorMeta, cache_keys

Wanted = tuple[bool, ...]  # as in `Backward`


class Saved(NamedTuple):
    """The tensors that autograd saves for a norm. The fields are as in `Backward`."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    slopes: Tensor | None
    mean: Tensor | None
    variance: Tensor | None
    kept: Tensor | None


def saved(norm: Norm, operands: Operands, output: Tensor, *running: Tensor | None) -> Saved:
    """`running` is the mean and variance that the norm was given to normalize by, or two None."""
    input, weight, bias, slopes, residual = operands
    kept = saved_for_activation(norm, slopes, residual)
    choices = {"output": output, "residual": residual, None: None}
    # Copies: a later call may update the running statistics before this one's backward pass.
    mean, variance = [None if t is None else t.to(torch.float32, copy=True) for t in running]
    return Saved(input, weight, bias, slopes, mean, variance, choices[kept])


def gradients(
    gradient: Tensor,
    saved: Saved,
    norm: Norm,
    needed: Sequence[bool],
    statistics: Tensor | None = None,
    added: Tensor | None = None,
    in_torch: bool = False,  # PyTorch ran the forward pass, and left no statistics
) -> list[Tensor | None]:
    """The `needed` gradients of the five `Operands`. `added` is added to the input's."""
    wanted = tuple(needed[:4])
    if saved.kept is None and not any(wanted):
        return [None, None, None, None, gradient]
    if in_torch or routing.backward_needs_torch(gradient, added):
        found = _in_torch(gradient, saved, norm)
        found[0] = found[0] if added is None else found[0] + added
    else:
        results = list(_gradients(gradient, saved, statistics, added, norm, wanted))
        found = [results.pop(0) if wish else None for wish in wanted]
        found.append(gradient if saved.kept is None else results[0])
    return [each if wish else None for each, wish in zip(found, needed, strict=True)]


def _in_torch(gradient: Tensor, saved: Saved, norm: Norm) -> list[Any]:
    input, weight, bias, slopes, mean, variance, kept = saved
    if kept is not None and saved_for_activation(norm, slopes, kept) == "output":
        gradient, kept = norm.activation.gradient_by_result(gradient, kept), None
        norm = norm._replace(activation=IDENTITY)
    running = Running() if mean is None else Running(mean, variance, None)
    operands = Operands(input, weight, bias, slopes, kept)
    found = reference.gradients(gradient, norm, operands, running)
    return [*found[:4], gradient if kept is None else found[4]]


def _fake(
    gradient: Tensor, saved: Saved, statistics: Any, added: Any, norm: Norm, wanted: Wanted
) -> list[Tensor]:
    tensors = gradient, *saved, statistics, added
    compile_ahead(_cached_plan, tensors, norm, wanted, gradient.device)
    metas: list[Any] = [None if t is None else TensorMeta.of_fake(t) for t in tensors]
    results = Backward(norm, wanted, *metas).results()
    return [result.empty(gradient.device) for result in results if result]


@custom_op(
    "norm_gradients(Tensor input, Tensor gradient, Tensor? weight, Tensor? bias, Tensor? mean, "
    "Tensor? variance, Tensor? slopes, Tensor? statistics, Tensor? kept, Tensor? added, "
    "bool[] wanted, str op, float eps, str activation, float slope, int groups, int dim, "
    "float floor, bool residual_last) -> Tensor[]",
    _fake,
    activation="name",
)
def _gradients(
    gradient: Tensor, saved: Saved, statistics: Any, added: Any, norm: Norm, wanted: Wanted
) -> list[Tensor]:
    input, weight, bias, slopes, mean, variance, kept = saved
    weight, bias, mean, variance = all_contiguous(weight, bias, mean, variance)
    tensors = gradient, input, weight, bias, slopes, mean, variance, kept, statistics, added
    plan = _cached_plan(cache_keys(tensors), norm, wanted, input.device)
    trace.note(f"{norm.op} gradients", plan, input)
    return plan(*tensors)


@plan_cache
def _cached_plan(tensors: Any, norm: Norm, wanted: Wanted, device: torch.device) -> LaunchPlan:
    from voxkern.norm.backward_plan import plan_backward  # imports Triton, which may be missing

    return plan_backward(Backward(norm, wanted, *tensors), describe(device))
