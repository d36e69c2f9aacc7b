"""A convolution without its data: the input of every plan, and the key that plans are cached by."""

import math
from typing import NamedTuple

import torch

from voxkern.conv.arguments import Window, output_shape
from voxkern.norm.problem import Measure
from voxkern.runtime.layout import Layout
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity

# About 60 microseconds on an H100. Below it, launches cost more than a slower kernel loses.
FEW_FLOPS = 32e9


def is_head(classes: int, features: int) -> bool:
    """Whether a layer ends in a few channels that are no whole vectors, which cuDNN pads."""
    return classes < 16 and classes != 8 and features % 8 == 0


def is_ready(operand: Layout, dtype: torch.dtype) -> bool:
    return operand.dtype == dtype and operand.is_dense(channels_last=True)


class RmsNorm(NamedTuple):
    """It divides by the root of max(mean of the channels' squares, floor) + eps."""

    eps: float
    floor: float = 0.0


class Problem(NamedTuple):
    input: Layout
    weight: Layout
    bias: Layout | None
    window: Window
    dtype: torch.dtype  # of the products and the output; operands of another type are cast
    tf32: bool = False
    channels_last: bool | None = None  # the output's format, where it is not to be PyTorch's
    earlier: Layout | None = None  # planes that come before the input's
    residual: Layout | None = None
    activation: Nonlinearity = IDENTITY
    rms_norm: RmsNorm | None = None  # it comes before the activation, and replaces the residual
    # Each channel's factor, after the bias and any norm, and then its term. Folding them into the
    # weight and the bias could overflow, or subtract infinities, where the model does not.
    gain: Layout | None = None
    shift: Layout | None = None  # only with a gain, and with no norm
    joins_channels: bool = False  # `earlier` holds the first channels, and not the first planes
    # A pixel shuffle's factor for each axis. The filters count the result's channels fastest, then
    # columns, rows and planes. The residual has the shuffled shape.
    shuffle: tuple[int, ...] = ()
    measure: Measure | None = None  # a wish: a kernel that can also returns these statistics

    @property
    def operands(self) -> tuple[Layout | None, ...]:
        """In the order that a plan takes their tensors."""
        usual = self.input, self.weight, self.bias, self.earlier, self.residual
        return (*usual, *filter(None, (self.gain, self.shift)))

    @property
    def joined_shape(self) -> tuple[int, ...]:
        """The input's, with the earlier planes or channels."""
        shape = list(self.input.shape)
        shape[1 if self.joins_channels else 2] += self.earlier_size
        return tuple(shape)

    @property
    def earlier_size(self) -> int:
        """Along the axis that `earlier` joins."""
        return self.earlier.shape[1 if self.joins_channels else 2] if self.earlier else 0

    @property
    def is_transposed(self) -> bool:
        """Also once it is `ordinary`, if it has a stride."""
        return self.window.transposed or max(self.window.spread) > 1

    @property
    def flops(self) -> int:
        terms = math.prod(self.ordinary().weight.shape[1:])
        return 2 * self.output().numel * terms // math.prod(self.window.spread)

    @property
    def suits_cudnn(self) -> bool:
        """Whether PyTorch would run one kernel on the operands as they are, bias apart."""
        return not self.is_fused and all(is_ready(operand, self.dtype) for operand in self[:2])

    @property
    def needs_halos(self) -> bool:
        """Of Hopper's kernels, only the halo kernel has these fusions."""
        window = self.window
        return bool(self.earlier or self.shuffle) or any(window.replicate) or window.phases > 1

    @property
    def is_fused(self) -> bool:
        """Whether PyTorch would need passes over memory that our kernels do not."""
        return bool(
            self.earlier
            or self.residual
            or self.gain
            or self.shuffle
            or self.activation != IDENTITY
            or (self.window.needs_padded_copy and not self.is_transposed)
            or self.window.phases > 1
        )

    @property
    def is_channels_last(self) -> bool:
        """The output. As with cuDNN, one such operand decides it."""
        if self.channels_last is not None:
            return self.channels_last
        return self.input.looks_channels_last() or self.weight.looks_channels_last()

    def output(self) -> Layout:
        """Before any pixel shuffle."""
        bias = None if self.bias is None else self.bias.shape
        shape = output_shape(self.joined_shape, self.weight.shape, bias, self.window)
        return Layout.dense(shape, self.dtype, channels_last=self.is_channels_last)

    def shuffled_output(self) -> Layout:
        output = self.output()
        if not self.shuffle:
            return output
        images, channels, *size = output.shape
        shape = images, channels // math.prod(self.shuffle), *map(int.__mul__, size, self.shuffle)
        return Layout.dense(shape, self.dtype, channels_last=self.is_channels_last)

    def as_volume(self) -> "Problem":
        """The same operands in 3D, the only rank that kernels know. No data moves."""
        return self._replace(
            input=self.input.as_volume(),
            weight=self.weight.as_volume(),
            window=self.window.as_volume(),
            earlier=self.earlier.as_volume() if self.earlier else None,
            residual=self.residual.as_volume() if self.residual else None,
            shuffle=self.shuffle and (1, *self.shuffle)[-3:],
        )

    def ordinary(self) -> "Problem":
        """A transposed problem as an ordinary one, once its weight is rearranged to suit."""
        if not self.window.transposed:
            return self
        (in_channels, group_out_channels, *size), groups = self.weight.shape, self.window.groups
        shape = (group_out_channels * groups, in_channels // groups, *size)
        return self._replace(
            weight=Layout.dense(shape, self.dtype, channels_last=True),
            window=self.window._replace(transposed=False),
            channels_last=self.is_channels_last,
        )


class WeightProblem(NamedTuple):
    """The gradient of the weight of an ordinary convolution, padded with zeros."""

    input: Layout
    gradient: Layout  # of the output, and of the input's type
    result: Layout  # dense
    window: Window
    tf32: bool = False

    @property
    def flops(self) -> int:
        return 2 * self.gradient.numel * math.prod(self.result.shape[1:])

    @property
    def suits_cudnn(self) -> bool:
        """Otherwise PyTorch converts its result."""
        return is_ready(self.result, self.gradient.dtype)

    def as_volume(self) -> "WeightProblem":
        input, gradient, result = (layout.as_volume() for layout in self[:3])
        return WeightProblem(input, gradient, result, self.window.as_volume(), self.tf32)
