"""The size of a thin tensor's halo. See thin_halo.cuh."""

import math
from collections.abc import Sequence

from voxkern.conv.cuda.common.geometry import WARP, TileAxis, axes_of
from voxkern.conv.params import ConvParams
from voxkern.runtime.specs import SM90, GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

THIN = 4  # the most channels that a thin tensor has
WARPS = 8
THREADS = WARPS * WARP
LINE = 16  # pixels
MAX_REGISTERS = 64


def line_axes(
    params: ConvParams, taps: Sequence[int], planes: int, rows: int
) -> tuple[TileAxis, ...]:
    return axes_of(params, taps, (planes, rows, LINE))


def tile_counts(wide_shape: Sequence[int], axes: Sequence[TileAxis]) -> tuple[int, ...]:
    return wide_shape[0], *map(ceil_div, wide_shape[2:], (axis.outputs for axis in axes))


def tile_name(axes: Sequence[TileAxis], channel_blocks: int) -> str:
    return "x".join(map(str, (*(axis.outputs for axis in axes), 32 * channel_blocks)))


def filter_k(axes: Sequence[TileAxis], channels: int) -> int:
    return channels * math.prod(axis.taps for axis in axes)


def registers(axes: Sequence[TileAxis], channels: int) -> int:
    depth, height, width = (axis.inputs for axis in axes)
    return ceil_div(height * width, THREADS) * depth * channels


def shared_bytes(axes: Sequence[TileAxis], channels: int) -> int:
    return ceil_div(channels * math.prod(axis.inputs for axis in axes), 8) * 16


def mma_rate(gpu: GpuSpec) -> float:
    """FLOPs in a cycle. Beside their gathers, these kernels reach at most half of Hopper's peak."""
    return min(gpu.mma_flops, SM90.tensor_flops / 2)


def cycles(
    gpu: GpuSpec, wide_shape: Sequence[int], axes: Sequence[TileAxis], thin: int, blocks: int
) -> float:
    """The time to gather each pixel's K values from shared memory, and to multiply them."""
    tiles = math.prod(tile_counts(wide_shape, axes)) * ceil_div(wide_shape[1], 32 * blocks)
    gathered = math.prod(axis.outputs for axis in axes) * ceil_div(filter_k(axes, thin), 16) * 16
    return ceil_div(tiles, gpu.sms) * gathered * (1 / WARP + 2 * 32 * blocks / mma_rate(gpu))


def channel_blocks(channels: int) -> list[int]:
    """How many blocks of 32 channels a tile may have: least waste first, then largest first."""
    blocks = ceil_div(channels, 32)
    return sorted((3, 2, 1), key=lambda count: -blocks % count)
