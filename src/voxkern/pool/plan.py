"""Tiles for max pooling and its gradient."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from voxkern.pool.portable import max_pool, max_pool_gradient
from voxkern.pool.problem import Problem
from voxkern.runtime.axes import axes_of, divisor, tile_side, vector_width, walk
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_MOST_UNROLLED_TAPS = 32  # past this, compiling takes too long
_MOST_SHARED_PLANES = 4  # each takes a tile of registers


@dataclass(frozen=True)
class Geometry:
    """All that the compiler knows of the window."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    overhangs: tuple[bool, ...]  # whether a tap can fall outside the input

    @property
    def plane_taps(self) -> int:
        return self.size[1] * self.size[2]

    @property
    def dilated(self) -> bool:
        return max(self.dilation) > 1

    @property
    def overlap(self) -> tuple[int, ...]:
        """Per axis, how many windows must be asked whether they cover an element."""
        axes = zip(self.size, self.stride, self.dilation, strict=True)
        return tuple(size if step > 1 else ceil_div(size, stride) for size, stride, step in axes)


@dataclass(frozen=True)
class Tile:
    pixels: int
    channels: int
    read: int  # elements in one access
    write: int
    unrolled_taps: int  # within a plane
    index: tl.dtype
    offset: tl.dtype
    unrolled_planes: int = 1  # this and the next are the forward kernel's
    shared_planes: int = 0  # between one window and the next
    planes: int = 1  # that one program of the backward kernel writes

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels, self.channels


def plan(problem: Problem, device: Device, *, taps: bool, indices: bool) -> Pipeline:
    """Its outputs are the maxima, then the taps and the indices if they are asked for."""
    input, output, window = problem.input, problem.output(), _geometry(problem)
    pipeline = Pipeline("triton", input)
    dtypes = input.dtype, taps and problem.window.tap_dtype, indices and torch.int64
    buffers = [pipeline.output(output._replace(dtype=dtype)) if dtype else None for dtype in dtypes]

    shared = window.size[0] - window.stride[0]
    shared = shared if window.dilation[0] == 1 and 0 < shared <= _MOST_SHARED_PLANES else 0
    fresh = window.size[0] - shared
    sweep = _Sweep(input, output, input.looks_channels_last())
    tile_pixels, tile_channels, warps = _tile_shape(
        sweep, window, "tracking" if taps or indices else "forward"
    )
    tile = sweep.tile(
        tile_pixels,
        tile_channels,
        window,
        window.plane_taps,
        unrolled_planes=fresh if fresh * window.plane_taps <= _MOST_UNROLLED_TAPS else 1,
        shared_planes=shared,
    )
    planes = _planes(sweep.tiles(tile), output.shape[2], shared, device)
    names = "in_size", "out_depth", "in_strides", "out_strides", "in_batch", "out_batch"
    programs, arguments = sweep.arguments(names, window, tile, planes)
    tensors = (*(buffer and buffer.layout for buffer in buffers), input)
    launch = TritonLaunch(max_pool, programs, tensors, arguments, warps, outputs=3)
    pipeline.add(launch, *buffers, *pipeline.inputs)
    pipeline.kernel = f"max_pool {tile.pixels}x{tile.channels}x{planes}"
    return pipeline


def plan_gradient(problem: Problem) -> Pipeline:
    """Its inputs are the output's gradient and the taps, both laid out as the output is."""
    pooled, window, last = problem.output(), _geometry(problem), problem.input.looks_channels_last()
    taps = pooled._replace(dtype=problem.window.tap_dtype)
    pipeline = Pipeline("triton", pooled, taps)
    output = pipeline.output(Layout.dense(problem.input.shape, pooled.dtype, channels_last=last))

    sweep = _Sweep(pooled, output.layout, last)
    tile_pixels, tile_channels, warps = _tile_shape(sweep, window, "backward")
    planes = _gradient_planes(window)
    tile = sweep.tile(
        tile_pixels, tile_channels, window, math.prod(window.overlap[1:]), planes=planes
    )
    names = "pooled_size", "depth", "pooled_strides", "out_strides", "pooled_batch", "out_batch"
    programs, arguments = sweep.arguments(names, window, tile, planes)
    launch = TritonLaunch(
        max_pool_gradient, programs, (output.layout, pooled, taps), arguments, warps
    )
    pipeline.add(launch, output, *pipeline.inputs)
    return pipeline


