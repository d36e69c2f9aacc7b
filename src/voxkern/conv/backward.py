"""The backward pass of a convolution that pads with zeros, and the op that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import product, reference
from voxkern.conv.arguments import WINDOW_SCHEMA, Window, op_name
from voxkern.conv.backward_plan import Backward, BackwardPlan, plan_backward
from voxkern.conv.precision import always_runs_on_cudnn, uses_tf32
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import opaque
from voxkern.runtime.rehearsal import compile_ahead


class Call(NamedTuple):
    window: Window
    backend: str
    bias_dtype: torch.dtype | None
    is_hidden: bool = False  # only our ops read the input's gradient, so it may have gaps


def of_plain(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    needed: Sequence[bool],
    added: Tensor | None,
    call: Call,
) -> list[Any]:
    """Of the input, with `added` in it, of the weight and of the bias, where they are `needed`."""
    if not any(needed):
        return [None] * 3
    if routing.backward_needs_torch(gradient, added):
        of_input, *others = reference.gradients(gradient, input, weight, call.window, needed)
        return [plus(of_input, added), *others]
    kinds = zip((input.dtype, weight.dtype, call.bias_dtype), needed, strict=True)
    dtypes = [dtype if wish else None for dtype, wish in kinds]
    found = _gradients(gradient, input, weight, added, call.backend, *dtypes, *call.window.flat)
    results = list(found)
    return [results.pop(0) if wish else None for wish in needed]


def plus(gradient: Any, added: Tensor | None) -> Any:
    return gradient if added is None else gradient + added


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[Fingerprint | None], call: Sequence[Any], tf32: bool, device: torch.device
) -> BackwardPlan:
    problem = _problem([key and Layout(*key) for key in operands], call, tf32)
    return plan_backward(problem, describe(device), call[0])


def _problem(layouts: Sequence[Any], call: Sequence[Any], tf32: bool = False) -> Backward:
    gradient, input, weight, added = layouts
    window = Window(*call[4:])
    tf32 = tf32 and always_runs_on_cudnn(weight.shape, window)
    return Backward(gradient, input, weight, window, tuple(call[1:4]), tf32, added)


def _fake(gradient: Tensor, input: Tensor, weight: Tensor, added: Any, *call: Any) -> list[Tensor]:
    tensors, device = (gradient, input, weight, added), input.device
    compile_ahead(_cached_plan, tensors, call, uses_tf32(input.dtype, device), device)
    results = _problem([*map(Layout.of_fake, (gradient, input, weight)), None], call).results()
    return [layout.empty(input.device) for layout in results if layout]


@opaque(
    "convolution_gradients(Tensor gradient, Tensor input, Tensor weight, Tensor? added, "
    "str backend, ScalarType? of_input, ScalarType? of_weight, ScalarType? of_bias, "
    f"{WINDOW_SCHEMA}) -> Tensor[]",
    _fake,
)
def _gradients(
    gradient: Tensor, input: Tensor, weight: Tensor, added: Tensor | None, *call: Any
) -> list[Tensor]:
    tensors, device = (gradient, input, weight, added), input.device
    operands = fingerprints(tensors)
    pipeline, parts, adds = _cached_plan(operands, call, uses_tf32(input.dtype, device), device)
    if needs_torch := any(type(part) is LeftToTorch for part in parts):
        parts = [product.unless_imprecise(part, gradient.dtype) for part in parts]
    if trace.is_listening():
        op = op_name(Window(*call[4:]))
        for part, name in zip(parts, ("input", "weight", "bias"), strict=True):
            if part:
                fused = "add" * (adds and name == "input")
                trace.note(f"{op} {name} gradient", part, input, weight, fused=fused)
    results = pipeline(gradient, input, weight, *[added] * adds) if pipeline.steps else []
    if needs_torch:
        problem = _problem([key and Layout(*key) for key in operands], call)
        theirs = _in_torch(gradient, input, weight, problem, parts)
        results = [
            results.pop(0) if found is None else layout.holding(found)
            for layout, found in zip(problem.results(), theirs, strict=True)
            if layout
        ]
    if added is not None and not adds:
        results[0].add_(added)
    return results


def _in_torch(
    gradient: Tensor, input: Tensor, weight: Tensor, problem: Backward, parts: Sequence[Any]
) -> list[Tensor | None]:
    products = [part is product.AS_PRODUCT for part in parts]
    left = [type(part) is LeftToTorch and not products[i] for i, part in enumerate(parts)]
    found: list[Tensor | None] = [None] * 3
    if any(left):
        found = reference.gradients(gradient, input, weight, problem.window, left)
    results: list[Any] = problem.results()
    if products[0]:
        found[0] = product.input_gradient(gradient, weight, results[0])
    if products[1]:
        found[1] = product.weight_gradient(gradient, input, results[1])
    return found
