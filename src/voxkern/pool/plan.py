"""Tiles for max pooling and its gradient."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl

from voxkern.pool.portable import max_pool, max_pool_gradient
from voxkern.pool.problem import Problem, Window
from voxkern.runtime.axes import axes_of, divisor, tile_side, vector_width, walk
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_WARPS = 4
_THREADS = 32 * _WARPS
_MAX_UNROLLED_LOADS = 56  # past this, compiling takes too long
_MAX_SHARED_PLANES = 4  # each takes a tile of registers
_BAND = 4  # rows
_BAND_REGISTERS = 96  # left to itself, ptxas saves registers by waiting for each load


@dataclass(frozen=True)
class StaticWindow:
    """The window, as a compile-time constant."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    overhangs: tuple[bool, ...]  # whether a load can fall outside the input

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
class PoolTile:
    pixels: int
    channels: int
    read: int  # elements in one access
    write: int
    index: tl.dtype
    offset: tl.dtype
    unrolled: bool = True  # the loops over one plane's taps
    band: int = 1  # output rows that share loads. Only forward uses this and the next two.
    shared_planes: int = 0  # between one window and the next
    unrolled_planes: int = 1
    planes: int = 1  # how many one program of the backward kernel writes

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels, self.channels * self.band


def plan(problem: Problem, gpu: GpuSpec, *, taps: bool, indices: bool) -> LaunchPlan:
    """The plan returns the maxima, then the taps and the indices if they are asked for."""
    input, output, window = problem.input, problem.output(), problem.window
    plan = LaunchPlan("triton", input)
    dtypes = input.dtype, taps and window.tap_dtype, indices and torch.int64
    buffers = [plan.output(output._replace(dtype=dtype)) if dtype else None for dtype in dtypes]

    traversal = _Traversal(input, output, window, input.looks_channels_last())
    # A GPU issues single-element loads too slowly to repeat them for each row that needs them.
    slides = window.stride[1] == window.dilation[1] == 1 and window.size[1] > 1
    band = _BAND if slides and not traversal.channels_last else 1
    shared = window.size[0] - window.stride[0]
    shared = shared if window.dilation[0] == 1 and 0 < shared <= _MAX_SHARED_PLANES else 0
    new_planes = window.size[0] - shared
    loads = (band - 1 + window.size[1]) * window.size[2]
    tile = replace(
        traversal.tile(plain_pixels=_THREADS),
        unrolled=loads * (1 + shared) <= _MAX_UNROLLED_LOADS,
        band=band,
        shared_planes=shared,
        unrolled_planes=new_planes if window.size[0] * loads <= _MAX_UNROLLED_LOADS else 1,
    )
    # More planes for each program share more loads, but leave fewer programs to fill the GPU.
    segments = ceil_div(32 * gpu.sms, traversal.tiles(tile))
    planes = min(ceil_div(output.shape[2], segments), output.shape[2] if shared else 4)

    registers = _BAND_REGISTERS if band > 1 and not (taps or indices) else None
    programs, arguments = traversal.arguments("in", tile, planes)
    tensors = (*(buffer and buffer.layout for buffer in buffers), input)
    launch = TritonLaunch(
        max_pool, programs, tensors, arguments, _WARPS, outputs=3, registers=registers
    )
    plan.add(launch, *buffers, *plan.inputs)
    plan.kernel = "max_pool {}x{}x{}".format(*tile.shape, planes)
    return plan


def plan_gradient(problem: Problem, adds: bool = False) -> LaunchPlan:
    """The plan takes the output's gradient and the taps, both laid out as the output is. Its third
    input is None, or with `adds` a gradient to add, laid out as its result is.
    """
    pooled, window, last = problem.output(), problem.window, problem.input.looks_channels_last()
    taps = pooled._replace(dtype=window.tap_dtype)
    result = TensorMeta.dense(problem.input.shape, pooled.dtype, channels_last=last)
    added = result if adds else None
    plan = LaunchPlan("triton", pooled, taps, added)
    plan.kernel, output = "max_pool_gradient", plan.output(result)

    traversal = _Traversal(pooled, output.layout, window, last)
    tile = replace(
        traversal.tile(plain_pixels=2 * _THREADS),
        unrolled=math.prod(_static_window(window).overlap[1:]) <= _MAX_UNROLLED_LOADS // 4,
        planes=4 if last or window.stride[0] == 1 else 8,
    )
    programs, arguments = traversal.arguments("pooled", tile, tile.planes)
    tensors = result, pooled, taps, added
    launch = TritonLaunch(max_pool_gradient, programs, tensors, arguments, _WARPS)
    plan.add(launch, output, *plan.inputs)
    return plan


def _static_window(window: Window, band: int = 1) -> StaticWindow:
    depth, height, width = (window.ceil_mode or side > 0 for side in window.padding)
    return StaticWindow(*window[:4], (depth, height or band > 1, width))


@dataclass(frozen=True)
class _Traversal:
    """How a kernel's tiles cover the dense `target` that it writes, while it reads `source`."""

    source: TensorMeta
    target: TensorMeta
    window: Window
    channels_last: bool

    @property
    def channels(self) -> int:
        return self.target.shape[1] if self.channels_last else 1

    def pixels(self, band: int) -> int:
        images, channels, _, height, width = self.target.shape
        return images * channels // self.channels * ceil_div(height, band) * width

    def tiles(self, tile: PoolTile) -> int:
        channel_tiles = ceil_div(self.channels, tile.channels)
        return ceil_div(self.pixels(tile.band), tile.pixels) * channel_tiles

    def tile(self, plain_pixels: int) -> PoolTile:
        """Channels-last, a vector for each thread. Otherwise `plain_pixels` single elements."""
        pixels, channels, read, write = plain_pixels, 1, 1, 1
        if self.channels_last:
            read, write = (
                vector_width(layout, axes_of(layout, [1]), axes_of(layout, [0, 2, 3, 4]))
                for layout in (self.source, self.target)
            )
            channels = tile_side(self.channels, 64, minimum=8)
            pixels = _THREADS * min(read, write) // channels
        reach = max(self.window.size) * max(self.window.dilation) + 4 * max(self.window.stride)
        longest = max(self.source.shape + self.target.shape)
        index = index_type(self.pixels(1) + pixels, longest + reach)
        offset = index_type(self.source.span, self.source.numel, self.target.span)
        return PoolTile(pixels, channels, read, write, index, offset)

    def arguments(self, prefix: str, tile: PoolTile, planes: int) -> tuple[int, dict[str, Any]]:
        """The number of programs, and the kernel's arguments."""
        _, _, depth, height, width = self.target.shape
        segments = ceil_div(depth, planes)
        channels = Multiple(self.channels, tile.write) if self.channels_last else tl.constexpr(1)
        arguments: dict[str, Any] = {
            "space": (self.pixels(tile.band), channels, segments, planes),
            "columns_and_rows": (divisor(width), divisor(ceil_div(height, tile.band))),
        }
        tensors = (prefix, self.source, tile.read), ("out", self.target, tile.write)
        for name, layout, vector in tensors:
            _, channel, *spatial = layout.as_volume().strides
            strides = *spatial, channel if self.channels_last else 1
            arguments |= {
                f"{name}_size": tuple(layout.shape[2:]),
                f"{name}_strides": tuple(
                    tl.constexpr(1) if step == 1 else Multiple(step, vector) for step in strides
                ),
                f"{name}_batch": walk(axes_of(layout, [0] if self.channels_last else [1, 0])),
            }
        known = constants(WINDOW=_static_window(self.window, tile.band), TILE=tile)
        return self.tiles(tile) * segments, arguments | known
