"""The size of a thin tensor's halo. See halo.cuh."""

import math
from collections.abc import Sequence

from voxkern.conv.arguments import Window
from voxkern.conv.hopper.direct.geometry import WARP, Axis, axes_of
from voxkern.runtime.layout import ceil_div

THIN = 4  # the most channels
WARPS = 8
THREADS = WARPS * WARP
LINE = 16  # pixels
MOST_REGISTERS = 64


def line_axes(window: Window, taps: Sequence[int], planes: int, rows: int) -> tuple[Axis, ...]:
    return axes_of(window, taps, (planes, rows, LINE))


def tile_counts(wide_shape: Sequence[int], axes: Sequence[Axis]) -> tuple[int, ...]:
    return wide_shape[0], *map(ceil_div, wide_shape[2:], (axis.outputs for axis in axes))


def tile_name(axes: Sequence[Axis], channel_blocks: int) -> str:
    return "x".join(map(str, (*(axis.outputs for axis in axes), 32 * channel_blocks)))


def terms(axes: Sequence[Axis], channels: int) -> int:
    return channels * math.prod(axis.taps for axis in axes)


def registers(axes: Sequence[Axis], channels: int) -> int:
    depth, height, width = (axis.inputs for axis in axes)
    return ceil_div(height * width, THREADS) * depth * channels


def shared_bytes(axes: Sequence[Axis], channels: int) -> int:
    return ceil_div(channels * math.prod(axis.inputs for axis in axes), 8) * 16


def channel_blocks(channels: int) -> list[int]:
    """Of 32, in one tile: those counts that waste least, largest first."""
    blocks = ceil_div(channels, 32)
    return sorted((3, 2, 1), key=lambda count: -blocks % count)
