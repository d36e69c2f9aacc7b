"""A convolution's backward pass, and the op by which `torch.compile` sees it.

Earlier frames and replicate padding, and upsampling with those or in fp16, are written out for the
weight's gradient, and undone on the input's.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import product, reference, upsampled
from voxkern.conv.arguments import WINDOW_SCHEMA, Window, op_name
from voxkern.conv.backward_plan import Backward, BackwardPlan, plan_backward
from voxkern.conv.precision import always_runs_on_cudnn, uses_tf32
from voxkern.conv.problem import Problem
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch
from voxkern.runtime.builtin import ops
from voxkern.runtime.device import describe
from voxkern.runtime.layout import Fingerprint, Layout, fingerprints
from voxkern.runtime.library import opaque
from voxkern.runtime.rehearsal import compile_ahead


class Call(NamedTuple):
    window: Window
    backend: str
    bias_dtype: torch.dtype | None


def gradients(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    earlier: Tensor | None,
    needed: Sequence[bool],
    added: Sequence[Tensor | None],
    call: Call,
) -> list[Tensor | None]:
    """Of the input, the weight, the bias and the earlier frames, where they are `needed`.

    `added` are the input's and the earlier frames' gradients from their other readers.
    """
    window, backend, bias_dtype = call
    if earlier is None and upsampled.is_transposable(window, input.dtype):
        return _of_upsampled(gradient, input, weight, needed, added[0], call)
    wanted = needed[0] or needed[3], needed[1], needed[2]
    source, plain = reference.joined(input, earlier, input.dtype), window
    expands = window.phases > 1 or any(window.replicate)
    if expands:
        source = reference.expanded(source, window).to(input.dtype)  # autocast may widen it
        plain = reference.plain(window)

    results: list[Any] = [None] * 3
    if any(wanted) and routing.backward_needs_torch(gradient, *added):
        results = reference.gradients(gradient, source, weight, plain, wanted)
    elif any(wanted):
        kinds = zip((input.dtype, weight.dtype, bias_dtype), wanted, strict=True)
        dtypes = [dtype if wish else None for dtype, wish in kinds]
        fused = None
        if source is input:
            fused, added = added[0], (None, None)
        found = list(_gradients(gradient, source, weight, fused, backend, *dtypes, *plain.flat))
        results = [found.pop(0) if wish else None for wish in wanted]

    (of_input, of_weight, of_bias), of_earlier = results, None
    if wanted[0] and expands:
        of_input = reference.contracted(of_input, window)
    if wanted[0] and earlier is not None:
        of_earlier, of_input = of_input.split([earlier.shape[2], input.shape[2]], 2)
    of_input = _plus(of_input, added[0]) if needed[0] else None
    return [of_input, of_weight, of_bias, _plus(of_earlier, added[1]) if needed[3] else None]


def _of_upsampled(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    needed: Sequence[bool],
    added: Tensor | None,
    call: Call,
) -> list[Tensor | None]:
    scaled, window = upsampled.transposed(weight, call.window)
    found = gradients(
        gradient, input, scaled, None, needed, (None, None), call._replace(window=window)
    )
    if found[0] is not None:
        found[0] = _plus(found[0] * call.window.phases, added)
    if found[1] is not None:
        found[1] = upsampled.weight_gradient(found[1], call.window).to(weight.dtype)
        if Layout.of_fake(weight).looks_channels_last():
            found[1] = found[1].movedim(1, -1).contiguous().movedim(-1, 1)
    return found


def _plus(gradient: Any, added: Tensor | None) -> Any:
    return gradient if added is None else gradient + added


def of_channel_parts(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    earlier: Tensor,
    needed: Sequence[bool],
    added: Sequence[Tensor | None],
    call: Call,
) -> list[Tensor | None]:
    """As `gradients`, where `earlier` holds the first channels. Each part is a layer of its own, so
    the cat is never written, and a skip connection's gradient keeps no other alive.
    """
    count = earlier.shape[1]
    wanted = (needed[3], needed[1], False, False), (*needed[:3], False)
    first = gradients(gradient, earlier, weight[:, :count], None, wanted[0], added[::-1], call)
    last = gradients(gradient, input, weight[:, count:], None, wanted[1], added, call)
    of_weight = ops.cat([first[1], last[1]], 1) if needed[1] else None
    return [last[0], of_weight, last[2], first[0]]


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
                with trace.labelled("", "add" * (adds and name == "input")):
                    trace.note(f"{op} {name} gradient", part, input, weight)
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
