"""A convolution's backward pass, and the op by which `torch.compile` sees it.

The kernels know no fusions. Earlier frames, upsampling and replicate padding are written out for
the weight's gradient, and undone on the input's.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.conv import product, reference
from voxkern.conv.arguments import WINDOW_SCHEMA, Window, op_name
from voxkern.conv.backward_plan import Backward, BackwardPlan, plan_backward
from voxkern.conv.precision import always_runs_on_cudnn, uses_tf32
from voxkern.conv.problem import Problem
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprint
from voxkern.runtime.library import opaque
from voxkern.runtime.pipeline import Pipeline


def gradients(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    earlier: Tensor | None,
    needed: Sequence[bool],
    window: Window,
    backend: str,
    bias_dtype: torch.dtype | None,
    bias_cancels: bool,
) -> list[Tensor | None]:
    """Of the input, the weight, the bias and the earlier frames, where they are `needed`."""
    wanted = needed[0] or needed[3], needed[1], needed[2] and not bias_cancels
    source, plain = reference.joined(input, earlier, input.dtype), window
    expands = window.phases > 1 or any(window.replicate)
    if expands:
        source = reference.expanded(source, window).to(input.dtype)  # autocast may widen it
        plain = reference.plain(window)

    results: list[Any] = [None] * 3
    if any(wanted) and routing.backward_needs_torch(gradient):
        results = reference.gradients(gradient, source, weight, plain, wanted)
    elif any(wanted):
        kinds = zip((input.dtype, weight.dtype, bias_dtype), wanted, strict=True)
        dtypes = [dtype if wish else None for dtype, wish in kinds]
        found = list(_gradients(gradient, source, weight, backend, *dtypes, *plain.flat))
        results = [found.pop(0) if wish else None for wish in wanted]

    of_input, of_weight, of_bias = results
    if needed[2] and bias_cancels:
        of_bias = weight.new_zeros(gradient.shape[1], dtype=bias_dtype)
    if wanted[0] and expands:
        of_input = reference.contracted(of_input, window)
    if wanted[0] and earlier is not None:
        of_earlier, of_input = of_input.split([earlier.shape[2], input.shape[2]], 2)
        return [
            of_input if needed[0] else None,
            of_weight,
            of_bias,
            of_earlier if needed[3] else None,
        ]
    return [of_input, of_weight, of_bias, None]


def foreseen(forward: Problem, needed: Sequence[bool], backend: str, device: torch.device) -> str:
    """The backends that the input's and the weight's gradient will take, for `explain`."""
    (images, channels, *size), fused = forward.joined_shape, forward.window
    axes = zip(size, fused.upsample, fused.replicate, fused.padding, strict=True)
    size = [n * factor + replicates * sum(sides) for n, factor, replicates, sides in axes]
    source = Layout.dense((images, channels, *size), forward.dtype, channels_last=True)
    # Compiled code does not say which operands need a gradient.
    wanted = (needed[0] or needed[3], *needed[1:3]) if any(needed) else (True, True, False)
    dtypes = tuple(forward.dtype if wish else None for wish in wanted)
    window = reference.plain(forward.window)
    tf32 = uses_tf32(forward.dtype, device) and always_runs_on_cudnn(forward.weight.shape, window)
    problem = Backward(forward.output(), source, forward.weight, window, dtypes, tf32)
    parts = plan_backward(problem, describe(device), backend).parts
    parts = [part for part in parts[:2] if part] or parts[2:]
    return "+".join(dict.fromkeys(getattr(part, "backend", "torch") for part in parts))


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    operands: Sequence[Fingerprint], call: Sequence[Any], tf32: bool, device: torch.device
) -> BackwardPlan:
    problem = _problem([Layout(*key) for key in operands], call, tf32)
    return plan_backward(problem, describe(device), call[0])


def _problem(layouts: Sequence[Layout], call: Sequence[Any], tf32: bool = False) -> Backward:
    gradient, input, weight = layouts
    window = Window(*call[4:])
    tf32 = tf32 and always_runs_on_cudnn(weight.shape, window)
    return Backward(gradient, input, weight, window, tuple(call[1:4]), tf32)


def _fake(gradient: Tensor, input: Tensor, weight: Tensor, *call: Any) -> list[Tensor]:
    results = _problem(list(map(Layout.of_fake, (gradient, input, weight))), call).results()
    return [layout.empty(input.device) for layout in results if layout]


@opaque(
    "convolution_gradients(Tensor gradient, Tensor input, Tensor weight, str backend, "
    f"ScalarType? of_input, ScalarType? of_weight, ScalarType? of_bias, {WINDOW_SCHEMA}) "
    "-> Tensor[]",
    _fake,
)
def _gradients(gradient: Tensor, input: Tensor, weight: Tensor, *call: Any) -> list[Tensor]:
    operands = fingerprint(gradient), fingerprint(input), fingerprint(weight)
    device = input.device
    pipeline, parts = _cached_plan(operands, call, uses_tf32(input.dtype, device), device)
    if needs_torch := any(type(part) is LeftToTorch for part in parts):
        parts = [product.unless_imprecise(part, gradient.dtype) for part in parts]
    if trace.recording.calls is not None:
        for part, name in zip(parts, ("input", "weight", "bias"), strict=True):
            if part:
                trace.note(f"{op_name(Window(*call[4:]))} {name} gradient", part, input, weight)
    if not needs_torch:
        return pipeline(gradient, input, weight)

    problem = _problem([Layout(*key) for key in operands], call)
    theirs = _in_torch(gradient, input, weight, problem, parts)
    ours = pipeline(gradient, input, weight) if any(type(p) is Pipeline for p in parts) else []
    return [
        ours.pop(0) if found is None else layout.holding(found)
        for layout, found in zip(problem.results(), theirs, strict=True)
        if layout
    ]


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
