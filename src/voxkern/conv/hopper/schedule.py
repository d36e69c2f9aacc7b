"""How a tile's work is dealt to the processors, and how long that should take. See schedule.cuh."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from voxkern.conv.hopper.tile import CONSUMERS, PATCH, Tile
from voxkern.conv.problem import Problem
from voxkern.runtime.layout import ceil_div


class Work(NamedTuple):
    """The sizes that a schedule depends on."""

    images: int
    pixel_bytes: int  # of the input
    out_channels: int
    out_size: tuple[int, ...]  # the rows and columns are those of one phase
    filter_depth: int  # this and the next, once folded
    filter_side: int = 3

    @classmethod
    def of(cls, problem: Problem) -> Self:
        images, out_channels, depth, *plane = problem.output().as_volume().shape
        problem = problem.as_volume()
        _, in_channels, *filter_size = problem.weight.shape
        filter_depth, side, _ = problem.window.folded(filter_size)
        size = (depth, *map(ceil_div, plane, problem.window.upsample[1:]))
        pixel_bytes = in_channels * problem.dtype.itemsize
        return cls(images, pixel_bytes, out_channels, size, filter_depth, side)

    @property
    def phases(self) -> int:
        return 4 if self.filter_side == 2 else 1

    @property
    def pillars(self) -> int:
        return self.images * ceil_div(self.out_size[1], PATCH) * ceil_div(self.out_size[2], PATCH)


class Schedule(NamedTuple):
    cycles: float  # by the model
    tile: Tile
    segment_planes: int
    full_groups: int
    items: int


def best_schedule(work: Work, tile: Tile, processors: int) -> Schedule:
    return min(_schedules(work, tile, processors))


def _schedules(work: Work, tile: Tile, processors: int) -> Iterator[Schedule]:
    depth, group_pillars = work.out_size[0], CONSUMERS * tile.patches
    groups = ceil_div(work.pillars, group_pillars)
    channel_tiles = ceil_div(work.out_channels, tile.out_channels)
    full_pass = _pass_cycles(work, tile, tile.patches)

    if tile.marching:
        for planes in {ceil_div(depth, n) for n in range(1, min(depth, processors) + 1)}:
            items = groups * channel_tiles * ceil_div(depth, planes)
            cycles = ceil_div(items, processors) * (planes + 2) * full_pass
            yield Schedule(cycles, tile, planes, groups, items)
        return

    # Either every group is full, or those after some whole number of waves are cut up.
    group_items, small_pass = channel_tiles * work.phases * depth, _pass_cycles(work, tile, 1)
    waves = work.pillars // group_pillars * group_items // processors
    for full_groups in {groups} | {
        w * processors // group_items for w in (waves, max(waves - 1, 0))
    }:
        full = full_groups * group_items
        small = (
            ceil_div(max(work.pillars - full_groups * group_pillars, 0), CONSUMERS) * group_items
        )
        cycles = 0.0
        for block in (0, full % processors):  # the busiest has the most full items, or small ones
            mine, in_all = (ceil_div(n - block, processors) for n in (full, full + small))
            cycles = max(cycles, mine * full_pass + (in_all - mine) * small_pass)
        yield Schedule(cycles, tile, 1, full_groups, full + small)


def _pass_cycles(work: Work, tile: Tile, patches: int) -> float:
    """A step takes as long as its slowest unit. The constants are fitted to an H100's times."""
    steps = ceil_div(work.pixel_bytes, tile.pixel_bytes) * work.filter_depth // tile.stacked_planes
    wgmmas = CONSUMERS * patches * tile.plane_taps * tile.pixel_bytes // 32
    loaded_rows = tile.plane_taps * tile.columns + CONSUMERS * patches * tile.halo**2
    tensor_cores, shared_memory = tile.columns / 2, 16 + tile.columns / 4  # per wgmma
    multiplying = wgmmas * max(tensor_cores, shared_memory) + 0.17 * loaded_rows
    tma = 1.7 * loaded_rows
    l2 = loaded_rows * tile.pixel_bytes / 40
    barriers = 350 * tile.plane_taps / tile.stage_taps
    storing = 17 * patches * tile.out_channels + 300
    return steps * max(multiplying, tma, l2, barriers) + storing
