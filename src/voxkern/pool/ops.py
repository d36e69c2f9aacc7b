"""The public `max_pool3d`: checks, autocast and autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from voxkern.permute.ops import contiguous
from voxkern.pool import reference
from voxkern.pool.problem import MAX_TAPS, Problem, Window, output_shape, parse_window
from voxkern.runtime import routing, trace
from voxkern.runtime.arguments import Sizes, autocast_dtype, check_tensor
from voxkern.runtime.backend import Fallback, current_backend, fall_back
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import custom_op, fast_apply
from voxkern.runtime.tensor_meta import CacheKey, TensorMeta, cache_key

Shape = tuple[int, ...]
_WINDOW = "int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool3d`. Its gradient is deterministic."""
    check_tensor("input", input)
    window = parse_window(kernel_size, stride, padding, dilation, ceil_mode)
    output_shape(input.shape, window)
    batch = input if input.dim() == 5 else _batched(input)
    fallback = routing.route(batch)
    if not fallback and window.taps > MAX_TAPS:
        fallback = fall_back(current_backend(), f"the window has over {MAX_TAPS:,} taps")
    results = pool(batch, window, bool(return_indices), fallback)
    if input.dim() == 4:
        results = [result.squeeze(0) for result in results]
    return (results[0], results[1]) if return_indices else results[0]


def _batched(volume: Tensor) -> Tensor:
    """Add a batch axis, with a stride that keeps a channels-last volume looking channels-last."""
    pixels = volume.movedim(0, -1)
    if pixels.is_contiguous() and not volume.is_contiguous():
        return pixels[None].movedim(-1, 1)
    return volume[None]


def pool(
    input: Tensor, window: Window, indices: bool, fallback: Fallback | None, passes: bool = False
) -> Any:
    """Max pooling with checked arguments. Returns the result, and then any indices.

    With `passes`, the input comes last, for its later readers. Their gradient comes back through
    this layer, whose kernel adds it to its own.
    """
    given, passed = input, [input] * passes
    if input.is_cpu and input.dtype in routing.DTYPES and autocast_dtype(input):
        input = input.float()  # as autocast does on the CPU
    needs_gradient = routing.needs_gradient(input)
    if fallback:
        trace.note("max_pool3d", fallback, input)
        if not (needs_gradient and routing.may_be_recomputing(input)):
            return [*reference.max_pool(input, window, indices), *passed]
    if not needs_gradient:
        return [*_forward(input, window, False, indices), *passed]
    adds = passes and input is given
    return [*_differentiable(input, window, indices, fallback is None, adds), *passed[adds:]]


class _Differentiable(torch.autograd.Function):
    """Saves one tap for each output, where PyTorch saves eight bytes and the whole input."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, window: Window, indices: bool, ours: bool, passes: bool
    ) -> tuple[Tensor, ...]:
        if ours:
            output, taps, *rest = _forward(input, window, True, indices)
        else:
            output, found = reference.max_pool(input, window, indices=True)
            taps, rest = reference.taps_of(found, input.shape[2:], window), [found] * indices
        context.save_for_backward(taps)
        context.call = window, input.shape, TensorMeta.of_fake(input).looks_channels_last(), ours
        context.passes = passes
        context.set_materialize_grads(False)
        return output, *rest, *[input] * passes

    @staticmethod
    def backward(context: Any, gradient: Any, *others: Any) -> tuple[Tensor | None, ...]:
        (taps,), (window, shape, channels_last, ours) = context.saved_tensors, context.call
        found = added = others[-1] if context.passes else None
        if gradient is not None and ours and not routing.backward_needs_torch(gradient, added):
            found = _backward(gradient, taps, added, tuple(shape), channels_last, window)
        elif gradient is not None:
            found = reference.gradient(gradient, taps, shape[2:], window)
            found = found if added is None else found + added
        return found, None, None, None, None


_differentiable = fast_apply(_Differentiable)


def _fake(input: Tensor, window: Window, taps: bool, indices: bool) -> list[Tensor]:
    output = Problem(TensorMeta.of_fake(input), window).output()
    dtypes = [input.dtype] + [window.tap_dtype] * taps + [torch.int64] * indices
    return [output._replace(dtype=dtype).empty(input.device) for dtype in dtypes]


@custom_op(f"max_pool(Tensor input, bool taps, bool indices, {_WINDOW}) -> Tensor[]", _fake)
def _forward(input: Tensor, window: Window, taps: bool, indices: bool) -> list[Tensor]:
    plan = _cached_plan(cache_key(input), window, taps, indices, input.device)
    trace.note("max_pool3d", plan, input, backward="triton" * taps)
    return plan(input)


def _fake_gradient(gradient: Tensor, shape: Shape, channels_last: bool, **_: object) -> Tensor:
    result = TensorMeta.dense(shape, gradient.dtype, channels_last=channels_last)
    return result.empty(gradient.device)


@custom_op(
    "max_pool_gradient(Tensor gradient, Tensor taps, Tensor? added, SymInt[] shape, "
    f"bool channels_last, {_WINDOW}) -> Tensor",
    _fake_gradient,
)
def _backward(
    gradient: Tensor, taps: Tensor, added: Any, shape: Shape, channels_last: bool, window: Window
) -> Tensor:
    adds = added is not None
    plan = _cached_gradient_plan(shape, gradient.dtype, channels_last, window, adds)
    trace.note("max_pool3d gradient", plan, gradient, fused="add" * adds)
    added = _dense(added, channels_last) if adds else None
    return plan(_dense(gradient, channels_last), _dense(taps, channels_last), added)[0]


def _dense(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor's values in dense, aligned memory of the given format. Copies only if needed."""
    dense = contiguous(tensor.movedim(1, -1) if channels_last else tensor)
    return dense if TensorMeta.of(dense).aligned else dense.clone()


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    input: CacheKey, window: Window, taps: bool, indices: bool, device: torch.device
) -> LaunchPlan:
    from voxkern.pool.plan import plan  # imports Triton, which may be missing

    return plan(Problem(TensorMeta(*input), window), describe(device), taps=taps, indices=indices)


@functools.lru_cache(maxsize=4096)
def _cached_gradient_plan(
    shape: Shape, dtype: torch.dtype, last: bool, window: Window, adds: bool
) -> LaunchPlan:
    from voxkern.pool.plan import plan_gradient

    input = TensorMeta.dense(shape, dtype, channels_last=last)
    return plan_gradient(Problem(input, window), adds)
