"""How persistent blocks share out work tiles, and how long they take. See schedule.cuh."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from voxkern.conv.cuda.common.tile import CONSUMERS, PATCH, PatchTile
from voxkern.conv.problem import Problem
from voxkern.conv.statistics import Partials
from voxkern.runtime.tensor_meta import ceil_div

_WARPS = CONSUMERS * 4


class Work(NamedTuple):
    """The sizes that a schedule depends on."""

    images: int
    pixel_bytes: int  # of the input
    out_channels: int
    out_size: tuple[int, ...]  # the rows and columns are those of one phase
    filter_depth: int  # after upsampling is folded in, as is `filter_side`
    filter_side: int = 3

    @classmethod
    def of(cls, problem: Problem) -> Self:
        images, out_channels, depth, *plane = problem.output().as_volume().shape
        problem = problem.as_volume()
        _, in_channels, *filter_size = problem.weight.shape
        filter_depth, side, _ = problem.params.folded(filter_size)
        size = (depth, *map(ceil_div, plane, problem.params.upsample[1:]))
        pixel_bytes = in_channels * problem.dtype.itemsize
        return cls(images, pixel_bytes, out_channels, size, filter_depth, side)

    @property
    def phases(self) -> int:
        return 4 if self.filter_side == 2 else 1

    @property
    def tile_columns(self) -> int:
        return self.images * ceil_div(self.out_size[1], PATCH) * ceil_div(self.out_size[2], PATCH)


class Schedule(NamedTuple):
    cycles: float  # by the kernel's cost model
    tile: PatchTile
    segment_planes: int
    full_groups: int
    work_tiles: int

    def partials(self, work: Work) -> Partials:
        """A group's rows come in this order: plane, phase, warp."""
        full_group, rows = CONSUMERS * self.tile.patches, work.out_size[0] * work.phases * _WARPS
        of_an_image = work.tile_columns // work.images
        return Partials(of_an_image, full_group, self.full_groups, CONSUMERS, rows)


def tile_schedules(
    work: Work, tile: PatchTile, sms: int, pass_cycles: Callable[[int], float]
) -> Iterator[Schedule]:
    """Yield a tile's schedules. `pass_cycles` times one output plane, by patches per consumer."""
    depth, group_size = work.out_size[0], CONSUMERS * tile.patches
    groups = ceil_div(work.tile_columns, group_size)
    channel_tiles = ceil_div(work.out_channels, tile.out_channels)
    full_pass = pass_cycles(tile.patches)

    if tile.marching:
        for planes in {ceil_div(depth, n) for n in range(1, min(depth, sms) + 1)}:
            work_tiles = groups * channel_tiles * ceil_div(depth, planes)
            cycles = ceil_div(work_tiles, sms) * (planes + 2) * full_pass
            yield Schedule(cycles, tile, planes, groups, work_tiles)
        return

    # Either every group is full, or those after some whole number of waves are cut up.
    per_group, small_pass = channel_tiles * work.phases * depth, pass_cycles(1)
    waves = work.tile_columns // group_size * per_group // sms
    for full_groups in {groups} | {w * sms // per_group for w in (waves, max(waves - 1, 0))}:
        full = full_groups * per_group
        left = max(work.tile_columns - full_groups * group_size, 0)
        small = ceil_div(left, CONSUMERS) * per_group
        cycles = 0.0
        for block in (0, full % sms):  # the busiest has the most full work tiles, or small ones
            mine, in_all = (ceil_div(n - block, sms) for n in (full, full + small))
            cycles = max(cycles, mine * full_pass + (in_all - mine) * small_pass)
        yield Schedule(cycles, tile, 1, full_groups, full + small)
