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
_CORNERS = range(-16, 16)  # as many bits as a tensor map has for them
_MOST_STRIDE = 8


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
        window, corners = self.window, self._corners
        if window.groups > 1 or max(window.spread) > 1:
            return "Hopper takes this filter only in one group, and with no transposed stride"
        if self.weight[0] % 8 or self.weight[1] % 8:
            return "Hopper takes this filter only with channels in multiples of 8"
        near = all(corner in _CORNERS for corner in corners.lower + corners.upper)
        if not near or max(window.stride) > _MOST_STRIDE or self.pixels >= 2**31 - 1024:
            return "this layer's padding, dilation, stride or size is too large for Hopper"
        return None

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
        axes = zip(window.after, self.weight[2:], window.dilation, strict=True)
        upper = [after - (taps - 1) * dilation for after, taps, dilation in axes]
        lower = [-pad for pad in window.before]
        return tensor_map.Corners(tuple(lower[::-1]), tuple(upper[::-1]), window.stride[::-1])
