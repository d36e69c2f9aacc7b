"""PyTorch's conventions for a convolution's arguments, and its errors for bad ones.

Dynamo traces this file, so sizes may be symbolic.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxkern.runtime.arguments import (
    Sizes,
    autocast_dtype,
    check_tensor,
    integer,
    integers,
    is_plain,
    per_axis,
)

Padding = int | str | Sequence[int | Sequence[int]]


class Window(NamedTuple):
    """How the filter moves over the input, with one entry per spatial axis."""

    stride: tuple[int, ...]
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    replicate: bool

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple(zip(self.before, self.after, strict=True))


def parse_window(
    filter_size: Sequence[int],
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    padding_mode: str,
) -> Window:
    rank = len(filter_size)
    if padding_mode not in ("zeros", "replicate"):
        raise ValueError(f"padding_mode must be 'zeros' or 'replicate', but got {padding_mode!r}")
    strides = integers("stride", stride, rank, least=1)
    dilations = integers("dilation", dilation, rank, least=1)
    if not isinstance(padding, str):
        before, after = _padding_sides(padding, rank)
    elif padding == "valid":
        before = after = (0,) * rank
    elif padding != "same":
        raise RuntimeError(f"padding must be 'same', 'valid' or numbers, but got {padding!r}")
    elif strides != (1,) * rank:
        raise RuntimeError(f"padding='same' needs a stride of 1, but got stride={stride}")
    else:
        reach = [step * (size - 1) for step, size in zip(dilations, filter_size, strict=True)]
        before = tuple([total // 2 for total in reach])
        after = tuple([total - total // 2 for total in reach])
    replicate = padding_mode == "replicate" and max(before + after) > 0
    return Window(strides, before, after, dilations, integer("groups", groups, 1), replicate)


def _padding_sides(padding: Any, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if is_plain(padding, rank, 0) or not isinstance(padding, (tuple, list)):
        sides = integers("padding", padding, rank, 0)
        return sides, sides
    pairs = [
        axis if isinstance(axis, (tuple, list)) else (axis, axis)
        for axis in per_axis("padding", padding, rank)
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise RuntimeError(f"each axis takes an int or a pair, but got padding={padding}")
    before = integers("padding", tuple([pair[0] for pair in pairs]), rank, 0)
    return before, integers("padding", tuple([pair[1] for pair in pairs]), rank, 0)


def check_tensors(
    rank: int, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> None:
    check_tensor("input", input)
    device = input.device
    for name, tensor in (("weight", weight), ("bias", weight if bias is None else bias)):
        check_tensor(name, tensor)
        if tensor.device != device:
            raise RuntimeError(f"{name} is on {tensor.device}, but input is on {device}")
    if input.dim() not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"input must have {rank + 2} axes, or {rank + 1} if unbatched, "
            f"but has shape {tuple(input.shape)}"
        )
    if weight.dim() != rank + 2:
        raise RuntimeError(f"weight must have {rank + 2} axes, but has shape {tuple(weight.shape)}")


def working_dtype(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, cast_weight: bool
) -> torch.dtype:
    """The type of the products and of the result."""
    autocast = autocast_dtype(input)
    dtype = _after_autocast(input.dtype, autocast)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if (
            tensor is None
            or tensor.dtype == dtype
            or _after_autocast(tensor.dtype, autocast) == dtype
        ):
            continue
        castable = tensor.dtype.is_floating_point and dtype.is_floating_point
        if not (castable and cast_weight):
            advice = "; pass cast_weight=True to compute in the input's type" if castable else ""
            raise RuntimeError(f"{name} is {tensor.dtype}, but input is {input.dtype}{advice}")
    return dtype


def _after_autocast(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    if autocast is None or dtype == torch.float64 or not dtype.is_floating_point:
        return dtype
    return autocast


def output_shape(
    input: Sequence[int], weight: Sequence[int], bias: Sequence[int] | None, window: Window
) -> tuple[int, ...]:
    """Check that these shapes belong together, and return the shape of their result."""
    groups = window.groups
    if weight[0] < groups or weight[0] % groups:
        raise RuntimeError(
            f"weight must have a positive multiple of groups={groups} filters, "
            f"but has shape {tuple(weight)}"
        )
    if input[1] != weight[1] * groups:
        raise RuntimeError(
            f"with groups={groups} and weight of shape {tuple(weight)}, input must have "
            f"{weight[1] * groups} channels, but has shape {tuple(input)}"
        )
    if bias is not None and tuple(bias) != (weight[0],):
        raise RuntimeError(f"bias must have shape ({weight[0]},), but has shape {tuple(bias)}")
    size = []
    for axis in range(len(input) - 2):
        extent, taps = input[2 + axis], weight[2 + axis]
        if taps == 0:
            raise RuntimeError(f"weight must not have an empty filter: shape {tuple(weight)}")
        if extent == 0 and input[0] and input[1]:
            raise RuntimeError(
                f"input may be empty only in batch or channels: shape {tuple(input)}"
            )
        padded = extent + window.before[axis] + window.after[axis]
        reach = window.dilation[axis] * (taps - 1) + 1
        if reach > padded:
            raise RuntimeError(
                f"weight of shape {tuple(weight)} with dilation={window.dilation} is larger than "
                f"input of shape {tuple(input)} with padding={window.padding}"
            )
        size.append((padded - reach) // window.stride[axis] + 1)
    # PyTorch gives an input with no channels an output with none.
    return (input[0], weight[0] if input[1] else 0, *size)
