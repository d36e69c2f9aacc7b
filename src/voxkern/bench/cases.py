"""What is measured: one call, described without data."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.conv.arguments import Window, output_shape, parse_window
from voxkern.runtime.layout import Layout


@dataclass(frozen=True)
class Case:
    """Fields follow PyTorch's conventions, with one entry per spatial axis."""

    name: str
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    bias: bool = False
    dtype: str = "bfloat16"
    layout: str = "channels_last"  # or "contiguous"; of input and weight

    @property
    def op(self) -> str:
        return f"conv{len(self.input) - 2}d"

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def window(self) -> Window:
        return parse_window(
            self.weight[2:], self.stride, self.padding, self.dilation, self.groups, "zeros"
        )

    @property
    def flops(self) -> int:
        return 2 * self._outputs * math.prod(self.weight[1:])

    @property
    def bytes(self) -> int:
        """With each operand read once, and the output written once."""
        elements = math.prod(self.input) + math.prod(self.weight) + self._outputs
        return elements * self.torch_dtype.itemsize

    @property
    def _outputs(self) -> int:
        return math.prod(output_shape(self.input, self.weight, None, self.window))

    def arguments(self, device: torch.device) -> tuple[Any, ...]:
        """The op's arguments, with the same random data in every process."""
        generator = torch.Generator(device).manual_seed(0)

        def random(shape: tuple[int, ...], deviation: float = 1) -> Tensor:
            channels_last = self.layout == "channels_last" and len(shape) > 1
            layout = Layout.dense(shape, self.torch_dtype, channels_last=channels_last)
            return layout.empty(device).normal_(0, deviation, generator=generator)

        input, weight = random(self.input), random(self.weight, math.prod(self.weight[1:]) ** -0.5)
        bias = random(self.weight[:1]) if self.bias else None
        return input, weight, bias, self.stride, self.padding, self.dilation, self.groups

    def shrunk(self) -> Self:
        """The same kind of call, at a size that Triton's interpreter finishes in a moment."""
        groups = min(self.groups, 2)
        in_channels, out_channels = min(self.weight[1], 32), min(self.weight[0] // self.groups, 32)
        size = [
            min(extent, dilation * (taps - 1) + 3 * stride)
            for extent, taps, stride, dilation in zip(
                self.input[2:], self.weight[2:], self.stride, self.dilation, strict=True
            )
        ]
        input = (min(self.input[0], 2), groups * in_channels, *size)
        weight = (groups * out_channels, in_channels, *self.weight[2:])
        return replace(self, input=input, weight=weight, groups=groups)
