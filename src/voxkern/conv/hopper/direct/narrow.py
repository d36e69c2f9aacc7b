"""Which layers narrow.cu takes, with which tile, and its launch."""

import ctypes
import math
from typing import NamedTuple

from voxkern.conv.hopper.direct import geometry
from voxkern.conv.hopper.direct.geometry import Axis, ForwardArguments, axes_of, tiles_argument
from voxkern.conv.hopper.direct.halo import THREADS, terms
from voxkern.conv.hopper.launch import fields
from voxkern.conv.operands import Operands
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.pipeline import Pipeline

_SIDE = 16  # of a tile of the input
_CHUNK_COLUMNS = 16
_MOST_REGISTERS = 176  # for a tile's pixels and the open sums
_MOST_MMAS = 256  # as they are unrolled


class Tile(NamedTuple):
    axes: tuple[Axis, ...]  # of a cell
    thin_channels: int
    channel_blocks: int  # of 32 inputs
    resident: int = 1  # blocks on a processor

    @property
    def cells(self) -> tuple[int, ...]:
        """Down and across."""
        return tuple(_SIDE - axis.inputs + 1 for axis in self.axes[1:])

    @property
    def mmas(self) -> int:
        """For eight pixels."""
        columns = terms(self.axes, self.thin_channels)
        return ceil_div(columns, _CHUNK_COLUMNS) * self.channel_blocks * 2

    @property
    def registers(self) -> int:
        depth, height, width = self.axes
        open_planes = max(depth.reach + 1, depth.spread)
        sums = open_planes * self.thin_channels * height.spread * width.spread
        return 16 * self.channel_blocks + sums

    @property
    def shared_bytes(self) -> int:
        return self.mmas * 512 + 2 * _CHUNK_COLUMNS * (_SIDE**2 + 8) * 4


class _March(ctypes.Structure):
    _fields_ = fields(ctypes.c_int, "segment_inputs first_input first_output")


def obstacle(problem: Problem) -> str | None:
    if reason := geometry.obstacle(problem):
        return reason
    if problem.dtype.itemsize != 2 or problem.residual or max(problem.window.stride) > 1:
        return "Hopper takes a head only in 16 bits, with no residual and no stride"
    if problem.input.shape[1] % 8:
        return "Hopper takes a head only with input channels in multiples of 8"
    tile = choose_tile(problem)
    if min(tile.cells) < _SIDE // 2 or tile.registers > _MOST_REGISTERS or tile.mmas > _MOST_MMAS:
        return "this head's filter or input is too wide for Hopper"
    return None


def choose_tile(problem: Problem) -> Tile:
    """Blocks hide each other's loads, so as many share a processor as fit."""
    volume = problem.as_volume().ordinary()
    thin, in_channels, *taps = volume.weight.shape
    axes = axes_of(volume.window, taps, volume.window.spread)
    tile = Tile(axes, thin, ceil_div(in_channels, 32))
    for resident, most_registers in ((4, 20), (3, 36), (2, 80)):
        fits = tile.shared_bytes <= geometry.resident_shared_bytes(resident)
        if fits and tile.registers <= most_registers:
            return tile._replace(resident=resident)
    return tile


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> Pipeline:
    tile = tile or choose_tile(problem)
    operands = Operands("hopper", problem, repacks_weight=False)
    operands.copy_inputs_unless(Layout.has_channel_vectors)
    volume, output, depth = operands.problem, problem.output(), tile.axes[0]

    images, _, *size = output.as_volume().shape
    inputs, *cells = map(ceil_div, size, volume.window.spread)
    down, across = map(ceil_div, cells, tile.cells)
    blocks = tile.resident * device.processors

    def turns(planes: int) -> int:
        waves = ceil_div(images * down * across * ceil_div(inputs, planes), blocks)
        return waves * (planes + depth.reach // depth.spread)

    planes = min({ceil_div(inputs, n) for n in range(1, min(inputs, blocks) + 1)}, key=turns)
    counts = images, ceil_div(inputs, planes), down, across
    blocks, before = min(blocks, math.prod(counts)), volume.window.before[0]
    first_input = min(-(before // depth.spread), (depth.reach - before) // depth.spread)
    march = _March(planes, first_input, first_input * depth.spread + before - depth.reach)

    code = geometry.source(
        "narrow",
        tile.axes,
        problem.dtype,
        problem,
        THIN_CHANNELS=tile.thin_channels,
        CHANNEL_BLOCKS=tile.channel_blocks,
        RESIDENT_BLOCKS=tile.resident,
    )
    dealing = tiles_argument(counts, blocks, volume.window)
    arguments = ForwardArguments.of(volume, output, volume.input, dealing, march)
    launch = CudaLaunch(code, blocks, THREADS, tile.shared_bytes, arguments)
    name = f"narrow {32 * tile.channel_blocks}x{tile.thin_channels}"
    return operands.finish(name, launch, writes_any_layout=True)
