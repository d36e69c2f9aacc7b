"""From a schedule to the halo kernel's source and arguments."""

import ctypes
from ctypes import c_int, c_void_p
from dataclasses import dataclass
from pathlib import Path

import torch

from voxkern.conv.hopper.schedule import Schedule, Work
from voxkern.conv.hopper.tile import CONSUMERS, HALO, PATCH, PLANE_TAPS, Tile
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda_launch import CudaLaunch, bind_context
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.layout import ceil_div
from voxkern.runtime.nvrtc import Source
from voxkern.runtime.tensor_map import TensorMap
from voxkern.runtime.wgmma import wgmma_header

_THREADS = (CONSUMERS + 1) * 128


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Epilogue(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "output bias"),
        *_fields(c_int, "channels depth height width"),
    )


class _Schedule(ctypes.Structure):
    _fields_ = (
        *_fields(Divisor, "channel_tiles segments patches_across patches_down"),
        *_fields(c_int, "items pillars out_depth segment_planes full_groups"),
    )


class _Window(ctypes.Structure):
    _fields_ = _fields(c_int, "in_depth in_channels filter_depth pad_depth pad_height pad_width")


@dataclass(frozen=True)
class HaloLaunch:
    kernel: CudaLaunch
    input_map: TensorMap
    weight_map: TensorMap
    output_size: tuple[int, ...]
    schedule: _Schedule
    window: _Window

    def __call__(
        self, device_index: int, output: int, input: int, weight: int, bias: int | None
    ) -> None:
        bind_context(device_index)
        input_map, weight_map = self.input_map.at(input), self.weight_map.at(weight)
        epilogue = _Epilogue(output, bias, *self.output_size)
        structures = map(ctypes.addressof, (epilogue, self.schedule, self.window))
        self.kernel(device_index, input_map.getPtr(), weight_map.getPtr(), *structures)


def source(tile: Tile, dtype: torch.dtype, bias_dtype: torch.dtype | None) -> Source:
    halo_stages, weight_stages = tile.stages
    config = f"""#pragma once
using Element = {str(dtype).removeprefix("torch.")};
using Bias = {str(bias_dtype or dtype).removeprefix("torch.")};
constexpr bool HAS_BIAS = {int(bias_dtype is not None)}, MARCHING = {int(tile.marching)};
constexpr int OUT_CHANNELS = {tile.out_channels}, IN_CHANNELS = {tile.in_channels};
constexpr int PATCHES = {tile.patches}, STAGE_TAPS = {tile.stage_taps};
constexpr int HALO_STAGES = {halo_stages}, WEIGHT_STAGES = {weight_stages};
"""
    headers = (("config.cuh", config), ("wgmma.cuh", wgmma_header(tile.columns, dtype)))
    return Source(Path(__file__).with_name("halo_conv.cu"), headers)


def halo_launch(problem: Problem, work: Work, schedule: Schedule, processors: int) -> HaloLaunch:
    """`problem` is 3D and zero-padded, and its operands are already laid out for TMA."""
    tile, input, dtype = schedule.tile, problem.input, problem.dtype
    depth, height, width = work.out_size
    inner_first = (1, 4, 3, 2, 0)
    input_map = TensorMap(
        dtype,
        sizes=tuple(input.shape[axis] for axis in inner_first),
        strides=tuple(input.strides[axis] for axis in inner_first[1:]),
        box=(tile.in_channels, HALO, HALO, 1, 1),
    )
    plane = PLANE_TAPS * work.in_channels
    weight_map = TensorMap(
        dtype,
        sizes=(work.in_channels, work.out_channels, work.filter_depth, PLANE_TAPS, 1),
        strides=(work.filter_depth * plane, plane, work.in_channels, 0),
        box=(tile.in_channels, tile.out_channels, 1, 1 if tile.marching else tile.stage_taps, 1),
    )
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
    window = _Window(input.shape[2], work.in_channels, work.filter_depth, *problem.window.before)
    code = source(tile, dtype, None if problem.bias is None else problem.bias.dtype)
    kernel = CudaLaunch(code, min(schedule.items, processors), _THREADS, tile.shared_bytes)
    return HaloLaunch(
        kernel, input_map, weight_map, (work.out_channels, *work.out_size), dealing, window
    )
