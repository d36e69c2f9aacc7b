"""The host's side of geometry.cuh, and what every kernel in this folder is planned with."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from voxkern.conv.arguments import Window
from voxkern.conv.hopper.launch import fields
from voxkern.conv.problem import Problem
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper.limits import MOST_COUNT
from voxkern.runtime.hopper.nvrtc import Source
from voxkern.runtime.hopper.tensor_map import TensorMap
from voxkern.runtime.layout import Layout

WARP = 32


class Axis(NamedTuple):
    taps: int
    stride: int
    spread: int
    dilation: int
    lag: int
    outputs: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def inputs(self) -> int:
        return ((self.outputs - 1) * self.stride + self.reach - self.lag) // self.spread + 1

    @property
    def advance(self) -> int:
        return self.outputs * self.stride // self.spread

    @property
    def products(self) -> int:
        return self.outputs * self.taps // self.spread


def axes_of(window: Window, taps: Sequence[int], outputs: Sequence[int]) -> tuple[Axis, ...]:
    """Depth, height and width."""
    lags = [before % spread for before, spread in zip(window.before, window.spread, strict=True)]
    return tuple(map(Axis, taps, window.stride, window.spread, window.dilation, lags, outputs))


def resident_shared_bytes(blocks: int) -> int:
    """The most that each may have, of so many on one processor."""
    return 228 * 1024 // blocks - 1024


def obstacle(problem: Problem) -> str | None:
    """What none of the forward kernels take."""
    if problem.needs_halos:
        return "Hopper fuses earlier frames, replicate padding and upsampling only in dense layers"
    return step_obstacle((problem.input, problem.output()))


def source(
    kernel: str,
    axes: Sequence[Axis],
    dtype: torch.dtype,
    problem: Problem | None = None,
    **settings: int | torch.dtype,
) -> Source:
    """A weight gradient has no `problem`, as it takes no weight, bias or activation."""
    names = "Weight", "Bias", "Gain", "Shift"
    operands = (*problem[1:3], problem.gain, problem.shift) if problem else (None,) * 4
    settings |= {"Element": dtype, "HAS_GAIN": bool(operands[2]), "HAS_SHIFT": bool(operands[3])}
    for name, operand in zip(names, operands, strict=True):
        settings[name] = operand.dtype if operand else dtype
    activation = problem.activation.name if problem else "identity"
    lines = [f"constexpr auto ACTIVATION = Nonlinearity::{activation};"]
    for name, axis in zip(("Depth", "Height", "Width"), axes, strict=True):
        lines.append(f"using {name} = Axis<{', '.join(map(str, axis))}>;")
    for name, value in settings.items():
        if isinstance(value, torch.dtype):
            lines.append(f"using {name} = {str(value).removeprefix('torch.')};")
        else:
            lines.append(f"constexpr int {name} = {value:d};")
    return Source(Path(__file__).with_name(f"{kernel}.cu"), (("config.cuh", "\n".join(lines)),))


class _Tiles(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "across down deep"),
        *fields(c_int, "count pieces before_column before_row before_plane before_image"),
    )


def tiles_argument(counts: Sequence[int], pieces: int, window: Window) -> _Tiles:
    """`counts` are of images, planes, rows and columns."""
    before = [pad // spread for pad, spread in zip(window.before, window.spread, strict=True)]
    return _Tiles(*map(Divisor.of, counts[:0:-1]), math.prod(counts), pieces, *before[::-1], 0)


class _Volume(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("image_elements", c_int64),
        *fields(c_int, "channel_step plane_step row_step column_step"),
        *fields(c_int, "images channels depth height width"),
    )


def volume_argument(address: int, layout: Layout) -> _Volume:
    steps = [step * layout.dtype.itemsize for step in layout.strides[1:]]
    return _Volume(address, layout.strides[0], *steps, *layout.shape)


def step_obstacle(volumes: Sequence[Layout]) -> str | None:
    """Offsets are 64-bit, but the steps that make them are not."""
    dense = [Layout.dense(volume.shape, volume.dtype, channels_last=True) for volume in volumes]
    steps = (max(v.as_volume().strides[1:]) * v.dtype.itemsize for v in (*volumes, *dense))
    if max(steps) > MOST_COUNT:
        return "Hopper takes this layer only with planes and channels less than 2 GiB apart"
    return None


class _Filter(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int, "group_step out_step in_step plane_step row_step column_step"),
    )


class _Finish(ctypes.Structure):
    _fields_ = (*fields(c_void_p, "bias residual gain shift"), ("slope", c_float))


@dataclass(frozen=True)
class ForwardArguments:
    output: Layout
    input: Layout | TensorMap
    first_tap: int  # its offset in the weight, in bytes
    filter_steps: tuple[int, ...]
    slope: float
    rest: tuple[Any, ...]

    @classmethod
    def of(
        cls, volume: Problem, output: Layout, input: Layout | TensorMap, *rest: Any
    ) -> "ForwardArguments":
        weight, window, first_tap = volume.weight, volume.window, 0
        first, second, *spatial = weight.strides
        group = first * (weight.shape[0] // window.groups)
        steps = (group, first, second, *spatial)
        if window.transposed:
            steps = (group, second, first, *(-step for step in spatial))
            first_tap = sum((n - 1) * s for n, s in zip(weight.shape[2:], spatial, strict=True))
        offset = first_tap * weight.dtype.itemsize
        return cls(output.as_volume(), input, offset, steps, volume.activation.slope, rest)

    def __call__(
        self,
        output: int,
        input: int,
        weight: int,
        bias: int | None,
        earlier: None,
        residual: int | None,
        gain: int | None,
        shift: int | None,
    ) -> tuple[Any, ...]:
        read = self.input
        return (
            volume_argument(output, self.output),
            read.at(input) if isinstance(read, TensorMap) else volume_argument(input, read),
            _Filter(weight + self.first_tap, *self.filter_steps),
            _Finish(bias, residual, gain, shift, self.slope),
            *self.rest,
        )
