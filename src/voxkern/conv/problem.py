"""A convolution without its data: the input of every plan, and the key that plans are cached by."""

from typing import NamedTuple

import torch

from voxkern.conv.arguments import Window, output_shape
from voxkern.runtime.layout import Layout


class Problem(NamedTuple):
    input: Layout
    weight: Layout
    bias: Layout | None
    window: Window
    dtype: torch.dtype  # of the products and the output; operands of another type are cast
    tf32: bool = False
    prefer_channels_last: bool = False  # for the output, whatever PyTorch's format would be

    def output(self) -> Layout:
        bias = None if self.bias is None else self.bias.shape
        shape = output_shape(self.input.shape, self.weight.shape, bias, self.window)
        channels_last = (  # as with cuDNN, one such operand decides it
            self.prefer_channels_last
            or self.input.looks_channels_last()
            or self.weight.looks_channels_last()
        )
        return Layout.dense(shape, self.dtype, channels_last=channels_last)

    def as_volume(self) -> "Problem":
        """The same operands in 3D, the only rank that kernels know. No data moves."""
        window = self.window
        if len(window.stride) == 2:
            window = window._replace(
                stride=(1, *window.stride),
                before=(0, *window.before),
                after=(0, *window.after),
                dilation=(1, *window.dilation),
            )
        input, weight = self.input.as_volume(), self.weight.as_volume()
        return self._replace(input=input, weight=weight, window=window)
