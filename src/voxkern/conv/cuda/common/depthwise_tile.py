"""The depthwise kernels' compile-time shape, and how long each takes. See depthwise.cuh."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch

from voxkern.conv.cuda.common.boxes import BARRIER_BYTES, loader_warps
from voxkern.conv.cuda.common.geometry import WARP, TileAxis, axes_of
from voxkern.conv.params import ConvParams
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.runtime.cuda.hopper.limits import MAX_BOX_SIDE
from voxkern.runtime.cuda.nvrtc import Setting
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_PATCHES = (2, 4, 8), (2, 4, 4), (1, 8, 8), (1, 7, 7), (1, 4, 8), (1, 4, 4), (1, 2, 4)
_WARPS = (1, 4, 2), (2, 2, 2), (8, 1, 1), (1, 2, 2)
_MAX_UNROLLED_FMAS = 2800  # past which the loop outgrows the instruction cache
_MAX_UNROLLED_PAIRS = 26_000  # (input, output) pairs. The compiler leaves more in a loop.
_MAX_STAGES = 8
_LONE_WARP_FACTOR = 1.5  # in time, where a scheduler has one consumer beside loaders of `cp.async`


class DepthwiseLayer(NamedTuple):
    """The parts of a 3D forward or wgrad problem that the choice of a tile depends on."""

    params: ConvParams
    filter_size: tuple[int, ...]
    group_in: int
    group_out: int
    out_size: tuple[int, ...]  # images, planes, rows, columns
    dtype: torch.dtype
    is_wgrad: bool
    gpu: GpuSpec

    @classmethod
    def of(cls, problem: Problem | WgradProblem, gpu: GpuSpec) -> Self:
        volume = problem.as_volume()
        if isinstance(volume, WgradProblem):
            weight, output = volume.weight, volume.gradient
        else:
            weight, output = volume.untransposed().weight, volume.output()
        channels = weight.shape[1], weight.shape[0] // volume.params.groups
        size, is_wgrad = (output.shape[0], *output.shape[2:]), isinstance(volume, WgradProblem)
        return cls(volume.params, weight.shape[2:], *channels, size, output.dtype, is_wgrad, gpu)

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.params.groups * self.group_out, WARP)

    @property
    def tile_in_channels(self) -> int:
        return WARP // self.group_out * self.group_in

    @property
    def block_filter(self) -> tuple[int, ...]:
        """The taps that one block takes. In wgrad, registers hold one plane of a large filter."""
        split = self.is_wgrad and math.prod(self.filter_size) > 27
        return (1, *self.filter_size[1:]) if split else self.filter_size

    @property
    def parts(self) -> int:
        """How many blocks share one split of the pixels."""
        depth_tiles = self.filter_size[0] // self.block_filter[0]
        return self.channel_tiles * depth_tiles * (self.group_in if self.is_wgrad else 1)


class DepthwiseTile(NamedTuple):
    layer: DepthwiseLayer
    patch: tuple[int, ...]  # a warp's planes, rows and columns of the output
    warps: tuple[int, ...]  # along images, rows and columns
    resident: int  # blocks on an SM

    def __str__(self) -> str:
        return " by ".join("x".join(map(str, sizes)) for sizes in (self.patch, self.warps))

    @property
    def axes(self) -> tuple[TileAxis, ...]:
        return axes_of(self.layer.params, self.layer.block_filter, self.patch)

    @property
    def loaders(self) -> int:
        return loader_warps(math.prod(self.warps), self.layer.gpu)

    @property
    def threads(self) -> int:
        return (math.prod(self.warps) + self.loaders) * WARP

    @property
    def size(self) -> tuple[int, ...]:
        """A block's images, planes, rows and columns of the output."""
        (images, down, across), (planes, rows, columns) = self.warps, self.patch
        return images, planes, down * rows, across * columns

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.layer.out_size, self.size))

    @property
    def input_box(self) -> tuple[int, ...]:
        (images, down, across), (_, height, width) = self.warps, self.axes
        rows = (down - 1) * height.advance + height.inputs
        columns = (across - 1) * width.advance + width.inputs
        return self.layer.tile_in_channels, columns, rows, 1, images

    @property
    def gradient_box(self) -> tuple[int, ...]:
        images, _, rows, columns = self.size
        return WARP, columns, rows, 1, images

    @property
    def stage_bytes(self) -> int:
        boxes = [self.input_box, *[self.gradient_box] * self.layer.is_wgrad]
        return ceil_div(max(map(math.prod, boxes)) * self.layer.dtype.itemsize, 128) * 128

    @property
    def stages(self) -> int:
        room = self.layer.gpu.shared_bytes_each(self.resident) - self._weight_bytes
        wanted = max(_MAX_STAGES, ceil_div(self._total_bytes, self.stage_bytes))
        return min(room // (self.stage_bytes + BARRIER_BYTES), wanted)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + BARRIER_BYTES) + self._weight_bytes

    @property
    def _weight_bytes(self) -> int:
        filter_k = self.layer.group_in * math.prod(self.layer.filter_size)
        return 0 if self.layer.is_wgrad else filter_k * (WARP + 1) * 4

    @property
    def _total_bytes(self) -> int:
        """The size of the warps' wgrad accumulators, which pass through the ring at the end."""
        taps = math.prod(self.layer.block_filter)
        return self.layer.is_wgrad * math.prod(self.warps) * taps * WARP * 4

    @property
    def settings(self) -> dict[str, Setting]:
        warps = dict(zip(("IMAGES", "DOWN", "ACROSS"), self.warps, strict=True))
        groups = {"GROUP_IN": self.layer.group_in, "GROUP_OUT": self.layer.group_out}
        ring = {
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "LOADER_WARPS": self.loaders,
        }
        return {"RESIDENT_BLOCKS": self.resident, **warps, **groups, **ring}

    def is_legal(self) -> bool:
        depth, height, width = axes = self.axes
        if any(axis.outputs % axis.in_dilation for axis in axes):
            return False
        unrolled = (depth, height, width)[depth.outputs == 1 and not self.layer.is_wgrad :]
        held_taps = ceil_div(depth.outputs, depth.in_dilation) * height.taps * width.taps
        return (
            math.prod(axis.fmas for axis in unrolled) <= _MAX_UNROLLED_FMAS
            and math.prod(axis.inputs * axis.outputs for axis in unrolled) <= _MAX_UNROLLED_PAIRS
            and math.prod(self.patch) + held_taps + width.inputs <= 144  # registers
            and max(self.input_box) <= MAX_BOX_SIDE
            and self.stages >= 2
            and self.stages * self.stage_bytes >= self._total_bytes
        )

    def splits(self, sms: int) -> int:
        return max(min(self.resident * sms // self.layer.parts, math.prod(self.counts)), 1)

    def cycles(self, gpu: GpuSpec) -> float:
        """A tile takes as long as its instructions or its loads, whichever are slower."""
        layer, (depth, height, width) = self.layer, self.axes
        planes = min(depth.inputs, depth.outputs * depth.taps)
        loads = 2 * height.inputs * width.inputs + height.taps * width.taps + 20
        fmas = depth.fmas * height.fmas * width.fmas
        members = 1 if layer.is_wgrad else layer.group_in
        instructions = members * (fmas + planes * loads) + 4 * math.prod(self.patch) + 100
        loaded = planes * math.prod(self.input_box)
        loaded += layer.is_wgrad * depth.outputs * math.prod(self.gradient_box)
        loop, sms = gpu.loops["depthwise"], gpu.sms
        issuing = instructions * math.prod(self.warps) / loop.instructions
        if self.loaders > 1 and math.prod(self.warps) * self.resident < 8:
            issuing *= _LONE_WARP_FACTOR
        tile = max(issuing, loaded * layer.dtype.itemsize / loop.l2_bytes)
        splits = self.splits(sms)
        turns = ceil_div(math.prod(self.counts), splits)
        return (turns + 0.5) * ceil_div(layer.parts * splits, sms) * tile


def tiles(layer: DepthwiseLayer) -> Iterator[DepthwiseTile]:
    for patch, warps in itertools.product(_PATCHES, _WARPS):
        residents = range(8 // math.prod(warps), 0, -1)
        sharing = (DepthwiseTile(layer, patch, warps, n) for n in residents)
        if tile := next(filter(DepthwiseTile.is_legal, sharing), None):
            yield tile


def best_tile(problem: Problem | WgradProblem, gpu: GpuSpec) -> DepthwiseTile:
    return min(tiles(DepthwiseLayer.of(problem, gpu)), key=lambda tile: tile.cycles(gpu))
