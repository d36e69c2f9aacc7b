"""The gradients of a convolution after nearest upsampling, with nothing at the large size written.

Doubling an axis is dilating it by 2, and then summing each pair of neighbours. That sum can be the
filter's instead, which grows by a tap. What is left is a transposed convolution of stride 2, with
16 multiplications for each 36 in 2D, and 64 for each 216 in 3D.
"""

import torch
from torch import Tensor

from voxkern.conv.params import ConvParams
from voxkern.runtime.builtin import aten
from voxkern.runtime.tensor_meta import TensorMeta


def transposed(
    weight: Tensor, params: ConvParams, dtype: torch.dtype
) -> tuple[Tensor, Tensor | int]:
    """The equivalent transposed layer's weight, and the factor to multiply its result by.

    A sum of taps could overflow, so the taps are divided. In fp16 the smaller gradient could then
    underflow, so there they are divided only if they must be.
    """
    summed = weight.float() / params.phases
    factor: Tensor | int = params.phases
    for axis, upsampling in enumerate(params.upsample[::-1]):
        if upsampling > 1:
            later = [0, 0] * axis
            summed = aten.pad(summed, [*later, 1, 0]) + aten.pad(summed, [*later, 0, 1])
    if dtype == torch.float16:
        overflows = summed.detach().abs().amax() > torch.finfo(dtype).max / params.phases
        factor = torch.where(overflows, params.phases, 1)
        summed = summed * (params.phases / factor)
    return _flipped(summed, params.groups), factor


def transposed_params(params: ConvParams) -> ConvParams:
    axes = range(len(params.upsample))
    return params._replace(
        before=tuple([params.before[i] + params.upsample[i] - 1 for i in axes]),
        after=tuple([params.after[i] + params.upsample[i] - 1 for i in axes]),
        upsample=(1,) * len(axes),
        in_dilation=params.upsample,
        transposed=True,
    )


def weight_gradient(of_transposed: Tensor, params: ConvParams) -> Tensor:
    """The original weight's gradient, from the transposed one's: each tap went into two."""
    result = _flipped(of_transposed, params.groups)
    for axis, factor in enumerate(params.upsample, start=2):
        if factor > 1:
            taps = result.shape[axis] - 1
            result = result.narrow(axis, 0, taps) + result.narrow(axis, 1, taps)
    return result


def pair_sums(gradient: Tensor, params: ConvParams) -> Tensor:
    """Backpropagate through an upsampling that was written out."""
    is_last = TensorMeta.of_fake(gradient).looks_channels_last()
    gradient = gradient.movedim(1, -1)  # so that the sum is channels-last
    for axis in reversed(range(len(params.upsample))):
        outer, inner = gradient.shape[: 1 + axis], gradient.shape[2 + axis :]
        pairs = gradient.shape[1 + axis] // params.upsample[axis]
        gradient = gradient.reshape(*outer, pairs, params.upsample[axis], *inner)
    summed = gradient.sum(tuple(range(2, gradient.dim() - 1, 2))).movedim(-1, 1)
    return summed if is_last else summed.contiguous()


def _flipped(weight: Tensor, groups: int) -> Tensor:
    flipped, size = weight.flip(list(range(2, weight.dim()))), weight.shape[2:]
    swapped = flipped.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2).contiguous()
    return swapped.view(groups * weight.shape[1], -1, *size)
