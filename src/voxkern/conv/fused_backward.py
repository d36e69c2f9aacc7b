"""The backward pass of a convolution with a fused cat, padding or upsampling, from plain layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv import borders, reference, upsampled
from voxkern.conv.backward import Layer, of_plain, plus
from voxkern.conv.backward_plan import Backward, plan_backward
from voxkern.conv.params import ConvParams
from voxkern.conv.precision import always_runs_on_cudnn, uses_tf32
from voxkern.conv.problem import Problem
from voxkern.runtime.builtin import ops
from voxkern.runtime.device import describe
from voxkern.runtime.tensor_meta import TensorMeta

# The gradients of the input and of `earlier` from their other readers.
Added = Sequence[Tensor | None]


class Given(NamedTuple):
    gradient: Tensor  # of the output
    input: Tensor
    weight: Tensor
    earlier: Tensor | None = None


def gradients(given: Given, needed: Sequence[bool], added: Added, layer: Layer) -> list[Any]:
    """The gradients of the input, the weight, the bias and the earlier frames, where `needed`."""
    (gradient, input, weight, earlier), params = given, layer.params
    if _writes_upsampling(params, weight.shape, input.dtype):
        input = reference.upsampled(input, params)
        earlier = None if earlier is None else reference.upsampled(earlier, params)
        plain = layer._replace(params=params._replace(upsample=(1,) * len(params.stride)))
        found = gradients(Given(gradient, input, weight, earlier), needed, (None, None), plain)
        for position, other in zip((0, 3), added, strict=True):
            if (large := found[position]) is not None:
                found[position] = plus(upsampled.pair_sums(large, params), other)
        return found
    if earlier is not None or any(params.replicate):
        return _of_bordered(given, needed, added, layer)
    of_layer = _of_upsampled if params.phases > 1 else of_plain
    return [*of_layer(gradient, input, weight, needed[:3], added[0], layer), None]


def _of_upsampled(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    needed: Sequence[bool],
    added: Tensor | None,
    layer: Layer,
) -> list[Any]:
    summed, factor = upsampled.transposed(weight, layer.params, input.dtype)
    transposed = layer._replace(params=upsampled.transposed_params(layer.params))
    found = of_plain(gradient, input, summed, needed, None, transposed)
    if needed[0]:
        found[0] = plus(found[0] * factor, added)
    if needed[1]:
        found[1] = upsampled.weight_gradient(found[1], layer.params).to(weight.dtype)
        if TensorMeta.of_fake(weight).looks_channels_last():
            found[1] = found[1].movedim(1, -1).contiguous().movedim(-1, 1)
    return found


def _writes_upsampling(params: ConvParams, weight: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether to write the upsampled input out, in place of taking the layer as a transposed one.

    That one could not also have a stride, and would use TF32 where a depthwise layer keeps fp32.
    """
    if params.phases == 1:
        return False
    keeps_fp32 = dtype == torch.float32 and not always_runs_on_cudnn(weight, params)
    return keeps_fp32 or max(params.stride) > 1


def _of_bordered(given: Given, needed: Sequence[bool], added: Added, layer: Layer) -> list[Any]:
    gradient, input, weight, earlier = given
    padding, rest = borders.split(layer.params)
    frames = 0 if earlier is None else earlier.shape[2]
    in_parts = needed[1] and borders.are_thin(gradient, input, earlier, layer.params)
    wanted = needed[0] or needed[3], needed[1] and not in_parts, needed[2]
    if wanted[1]:
        source = borders.bordered(input, earlier, padding)
    else:  # only its layout matters
        joined_shape = *input.shape[:2], frames + input.shape[2], *input.shape[3:]
        shape = borders.bordered_shape(joined_shape, padding)
        last = TensorMeta.of_fake(input).looks_channels_last()
        source = TensorMeta.dense(shape, input.dtype, channels_last=last).empty(input.device)
    of_layer = _of_upsampled if rest.phases > 1 else of_plain
    found = of_layer(gradient, source, weight, wanted, None, layer._replace(params=rest))
    del source

    if in_parts:
        wide, terms = weight.float(), []
        for part in borders.parts(gradient, input, earlier, weight.shape[2:], layer.params):
            part_layer = layer._replace(params=part.params)
            terms.append(of_plain(*part[:2], wide, (False, True, False), None, part_layer)[1])
        found[1] = sum(terms[1:], terms[0]).to(weight.dtype)
    of_input = of_earlier = None
    if wanted[0]:
        of_joined = borders.folded(found[0], padding)
        if any(padding.replicate) and not layer.is_hidden:
            of_joined = of_joined.clone()
        of_earlier, of_input = of_joined.split([frames, input.shape[2]], 2)
    return [
        plus(of_input, added[0]) if needed[0] else None,
        *found[1:],
        plus(of_earlier, added[1]) if needed[3] else None,
    ]


def of_channel_parts(given: Given, needed: Sequence[bool], added: Added, layer: Layer) -> list[Any]:
    """Like `gradients`, for an `earlier` that holds the first channels.

    Each part is a layer of its own, so the cat is never written, and a skip connection's gradient
    keeps no other alive.
    """
    gradient, input, weight, earlier = given
    assert earlier is not None
    count = earlier.shape[1]
    wanted = (needed[3], needed[1], False, False), (*needed[:3], False)
    first = gradients(Given(gradient, earlier, weight[:, :count]), wanted[0], added[::-1], layer)
    last = gradients(Given(gradient, input, weight[:, count:]), wanted[1], added, layer)
    of_weight = ops.cat([first[1], last[1]], 1) if needed[1] else None
    return [last[0], of_weight, last[2], first[0]]


def planned_backends(
    forward: Problem, needed: Sequence[bool], backend: str, device: torch.device
) -> str:
    """The backends that dgrad and wgrad will run on, for `explain`."""
    (padding, params), weight = borders.split(forward.params), forward.weight
    shape = borders.bordered_shape(forward.joined_shape, padding)
    if _writes_upsampling(params, weight.shape, forward.dtype):
        sizes = map(int.__mul__, forward.joined_shape[2:], params.upsample)
        padding, params = borders.split(forward.params._replace(upsample=padding.upsample))
        shape = borders.bordered_shape((*shape[:2], *sizes), padding)
    source = TensorMeta.dense(shape, forward.dtype, channels_last=True)
    if params.phases > 1:
        summed, _ = upsampled.transposed(weight.empty(torch.device("meta")), params, torch.float32)
        weight, params = TensorMeta.of_fake(summed), upsampled.transposed_params(params)
    # Compiled code does not say which operands need a gradient.
    wanted = (needed[0] or needed[3], *needed[1:3]) if any(needed) else (True, True, False)
    dtypes = tuple(forward.dtype if wish else None for wish in wanted)
    tf32 = uses_tf32(forward.dtype, device) and always_runs_on_cudnn(weight.shape, params)
    problem = Backward(forward.output(), source, weight, params, dtypes, tf32)
    parts = plan_backward(problem, describe(device), backend).parts
    parts = [part for part in parts[:2] if part] or parts[2:]
    return "+".join(dict.fromkeys(getattr(part, "backend", "torch") for part in parts))
