"""Which convolutions the halo kernel takes, and with which tile."""

import math
from collections.abc import Sequence

import torch

from voxkern.conv.arguments import Window
from voxkern.conv.hopper import statistics
from voxkern.conv.hopper.halo_launch import halo_launch
from voxkern.conv.hopper.schedule import Schedule, Work, best_schedule
from voxkern.conv.hopper.tile import PATCH, Tile
from voxkern.conv.operands import MOST_GAP_BYTES, Operands, gap_bytes
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.hopper.limits import MOST_COUNT
from voxkern.runtime.layout import VECTOR_BYTES, Layout, ceil_div
from voxkern.runtime.pipeline import Pipeline

# Few tiles mean few compiles. Each of these is the fastest on some range of channels and sizes.
_DENSE_TILES = (
    Tile(16, 1, 128),
    Tile(16, 4, 32),
    Tile(16, 4, 32, marching=True),
    Tile(16, 4, 64, marching=True),
    Tile(32, 1, 128),
    Tile(32, 4, 64),
    Tile(32, 4, 64, marching=True),
    Tile(48, 2, 64),
    Tile(48, 4, 32),
    Tile(64, 1, 128),
    Tile(64, 2, 64),
    Tile(64, 3, 64),
    Tile(80, 2, 32),
    Tile(80, 2, 64),
    Tile(96, 3, 64),
    Tile(128, 1, 128),
    Tile(128, 3, 32),
    Tile(128, 3, 128),
    Tile(160, 2, 64),
    Tile(192, 2, 128),
)
# Folded and pointwise filters are a small share of a model's time, and get fewer.
_OTHER_TILES = (Tile(32, 4, 64), Tile(96, 3, 64), Tile(128, 1, 128), Tile(128, 3, 128))
# Larger filters gain from a halo where they are thin. The im2col kernel suits the wide ones.
_LARGE_FILTER_TILES = (Tile(16, 4, 32), Tile(32, 4, 64), Tile(64, 3, 64))
TILES = (
    *_DENSE_TILES,
    *(tile._replace(side=side) for side in (2, 1) for tile in _OTHER_TILES),
    *(tile._replace(side=side) for side in (5, 7) for tile in _LARGE_FILTER_TILES),
)


def obstacle(problem: Problem) -> str | None:
    """Why the halo kernel cannot take this problem."""
    window, volume = problem.window, problem.as_volume()
    _, in_channels, depth, *plane = volume.weight.shape
    vector = VECTOR_BYTES // problem.dtype.itemsize
    if reason := type_obstacle(problem):
        return reason
    if plane not in ([1, 1], [3, 3], [5, 5], [7, 7]) or (depth > 3 and window.phases > 1):
        size = "x".join(map(str, problem.weight.shape[2:]))
        return f"Hopper's halos do not suit this {size} filter"
    if reason := _window_obstacle(window):
        return reason
    gaps = gap_bytes(problem.joined_shape, problem.dtype)
    if in_channels % vector and (window.phases > 1 or gaps > MOST_GAP_BYTES):
        return f"Hopper takes this layer only with input channels in multiples of {vector}"
    if "reflect" in volume.window.modes[1:] and _needs_border(volume):
        return "Hopper reflects rows and columns only alike, by one pixel, under a 3x3 filter"
    if _needs_border(volume) and _bordered_bytes(volume) > _room_for_a_copy(volume):
        return "Hopper would write out more replicate padding than its scratch memory holds"
    if window.upsample[-2:] != (1, 1) and (
        window.upsample[-2:] != (2, 2) or plane != [3, 3] or _needs_border(volume)
    ):
        return "Hopper upsamples rows and columns only together, under a 3x3 filter padded alike"
    if window.groups > 1 and not tiles(problem):
        return "no tile of Hopper's divides the channels of these groups"
    if problem.joins_channels and not tiles(problem):
        return "no tile of Hopper's divides the channels of the first input"
    if problem.shuffle and not tiles(problem):
        return "no tile of Hopper's divides the channels of the shuffled result"
    if not tiles(problem):
        return "no tile of Hopper's holds all of a pixel's channels"
    if _most_items(Work.of(problem)) > MOST_COUNT:
        return "Hopper counts this layer's patches in 32 bits, and they are too many"
    return None


def type_obstacle(problem: Problem) -> str | None:
    if problem.dtype == torch.float32 and not problem.tf32:
        return "Hopper takes float32 only where PyTorch allows TF32"
    return None


def _window_obstacle(window: Window) -> str | None:
    for name, values in (
        ("stride", window.stride),
        ("stride", window.spread),
        ("dilation", window.dilation),
    ):
        if max(values) > 1:
            return f"Hopper takes {name} 1, not {values}"
    return None


