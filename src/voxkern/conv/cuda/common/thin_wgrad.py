"""thin_wgrad.cu as a candidate: what it supports, what it costs, and with which tile."""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common import geometry, thin_halo
from voxkern.conv.cuda.common.boxes import BARRIER_BYTES, BoxSource, box_source
from voxkern.conv.cuda.common.geometry import TileAxis, tiles_argument, volume_argument
from voxkern.conv.cuda.common.limits import unsupported_size
from voxkern.conv.operands import in_channel_vectors
from voxkern.conv.params import ConvParams
from voxkern.conv.problem import WgradProblem
from voxkern.conv.split_k import finish_wgrad, max_splits
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div

_SHARES = (1, 2), (2, 2), (2, 1), (4, 1), (8, 1)  # warps along the filter's K, and resident blocks
_MAX_STAGES = 4


class ThinWgradTile(NamedTuple):
    axes: tuple[TileAxis, ...]
    thin_channels: int
    channel_blocks: int
    k_warps: int
    resident: int  # blocks on an SM
    gpu: GpuSpec

    def __str__(self) -> str:
        return thin_halo.tile_name(self.axes, self.channel_blocks)

    @property
    def own_mmas(self) -> int:
        return ceil_div(thin_halo.filter_k(self.axes, self.thin_channels), 8 * self.k_warps)

    @property
    def accumulators(self) -> int:
        return 8 * self.channel_blocks * self.own_mmas

    @property
    def registers(self) -> int:
        return (
            self.accumulators
            + 3 * self.own_mmas
            + thin_halo.registers(self.axes, self.thin_channels)
        )

    @property
    def stage_bytes(self) -> int:
        return 64 * self.channel_blocks * math.prod(axis.outputs for axis in self.axes)

    @property
    def stages(self) -> int:
        room = self.gpu.shared_bytes_each(self.resident) - self._halo_bytes
        return min(room // (self.stage_bytes + BARRIER_BYTES), _MAX_STAGES)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + BARRIER_BYTES) + self._halo_bytes

    @property
    def _halo_bytes(self) -> int:
        return thin_halo.shared_bytes(self.axes, self.thin_channels)

    def is_legal(self) -> bool:
        staged = (self.k_warps < thin_halo.WARPS) * self.k_warps * self.accumulators * 128
        return (
            self.registers <= (88 if self.resident == 2 else 190)
            and thin_halo.registers(self.axes, self.thin_channels) <= thin_halo.MAX_REGISTERS
            and self.stages >= 2
            and staged <= self.stages * self.stage_bytes
        )


class _Sides(NamedTuple):
    """A 3D wgrad's operands. `params` describe the convolution from `thin` to `wide`."""

    thin: TensorMeta
    wide: TensorMeta
    params: ConvParams
    is_head: bool


def _sides(problem: WgradProblem) -> _Sides:
    input, gradient, result, params, *_ = problem.as_volume()
    if input.shape[1] <= thin_halo.THIN:
        return _Sides(input, gradient, params, is_head=False)
    dgrad = params.for_dgrad(result.shape[2:], input.shape[2:], gradient.shape[2:])
    return _Sides(gradient, input, dgrad, is_head=True)


def unsupported(problem: WgradProblem, gpu: GpuSpec) -> str | None:
    if min(problem.weight.shape[:2]) > thin_halo.THIN or problem.params.groups > 1:
        return f"takes only one group, with up to {thin_halo.THIN} channels on one side"
    _, wide, params, _ = _sides(problem)
    if reason := unsupported_size(problem) or geometry.unsupported_strides(problem[:2]):
        return reason
    if wide.dtype.itemsize != 2 or wide.shape[1] % 8 or max(params.in_dilation) > 1:
        return "takes only 16 bits, a multiple of 8 channels, and in a head no stride"
    return None if any(tiles(problem, gpu)) else "has no tile for so large a filter or stride"


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    tile = next(tiles(problem, gpu))
    return Cost("thin_wgrad", thin_halo.cycles(gpu, _sides(problem).wide.shape, *tile[:3]))


def tiles(problem: WgradProblem, gpu: GpuSpec) -> Iterator[ThinWgradTile]:
    """Yield the legal tiles, best first. Each warp along K reads the wide tile again."""
    thin, wide, params, _ = _sides(problem)
    taps = problem.weight.as_volume().shape[2:]
    for blocks in thin_halo.channel_blocks(wide.shape[1]):
        for rows in (16, 8)[wide.shape[3] <= 8 :]:
            axes = thin_halo.line_axes(params, taps, 1, rows)
            shares = (ThinWgradTile(axes, thin.shape[1], blocks, *share, gpu) for share in _SHARES)
            if tile := next(filter(ThinWgradTile.is_legal, shares), None):
                yield tile


class _Splits(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *fields(ctypes.c_int, "wide_channels is_head"))


@dataclass(frozen=True)
class _ThinWgradArguments:
    sides: _Sides
    wide: BoxSource
    tiles: Any

    def __call__(self, splits: int, thin: int, wide: int) -> tuple[Any, ...]:
        written = _Splits(splits, self.sides.wide.shape[1], self.sides.is_head)
        return written, volume_argument(self.sides.thin, thin), self.wide(wide), self.tiles


def launches(problem: WgradProblem, gpu: GpuSpec, tile: ThinWgradTile | None = None) -> LaunchPlan:
    tile, sides = tile or next(tiles(problem, gpu)), _sides(problem)
    counts = thin_halo.tile_counts(sides.wide.shape, tile.axes)
    parts = ceil_div(sides.wide.shape[1], 32 * tile.channel_blocks)
    at_once = max(tile.resident * gpu.sms // parts, 1)
    splits = min(at_once, math.prod(counts), max_splits(problem.weight))

    plan = LaunchPlan(gpu.cuda_backend, *problem.as_volume()[:2])
    thin, wide = plan.inputs[::-1] if sides.is_head else plan.inputs
    wide = in_channel_vectors(plan, wide)
    code = Source.of(
        Path(__file__).with_suffix(".cu"),
        gpu,
        **geometry.wgrad_settings(tile.axes, wide.layout.dtype),
        RAGGED_INPUT=False,
        Thin=thin.layout.dtype,
        THIN_CHANNELS=tile.thin_channels,
        CHANNEL_BLOCKS=tile.channel_blocks,
        K_WARPS=tile.k_warps,
        STAGES=tile.stages,
        RESIDENT_BLOCKS=tile.resident,
    )
    box = 32, *(axis.outputs for axis in tile.axes[::-1])
    source = box_source(wide.layout, box, gpu, swizzled=True)
    arguments = _ThinWgradArguments(sides, source, tiles_argument(counts, splits, sides.params))
    launch = CudaLaunch(code, parts * splits, thin_halo.THREADS, tile.shared_bytes, arguments)
    return finish_wgrad(plan, problem, f"thin_wgrad {tile}", splits, launch, thin, wide)
