"""Which transposed convolutions im2col_transposed.cu takes, with which tile, and its launch."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple

from voxkern.conv.hopper import im2col
from voxkern.conv.hopper.gather import CLUSTER, Gather, GatherArgument
from voxkern.conv.hopper.halo import type_obstacle
from voxkern.conv.hopper.im2col import Work
from voxkern.conv.hopper.launch import fields
from voxkern.conv.hopper.phases import axes_of
from voxkern.conv.hopper.tile import Tile
from voxkern.conv.operands import Operands
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper.limits import MOST_COUNT, MOST_IM2COL_STRIDE
from voxkern.runtime.hopper.nvrtc import Source
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.pipeline import Pipeline

TILES = tuple(
    Tile(*sizes, side=1)
    for sizes in (
        (16, 2, 64),
        (32, 2, 64),
        (32, 2, 128),
        (64, 1, 128),
        (64, 2, 128),
        (96, 2, 128),
        (128, 1, 128),
        (128, 2, 128),
    )
)


class Schedule(NamedTuple):
    cycles: float  # by the kernel's model
    tile: Tile
    clusters: int


class _Axis(ctypes.Structure):
    _fields_ = (("stride", Divisor), *fields(c_int, "taps lag size"))


class _Cells(ctypes.Structure):
    _fields_ = (
        ("gather", GatherArgument),
        *fields(_Axis, "deep down across"),
        ("channel_tiles", Divisor),
        *fields(c_int, "items cells channel_blocks"),
    )


def obstacle(problem: Problem) -> str | None:
    """Why the kernel cannot take this problem, which is `ordinary` and has a spread input."""
    window = problem.window
    if max(window.dilation) > 1 or max(window.spread) > MOST_IM2COL_STRIDE:
        return f"Hopper takes a transposed stride only up to {MOST_IM2COL_STRIDE}, and undilated"
    most_items = _work(problem).tile_pairs(TILES[0]) * 2 * math.prod(window.spread)
    if most_items > MOST_COUNT:
        return "Hopper counts this layer's tiles in 32 bits, and they are too many"
    return type_obstacle(problem) or _gather(problem).obstacle()


def schedules(problem: Problem, device: Device, tiles: Sequence[Tile] = TILES) -> list[Schedule]:
    """The fastest first."""
    work, spread = _work(problem), problem.window.spread
    phases, most_taps = (
        math.prod(spread),
        math.prod(map(ceil_div, problem.weight.shape[2:], spread)),
    )

    def schedule(tile: Tile) -> Schedule:
        items, clusters = work.tile_pairs(tile) * phases, device.processors // CLUSTER
        while items > clusters and math.gcd(clusters, phases) > 1:
            clusters -= 1
        rounds = ceil_div(items, clusters)
        taps = most_taps + (rounds - 1) * work.taps / phases
        cycles = taps * im2col.tap_cycles(work, tile, items / clusters)
        return Schedule(cycles + rounds * im2col.storing_cycles(tile), tile, min(items, clusters))

    return sorted(map(schedule, tiles))


def plan(problem: Problem, device: Device, schedule: Schedule) -> Pipeline:
    _, tile, clusters = schedule
    operands, work, gather = Operands("hopper", problem), _work(problem), _gather(problem)
    operands.copy_inputs_unless(Layout.has_channel_vectors)
    volume, phases = operands.problem, math.prod(problem.window.spread)
    cells = _Cells(
        gather.argument(),
        *(
            _Axis(Divisor.of(axis.stride), axis.taps, axis.lag, axis.size)
            for axis in axes_of(problem)
        ),
        Divisor.of(work.channel_tiles(tile)),
        *(work.tile_pairs(tile) * phases, work.pixels, work.channel_blocks(tile)),
    )
    launch = im2col.launch_of(tile_source(tile, problem), tile, volume, gather, cells, clusters)
    return operands.finish(f"im2col_transposed {im2col.tile_name(tile)}", launch)


def tile_source(tile: Tile, problem: Problem) -> Source:
    return im2col.tile_source(tile, problem, "im2col_transposed")


def _work(problem: Problem) -> Work:
    return Work.of(problem)._replace(pixels=_gather(problem).pixels)


def _gather(problem: Problem) -> Gather:
    """An ordinary layer whose outputs are the cells, and whose filter covers every phase's."""
    volume, axes = problem.as_volume(), axes_of(problem)
    after = [
        axis.cells + axis.reach - axis.padding - size
        for axis, size in zip(axes, volume.input.shape[2:], strict=True)
    ]
    before = tuple([axis.padding for axis in axes])
    window = volume.window._replace(before=before, after=tuple(after), spread=(1, 1, 1))
    weight = *volume.weight.shape[:2], *[axis.reach + 1 for axis in axes]
    return Gather(window, weight, (*volume.output().shape[:2], *[axis.cells for axis in axes]))
