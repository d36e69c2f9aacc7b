"""A convolution without its data: the input of every plan, and the key that plans are cached by."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxkern.conv.params import ConvParams, output_shape
from voxkern.norm.problem import Grouping
from voxkern.pointwise.problem import Prologue
from voxkern.runtime.activation import IDENTITY, Activation
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta, ceil_div


def is_ready(operand: TensorMeta, dtype: torch.dtype) -> bool:
    """Whether a kernel that wants a dense, channels-last operand of this type needs no copy."""
    return operand.dtype == dtype and operand.is_dense(channels_last=True)


class RmsNorm(NamedTuple):
    """A norm that divides by the root of max(mean of the channels' squares, floor) + eps."""

    eps: float
    floor: float = 0.0


class Problem(NamedTuple):
    input: TensorMeta
    weight: TensorMeta
    bias: TensorMeta | None
    params: ConvParams
    dtype: torch.dtype  # of the multiplications and the output; operands of another type are cast
    tf32: bool = False
    channels_last: bool | None = None  # the output's format, where it is not to be PyTorch's
    earlier: TensorMeta | None = None  # planes that come before the input's
    residual: TensorMeta | None = None
    activation: Activation = IDENTITY
    rms_norm: RmsNorm | None = None  # it comes before the activation, and replaces the residual
    # Each channel's factor, after the bias and any norm, and then its term. Folding them into the
    # weight and the bias could overflow, or subtract infinities, where the model does not.
    gain: TensorMeta | None = None
    shift: TensorMeta | None = None  # only with a gain, and with no norm
    joins_channels: bool = False  # `earlier` holds the first channels, and not the first planes
    # A pixel shuffle's factor for each axis. The filters count the result's channels fastest, then
    # columns, rows and planes. The residual has the shuffled shape.
    shuffle: tuple[int, ...] = ()
    grouping: Grouping | None = None  # a kernel that can also returns these statistics, for a norm
    is_weight_rounded: bool = False  # to TF32, by the copy that has flipped it
    is_dgrad: bool = False  # it computes a layer's input gradient, from the output's
    algorithm: str = (
        "direct"  # or "winograd", or "any": whichever costs least, on fp16 operands too
    )
    prologue: Prologue | None = None  # a pass over the input, but not over `earlier` or the padding
    # Asks for each pixel's sum of squares in fp32, for an RMS norm. A kernel need not return it.
    sums_squares: bool = False

    @property
    def is_transposed(self) -> bool:
        """Whether the user's layer is transposed. A dgrad's `params` say the opposite."""
        return self.params.transposed != self.is_dgrad

    @property
    def operands(self) -> tuple[TensorMeta | None, ...]:
        """The operands, in the order that a plan takes their tensors."""
        usual = self.input, self.weight, self.bias, self.earlier, self.residual
        if self.prologue:
            return *usual, self.gain, self.shift, *self.prologue.operands
        return (*usual, *filter(None, (self.gain, self.shift)))

    @property
    def joined_shape(self) -> tuple[int, ...]:
        """The input's shape, with the earlier planes or channels."""
        shape = list(self.input.shape)
        shape[1 if self.joins_channels else 2] += self.earlier_size
        return tuple(shape)

    @property
    def earlier_size(self) -> int:
        """The size of `earlier` along the axis that it joins."""
        return self.earlier.shape[1 if self.joins_channels else 2] if self.earlier else 0

    @property
    def is_empty(self) -> bool:
        return self.output().numel == 0 or self.input.numel == 0

    @property
    def flops(self) -> int:
        terms = math.prod(self.untransposed().weight.shape[1:])
        return 2 * self.output().numel * terms // math.prod(self.params.in_dilation)

    @property
    def traffic(self) -> int:
        """The bytes that any kernel must read and write."""
        output = self.output()
        read = _elements_read(self.joined_shape, self.weight, output)
        written = output.nbytes * (1 + bool(self.residual))
        return (read + self.weight.numel) * self.dtype.itemsize + written

    @property
    def summed(self) -> TensorMeta | None:
        """What a further pass must read, after a kernel that returns no statistics."""
        return self.output() if self.grouping or self.sums_squares else None

    @property
    def unsupported_without_halos(self) -> str | None:
        """Why a kernel that has none of the halo kernel's fusions cannot take the problem."""
        fused = self.earlier or self.shuffle or self.rms_norm or any(self.params.replicate)
        if fused or self.params.phases > 1:
            return "fuses no cat, replicate or reflect padding, upsampling, shuffle or RMS norm"
        return None

    @property
    def unsupported_in_phases(self) -> str | None:
        """Why a kernel for transposed strides, which adds only a bias and a residual, cannot."""
        fused = self.gain or self.activation != IDENTITY
        return "fuses no gain and no activation" if fused else self.unsupported_without_halos

    @property
    def unsupported_join(self) -> str | None:
        parts = self.earlier_size, self.input.shape[1]
        ragged = any(channels * self.dtype.itemsize % VECTOR_BYTES for channels in parts)
        if self.joins_channels and (ragged or self.params.groups > 1):
            return "reads a cat of channels in place only in one group, as whole 16-byte vectors"
        return None

    @property
    def is_channels_last(self) -> bool:
        """Whether the output is. As with cuDNN, one channels-last operand makes it so."""
        if self.channels_last is not None:
            return self.channels_last
        return self.input.looks_channels_last() or self.weight.looks_channels_last()

    def output(self) -> TensorMeta:
        """The output before any pixel shuffle."""
        bias = None if self.bias is None else self.bias.shape
        shape = output_shape(self.joined_shape, self.weight.shape, bias, self.params)
        return TensorMeta.dense(shape, self.dtype, channels_last=self.is_channels_last)

    def shuffled_output(self) -> TensorMeta:
        output = self.output()
        if not self.shuffle:
            return output
        images, channels, *size = output.shape
        shape = images, channels // math.prod(self.shuffle), *map(int.__mul__, size, self.shuffle)
        return TensorMeta.dense(shape, self.dtype, channels_last=self.is_channels_last)

    def as_volume(self) -> "Problem":
        """The same operands in 3D, the only rank that kernels know. No data moves."""
        return self._replace(
            input=self.input.as_volume(),
            weight=self.weight.as_volume(),
            params=self.params.as_volume(),
            earlier=self.earlier.as_volume() if self.earlier else None,
            residual=self.residual.as_volume() if self.residual else None,
            shuffle=self.shuffle and (1, *self.shuffle)[-3:],
            prologue=self.prologue and self.prologue.as_volume(),
        )

    def untransposed(self) -> "Problem":
        """The equal problem that is not transposed, given a weight that is flipped to suit."""
        if not self.params.transposed:
            return self
        (in_channels, group_out_channels, *size), groups = self.weight.shape, self.params.groups
        shape = (group_out_channels * groups, in_channels // groups, *size)
        return self._replace(
            weight=TensorMeta.dense(shape, self.dtype, channels_last=True),
            params=self.params._replace(transposed=False),
            channels_last=self.is_channels_last,
            is_weight_rounded=self.tf32,
        )


class WgradProblem(NamedTuple):
    """The weight gradient (wgrad) of a convolution that is padded with zeros.

    A transposed layer's is that of its dgrad, so its `input` and `gradient` are swapped.
    """

    input: TensorMeta
    gradient: TensorMeta  # of the output, and of the input's type
    weight: TensorMeta  # the result, which is dense
    params: ConvParams
    tf32: bool = False
    bias: TensorMeta | None = None  # a kernel that can also returns the bias's gradient
    is_transposed: bool = False  # the layer, whose bias's gradient then sums `input`

    @property
    def dtype(self) -> torch.dtype:
        return self.gradient.dtype

    @property
    def is_empty(self) -> bool:
        return self.gradient.numel == 0 or self.input.numel == 0

    @property
    def flops(self) -> int:
        return 2 * self.gradient.numel * math.prod(self.weight.shape[1:])

    @property
    def traffic(self) -> int:
        """The bytes that any kernel must read and write."""
        read = _elements_read(self.input.shape, self.weight, self.gradient)
        return read * self.dtype.itemsize + self.gradient.nbytes + self.weight.nbytes

    @property
    def summed(self) -> TensorMeta | None:
        """What a further pass must read, after a kernel that leaves out the bias's gradient."""
        return self.bias and (self.input if self.is_transposed else self.gradient)

    @property
    def read_size(self) -> list[int]:
        """The input's extent under an undilated filter. A NaN beyond it must not meet a zero."""
        sizes = (layout.shape[2:] for layout in self[:3])
        axes = zip(*sizes, self.params.stride, self.params.before, strict=True)
        return [min(size, (out - 1) * step + taps - pad) for size, out, taps, step, pad in axes]

    def weight_tiles(self, in_channels: int, out_channels: int, depths: int) -> tuple[int, ...]:
        """How many tiles of these sizes cover a 3D weight, along the same three axes."""
        outputs, inputs, depth = self.weight.shape[:3]
        return tuple(map(ceil_div, (inputs, outputs, depth), (in_channels, out_channels, depths)))

    def as_volume(self) -> "WgradProblem":
        input, gradient, weight = (operand.as_volume() for operand in self[:3])
        return WgradProblem(input, gradient, weight, self.params.as_volume(), *self[4:])


def _elements_read(input: Sequence[int], weight: TensorMeta, output: TensorMeta) -> int:
    """A stride may skip pixels."""
    met = output.shape[0] * math.prod(output.shape[2:]) * input[1] * math.prod(weight.shape[2:])
    return min(math.prod(input), met)