def _geometry(problem: Problem) -> Geometry:
    size, stride, padding, dilation, ceil_mode = problem.window
    return Geometry(
        size, stride, padding, dilation, tuple(ceil_mode or side > 0 for side in padding)
    )


@dataclass(frozen=True)
class _Sweep:
    """A kernel's walk over the dense tensor that it writes, and the one that it reads meanwhile."""

    source: Layout
    target: Layout
    channels_last: bool

    @property
    def channels(self) -> int:
        return self.target.shape[1] if self.channels_last else 1

    @property
    def pixels(self) -> int:
        return self.target.numel // self.target.shape[2] // self.channels

    def tiles(self, tile: Tile) -> int:
        return ceil_div(self.pixels, tile.pixels) * ceil_div(self.channels, tile.channels)

    def tile(self, pixels: int, channels: int, window: Geometry, taps: int, **planes: int) -> Tile:
        read, write = (
            vector_width(layout, axes_of(layout, [1]), axes_of(layout, [0, 2, 3, 4]))
            if self.channels_last
            else 1
            for layout in (self.source, self.target)
        )
        reach = max(size * step for size, step in zip(window.size, window.dilation, strict=True))
        index = index_type(
            self.pixels + pixels, *(n + reach for n in self.source.shape + self.target.shape)
        )
        offset = index_type(self.source.span, self.source.numel, self.target.span)
        return Tile(
            pixels,
            channels,
            read,
            write,
            taps if taps <= _MOST_UNROLLED_TAPS else 1,
            index,
            offset,
            **planes,
        )

    def arguments(
        self, names: tuple[str, ...], window: Geometry, tile: Tile, planes: int
    ) -> tuple[int, dict[str, Any]]:
        """The number of programs, and the arguments, which the two kernels name differently."""
        _, _, depth, height, width = self.target.shape
        segments = ceil_div(depth, planes)
        values = (
            tuple(self.source.shape[2:]),
            depth,
            self._strides(self.source, tile.read),
            self._strides(self.target, tile.write),
            *(
                walk(axes_of(layout, [0] if self.channels_last else [1, 0]))
                for layout in (self.source, self.target)
            ),
        )
        channels = Multiple(self.channels, tile.write) if self.channels_last else tl.constexpr(1)
        arguments = dict(zip(names, values, strict=True)) | {
            "space": (self.pixels, channels, segments, planes),
            "columns_and_rows": (divisor(width), divisor(height)),
        }
        return self.tiles(tile) * segments, arguments | constants(WINDOW=window, TILE=tile)

    def _strides(self, layout: Layout, vector: int) -> tuple[Any, ...]:
        """Depth, height, width and channel."""
        _, channel, *spatial = layout.as_volume().strides
        strides = (*spatial, channel if self.channels_last else 1)
        return tuple(tl.constexpr(1) if step == 1 else Multiple(step, vector) for step in strides)


def _tile_shape(sweep: _Sweep, window: Geometry, kind: str) -> tuple[int, int, int]:
    """Pixels, channels and warps."""
    if not sweep.channels_last:
        return 256, 1, 4
    channels = tile_side(sweep.channels, 64, least=8)
    return 128 * sweep.target.vector // channels, channels, 4


def _planes(tiles: int, depth: int, shared: int, device: Device) -> int:
    """For each program. More of them share more work, but leave fewer programs to fill the GPU."""
    segments = min(ceil_div(32 * device.processors, tiles), depth)
    return ceil_div(depth, segments)


def _gradient_planes(window: Geometry) -> int:
    return 4
