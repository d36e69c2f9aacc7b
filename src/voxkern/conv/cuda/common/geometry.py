"""The host's side of geometry.cuh, for the stem, head and depthwise kernels."""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from voxkern.conv.cuda.common.epilogue import Addresses, epilogue_settings
from voxkern.conv.cuda.common.limits import unsupported_size
from voxkern.conv.params import ConvParams
from voxkern.conv.problem import Problem
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.cuda.launch import fields
from voxkern.runtime.cuda.nvrtc import Setting
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch import MAX_COUNT
from voxkern.runtime.tensor_meta import TensorMeta

WARP = 32


class TileAxis(NamedTuple):
    """One axis of a tile: the template arguments of geometry.cuh's `Axis`."""

    taps: int
    stride: int
    in_dilation: int
    dilation: int
    lag: int
    outputs: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def inputs(self) -> int:
        return ((self.outputs - 1) * self.stride + self.reach - self.lag) // self.in_dilation + 1

    @property
    def advance(self) -> int:
        return self.outputs * self.stride // self.in_dilation

    @property
    def fmas(self) -> int:
        return self.outputs * self.taps // self.in_dilation


def axes_of(
    params: ConvParams, taps: Sequence[int], outputs: Sequence[int]
) -> tuple[TileAxis, ...]:
    """The depth, height and width axes of a tile with so many `outputs`."""
    steps = params.stride, params.in_dilation, params.dilation
    lags = map(operator.mod, params.before, params.in_dilation)
    return tuple(map(TileAxis, taps, *steps, lags, outputs))


def unsupported(problem: Problem) -> str | None:
    """Why none of the stem, head and depthwise kernels supports a forward problem."""
    reason = problem.unsupported_without_halos or unsupported_size(problem)
    return reason or unsupported_strides((problem.input, problem.output()))


def axis_settings(axes: Sequence[TileAxis]) -> dict[str, Setting]:
    return dict(zip(("DEPTH_AXIS", "HEIGHT_AXIS", "WIDTH_AXIS"), axes, strict=True))


def forward_settings(axes: Sequence[TileAxis], problem: Problem) -> dict[str, Setting]:
    plain = problem._replace(grouping=None)
    return axis_settings(axes) | epilogue_settings(plain) | {"Weight": problem.weight.dtype}


def wgrad_settings(axes: Sequence[TileAxis], dtype: torch.dtype) -> dict[str, Setting]:
    """geometry.cuh also names the types of operands that a wgrad does not have."""
    types = dict.fromkeys(("Element", "Weight", "Bias", "Gain", "Shift"), dtype)
    unfused = {"ACTIVATION": IDENTITY, "HAS_GAIN": False, "HAS_SHIFT": False}
    return {**axis_settings(axes), **types, **unfused}  # type: ignore[dict-item]


class _Tiles(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "across down deep"),
        *fields(c_int, "count splits before_column before_row before_plane before_image"),
    )


def tiles_argument(counts: Sequence[int], splits: int, params: ConvParams) -> _Tiles:
    """Build geometry.cuh's `Tiles`, from their counts along images, planes, rows and columns."""
    before = list(map(operator.floordiv, params.before, params.in_dilation))
    return _Tiles(*map(Divisor.of, counts[:0:-1]), math.prod(counts), splits, *before[::-1], 0)


class Volume(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("image_elements", c_int64),
        *fields(c_int, "channel_step plane_step row_step column_step"),
        *fields(c_int, "images channels depth height width"),
    )


def volume_argument(layout: TensorMeta, address: int) -> Volume:
    steps = [step * layout.dtype.itemsize for step in layout.strides[1:]]
    return Volume(address, layout.strides[0], *steps, *layout.shape)


def unsupported_strides(volumes: Sequence[TensorMeta]) -> str | None:
    """Offsets are 64-bit, but a `Volume`'s strides are 32-bit counts of bytes. So are a copy's."""
    volumes = [volume.as_volume() for volume in volumes]
    steps = (max(v.strides[1:]) * v.dtype.itemsize for v in (*volumes, *map(_copied, volumes)))
    if max(steps) > MAX_COUNT:
        return "takes only planes and channels less than 2 GiB apart"
    return None


def _copied(volume: TensorMeta) -> TensorMeta:
    """Channels-last, and with whole vectors in a pixel."""
    images, channels, *size = volume.shape
    shape = images, channels + -channels % volume.vector, *size
    return TensorMeta.dense(shape, volume.dtype, channels_last=True).as_volume()


class _Filter(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int, "group_step out_step in_step plane_step row_step column_step"),
    )


class _DirectEpilogue(ctypes.Structure):
    _fields_ = (*fields(c_void_p, "bias residual gain shift"), ("slope", c_float))


@dataclass(frozen=True)
class DirectArguments:
    """Turns tensors' addresses into the arguments of a stem, head or depthwise kernel."""

    output: TensorMeta
    input: Callable[[int], Any]  # from its address to the argument
    first_tap: int  # its offset in the weight, in bytes
    filter_steps: tuple[int, ...]
    slope: float
    rest: tuple[Any, ...]

    @classmethod
    def of(
        cls, volume: Problem, output: TensorMeta, input: Callable[[int], Any], *rest: object
    ) -> "DirectArguments":
        weight, params, first_tap = volume.weight, volume.params, 0
        first, second, *spatial = weight.strides
        group = first * (weight.shape[0] // params.groups)
        steps = (group, first, second, *spatial)
        if params.transposed:
            steps = (group, second, first, *(-step for step in spatial))
            first_tap = sum((n - 1) * s for n, s in zip(weight.shape[2:], spatial, strict=True))
        offset = first_tap * weight.dtype.itemsize
        return cls(output.as_volume(), input, offset, steps, volume.activation.slope, rest)

    def __call__(self, *addresses: Any) -> tuple[Any, ...]:
        at = Addresses(*addresses)
        weight = _Filter(at.weight + self.first_tap, *self.filter_steps)
        epilogue = _DirectEpilogue(at.bias, at.residual, at.gain, at.shift, self.slope)
        output = volume_argument(self.output, at.output)
        return output, self.input(at.input), weight, epilogue, *self.rest
