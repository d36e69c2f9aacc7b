"""The halo kernel's source and arguments, and the parts that other Hopper launches share."""

import ctypes
from ctypes import c_float, c_int, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxkern.conv.hopper.schedule import Schedule, Work
from voxkern.conv.hopper.tile import CONSUMERS, PATCH, Tile
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda_launch import CudaLaunch
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.nvrtc import Source
from voxkern.runtime.tensor_map import TensorMap
from voxkern.runtime.wgmma import wgmma_header

THREADS = (CONSUMERS + 1) * 128


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Epilogue(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "output residual bias gain"),
        *fields(c_int, "channels depth height width"),
        *fields(c_float, "slope eps"),
        ("prefetches", c_int),
    )


@dataclass(frozen=True)
class WeightArguments:
    """Those of either weight-gradient kernel."""

    input_map: TensorMap
    gradient_map: TensorMap
    work: ctypes.Structure

    def __call__(self, pieces: int, input: int, gradient: int) -> tuple[Any, ...]:
        return self.input_map.at(input), self.gradient_map.at(gradient), c_void_p(pieces), self.work


class _Schedule(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "channel_tiles segments patches_across patches_down"),
        *fields(c_int, "items pillars out_depth segment_planes full_groups"),
    )


class _Window(ctypes.Structure):
    _fields_ = (
        *fields(c_int, "in_depth in_height in_width in_channels earlier_depth filter_depth"),
        *fields(c_int, "pad_depth pad_height pad_width folded_depth replicate_depth"),
        ("group_outputs", Divisor),
    )


@dataclass(frozen=True)
class _Arguments:
    input_map: TensorMap
    earlier_map: TensorMap | None
    weight_map: TensorMap
    residual_map: TensorMap | None  # only to prefetch by
    epilogue: tuple[float, ...]  # its fields after the addresses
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
        gain: int | None = None,
    ) -> tuple[Any, ...]:
        input_map, weight_map = self.input_map.at(input), self.weight_map.at(weight)
        earlier_map = self.earlier_map.at(earlier) if self.earlier_map else input_map
        residual_map = (
            self.residual_map.at(residual) if self.residual_map and residual else input_map
        )
        epilogue = Epilogue(output, residual, bias, gain, *self.epilogue)
        maps = input_map, earlier_map, weight_map, residual_map
        return *maps, epilogue, self.schedule, self.window


def source(
    tile: Tile, problem: Problem, kernel: str = "halo_conv", stages: tuple[int, ...] = ()
) -> Source:
    halo_stages, weight_stages = stages or tile.stages
    dtype, bias = problem.dtype, problem.bias
    mended = any(problem.window.replicate[-2:])
    config = f"""#pragma once
using Element = {str(dtype).removeprefix("torch.")};
using Bias = {str(bias.dtype if bias else dtype).removeprefix("torch.")};
constexpr auto ACTIVATION = Nonlinearity::{problem.activation.name};
constexpr bool HAS_BIAS = {int(bias is not None)}, MARCHING = {int(tile.marching)};
constexpr bool RAGGED = {int(_is_ragged(problem))}, MENDED = {int(mended)};
constexpr bool NORMALIZED = {int(problem.rms_eps is not None)};
constexpr int OUT_CHANNELS = {tile.out_channels}, PIXEL_BYTES = {tile.pixel_bytes};
constexpr int PATCHES = {tile.patches}, SIDE = {tile.side}, STAGE_TAPS = {tile.stage_taps};
constexpr int HALO_STAGES = {halo_stages}, WEIGHT_STAGES = {weight_stages};
"""
    headers = (("config.cuh", config), ("wgmma.cuh", wgmma_header(tile.columns, dtype)))
    return Source(Path(__file__).with_name(f"{kernel}.cu"), headers)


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
        problem.earlier.shape[2] if problem.earlier else 0,
        work.filter_depth,
        *window.before,
        folded_depth=window.upsample[0] - 1,
        replicate_depth=window.replicate[0],
        group_outputs=Divisor.of(work.out_channels // window.groups),
    )
    blocks = min(schedule.items, processors)
    # A folded patch's pixels are no box, and TMA cannot address ragged ones.
    prefetches = bool(residual) and work.phases == 1 and not _is_ragged(problem)
    scalars = problem.activation.slope, problem.rms_eps or 0.0, prefetches
    arguments = _Arguments(
        _halo_map(problem.input, tile),
        _halo_map(problem.earlier, tile) if problem.earlier else None,
        _weight_map(weight, work, tile),
        _patch_map(residual, tile) if residual and prefetches else None,
        (*problem.output().shape[1:], *scalars),
        dealing,
        sliding,
    )
    return CudaLaunch(source(tile, problem), blocks, THREADS, tile.shared_bytes, arguments)


def _is_ragged(problem: Problem) -> bool:
    """Its output pixels are no whole groups of eight channels, so they are stored one by one."""
    return problem.weight.shape[0] % 8 > 0


def _halo_map(input: Layout, tile: Tile) -> TensorMap:
    return volume_map(input, (tile.pixel_bytes // input.dtype.itemsize, tile.halo, tile.halo, 1))


def _patch_map(residual: Layout, tile: Tile) -> TensorMap:
    return volume_map(residual, (tile.out_channels, PATCH, PATCH, 1), swizzled=False)


def volume_map(volume: Layout, box: tuple[int, ...], **options: Any) -> TensorMap:
    """A box is channels, columns, rows, planes, and images if more than one."""
    inner_first = (1, 4, 3, 2, 0)
    return TensorMap(
        volume.dtype,
        sizes=tuple(volume.shape[axis] for axis in inner_first),
        strides=tuple(volume.strides[axis] for axis in inner_first[1:]),
        box=(*box, 1)[:5],
        **options,
    )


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
