"""stem.cu as a candidate: what it supports, what it costs, and with which tile."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common import geometry, thin_halo
from voxkern.conv.cuda.common.geometry import DirectArguments, TileAxis
from voxkern.conv.operands import KernelOperands
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_SHAPES = (4, 16), (1, 32), (1, 16), (1, 8)  # planes and rows
_MAX_SHARING_REGISTERS = 72  # for the accumulators and the next halo, with two blocks on an SM


class StemTile(NamedTuple):
    axes: tuple[TileAxis, ...]
    thin_channels: int
    channel_blocks: int
    warp_lines: int
    resident: int  # blocks on an SM

    def __str__(self) -> str:
        return thin_halo.tile_name(self.axes, self.channel_blocks)

    @property
    def shared_bytes(self) -> int:
        filter_k = thin_halo.filter_k(self.axes, self.thin_channels)
        channels = 32 * self.channel_blocks
        tables = ceil_div(filter_k, 16) * 16 * (2 * channels + 4) + 4 * channels
        return tables + thin_halo.shared_bytes(self.axes, self.thin_channels)


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    out_channels, in_channels = problem.untransposed().weight.shape[:2]
    if in_channels > thin_halo.THIN or out_channels % 8 or problem.params.groups > 1:
        return f"takes only one group, from up to {thin_halo.THIN} channels to a multiple of 8"
    if problem.dtype.itemsize != 2 or problem.residual or max(problem.params.in_dilation) > 1:
        return "takes only 16 bits, with no residual and no transposed stride"
    if reason := geometry.unsupported(problem):
        return reason
    return None if any(tiles(problem, gpu)) else "has no tile for so large a filter or stride"


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    tile, output = next(tiles(problem, gpu)), problem.output().as_volume()
    return Cost("stem", thin_halo.cycles(gpu, output.shape, *tile[:3]))


def tiles(problem: Problem, gpu: GpuSpec) -> Iterator[StemTile]:
    """Yield the legal tiles, best first. A second block on an SM helps, if registers allow it."""
    volume = problem.as_volume().untransposed()
    out_channels, thin, *taps = volume.weight.shape
    _, _, depth, height, _ = volume.output().shape
    block_counts = thin_halo.channel_blocks(out_channels)
    for blocks, (planes, rows) in itertools.product(block_counts, _SHAPES):
        if (planes > 1 and (depth < planes or taps[0] == 1)) or rows > max(height, 16):
            continue
        axes = thin_halo.line_axes(volume.params, taps, planes, rows)
        held, lines = thin_halo.registers(axes, thin), min(rows // 8, 2)
        resident = 2 if held + 16 * blocks * lines <= _MAX_SHARING_REGISTERS else 1
        tile = StemTile(axes, thin, blocks, lines, resident)
        max_held = thin_halo.MAX_REGISTERS if planes * rows <= 16 else 16
        if held <= max_held and tile.shared_bytes <= gpu.shared_bytes_each(resident):
            yield tile


def launches(problem: Problem, gpu: GpuSpec, tile: StemTile | None = None) -> LaunchPlan:
    tile = tile or next(tiles(problem, gpu))
    operands = KernelOperands(gpu.cuda_backend, problem, repacks_weight=False, reads_any_input=True)
    volume, output = operands.problem, operands.channels_last_output
    counts = thin_halo.tile_counts(output.as_volume().shape, tile.axes)
    parts = ceil_div(output.shape[1], 32 * tile.channel_blocks)
    splits = max(min(tile.resident * gpu.sms // parts, math.prod(counts)), 1)
    code = Source.of(
        Path(__file__).with_suffix(".cu"),
        gpu,
        **geometry.forward_settings(tile.axes, problem),
        Thin=problem.input.dtype,
        THIN_CHANNELS=tile.thin_channels,
        CHANNEL_BLOCKS=tile.channel_blocks,
        WARP_LINES=tile.warp_lines,
        RESIDENT_BLOCKS=tile.resident,
    )
    scheduler = geometry.tiles_argument(counts, splits, volume.params)
    input = partial(geometry.volume_argument, volume.input)
    arguments = DirectArguments.of(volume, output, input, scheduler)
    launch = CudaLaunch(code, parts * splits, thin_halo.THREADS, tile.shared_bytes, arguments)
    return operands.finish(f"stem {tile}", launch)
