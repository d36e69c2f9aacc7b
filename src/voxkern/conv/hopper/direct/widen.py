"""Which layers widen.cu takes, with which tile, and its launch."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from voxkern.conv.hopper.direct import geometry, halo
from voxkern.conv.hopper.direct.geometry import Axis, ForwardArguments, tiles_argument
from voxkern.conv.operands import Operands
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.layout import ceil_div
from voxkern.runtime.pipeline import Pipeline

_SHAPES = (4, 16), (1, 32), (1, 16), (1, 8)  # planes and rows
_MOST_SHARING_REGISTERS = 72  # for the sums and the next halo


class Tile(NamedTuple):
    axes: tuple[Axis, ...]
    thin_channels: int
    channel_blocks: int
    warp_lines: int
    resident: int  # blocks on a processor

    def __str__(self) -> str:
        return halo.tile_name(self.axes, self.channel_blocks)

    @property
    def shared_bytes(self) -> int:
        terms = halo.terms(self.axes, self.thin_channels)
        channels = 32 * self.channel_blocks
        tables = ceil_div(terms, 16) * 16 * (2 * channels + 4) + 4 * channels
        return tables + halo.shared_bytes(self.axes, self.thin_channels)


def obstacle(problem: Problem) -> str | None:
    if reason := geometry.obstacle(problem):
        return reason
    if problem.dtype.itemsize != 2 or problem.residual or max(problem.window.spread) > 1:
        return "Hopper takes a stem only in 16 bits, with no residual and no transposed stride"
    if problem.output().shape[1] % 8:
        return "Hopper takes a stem only with output channels in multiples of 8"
    return None if any(tiles(problem)) else "this stem's filter or stride is too large for Hopper"


def tiles(problem: Problem) -> Iterator[Tile]:
    """The best first. A second block on a processor helps, where there are registers for it."""
    volume = problem.as_volume().ordinary()
    out_channels, thin, *taps = volume.weight.shape
    _, _, depth, height, _ = volume.output().shape
    for blocks, (planes, rows) in itertools.product(halo.channel_blocks(out_channels), _SHAPES):
        if (planes > 1 and (depth < planes or taps[0] == 1)) or rows > max(height, 16):
            continue
        axes = halo.line_axes(volume.window, taps, planes, rows)
        tile, held = Tile(axes, thin, blocks, min(rows // 8, 2), 1), halo.registers(axes, thin)
        resident = 2 if held + 16 * blocks * tile.warp_lines <= _MOST_SHARING_REGISTERS else 1
        room = geometry.resident_shared_bytes(resident)
        if (
            held <= (halo.MOST_REGISTERS if planes * rows <= 16 else 16)
            and tile.shared_bytes <= room
        ):
            yield tile._replace(resident=resident)


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> Pipeline:
    tile = tile or next(tiles(problem))
    operands = Operands("hopper", problem, repacks_weight=False)
    volume, output = operands.problem, operands.channels_last_output
    counts = halo.tile_counts(output.as_volume().shape, tile.axes)
    parts = ceil_div(output.shape[1], 32 * tile.channel_blocks)
    pieces = max(min(tile.resident * device.processors // parts, math.prod(counts)), 1)
    code = geometry.source(
        "widen",
        tile.axes,
        problem.dtype,
        problem,
        Thin=problem.input.dtype,
        THIN_CHANNELS=tile.thin_channels,
        CHANNEL_BLOCKS=tile.channel_blocks,
        WARP_LINES=tile.warp_lines,
        RESIDENT_BLOCKS=tile.resident,
    )
    dealing = tiles_argument(counts, pieces, volume.window)
    arguments = ForwardArguments.of(volume, output, volume.input, dealing)
    launch = CudaLaunch(code, parts * pieces, halo.THREADS, tile.shared_bytes, arguments)
    return operands.finish(f"widen {tile}", launch)
