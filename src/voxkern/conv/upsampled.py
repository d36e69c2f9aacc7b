"""The gradients of a convolution after nearest upsampling, with nothing at the large size written.

Doubling an axis is spreading it out, and then summing each pair of neighbours. That sum can be the
filter's instead, which grows by a tap. What is left is a transposed convolution of stride 2, with
16 products for each 36 in 2D, and 64 for each 216 in 3D.
"""

import torch
from torch import Tensor

from voxkern.conv.arguments import Window
from voxkern.runtime.builtin import aten


def is_transposable(window: Window, dtype: torch.dtype) -> bool:
    """In fp16 the summed taps could overflow, or the scaled gradient underflow."""
    plain = max(window.groups, *window.stride, *window.dilation) == 1 and not any(window.replicate)
    return window.phases > 1 and plain and dtype != torch.float16


def transposed(weight: Tensor, window: Window) -> tuple[Tensor, Window]:
    """The layer that gives the same result, divided by `window.phases` so that no sum overflows."""
    summed = weight.float() / window.phases
    for axis, factor in enumerate(window.upsample[::-1]):
        if factor > 1:
            later = [0, 0] * axis
            summed = aten.pad(summed, [*later, 1, 0]) + aten.pad(summed, [*later, 0, 1])
    grown = [factor - 1 for factor in window.upsample]
    window = window._replace(
        before=tuple(map(int.__add__, window.before, grown)),
        after=tuple(map(int.__add__, window.after, grown)),
        upsample=(1,) * len(grown),
        spread=window.upsample,
        transposed=True,
    )
    return _adjoint(summed), window


def weight_gradient(of_transposed: Tensor, window: Window) -> Tensor:
    """Each tap has gone into two."""
    result = _adjoint(of_transposed)
    for axis, factor in enumerate(window.upsample, start=2):
        if factor > 1:
            taps = result.shape[axis] - 1
            result = result.narrow(axis, 0, taps) + result.narrow(axis, 1, taps)
    return result


def _adjoint(weight: Tensor) -> Tensor:
    return weight.flip(list(range(2, weight.dim()))).transpose(0, 1).contiguous()
