"""Which weight gradients thin_wgrad.cu takes, with which tile, and its launch."""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from voxkern.conv.arguments import Window
from voxkern.conv.hopper.direct import geometry, halo
from voxkern.conv.hopper.direct.geometry import Axis, tiles_argument, volume_argument
from voxkern.conv.hopper.launch import fields, volume_map
from voxkern.conv.hopper.tile import BARRIER_BYTES
from voxkern.conv.operands import in_channel_vectors
from voxkern.conv.pieces import add_piece_sums, most_pieces
from voxkern.conv.problem import WeightProblem
from voxkern.runtime.device import Device
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.hopper.tensor_map import TensorMap
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.pipeline import Pipeline

_SHARES = (1, 2), (2, 2), (2, 1), (4, 1), (8, 1)  # warps along the terms, and resident blocks
_MOST_STAGES = 4


class Tile(NamedTuple):
    axes: tuple[Axis, ...]
    thin_channels: int
    channel_blocks: int
    term_warps: int
    resident: int  # blocks on a processor

    def __str__(self) -> str:
        return halo.tile_name(self.axes, self.channel_blocks)

    @property
    def own_mmas(self) -> int:
        terms = halo.terms(self.axes, self.thin_channels)
        return ceil_div(terms, 8 * self.term_warps)

    @property
    def sums(self) -> int:
        return 8 * self.channel_blocks * self.own_mmas

    @property
    def registers(self) -> int:
        return self.sums + 3 * self.own_mmas + halo.registers(self.axes, self.thin_channels)

    @property
    def stage_bytes(self) -> int:
        return 64 * self.channel_blocks * math.prod(axis.outputs for axis in self.axes)

    @property
    def stages(self) -> int:
        room = geometry.resident_shared_bytes(self.resident) - self._halo_bytes
        return min(room // (self.stage_bytes + BARRIER_BYTES), _MOST_STAGES)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + BARRIER_BYTES) + self._halo_bytes

    @property
    def _halo_bytes(self) -> int:
        return halo.shared_bytes(self.axes, self.thin_channels)

    def is_legal(self) -> bool:
        staged = (self.term_warps < halo.WARPS) * self.term_warps * self.sums * 128
        return (
            self.registers <= (88 if self.resident == 2 else 190)
            and halo.registers(self.axes, self.thin_channels) <= halo.MOST_REGISTERS
            and self.stages >= 2
            and staged <= self.stages * self.stage_bytes
        )


class _Sides(NamedTuple):
    """Of a 3D problem. The window takes the thin tensor to the wide one."""

    thin: Layout
    wide: Layout
    window: Window
    is_head: bool


def _sides(problem: WeightProblem) -> _Sides:
    input, gradient, result, window, _ = problem.as_volume()
    if input.shape[1] <= halo.THIN:
        return _Sides(input, gradient, window, is_head=False)
    adjoint = window.adjoint(result.shape[2:], input.shape[2:], gradient.shape[2:])
    return _Sides(gradient, input, adjoint, is_head=True)


def obstacle(problem: WeightProblem) -> str | None:
    _, wide, window, _ = _sides(problem)
    if reason := geometry.step_obstacle(problem[:2]):
        return reason
    if wide.dtype.itemsize != 2 or wide.shape[1] % 8 or max(window.spread) > 1:
        return "Hopper takes this gradient only in 16 bits, whole vectors, and for heads no stride"
    return None if any(tiles(problem)) else "this filter or stride is too large for Hopper"


def tiles(problem: WeightProblem) -> Iterator[Tile]:
    """The best first. Each warp that shares the terms reads the wide tile again."""
    thin, wide, window, _ = _sides(problem)
    taps = problem.result.as_volume().shape[2:]
    for blocks in halo.channel_blocks(wide.shape[1]):
        for rows in (16, 8)[wide.shape[3] <= 8 :]:
            axes = halo.line_axes(window, taps, 1, rows)
            shares = (Tile(axes, thin.shape[1], blocks, *share) for share in _SHARES)
            if tile := next(filter(Tile.is_legal, shares), None):
                yield tile


class _Pieces(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *fields(ctypes.c_int, "wide_channels is_head"))


@dataclass(frozen=True)
class _Arguments:
    sides: _Sides
    wide_map: TensorMap
    tiles: Any

    def __call__(self, pieces: int, thin: int, wide: int) -> tuple[Any, ...]:
        written = _Pieces(pieces, self.sides.wide.shape[1], self.sides.is_head)
        return written, volume_argument(thin, self.sides.thin), self.wide_map.at(wide), self.tiles


def plan(problem: WeightProblem, device: Device, tile: Tile | None = None) -> Pipeline:
    tile, sides = tile or next(tiles(problem)), _sides(problem)
    counts = halo.tile_counts(sides.wide.shape, tile.axes)
    parts = ceil_div(sides.wide.shape[1], 32 * tile.channel_blocks)
    at_once = max(tile.resident * device.processors // parts, 1)
    pieces = min(at_once, math.prod(counts), most_pieces(problem.result))

    pipeline = Pipeline("hopper", *problem.as_volume()[:2])
    pipeline.kernel = f"thin_wgrad {tile} in {pieces} pieces"
    thin, wide = pipeline.inputs[::-1] if sides.is_head else pipeline.inputs
    wide = in_channel_vectors(pipeline, wide)
    code = geometry.source(
        "thin_wgrad",
        tile.axes,
        wide.layout.dtype,
        Thin=thin.layout.dtype,
        THIN_CHANNELS=tile.thin_channels,
        CHANNEL_BLOCKS=tile.channel_blocks,
        TERM_WARPS=tile.term_warps,
        STAGES=tile.stages,
        RESIDENT_BLOCKS=tile.resident,
    )
    wide_map = volume_map(wide.layout, (32, *(axis.outputs for axis in tile.axes[::-1])))
    arguments = _Arguments(sides, wide_map, tiles_argument(counts, pieces, sides.window))
    launch = CudaLaunch(code, parts * pieces, halo.THREADS, tile.shared_bytes, arguments)
    add_piece_sums(pipeline, pipeline.output(problem.result), pieces, launch, thin, wide)
    return pipeline
