"""TMA's im2col mode: which layers it can gather, and how gather.cuh is told of one."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple

from voxkern.conv.arguments import Window
from voxkern.conv.hopper.launch import fields, volume_map
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper import tensor_map
from voxkern.runtime.layout import Layout

CLUSTER = 2  # blocks that share the operand which is not gathered


class GatherArgument(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "width height depth filter_width filter_height"),
        *fields(c_int * 3, "deep down across"),
    )


class Gather(NamedTuple):
    """Of an ordinary convolution in 3D, from the shapes of its weight and its output."""

    window: Window
    weight: Sequence[int]
    output: Sequence[int]

    @property
    def pixels(self) -> int:
        return self.output[0] * math.prod(self.output[2:])

    def obstacle(self) -> str | None:
        window = self.window
        if window.groups > 1 or max(window.spread) > 1:
            return "Hopper takes this filter only in one group, and with no transposed stride"
        if self.weight[0] % 8 or self.weight[1] % 8:
            return "Hopper takes this filter only with channels in multiples of 8"
        return self._corners.obstacle()

    def input_map(self, input: Layout, channels: int, pixels: int) -> tensor_map.TensorMap:
        return volume_map(input, (channels, pixels), gather=self._corners)

    def argument(self) -> GatherArgument:
        window = self.window
        return GatherArgument(
            *map(Divisor.of, (*self.output[:1:-1], *self.weight[:2:-1])),
            *zip(window.stride, window.dilation, window.before, strict=True),
        )

    @property
    def _corners(self) -> tensor_map.Corners:
        window = self.window
        reach = [(n - 1) * step for n, step in zip(self.weight[2:], window.dilation, strict=True)]
        upper = [after - last for after, last in zip(window.after, reach, strict=True)]
        lower = [-pad for pad in window.before]
        per_axis = lower, upper, window.stride, reach
        return tensor_map.Corners(*(tuple(values[::-1]) for values in per_axis))
