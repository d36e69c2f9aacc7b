"""A convolution's backward pass, and the op by which `torch.compile` sees it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import borders, product, reference, upsampled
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
    is_hidden: bool = False  # only our ops read the input's gradient, so it may have gaps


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
    if call.window.phases > 1 and max(call.window.stride) > 1:
        return _of_written_upsampling(gradient, input, weight, earlier, needed, added, call)
    if earlier is not None or any(call.window.replicate):
        return _of_bordered(gradient, input, weight, earlier, needed, added, call)
    of_layer = _of_upsampled if call.window.phases > 1 else _of_plain
    return [*of_layer(gradient, input, weight, needed[:3], added[0], call), None]


def _of_plain(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    needed: Sequence[bool],
    added: Tensor | None,
    call: Call,
) -> list[Any]:
    if not any(needed):
        return [None] * 3
    if routing.backward_needs_torch(gradient, added):
        of_input, *others = reference.gradients(gradient, input, weight, call.window, needed)
        return [_plus(of_input, added), *others]
    kinds = zip((input.dtype, weight.dtype, call.bias_dtype), needed, strict=True)
    dtypes = [dtype if wish else None for dtype, wish in kinds]
    found = _gradients(gradient, input, weight, added, call.backend, *dtypes, *call.window.flat)
    results = list(found)
    return [results.pop(0) if wish else None for wish in needed]


def _of_upsampled(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    needed: Sequence[bool],
    added: Tensor | None,
    call: Call,
) -> list[Any]:
    summed, factor = upsampled.transposed(weight, call.window, input.dtype)
    transposed = call._replace(window=upsampled.transposed_window(call.window))
    found = _of_plain(gradient, input, summed, needed, None, transposed)
    if needed[0]:
        found[0] = _plus(found[0] * factor, added)
    if needed[1]:
        found[1] = upsampled.weight_gradient(found[1], call.window).to(weight.dtype)
        if Layout.of_fake(weight).looks_channels_last():
            found[1] = found[1].movedim(1, -1).contiguous().movedim(-1, 1)
    return found


def _of_written_upsampling(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    earlier: Tensor | None,
    needed: Sequence[bool],
    added: Sequence[Tensor | None],
    call: Call,
) -> list[Tensor | None]:
    """For a stride along another axis, which no transposed layer has."""
    window = call.window
    input = reference.upsampled(input, window)
    earlier = None if earlier is None else reference.upsampled(earlier, window)
    plain = call._replace(window=window._replace(upsample=(1,) * len(window.stride)))
    found = gradients(gradient, input, weight, earlier, needed, (None, None), plain)
    for position, other in zip((0, 3), added, strict=True):
        if (large := found[position]) is not None:
            found[position] = _plus(upsampled.pair_sums(large, window), other)
    return found


def _of_bordered(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    earlier: Tensor | None,
    needed: Sequence[bool],
    added: Sequence[Tensor | None],
    call: Call,
) -> list[Tensor | None]:
    (padding, rest), frames = borders.split(call.window), 0 if earlier is None else earlier.shape[2]
    in_parts = needed[1] and borders.are_thin(gradient, input, earlier, call.window)
    wanted = needed[0] or needed[3], needed[1] and not in_parts, needed[2]
    if wanted[1]:
        source = borders.bordered(input, earlier, padding)
    else:  # only its layout matters
        joined_shape = *input.shape[:2], frames + input.shape[2], *input.shape[3:]
        source = _unwritten(input, borders.bordered_shape(joined_shape, padding))
    of_layer = _of_upsampled if rest.phases > 1 else _of_plain
    found = of_layer(gradient, source, weight, wanted, None, call._replace(window=rest))
    del source

    if in_parts:
        wide, terms = weight.float(), []
        for part in borders.parts(gradient, input, earlier, weight.shape[2:], call.window):
            layer = call._replace(window=part.window)
            terms.append(_of_plain(*part[:2], wide, (False, True, False), None, layer)[1])
        found[1] = sum(terms[1:], terms[0]).to(weight.dtype)
    of_input = of_earlier = None
    if wanted[0]:
        of_joined = borders.folded(found[0], padding)
        if any(padding.replicate) and not call.is_hidden:
            of_joined = of_joined.clone()
        of_earlier, of_input = of_joined.split([frames, input.shape[2]], 2)
    return [
        _plus(of_input, added[0]) if needed[0] else None,
        *found[1:],
        _plus(of_earlier, added[1]) if needed[3] else None,
    ]


def _unwritten(like: Tensor, shape: Sequence[int]) -> Tensor:
    if Layout.of_fake(like).looks_channels_last():
        return like.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return like.new_empty(shape)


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
    (padding, window), weight = borders.split(forward.window), forward.weight
    shape = borders.bordered_shape(forward.joined_shape, padding)
    if window.phases > 1 and max(window.stride) > 1:
        sizes = map(int.__mul__, forward.joined_shape[2:], window.upsample)
        padding, window = borders.split(forward.window._replace(upsample=padding.upsample))
        shape = borders.bordered_shape((*shape[:2], *sizes), padding)
    source = Layout.dense(shape, forward.dtype, channels_last=True)
    if window.phases > 1:
        summed, _ = upsampled.transposed(weight.empty(torch.device("meta")), window, torch.float32)
        weight, window = Layout.of_fake(summed), upsampled.transposed_window(window)
    # Compiled code does not say which operands need a gradient.
    wanted = (needed[0] or needed[3], *needed[1:3]) if any(needed) else (True, True, False)
    dtypes = tuple(forward.dtype if wish else None for wish in wanted)
    tf32 = uses_tf32(forward.dtype, device) and always_runs_on_cudnn(weight.shape, window)
    problem = Backward(forward.output(), source, weight, window, dtypes, tf32)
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
