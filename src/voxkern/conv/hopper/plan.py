"""Which convolutions the halo kernel takes, and with which tile."""

import torch

from voxkern.conv.hopper.launch import halo_launch
from voxkern.conv.hopper.schedule import Work, best_schedule
from voxkern.conv.hopper.tile import PATCH, Tile
from voxkern.conv.operands import Operands
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.pipeline import Pipeline

# Few tiles mean few compiles. Each of these is the fastest on some range of channels and sizes.
TILES = (
    Tile(16, 1, 64),
    Tile(16, 4, 16),
    Tile(16, 4, 16, marching=True),
    Tile(16, 4, 32, marching=True),
    Tile(32, 1, 64),
    Tile(32, 4, 32),
    Tile(32, 4, 32, marching=True),
    Tile(48, 2, 32),
    Tile(48, 4, 16),
    Tile(64, 1, 64),
    Tile(64, 2, 32),
    Tile(64, 3, 32),
    Tile(80, 2, 16),
    Tile(80, 2, 32),
    Tile(96, 3, 32),
    Tile(128, 1, 64),
    Tile(128, 3, 16),
    Tile(128, 3, 64),
    Tile(160, 2, 32),
    Tile(192, 2, 64),
)


def obstacle(problem: Problem) -> str | None:
    """Why the halo kernel cannot take this problem."""
    window = problem.window
    out_channels, in_channels, *filter_size = problem.weight.shape
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"Hopper takes float16 and bfloat16, not {problem.dtype}"
    if filter_size not in ([3, 3, 3], [1, 3, 3], [3, 3]):
        return f"Hopper takes 3x3x3, 1x3x3 and 3x3 filters, not {'x'.join(map(str, filter_size))}"
    if max(window.stride) > 1:
        return f"Hopper takes stride 1, not {window.stride}"
    if max(window.dilation) > 1:
        return f"Hopper takes dilation 1, not {window.dilation}"
    if window.groups > 1:
        return f"Hopper takes one group, not {window.groups}"
    if in_channels % 8 or out_channels % 8:
        return f"Hopper takes channels in multiples of 8, not {in_channels} to {out_channels}"
    return None


def handicap(problem: Problem, device: Device) -> str | None:
    """Why cuDNN is faster on a problem that the halo kernel could take.

    Pixels past an image's edge cost as much as real ones. That decides it once the layer is wide
    enough for cuDNN to be efficient, and large enough to keep every processor busy.
    """
    work = Work.of(problem)
    depth, height, width = work.out_size
    filled = work.images * height * width / (work.pillars * PATCH**2)
    wide = min(work.in_channels, work.out_channels) >= 128
    large = work.pillars * depth * work.out_channels > 256 * device.processors
    if filled < 0.6 and wide and large:
        return f"{height}x{width} images fill only {filled:.0%} of Hopper's 8x8 patches"
    return None


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> Pipeline:
    """Plan with the tile that the cycle model rates fastest, or with the one given."""
    operands, work = Operands("hopper", problem), Work.of(problem)
    problem = problem.as_volume()
    window = problem.window
    if window.replicate:  # TMA pads only with zeros
        operands.copy_input(window.padding)
        window = window._replace(before=(0, 0, 0), after=(0, 0, 0), replicate=False)
    elif problem.input.dtype != problem.dtype or not problem.input.has_channel_vectors():
        operands.copy_input()
    problem = problem._replace(input=operands.input.layout, window=window)

    tiles = [tile] if tile else [t for t in TILES if work.filter_depth == 3 or not t.marching]
    schedule = min(best_schedule(work, tile, device.processors) for tile in tiles)
    launch = halo_launch(problem, work, schedule, device.processors)
    return operands.finish(f"halo_conv {schedule.tile}", launch)
