"""A convolution's strides, padding and groups, and the shape that they give.

Dynamo traces this file, so sizes may be symbolic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxkern.runtime.backend import beside_cuda


class ConvParams(NamedTuple):
    """How the filter moves over the input, with one entry per spatial axis.

    A transposed convolution is described as a stride-1 one over a dilated input. `in_dilation`
    holds its stride, and its padding may be negative.
    """

    stride: tuple[int, ...]
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    replicate: tuple[bool, ...]  # the padding repeats the input's pixels. Otherwise it is zeros.
    upsample: tuple[int, ...]  # 1 or 2. It comes before the padding.
    in_dilation: tuple[int, ...]  # the distance between the input's pixels, with zeros in between
    transposed: bool = False  # the weight's channel axes are swapped, and its filter is flipped
    reflect: tuple[bool, ...] | None = None  # the replicated axes that mirror pixels, if any do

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
        """How many pixels upsampling makes of each one."""
        return math.prod(self.upsample)

    @property
    def needs_padded_copy(self) -> bool:
        """Whether PyTorch must pad first: its convolution pads only evenly, and with zeros."""
        return any(self.replicate) or self.before != self.after

    def backend_in_a_model(self, chosen: str, weight: Sequence[int]) -> str:
        """A forced CUDA backend leaves to Triton the kinds of layer that it would mostly refuse.

        `ampere` takes strides and dilations only in stems, heads and groups of a few channels.
        """
        if self.transposed:
            return beside_cuda(chosen)
        if chosen != "ampere" or max(*self.stride, *self.dilation) == 1:
            return chosen
        is_thin = min(weight[:2]) <= 4 or (self.groups > 1 and weight[1] <= 8)
        return chosen if is_thin else beside_cuda(chosen)

    def for_dgrad(
        self, filter_size: Sequence[int], in_size: Sequence[int], out_size: Sequence[int]
    ) -> "ConvParams":
        """The convolution that computes the input's gradient (dgrad) from the output's."""
        before, after = [], []
        for axis, taps in enumerate(filter_size):
            before.append(self.dilation[axis] * (taps - 1) - self.before[axis])
            span = (in_size[axis] - 1) * self.in_dilation[axis]
            after.append(self.before[axis] + span - (out_size[axis] - 1) * self.stride[axis])
        kept = self.dilation, self.groups, self.replicate, self.upsample
        return ConvParams(
            self.in_dilation, tuple(before), tuple(after), *kept, self.stride, not self.transposed
        )

    def for_torch(self, filter_size: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """The stride, padding and output padding, as PyTorch counts them."""
        axes = range(len(self.stride))
        if not self.transposed:
            return self.stride, self.before, (0,) * len(axes)
        padding = [self.dilation[i] * (filter_size[i] - 1) - self.before[i] for i in axes]
        output_padding = [self.after[i] - self.before[i] for i in axes]
        return self.in_dilation, tuple(padding), tuple(output_padding)

    def as_volume(self) -> "ConvParams":
        if len(self.stride) == 3:
            return self
        stride, before, after, dilation, groups, replicate, upsample, in_dilation, _, reflect = self
        moves = (1, *stride), (0, *before), (0, *after), (1, *dilation), groups
        sources = (False, *replicate), (1, *upsample), (1, *in_dilation)
        return ConvParams(*moves, *sources, self.transposed, reflect and (False, *reflect))

    def folded(self, filter_size: Sequence[int]) -> tuple[int, ...]:
        """The filter's size once upsampling is folded into it: see fold.py."""
        axes = zip(filter_size, self.upsample, strict=True)
        return tuple([(size + factor - 1) // factor for size, factor in axes])


PARAMS_SCHEMA = (  # for custom ops. Exported programs know `in_dilation` as "spread".
    "int[] stride, int[] before, int[] after, int[] dilation, int groups, bool[] replicate, "
    "int[] upsample, int[] spread, bool transposed"
)


def op_name(params: ConvParams) -> str:
    return f"conv{'_transpose' * params.transposed}{len(params.stride)}d"


def output_shape(
    input: Sequence[int], weight: Sequence[int], bias: Sequence[int] | None, params: ConvParams
) -> tuple[int, ...]:
    """Check that these shapes belong together, and return the shape of their result."""
    groups = params.groups
    if weight[0] < groups or weight[0] % groups:
        raise RuntimeError(
            f"weight must have a positive multiple of groups={groups} filters, "
            f"but has shape {tuple(weight)}"
        )
    out_channels, in_channels = weight[0], weight[1] * groups
    if params.transposed:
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
        widest = max(params.before[axis], params.after[axis])
        if params.reflect and params.reflect[axis] and widest >= extent * params.upsample[axis]:
            raise RuntimeError(
                f"reflect padding must be less than the input's size, but got "
                f"padding={params.padding} for input of shape {tuple(input)}"
            )
        in_dilation = (extent * params.upsample[axis] - 1) * params.in_dilation[axis] + 1
        padded = in_dilation + params.before[axis] + params.after[axis]
        reach = params.dilation[axis] * (taps - 1) + 1
        if reach > padded and params.transposed:
            raise RuntimeError(
                f"padding={reach - 1 - params.before[axis]} leaves no output, for input of shape "
                f"{tuple(input)} and weight of shape {tuple(weight)}"
            )
        if reach > padded:
            raise RuntimeError(
                f"weight of shape {tuple(weight)} with dilation={params.dilation} is larger than "
                f"input of shape {tuple(input)} with padding={params.padding}"
            )
        size.append((padded - reach) // params.stride[axis] + 1)
    # PyTorch gives an input with no channels an output with none.
    return (input[0], out_channels if input[1] else 0, *size)
