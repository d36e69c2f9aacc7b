"""A convolution without its data: the input of every plan, and the key that plans are cached by."""

from typing import NamedTuple

import torch

from voxkern.conv.arguments import Window, output_shape
from voxkern.runtime.layout import Layout
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity


class Problem(NamedTuple):
    input: Layout
    weight: Layout
    bias: Layout | None
    window: Window
    dtype: torch.dtype  # of the products and the output; operands of another type are cast
    tf32: bool = False
    prefer_channels_last: bool = False  # for the output, whatever PyTorch's format would be
    earlier: Layout | None = None  # planes that come before the input's
    residual: Layout | None = None
    activation: Nonlinearity = IDENTITY
    rms_eps: float | None = None  # if given, an RMS norm over the channels replaces the residual
    gain: Layout | None = None  # that norm's weight

    @property
    def operands(self) -> tuple[Layout | None, ...]:
        """In the order that a plan takes their tensors."""
        usual = self.input, self.weight, self.bias, self.earlier, self.residual
        return usual if self.rms_eps is None else (*usual, self.gain)

    @property
    def joined_shape(self) -> tuple[int, ...]:
        """The input's, with the earlier planes."""
        images, channels, depth, *rest = self.input.shape
        return images, channels, depth + (self.earlier.shape[2] if self.earlier else 0), *rest

    @property
    def is_fused(self) -> bool:
        """Whether PyTorch would need passes over memory that our kernels do not."""
        return bool(
            self.earlier
            or self.residual
            or self.activation != IDENTITY
            or self.window.needs_padded_copy
            or self.window.phases > 1
        )

    def output(self) -> Layout:
        bias = None if self.bias is None else self.bias.shape
        shape = output_shape(self.joined_shape, self.weight.shape, bias, self.window)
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
                replicate=(False, *window.replicate),
                upsample=(1, *window.upsample),
            )
        return self._replace(
            input=self.input.as_volume(),
            weight=self.weight.as_volume(),
            window=window,
            earlier=self.earlier.as_volume() if self.earlier else None,
            residual=self.residual.as_volume() if self.residual else None,
        )
