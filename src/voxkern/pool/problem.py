"""A pooling without its data, and PyTorch's errors for a bad one. Dynamo traces this file."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxkern.runtime.arguments import Sizes, integers
from voxkern.runtime.tensor_meta import TensorMeta

MAX_TAPS = 2**30  # the kernels add two taps in 32 bits


class Window(NamedTuple):
    """A pooling window. Each tuple has an entry for depth, height and width."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1] * self.size[2]

    @property
    def tap_dtype(self) -> torch.dtype:
        """The smallest type for a tap: the flat position in its window that backward needs."""
        if self.taps <= 2**15:
            return torch.int8 if self.taps <= 2**7 else torch.int16
        return torch.int32 if self.taps <= MAX_TAPS else torch.int64


def parse_window(
    kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Window:
    size = integers("kernel_size", kernel_size, 3, minimum=1)
    unset = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    strides = size if unset else integers("stride", stride, 3, minimum=1)
    paddings = integers("padding", padding, 3, minimum=0)
    for axis in range(3):
        if paddings[axis] > size[axis] // 2:
            raise RuntimeError(
                f"padding={padding} must be at most half of kernel_size={kernel_size}"
            )
    if not isinstance(ceil_mode, bool):
        raise TypeError(f"ceil_mode must be a bool, but got {ceil_mode!r}")
    return Window(size, strides, paddings, integers("dilation", dilation, 3, minimum=1), ceil_mode)


def output_shape(input: Sequence[int], window: Window) -> tuple[int, ...]:
    """The pooled shape of a batched or unbatched input. Raises if the window does not fit."""
    if len(input) not in (4, 5):
        raise RuntimeError(
            f"input must have 5 axes, or 4 if unbatched, but has shape {tuple(input)}"
        )
    if any(size == 0 for size in input[-4:]):
        raise RuntimeError(f"input may be empty only in batch, but has shape {tuple(input)}")
    sizes = []
    for axis in range(3):
        extent, stride, padding = input[axis - 3], window.stride[axis], window.padding[axis]
        room = extent + 2 * padding - window.dilation[axis] * (window.size[axis] - 1) - 1
        if window.ceil_mode:  # the last window may hang over the end, but must start before it
            room = torch.sym_min(room + stride - 1, extent + padding - 1)
        if room < 0:
            raise RuntimeError(
                f"kernel_size={window.size} with dilation={window.dilation} is larger than "
                f"input of shape {tuple(input)} with padding={window.padding}"
            )
        sizes.append(room // stride + 1)
    return (*input[:-3], *sizes)


class Problem(NamedTuple):
    input: TensorMeta  # 5D
    window: Window

    def output(self) -> TensorMeta:
        shape, last = output_shape(self.input.shape, self.window), self.input.looks_channels_last()
        return TensorMeta.dense(shape, self.input.dtype, channels_last=last)
