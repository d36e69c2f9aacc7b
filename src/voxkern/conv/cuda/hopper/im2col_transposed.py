"""im2col_transposed.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common.limits import unsupported_size, unsupported_type
from voxkern.conv.cuda.common.tile import PatchTile
from voxkern.conv.cuda.hopper import im2col_conv
from voxkern.conv.cuda.hopper.gather import Im2col, Im2colArgument
from voxkern.conv.cuda.hopper.im2col_conv import Im2colWork
from voxkern.conv.cuda.hopper.launch import CLUSTER
from voxkern.conv.cuda.hopper.phases import axes_of
from voxkern.conv.operands import KernelOperands
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda.hopper.limits import MAX_IM2COL_STRIDE
from voxkern.runtime.cuda.launch import fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch import MAX_COUNT
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

# (output channels, patches, bytes of input channels per stage)
_NARROW = (16, 2, 64), (32, 2, 64), (32, 2, 128), (64, 1, 128), (64, 2, 128)
_WIDE = (96, 2, 128), (128, 1, 128), (128, 2, 128)
TILES = tuple(PatchTile(*sizes, side=1) for sizes in _NARROW + _WIDE)


class PhasedSchedule(NamedTuple):
    cycles: float  # by the kernel's model
    tile: PatchTile
    clusters: int


class _PhasedAxis(ctypes.Structure):
    _fields_ = (("stride", Divisor), *fields(c_int, "taps lag size"))


class _Cells(ctypes.Structure):
    _fields_ = (
        ("gather", Im2colArgument),
        *fields(_PhasedAxis, "deep down across"),
        ("channel_tiles", Divisor),
        *fields(c_int, "work_tiles cells channel_blocks"),
    )


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    params = problem.params
    if not 1 < max(params.in_dilation) <= MAX_IM2COL_STRIDE or max(params.dilation) > 1:
        return f"takes only undilated transposed layers, of stride 2 to {MAX_IM2COL_STRIDE}"
    if reason := unsupported_size(problem) or unsupported_type(problem):
        return reason
    if _work(problem).tile_pairs(TILES[0]) * 2 * math.prod(params.in_dilation) > MAX_COUNT:
        return "counts this layer's tiles in 32 bits, and they are too many"
    return _gather(problem).unsupported() or problem.unsupported_in_phases


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    return Cost("im2col_transposed", best_schedule(problem, gpu, TILES).cycles)


def best_schedule(problem: Problem, gpu: GpuSpec, tiles: Sequence[PatchTile]) -> PhasedSchedule:
    work, strides, loop = _work(problem), problem.params.in_dilation, gpu.loops["im2col_conv"]
    phases = math.prod(strides)
    max_taps = math.prod(map(ceil_div, problem.weight.shape[2:], strides))

    def schedule(tile: PatchTile) -> PhasedSchedule:
        work_tiles, clusters = work.tile_pairs(tile) * phases, gpu.sms // CLUSTER
        while work_tiles > clusters and math.gcd(clusters, phases) > 1:
            clusters -= 1  # so that each cluster gets every phase, and all take equally long
        rounds = ceil_div(work_tiles, clusters)
        taps = max_taps + (rounds - 1) * work.taps / phases
        cycles = taps * im2col_conv.tap_cycles(loop, work, tile, work_tiles / clusters)
        cycles += rounds * im2col_conv.epilogue_cycles(loop, tile)
        return PhasedSchedule(cycles, tile, min(work_tiles, clusters))

    return min(map(schedule, tiles))


def launches(problem: Problem, gpu: GpuSpec, tile: PatchTile | None = None) -> LaunchPlan:
    _, tile, clusters = best_schedule(problem, gpu, [tile] if tile else TILES)
    operands, work, gather = KernelOperands("hopper", problem), _work(problem), _gather(problem)
    axes = (_PhasedAxis(Divisor.of(a.stride), a.taps, a.lag, a.size) for a in axes_of(problem))
    work_tiles = work.tile_pairs(tile) * math.prod(problem.params.in_dilation)
    counts = work_tiles, work.pixels, work.channel_blocks(tile)
    cells = _Cells(gather.argument(), *axes, Divisor.of(work.channel_tiles(tile)), *counts)
    code = tile_source(tile, problem)
    launch = im2col_conv.launch_of(code, tile, operands.problem, gather, cells, clusters)
    return operands.finish(f"im2col_transposed {im2col_conv.tile_name(tile)}", launch)


def tile_source(tile: PatchTile, problem: Problem) -> Source:
    return im2col_conv.tile_source(tile, problem, "im2col_transposed")


def _work(problem: Problem) -> Im2colWork:
    return Im2colWork.of(problem)._replace(pixels=_gather(problem).pixels)


def _gather(problem: Problem) -> Im2col:
    """A stride-1 layer whose outputs are the cells, and whose filter covers every phase's."""
    volume, axes = problem.as_volume(), axes_of(problem)
    after = [
        axis.cells + axis.reach - axis.padding - size
        for axis, size in zip(axes, volume.input.shape[2:], strict=True)
    ]
    before = tuple([axis.padding for axis in axes])
    params = volume.params._replace(before=before, after=tuple(after), in_dilation=(1, 1, 1))
    weight = *volume.weight.shape[:2], *[axis.reach + 1 for axis in axes]
    return Im2col(params, weight, (*volume.output().shape[:2], *[axis.cells for axis in axes]))
