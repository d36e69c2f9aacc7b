"""TMA's im2col mode: which layers it supports, and their tensor map and gather.cuh's struct."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple

from voxkern.conv.params import ConvParams
from voxkern.runtime.cuda.hopper import tensor_map
from voxkern.runtime.cuda.hopper.tensor_map import volume_map
from voxkern.runtime.cuda.launch import fields
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.tensor_meta import TensorMeta


class Im2colArgument(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "width height depth filter_width filter_height"),
        *fields(c_int * 3, "deep down across"),
    )


class Im2col(NamedTuple):
    """A 3D convolution as im2col sees it. `weight` and `output` are shapes."""

    params: ConvParams
    weight: Sequence[int]
    output: Sequence[int]

    @property
    def pixels(self) -> int:
        return self.output[0] * math.prod(self.output[2:])

    def unsupported(self) -> str | None:
        params = self.params
        if params.groups > 1 or max(params.in_dilation) > 1:
            return "takes only one group, and no transposed stride"
        if self.weight[0] % 8 or self.weight[1] % 8:
            return "takes only channels in multiples of 8"
        return self._corners.unsupported()

    def input_map(self, input: TensorMeta, channels: int, pixels: int) -> tensor_map.TensorMap:
        return volume_map(input, (channels, pixels), gather=self._corners)

    def argument(self) -> Im2colArgument:
        params = self.params
        return Im2colArgument(
            *map(Divisor.of, (*self.output[:1:-1], *self.weight[:2:-1])),
            *zip(params.stride, params.dilation, params.before, strict=True),
        )

    @property
    def _corners(self) -> tensor_map.Corners:
        params = self.params
        reach = [(n - 1) * step for n, step in zip(self.weight[2:], params.dilation, strict=True)]
        upper = [after - last for after, last in zip(params.after, reach, strict=True)]
        lower = [-pad for pad in params.before]
        per_axis = lower, upper, params.stride, reach
        return tensor_map.Corners(*(tuple(values[::-1]) for values in per_axis))
