"""The backward pass of a convolution that pads with zeros, and the op that `torch.compile` sees."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import cublas, reference
from voxkern.conv.backward_plan import Backward, BackwardPlan, plan_backward
from voxkern.conv.params import PARAMS_SCHEMA, ConvParams, op_name
from voxkern.conv.precision import always_runs_on_cudnn, autocast_only_to, uses_tf32
from voxkern.conv.select import Plan
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import Fallback
from voxkern.runtime.device import describe
from voxkern.runtime.library import custom_op
from voxkern.runtime.precompile import compile_ahead
from voxkern.runtime.tensor_meta import TensorMeta, cache_keys

_Layouts = Sequence[TensorMeta | None]  # of the three gradients


class Layer(NamedTuple):
    """What the backward pass keeps of a forward call, beside its tensors."""

    params: ConvParams
    backend: str
    bias_dtype: torch.dtype | None
    is_hidden: bool = False  # only our ops read the input's gradient, so it may have gaps


class _Tensors(NamedTuple):
    gradient: Tensor
    input: Tensor
    weight: Tensor
    added: Tensor | None


class _Wanted(NamedTuple):
    """The type of each gradient, or None where it is not needed."""

    of_input: torch.dtype | None
    of_weight: torch.dtype | None
    of_bias: torch.dtype | None


def of_plain(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    needed: Sequence[bool],
    added: Tensor | None,
    layer: Layer,
) -> list[Any]:
    """The `needed` gradients: of the input, with `added` in it, the weight and the bias."""
    if not any(needed):
        return [None] * 3
    if routing.backward_needs_torch(gradient, added):
        of_input, *others = reference.gradients(gradient, input, weight, layer.params, needed)
        return [plus(of_input, added), *others]
    kinds = zip((input.dtype, weight.dtype, layer.bias_dtype), needed, strict=True)
    wanted = _Wanted(*[dtype if wish else None for dtype, wish in kinds])
    tensors = _Tensors(gradient, input, weight, added)
    results = list(_gradients(tensors, layer.backend, wanted, layer.params))
    return [results.pop(0) if wish else None for wish in needed]


def plus(gradient: Any, added: Tensor | None) -> Any:
    return gradient if added is None else gradient + added


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    keys: Sequence[Any],
    backend: str,
    wanted: _Wanted,
    params: ConvParams,
    tf32: bool,
    device: torch.device,
) -> tuple[BackwardPlan, Backward, _Layouts]:
    gradient, input, weight, added = (key and TensorMeta(*key) for key in keys)
    tf32 = tf32 and always_runs_on_cudnn(weight.shape, params)
    problem = Backward(gradient, input, weight, params, wanted, tf32, added)
    return plan_backward(problem, describe(device), backend), problem, problem.results()


def _fake(tensors: _Tensors, backend: str, wanted: _Wanted, params: ConvParams) -> list[Tensor]:
    device = tensors.input.device
    tf32 = uses_tf32(tensors.input.dtype, device)
    compile_ahead(
        lambda keys: _cached_plan(keys, backend, wanted, params, tf32, device)[0].plan, tensors
    )
    gradient, input, weight = map(TensorMeta.of_fake, tensors[:3])
    results = Backward(gradient, input, weight, params, wanted).results()
    return [result.empty(device) for result in results if result]


@custom_op(
    "convolution_gradients(Tensor gradient, Tensor input, Tensor weight, Tensor? added, "
    "str backend, ScalarType? of_input, ScalarType? of_weight, ScalarType? of_bias, "
    f"{PARAMS_SCHEMA}) -> Tensor[]",
    _fake,
    spread="in_dilation",
)
def _gradients(
    tensors: _Tensors, backend: str, wanted: _Wanted, params: ConvParams
) -> list[Tensor]:
    gradient, input, weight, added = tensors
    call = backend, wanted, params, uses_tf32(input.dtype, input.device), input.device
    (plan, parts, adds), problem, layouts = _cached_plan(cache_keys(tensors), *call)
    if needs_torch := any(type(part) is Fallback for part in parts):
        parts = [cublas.unless_imprecise(part, gradient.dtype) for part in parts]
    if trace.is_listening():
        for part, name in zip(parts, ("input", "weight", "bias"), strict=True):
            if part:
                fused = "add" * (adds and name == "input")
                trace.note(f"{op_name(params)} {name} gradient", part, input, weight, fused=fused)
    results = plan(gradient, input, weight, *[added] * adds) if plan.steps else []
    if needs_torch:
        with autocast_only_to(gradient.dtype, gradient):  # compiled code calls this op directly
            from_torch = _in_torch(tensors, problem, layouts, parts)
        results = [
            results.pop(0) if found is None else result.holding(found)
            for result, found in zip(layouts, from_torch, strict=True)
            if result
        ]
    if added is not None and not adds:
        results[0].add_(added)
    return results


def _in_torch(
    tensors: _Tensors, problem: Backward, layouts: _Layouts, parts: Sequence[Plan | None]
) -> list[Tensor | None]:
    """The gradients whose plan is a fallback, and None for the others."""
    gradient, input, weight, _ = tensors
    gemms = [part is cublas.AS_GEMM for part in parts]
    left = [type(part) is Fallback and not gemms[i] for i, part in enumerate(parts)]
    found: list[Tensor | None] = [None] * 3
    if any(left):
        found = reference.gradients(gradient, input, weight, problem.params, left)
    of_input, of_weight = layouts[:2]
    if of_input and gemms[0]:
        dgrad = problem.dgrad(of_input.dtype).params
        found[0] = cublas.convolve(gradient, weight, None, dgrad, of_input)
    if of_weight and gemms[1]:
        rows, patches = (input, gradient) if problem.params.transposed else (gradient, input)
        found[1] = cublas.wgrad(rows, patches, of_weight)
    return found