def handicap(problem: Problem, device: Device) -> str | None:
    """Why cuDNN is faster on a problem that the halo kernel could take.

    Pixels past an image's edge cost as much as real ones. That decides it once the layer is wide
    enough for cuDNN to be efficient, and large enough to keep every processor busy.
    """
    work = Work.of(problem)
    depth, height, width = work.out_size
    filled = work.images * height * width / (work.pillars * PATCH**2)
    wide = min(problem.weight.shape[:2]) >= 128
    large = work.pillars * depth * work.out_channels > 256 * device.processors
    in_stock_format = problem._replace(channels_last=None)
    saves_a_copy = problem.is_channels_last and not in_stock_format.is_channels_last
    if work.pixel_bytes % VECTOR_BYTES and not (problem.is_fused or saves_a_copy):
        return f"Hopper would copy {problem.weight.shape[1]} input channels into whole vectors"
    if filled < 0.6 and (work.filter_side == 1 or (work.filter_side >= 3 and wide and large)):
        return f"{height}x{width} images fill only {filled:.0%} of Hopper's 8x8 patches"
    return None


def schedules(problem: Problem, device: Device, offered: Sequence[Tile] = ()) -> list[Schedule]:
    """Each tile's best, the fastest first."""
    work = Work.of(problem)
    return sorted(
        best_schedule(work, tile, device.processors) for tile in offered or tiles(problem)
    )


def multiplied_share(problem: Problem) -> float:
    """Of a schedule's cycles: planes that are only padding are skipped."""
    work, window = Work.of(problem), problem.window.as_volume()
    skipped = sum(max(pad, 0) for pad in window.padding[0]) / (work.filter_depth * work.out_size[0])
    return max(1 - skipped, 1 / 3)


def plan(problem: Problem, device: Device, schedule: Schedule) -> Pipeline:
    if not statistics.can_tally(problem, schedule):
        problem = problem._replace(measure=None)
    operands = Operands("hopper", problem, VECTOR_BYTES // problem.dtype.itemsize)
    if _needs_border(operands.problem):
        operands.copy_with_border()
    operands.copy_inputs_unless(Layout.has_channel_vectors)

    launch = halo_launch(
        operands.problem, operands.weight.layout, Work.of(problem), schedule, device.processors
    )
    name = f"halo_conv {schedule.tile}" + " with rms_norm" * (problem.rms_norm is not None)
    if not problem.measure:
        return operands.finish(name, launch, operands.scales, None)
    tallies = operands.scratch(statistics.tallies_layout(problem, schedule))
    pipeline = operands.finish(name, launch, operands.scales, tallies)
    statistics.add_statistics(pipeline, tallies, problem, schedule)
    return pipeline


def tiles(problem: Problem) -> list[Tile]:
    work = Work.of(problem)
    least_channels = 0 if problem.rms_norm is None else work.out_channels
    first_bytes = problem.joins_channels * problem.earlier_size * problem.dtype.itemsize
    return [
        tile
        for tile in TILES
        if tile.side == work.filter_side
        and tile.out_channels >= least_channels
        and (not problem.shuffle or problem.shuffled_output().shape[1] % tile.out_channels == 0)
        and first_bytes % tile.pixel_bytes == 0
        and (work.filter_depth == 3 or not tile.marching)
        and (problem.window.groups == 1 or _divides_groups(tile, problem))
    ]


def _most_items(work: Work) -> int:
    """Of any tile's schedule."""
    channel_tiles = ceil_div(work.out_channels, min(tile.out_channels for tile in TILES))
    return work.pillars * work.out_size[0] * work.phases * channel_tiles


def _divides_groups(tile: Tile, problem: Problem) -> bool:
    """Zero weights would not shut out another group's channels: an infinite one gives NaN."""
    out_channels, in_channels = problem.weight.shape[:2]
    whole_blocks = in_channels * problem.dtype.itemsize % tile.pixel_bytes == 0
    return whole_blocks and out_channels // problem.window.groups % tile.out_channels == 0


def _needs_border(volume: Problem) -> bool:
    """The kernel replicates rows and columns alike, and only from an edge within a 3x3 halo."""
    padding, replicate = volume.window.padding[1:], volume.window.replicate[1:]
    side = volume.weight.shape[3]
    if "reflect" in (modes := volume.window.modes[1:]) and (
        side != 3 or "replicate" in modes or max(map(max, padding)) > 1
    ):
        return True
    return any(replicate) and any(
        side > 3 or max(sides) >= (side if replicated else 1)
        for sides, replicated in zip(padding, replicate, strict=True)
    )


def _bordered_bytes(volume: Problem) -> int:
    images, channels, depth, *plane = volume.joined_shape
    sides = (n + sum(pads) for n, pads in zip(plane, volume.window.padding[1:], strict=True))
    shape = images, channels, depth, *sides
    return math.prod(shape) * volume.dtype.itemsize + gap_bytes(shape, volume.dtype)


def _room_for_a_copy(volume: Problem) -> int:
    """A channels-last result needs no copy of its own."""
    elements = math.prod(volume.joined_shape) + volume.is_channels_last * volume.output().numel
    return elements * volume.dtype.itemsize + MOST_GAP_BYTES
