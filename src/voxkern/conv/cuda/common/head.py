"""head.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common import geometry
from voxkern.conv.cuda.common.geometry import DirectArguments, TileAxis
from voxkern.conv.cuda.common.thin_halo import THIN, THREADS, filter_k, mma_rate
from voxkern.conv.operands import KernelOperands
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_SIDE = 16  # pixels along each side of an input tile
_CHUNK_COLUMNS = 16
_MAX_REGISTERS = 176  # for a tile's pixels and the open planes' accumulators
_MAX_MMAS = 256  # they are all unrolled


class HeadTile(NamedTuple):
    axes: tuple[TileAxis, ...]  # of a cell
    thin_channels: int
    channel_blocks: int  # of 32 inputs
    resident: int = 1  # blocks on an SM
    buffers: int = 2  # of products

    @property
    def cells(self) -> tuple[int, ...]:
        """How many cells of outputs a tile yields, down and across."""
        return tuple(_SIDE - axis.inputs + 1 for axis in self.axes[1:])

    @property
    def mmas(self) -> int:
        """How many `mma` instructions eight pixels take."""
        columns = filter_k(self.axes, self.thin_channels)
        return ceil_div(columns, _CHUNK_COLUMNS) * self.channel_blocks * 2

    @property
    def registers(self) -> int:
        depth, height, width = self.axes
        open_planes = max(depth.reach + 1, depth.in_dilation)
        accumulators = open_planes * self.thin_channels * height.in_dilation * width.in_dilation
        return 16 * self.channel_blocks + accumulators

    @property
    def shared_bytes(self) -> int:
        return self.mmas * 512 + self.buffers * _CHUNK_COLUMNS * (_SIDE**2 + 8) * 4


class _March(ctypes.Structure):
    _fields_ = fields(ctypes.c_int, "segment_inputs first_input first_output")


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    out_channels, in_channels = problem.untransposed().weight.shape[:2]
    if out_channels > THIN or in_channels % 8 or problem.params.groups > 1:
        return f"takes only one group, from a multiple of 8 channels to up to {THIN}"
    if problem.dtype.itemsize != 2 or problem.residual or max(problem.params.stride) > 1:
        return "takes only 16 bits, with no residual and no stride"
    if reason := geometry.unsupported(problem):
        return reason
    tile = choose_tile(problem, gpu)
    fits = tile.registers <= _MAX_REGISTERS and tile.shared_bytes <= gpu.shared_bytes
    if min(tile.cells) < _SIDE // 2 or tile.mmas > _MAX_MMAS or not fits:
        return "has no tile for so wide a filter or input"
    return None


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    """A pixel takes its mmas, a trip through shared memory for each tap, and scalar stores."""
    tile, in_dilation = choose_tile(problem, gpu), problem.params.as_volume().in_dilation
    images, thin, *size = problem.output().as_volume().shape
    planes, *cells = map(ceil_div, size, in_dilation)
    tiles = images * planes * math.prod(map(ceil_div, cells, tile.cells))
    multiplying = tile.mmas / 8 * 2 * 16 * 8 * 16 / mma_rate(gpu)
    storing = thin * math.prod(in_dilation) * (in_dilation[2] - 1) / 4
    pixel = multiplying + 2 * filter_k(tile.axes, thin) / geometry.WARP + storing
    return Cost("head", ceil_div(tiles, gpu.sms) * _SIDE**2 * pixel)


def choose_tile(problem: Problem, gpu: GpuSpec) -> HeadTile:
    """Blocks hide each other's loads, so as many share an SM as fit."""
    volume = problem.as_volume().untransposed()
    thin, in_channels, *taps = volume.weight.shape
    axes = geometry.axes_of(volume.params, taps, volume.params.in_dilation)
    tile = HeadTile(axes, thin, ceil_div(in_channels, 32))
    for resident, max_registers in ((4, 20), (3, 36), (2, 80)):
        for shared in (tile._replace(resident=resident, buffers=count) for count in (2, 1)):
            fits = shared.shared_bytes <= gpu.shared_bytes_each(resident)
            if fits and tile.registers <= max_registers:
                return shared
    return tile


def launches(problem: Problem, gpu: GpuSpec, tile: HeadTile | None = None) -> LaunchPlan:
    tile = tile or choose_tile(problem, gpu)
    operands = KernelOperands(gpu.cuda_backend, problem, repacks_weight=False)
    volume, output, depth = operands.problem, problem.output(), tile.axes[0]

    images, _, *size = output.as_volume().shape
    inputs, *cells = map(ceil_div, size, volume.params.in_dilation)
    down, across = map(ceil_div, cells, tile.cells)
    blocks = tile.resident * gpu.sms

    def passes(planes: int) -> int:
        waves = ceil_div(images * down * across * ceil_div(inputs, planes), blocks)
        return waves * (planes + depth.reach // depth.in_dilation)

    planes = min({ceil_div(inputs, n) for n in range(1, min(inputs, blocks) + 1)}, key=passes)
    counts = images, ceil_div(inputs, planes), down, across
    blocks, before = min(blocks, math.prod(counts)), volume.params.before[0]
    first_input = min(-(before // depth.in_dilation), (depth.reach - before) // depth.in_dilation)
    march = _March(planes, first_input, first_input * depth.in_dilation + before - depth.reach)

    code = Source.of(
        Path(__file__).with_suffix(".cu"),
        gpu,
        **geometry.forward_settings(tile.axes, problem),
        THIN_CHANNELS=tile.thin_channels,
        CHANNEL_BLOCKS=tile.channel_blocks,
        BUFFERS=tile.buffers,
        RESIDENT_BLOCKS=tile.resident,
    )
    scheduler = geometry.tiles_argument(counts, blocks, volume.params)
    input = partial(geometry.volume_argument, volume.input)
    arguments = DirectArguments.of(volume, output, input, scheduler, march)
    launch = CudaLaunch(code, blocks, THREADS, tile.shared_bytes, arguments)
    name = f"head {32 * tile.channel_blocks}x{tile.thin_channels}"
    return operands.finish(name, launch, writes_any_layout=True)
