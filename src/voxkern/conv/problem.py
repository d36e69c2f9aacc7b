"""A convolution without its data: the input of every plan, and the key that plans are cached by."""

from typing import NamedTuple

import torch

from voxkern.conv.arguments import Window, output_shape
from voxkern.runtime.layout import Layout, looks_channels_last


class Problem(NamedTuple):
    input: Layout  # its dtype is the one that we compute in and return
    weight: Layout
    bias: Layout | None
    window: Window
    tf32: bool = False
    force_channels_last: bool = False  # whatever format PyTorch's result would have

    @property
    def dtype(self) -> torch.dtype:
        return self.input.dtype

    @property
    def channels_last(self) -> bool:
        """The output's format. As with cuDNN, one channels-last operand decides it."""
        return self.force_channels_last or any(
            looks_channels_last(operand.shape, operand.strides) for operand in (self.input, self.weight)
        )

    def output(self) -> Layout:
        bias = None if self.bias is None else self.bias.shape
        shape = output_shape(self.input.shape, self.weight.shape, bias, self.window)
        return Layout.dense(shape, self.dtype, channels_last=self.channels_last)

    def as_volume(self) -> "Problem":
        """The same problem in 3D, the only rank that kernels know. No data moves."""
        window = self.window
        if len(window.stride) == 2:
            window = window._replace(
                stride=(1, *window.stride),
                before=(0, *window.before),
                after=(0, *window.after),
                dilation=(1, *window.dilation),
            )
        return self._replace(
            input=self.input.as_volume(),
            weight=self.weight.as_volume(),
            window=window,
            force_channels_last=self.channels_last,
        )
