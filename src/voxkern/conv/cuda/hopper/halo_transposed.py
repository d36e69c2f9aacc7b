"""halo_transposed.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import math
from ctypes import c_int

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common.boxes import BARRIER_BYTES
from voxkern.conv.cuda.common.limits import unsupported_size, unsupported_type
from voxkern.conv.cuda.common.tile import CONSUMERS, PATCH, PatchTile
from voxkern.conv.cuda.hopper.launch import ForwardArguments, forward_source, wgmma_cycles
from voxkern.conv.cuda.hopper.phases import axes_of
from voxkern.conv.operands import KernelOperands
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda.hopper.limits import SWIZZLE_BYTES
from voxkern.runtime.cuda.hopper.tensor_map import TensorMap, volume_map
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import SM90, GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_WARPGROUPS = 4
_MAX_SIDE = 4  # of the filter, whose taps are unrolled


class _Patches(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "channel_tiles across down deep"),
        *fields(c_int, "patches step pad_depth pad_height pad_width"),
    )


def tiles(problem: Problem) -> list[PatchTile]:
    """The tiles that support the problem, the best first."""
    params, (out_channels, in_channels, *size) = problem.params.as_volume(), problem.weight.shape
    plain = max(params.groups, *params.dilation) == 1 and not unsupported_type(problem)
    fits = params.in_dilation in ((1, 2, 2), (2, 2, 2)) and max(size) <= _MAX_SIDE
    blocks = [n for n in SWIZZLE_BYTES if n >= in_channels * problem.dtype.itemsize]
    if not (plain and fits and blocks) or out_channels % 8 or in_channels % 8:
        return []
    is_narrow = out_channels <= 16 or math.prod(size) > 27  # more taps would make ptxas spill
    offered = (PatchTile(n, 4, blocks[0], side=2) for n in (32, 16)[is_narrow:])
    return [tile for tile in offered if _shared_bytes(problem, tile) <= SM90.shared_bytes]


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    if not tiles(problem):
        return "takes only dense transposed layers of stride 2, from at most 128 bytes of channels"
    return unsupported_size(problem) or problem.unsupported_in_phases


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    tile, loop = tiles(problem)[0], gpu.loops["halo_conv"]
    deep, down, across = axes_of(problem)
    images, out_channels = problem.output().shape[:2]
    patches = images * deep.cells * ceil_div(down.cells, PATCH) * ceil_div(across.cells, PATCH)
    wgmmas = math.prod(problem.weight.shape[2:]) * tile.pixel_bytes // 32
    epilogue = deep.stride * loop.store * tile.patches * tile.out_channels / CONSUMERS
    waves = ceil_div(patches * ceil_div(out_channels, tile.out_channels), gpu.sms * _WARPGROUPS)
    patch = wgmmas * wgmma_cycles(tile.columns) + epilogue
    return Cost("halo_transposed", waves * _WARPGROUPS * patch)


def launches(problem: Problem, gpu: GpuSpec, tile: PatchTile | None = None) -> LaunchPlan:
    tile = tile or tiles(problem)[0]
    operands = KernelOperands("hopper", problem)
    volume, (out_channels, in_channels, *size) = operands.problem, problem.weight.shape
    images, (deep, down, across) = volume.input.shape[0], axes_of(problem)

    counts = deep.cells, ceil_div(down.cells, PATCH), ceil_div(across.cells, PATCH)
    patches, channel_tiles = images * math.prod(counts), ceil_div(out_channels, tile.out_channels)
    blocks = min(max(gpu.sms // channel_tiles, 1), ceil_div(patches, _WARPGROUPS))
    work = _Patches(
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


def tile_source(tile: PatchTile, problem: Problem) -> Source:
    depth, height, width = ((axis.stride, axis.taps, axis.lag) for axis in axes_of(problem))
    axes = {"DEPTH_AXIS": depth, "HEIGHT_AXIS": height, "WIDTH_AXIS": width}
    problem = problem._replace(grouping=None)
    return forward_source("halo_transposed", tile, problem, (2, 2), WARPGROUPS=_WARPGROUPS, **axes)


def _halo_box(problem: Problem, tile: PatchTile) -> tuple[int, ...]:
    deep, down, across = axes_of(problem)
    channels = tile.pixel_bytes // problem.dtype.itemsize
    return channels, PATCH + across.reach, PATCH + down.reach, 1 + deep.reach


def _shared_bytes(problem: Problem, tile: PatchTile) -> int:
    halo = ceil_div(math.prod(_halo_box(problem, tile)) * problem.dtype.itemsize, 128) * 128
    weights = math.prod(problem.weight.shape[2:]) * tile.tap_bytes
    return weights + BARRIER_BYTES + _WARPGROUPS * (halo + BARRIER_BYTES)
