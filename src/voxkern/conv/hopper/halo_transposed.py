"""Which transposed convolutions halo_transposed.cu takes, with which tile, and its launch."""

import ctypes
import math
from ctypes import c_int
from dataclasses import replace

from voxkern.conv.hopper.halo import type_obstacle
from voxkern.conv.hopper.launch import ForwardArguments, fields, source, volume_map
from voxkern.conv.hopper.phases import axes_of
from voxkern.conv.hopper.tile import BARRIER_BYTES, PATCH, Tile
from voxkern.conv.operands import Operands
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.hopper.limits import MOST_SHARED_BYTES, SWIZZLE_BYTES
from voxkern.runtime.hopper.nvrtc import Source
from voxkern.runtime.hopper.tensor_map import TensorMap
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.pipeline import Pipeline

_WARPGROUPS = 4
_MOST_SIDE = 4  # of the filter, whose taps are unrolled


class _Work(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "channel_tiles across down deep"),
        *fields(c_int, "patches step pad_depth pad_height pad_width"),
    )


def tiles(problem: Problem) -> list[Tile]:
    """Those that take this problem, which is `ordinary`, the best first."""
    window, (out_channels, in_channels, *size) = problem.window.as_volume(), problem.weight.shape
    plain = max(window.groups, *window.dilation) == 1 and not type_obstacle(problem)
    fits = window.spread in ((1, 2, 2), (2, 2, 2)) and max(size) <= _MOST_SIDE
    blocks = [n for n in SWIZZLE_BYTES if n >= in_channels * problem.dtype.itemsize]
    if not (plain and fits and blocks) or out_channels % 8 or in_channels % 8:
        return []
    is_narrow = out_channels <= 16 or math.prod(size) > 27  # more taps would make ptxas spill
    offered = (Tile(n, 4, blocks[0], side=2) for n in (32, 16)[is_narrow:])
    return [tile for tile in offered if _shared_bytes(problem, tile) <= MOST_SHARED_BYTES]


def filled_share(problem: Problem) -> float:
    """Of its patches' pixels, those that exist."""
    return math.prod(n / (ceil_div(n, 2 * PATCH) * 2 * PATCH) for n in problem.output().shape[-2:])


def plan(problem: Problem, device: Device, tile: Tile) -> Pipeline:
    operands = Operands("hopper", problem)
    operands.copy_inputs_unless(Layout.has_channel_vectors)
    volume, (out_channels, in_channels, *size) = operands.problem, problem.weight.shape
    images, (deep, down, across) = volume.input.shape[0], axes_of(problem)

    counts = deep.cells, ceil_div(down.cells, PATCH), ceil_div(across.cells, PATCH)
    patches, channel_tiles = images * math.prod(counts), ceil_div(out_channels, tile.out_channels)
    blocks = min(max(device.processors // channel_tiles, 1), ceil_div(patches, _WARPGROUPS))
    work = _Work(
        *map(Divisor.of, (channel_tiles, *counts[::-1])),
        *(patches, blocks * _WARPGROUPS, deep.padding, down.padding, across.padding),
    )
    box, taps = _halo_box(problem, tile), math.prod(size)
    weight_map = TensorMap(
        problem.dtype,
        sizes=(in_channels, out_channels, taps, 1, 1),
        strides=(taps * in_channels, in_channels, 0, 0),
        box=(box[0], tile.out_channels, 1, 1, 1),
    )
    launch = CudaLaunch(
        tile_source(tile, problem),
        blocks=blocks * channel_tiles,
        threads=128 * _WARPGROUPS,
        shared_bytes=_shared_bytes(problem, tile),
        arguments=ForwardArguments.of(volume, volume_map(volume.input, box), weight_map, work),
    )
    return operands.finish(f"halo_transposed {tile.out_channels}x{tile.pixel_bytes}B", launch)


def tile_source(tile: Tile, problem: Problem) -> Source:
    code = source(tile, problem._replace(measure=None), "halo_transposed", (2, 2))
    axes = zip(("DEEP", "DOWN", "ACROSS"), axes_of(problem), strict=True)
    phases = "".join(
        f"constexpr Axis {name}{{{axis.stride}, {axis.taps}, {axis.lag}}};\n" for name, axis in axes
    )
    phases += f"constexpr int WARPGROUPS = {_WARPGROUPS};\n"
    return replace(code, generated=(*code.generated, ("phases.cuh", phases)))


def _halo_box(problem: Problem, tile: Tile) -> tuple[int, ...]:
    deep, down, across = axes_of(problem)
    channels = tile.pixel_bytes // problem.dtype.itemsize
    return channels, PATCH + across.reach, PATCH + down.reach, 1 + deep.reach


def _shared_bytes(problem: Problem, tile: Tile) -> int:
    halo = ceil_div(math.prod(_halo_box(problem, tile)) * problem.dtype.itemsize, 128) * 128
    weights = math.prod(problem.weight.shape[2:]) * tile.tap_bytes
    return weights + BARRIER_BYTES + _WARPGROUPS * (halo + BARRIER_BYTES)
