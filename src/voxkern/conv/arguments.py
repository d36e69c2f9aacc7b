"""PyTorch's conventions for a convolution's arguments, and its errors for bad ones.

Dynamo traces this file, so sizes may be symbolic.
"""

import math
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
PaddingMode = str | Sequence[str]


class Window(NamedTuple):
    """How the filter moves over the input, with one entry per spatial axis.

    A transposed convolution is told as an ordinary one, over an input that its stride has spread
    out. Its padding may then be negative.
    """

    stride: tuple[int, ...]
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    replicate: tuple[bool, ...]  # the padding repeats the input's pixels. Otherwise it is zeros.
    upsample: tuple[int, ...]  # 1 or 2. It comes before the padding.
    spread: tuple[int, ...]  # the distance between the input's pixels, with zeros in between
    transposed: bool = False  # the weight's channel axes are swapped, and its filter is flipped
    reflect: tuple[bool, ...] = ()  # which of the replicated axes mirror them, if any does

    @property
    def flat(self) -> tuple[Any, ...]:
        """As `WINDOW_SCHEMA` has it, without `reflect`."""
        return self[:-1]

    @property
    def modes(self) -> tuple[str, ...]:
        """Each axis's padding, as `F.pad` names it."""
        axes = zip(self.replicate, self.reflect or (False,) * len(self.stride), strict=True)
        return tuple(["reflect" if b else "replicate" if a else "constant" for a, b in axes])

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple(zip(self.before, self.after, strict=True))

    @property
    def phases(self) -> int:
        """The outputs that upsampling makes of each one."""
        return math.prod(self.upsample)

    @property
    def needs_padded_copy(self) -> bool:
        """For PyTorch's convolution, which pads only evenly and with zeros."""
        return any(self.replicate) or self.before != self.after

    def skips_or_tiles(self, filter_size: Sequence[int]) -> bool:
        """It has a stride, at which no two of the filter's places overlap."""
        steps = list(map(max, self.stride, self.spread))
        return max(steps) > 1 and all(map(int.__le__, filter_size, steps))

    def adjoint(
        self, filter_size: Sequence[int], in_size: Sequence[int], out_size: Sequence[int]
    ) -> "Window":
        """The window that takes the output's gradient to the input's, with the same weight."""
        before, after = [], []
        for axis, taps in enumerate(filter_size):
            before.append(self.dilation[axis] * (taps - 1) - self.before[axis])
            unread = (in_size[axis] - 1) * self.spread[axis] - (out_size[axis] - 1) * self.stride[
                axis
            ]
            after.append(self.before[axis] + unread)
        kept = self.dilation, self.groups, self.replicate, self.upsample
        return Window(
            self.spread, tuple(before), tuple(after), *kept, self.stride, not self.transposed
        )

    def as_volume(self) -> "Window":
        if len(self.stride) == 3:
            return self
        stride, before, after, dilation, groups, replicate, upsample, spread, _, reflect = self
        moves = (1, *stride), (0, *before), (0, *after), (1, *dilation), groups
        sources = (False, *replicate), (1, *upsample), (1, *spread)
        return Window(*moves, *sources, self.transposed, reflect and (False, *reflect))

    def folded(self, filter_size: Sequence[int]) -> tuple[int, ...]:
        """The input pixels that the filter covers, before upsampling."""
        axes = zip(filter_size, self.upsample, strict=True)
        return tuple([(size + factor - 1) // factor for size, factor in axes])


WINDOW_SCHEMA = (  # for the ops that `torch.compile` sees
    "int[] stride, int[] before, int[] after, int[] dilation, int groups, bool[] replicate, "
    "int[] upsample, int[] spread, bool transposed"
)


def op_name(window: Window) -> str:
    return f"conv{'_transpose' * window.transposed}{len(window.stride)}d"


def parse_window(
    filter_size: Sequence[int],
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    padding_mode: PaddingMode,
    upsample: Sizes = 1,
) -> Window:
    rank = len(filter_size)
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
    replicate, factors = (False,) * rank, (1,) * rank
    reflect: tuple[bool, ...] = ()
    if padding_mode != "zeros":
        modes = _padding_modes(padding_mode, before, after)
        replicate = tuple([mode != "zeros" for mode in modes])
        reflect = tuple([mode == "reflect" for mode in modes]) if "reflect" in modes else ()
    if upsample != 1:
        factors = _upsampling(upsample, filter_size, strides, dilations)
    groups = integer("groups", groups, 1)
    moves = strides, before, after, dilations, groups
    return Window(*moves, replicate, factors, (1,) * rank, False, reflect)


def parse_transposed_window(
    filter_size: Sequence[int],
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Window:
    rank = len(filter_size)
    strides = integers("stride", stride, rank, least=1)
    dilations = integers("dilation", dilation, rank, least=1)
    cropped = integers("padding", padding, rank, least=0)
    added = integers("output_padding", output_padding, rank, least=0)
    if any(added[axis] >= max(strides[axis], dilations[axis]) for axis in range(rank)):
        raise RuntimeError(
            f"output_padding must be less than the stride or the dilation, but got "
            f"output_padding={output_padding}, stride={stride} and dilation={dilation}"
        )
    before = tuple([dilations[i] * (filter_size[i] - 1) - cropped[i] for i in range(rank)])
    after = tuple([before[i] + added[i] for i in range(rank)])
    ones, groups = (1,) * rank, integer("groups", groups, 1)
    return Window(ones, before, after, dilations, groups, (False,) * rank, ones, strides, True)


def _padding_modes(mode: Any, before: Sequence[int], after: Sequence[int]) -> list[str]:
    """An axis with no padding counts as "zeros"."""
    rank = len(before)
    modes = per_axis("padding_mode", mode if isinstance(mode, (tuple, list)) else [mode], rank)
    if any(name not in ("zeros", "replicate", "reflect") for name in modes):
        raise ValueError(
            f"padding_mode must be 'zeros', 'replicate' or 'reflect', but got {mode!r}"
        )
    return [modes[i] if before[i] + after[i] > 0 else "zeros" for i in range(rank)]


def _upsampling(
    upsample: Sizes, filter_size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[int, ...]:
    factors = integers("upsample", upsample, len(filter_size), least=1)
    if max(factors) > 2:
        raise RuntimeError(f"upsample must be 1 or 2, but got upsample={upsample}")
    for axis, factor in enumerate(factors):
        if factor > 1 and (filter_size[axis] % 2, stride[axis], dilation[axis]) != (1, 1, 1):
            raise RuntimeError(
                f"upsample={upsample} needs an odd filter, stride 1 and dilation 1 on its axes, "
                f"but got a filter of {tuple(filter_size)}, stride={stride} and dilation={dilation}"
            )
    return factors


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


def check_fused(
    input: torch.Tensor,
    weight: torch.Tensor,
    window: Window,
    earlier: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> None:
    """Their shapes need no broadcasting, and their types no cast but autocast's."""
    autocast = autocast_dtype(input)
    for name, tensor in (("earlier", earlier), ("residual", residual)):
        if tensor is None:
            continue
        check_tensor(name, tensor)
        if tensor.device != input.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")
        if _after_autocast(tensor.dtype, autocast) != _after_autocast(input.dtype, autocast):
            raise RuntimeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")
    shape = list(input.shape)
    if earlier is not None:
        if (*earlier.shape[:-3], *earlier.shape[-2:]) != (*shape[:-3], *shape[-2:]):
            raise RuntimeError(
                f"earlier must differ from input in depth alone, but has shape "
                f"{tuple(earlier.shape)} beside {tuple(shape)}"
            )
        shape[-3] += earlier.shape[-3]
    if residual is not None:
        unbatched = weight.dim() - input.dim()
        wanted = output_shape([1] * unbatched + shape, weight.shape, None, window)[unbatched:]
        if tuple(residual.shape) != wanted:
            raise RuntimeError(
                f"residual must have the result's shape {wanted}, but has {tuple(residual.shape)}"
            )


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
    out_channels, in_channels = weight[0], weight[1] * groups
    if window.transposed:
        out_channels, in_channels = in_channels, out_channels
    if input[1] != in_channels:
        raise RuntimeError(
            f"with groups={groups} and weight of shape {tuple(weight)}, input must have "
            f"{in_channels} channels, but has shape {tuple(input)}"
        )
    if bias is not None and tuple(bias) != (out_channels,):
        raise RuntimeError(f"bias must have shape ({out_channels},), but has shape {tuple(bias)}")
    size = []
    for axis in range(len(input) - 2):
        extent, taps = input[2 + axis], weight[2 + axis]
        if taps == 0:
            raise RuntimeError(f"weight must not have an empty filter: shape {tuple(weight)}")
        if extent == 0 and input[0] and input[1]:
            raise RuntimeError(
                f"input may be empty only in batch or channels: shape {tuple(input)}"
            )
        widest = max(window.before[axis], window.after[axis])
        if window.reflect and window.reflect[axis] and widest >= extent * window.upsample[axis]:
            raise RuntimeError(
                f"reflect padding must be less than the input's size, but got "
                f"padding={window.padding} for input of shape {tuple(input)}"
            )
        spread = (extent * window.upsample[axis] - 1) * window.spread[axis] + 1
        padded = spread + window.before[axis] + window.after[axis]
        reach = window.dilation[axis] * (taps - 1) + 1
        if reach > padded and window.transposed:
            raise RuntimeError(
                f"padding={reach - 1 - window.before[axis]} leaves no output, for input of shape "
                f"{tuple(input)} and weight of shape {tuple(weight)}"
            )
        if reach > padded:
            raise RuntimeError(
                f"weight of shape {tuple(weight)} with dilation={window.dilation} is larger than "
                f"input of shape {tuple(input)} with padding={window.padding}"
            )
        size.append((padded - reach) // window.stride[axis] + 1)
    # PyTorch gives an input with no channels an output with none.
    return (input[0], out_channels if input[1] else 0, *size)
