"""A norm's backward pass, and the op by which `torch.compile` sees it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.norm import reference
from voxkern.norm.problem import NORM_SCHEMA, Backward, Norm
from voxkern.runtime import routing, trace
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import opaque
from voxkern.runtime.pipeline import Pipeline


def gradients(
    gradient: Tensor,
    norm: Norm,
    operands: Sequence[Any],
    given: Sequence[Any],
    measured: Sequence[Tensor] | None,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Of input, weight and bias. `measured` is None after PyTorch's forward pass."""
    if not any(needed):
        return [None] * 3
    if measured is None or routing.backward_needs_torch(gradient):
        running = (
            reference.Running() if given[0] is None else reference.Running(given[0], given[1], None)
        )
        return reference.gradients(gradient, norm, operands, running)
    tensors: Any = operands[0], gradient, *operands[1:], *given, measured[0] if measured else None
    found = list(_gradients(*tensors, tuple(needed), *norm.flat))
    return [found.pop(0) if wish else None for wish in needed]


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    tensors: Sequence[Fingerprint | None], call: Sequence[Any], device: torch.device
) -> Pipeline:
    from voxkern.norm.backward_plan import plan_backward  # imports Triton, which may be missing

    return plan_backward(
        _problem([key and Layout(*key) for key in tensors], call), describe(device)
    )


def _problem(layouts: Sequence[Any], call: Sequence[Any]) -> Backward:
    return Backward._make([*layouts, Norm.from_flat(*call[1:]), call[0]])


def _fake(*arguments: Any) -> list[Tensor]:
    layouts = [None if tensor is None else Layout.of_fake(tensor) for tensor in arguments[:7]]
    results = _problem(layouts, arguments[7:]).results()
    return [layout.empty(arguments[0].device) for layout in results if layout]


@opaque(
    "norm_gradients(Tensor input, Tensor gradient, Tensor? weight, Tensor? bias, Tensor? mean, "
    f"Tensor? variance, Tensor? statistics, bool[] wanted, {NORM_SCHEMA}) -> Tensor[]",
    _fake,
)
def _gradients(input: Tensor, gradient: Tensor, *arguments: Any) -> list[Tensor]:
    per_channel = [None if tensor is None else tensor.contiguous() for tensor in arguments[:4]]
    tensors: Any = input, gradient, *per_channel, arguments[4]
    pipeline = _cached_plan(fingerprints(tensors), arguments[5:], input.device)
    trace.note(f"{arguments[6]} gradients", pipeline, input)
    return pipeline(*tensors)
