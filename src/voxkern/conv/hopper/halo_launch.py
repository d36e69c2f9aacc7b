"""The halo kernel's arguments and tensor maps."""

import ctypes
from ctypes import c_int
from dataclasses import dataclass
from typing import Any

from voxkern.conv.hopper.launch import (
    THREADS,
    Epilogue,
    Shuffle,
    fields,
    is_ragged,
    source,
    volume_map,
)
from voxkern.conv.hopper.schedule import Schedule, Work
from voxkern.conv.hopper.tile import PATCH, Tile
from voxkern.conv.problem import Problem
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.hopper.tensor_map import TensorMap
from voxkern.runtime.layout import Layout, ceil_div


class _Schedule(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "channel_tiles segments patches_across patches_down"),
        *fields(c_int, "items pillars out_depth segment_planes full_groups"),
    )


class _Window(ctypes.Structure):
    _fields_ = (
        *fields(c_int, "in_depth in_height in_width in_channels earlier_size filter_depth"),
        *fields(c_int, "pad_depth pad_height pad_width folded_depth replicate_depth"),
        ("group_outputs", Divisor),
    )


@dataclass(frozen=True)
class _Arguments:
    input_map: TensorMap
    earlier_map: TensorMap | None
    weight_map: TensorMap
    residual_map: TensorMap | None  # only to prefetch by
    epilogue: tuple[Any, ...]  # its fields after the addresses
    schedule: _Schedule
    window: _Window

    def __call__(
        self,
        output: int,
        input: int,
        weight: int,
        bias: int | None,
        earlier: int,
        residual: int | None,
        gain: int | None,
        shift: int | None,
        scales: int | None,
        tallies: int | None,
    ) -> tuple[Any, ...]:
        input_map, weight_map = self.input_map.at(input), self.weight_map.at(weight)
        earlier_map = self.earlier_map.at(earlier) if self.earlier_map else input_map
        residual_map = (
            self.residual_map.at(residual) if self.residual_map and residual else input_map
        )
        epilogue = Epilogue(output, residual, bias, scales, gain, shift, tallies, *self.epilogue)
        maps = input_map, earlier_map, weight_map, residual_map
        return *maps, epilogue, self.schedule, self.window


def halo_launch(
    problem: Problem, weight: Layout, work: Work, schedule: Schedule, processors: int
) -> CudaLaunch:
    """`problem` is 3D, its inputs are already laid out for TMA, and so is `weight`."""
    tile, window, residual = schedule.tile, problem.window, problem.residual
    depth, height, width = work.out_size
    dealing = _Schedule(
        channel_tiles=Divisor.of(ceil_div(work.out_channels, tile.out_channels)),
        segments=Divisor.of(ceil_div(depth, schedule.segment_planes)),
        patches_across=Divisor.of(ceil_div(width, PATCH)),
        patches_down=Divisor.of(ceil_div(height, PATCH)),
        items=schedule.items,
        pillars=work.pillars,
        out_depth=depth,
        segment_planes=schedule.segment_planes,
        full_groups=schedule.full_groups,
    )
    sliding = _Window(
        *problem.joined_shape[2:],
        problem.weight.shape[1],
        problem.earlier_size,
        work.filter_depth,
        *window.before,
        folded_depth=window.upsample[0] - 1,
        replicate_depth=window.replicate[0],
        group_outputs=Divisor.of(work.out_channels // window.groups),
    )
    blocks = min(schedule.items, processors)
    # A folded or shuffled patch's pixels are no box, and TMA cannot address ragged ones.
    prefetches = bool(residual) and work.phases == 1 and not (problem.shuffle or is_ragged(problem))
    planes, rows, columns = problem.shuffle or (1, 1, 1)
    channels = problem.shuffled_output().shape[1]
    row_stride = rows * width * columns * channels
    shuffle = Shuffle(*map(Divisor.of, (channels, columns, rows)), planes, row_stride)
    scalars = problem.activation.slope, *(problem.rms_norm or (0.0, 0.0)), prefetches
    arguments = _Arguments(
        _halo_map(problem.input, tile),
        _halo_map(problem.earlier, tile) if problem.earlier else None,
        _weight_map(weight, work, tile),
        _patch_map(residual, tile) if residual and prefetches else None,
        (*problem.output().shape[1:], *scalars, shuffle),
        dealing,
        sliding,
    )
    return CudaLaunch(source(tile, problem), blocks, THREADS, tile.shared_bytes, arguments)


def _halo_map(input: Layout, tile: Tile) -> TensorMap:
    return volume_map(input, (tile.pixel_bytes // input.dtype.itemsize, tile.halo, tile.halo, 1))


def _patch_map(residual: Layout, tile: Tile) -> TensorMap:
    return volume_map(residual, (tile.out_channels, PATCH, PATCH, 1), swizzled=False)


def _weight_map(weight: Layout, work: Work, tile: Tile) -> TensorMap:
    """Channels-last, with whole vectors for each tap, and the folded filters one after another."""
    rows, in_channels = weight.shape[:2]
    tap = ceil_div(in_channels, weight.vector) * weight.vector
    plane = tile.plane_taps * tap
    terms, filters = work.filter_depth * plane, rows // work.out_channels
    box_taps = 1 if tile.marching else tile.stage_taps
    return TensorMap(
        weight.dtype,
        sizes=(in_channels, work.out_channels, work.filter_depth, tile.plane_taps, filters),
        strides=(terms, plane, tap, terms * work.out_channels),
        box=(tile.pixel_bytes // weight.dtype.itemsize, tile.out_channels, 1, box_taps, 1),
    )
