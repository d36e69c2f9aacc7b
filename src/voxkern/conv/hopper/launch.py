"""The sources, arguments and tensor maps that Hopper's launches share."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from voxkern.conv.hopper.statistics import tally_scale
from voxkern.conv.hopper.tile import CONSUMERS, Tile
from voxkern.conv.problem import Problem
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper.nvrtc import Source
from voxkern.runtime.hopper.tensor_map import TensorMap
from voxkern.runtime.hopper.wgmma import wgmma_header
from voxkern.runtime.layout import Layout

THREADS = (CONSUMERS + 1) * 128


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Shuffle(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "channels columns rows"),
        ("planes", c_int),
        ("row_stride", c_int64),
    )


class Epilogue(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "output residual bias scales gain shift tallies"),
        *fields(c_int, "channels depth height width"),
        *fields(c_float, "slope eps floor"),
        ("prefetches", c_int),
        ("shuffle", Shuffle),
    )


@dataclass(frozen=True)
class ForwardArguments:
    """Those of a kernel that has two tensor maps and the usual epilogue."""

    input_map: TensorMap
    weight_map: TensorMap
    epilogue: tuple[float, ...]  # its fields after the addresses
    work: ctypes.Structure

    @classmethod
    def of(
        cls, volume: Problem, input_map: TensorMap, weight_map: TensorMap, work: ctypes.Structure
    ) -> Self:
        epilogue = *volume.output().shape[1:], volume.activation.slope, 0.0, 0.0, False
        return cls(input_map, weight_map, epilogue, work)

    def __call__(
        self,
        output: int,
        input: int,
        weight: int,
        bias: int | None,
        earlier: None,
        residual: int | None,
        gain: int | None,
        shift: int | None,
    ) -> tuple[Any, ...]:
        epilogue = Epilogue(output, residual, bias, None, gain, shift, None, *self.epilogue)
        return self.input_map.at(input), self.weight_map.at(weight), epilogue, self.work


@dataclass(frozen=True)
class WeightArguments:
    """Those of either weight-gradient kernel."""

    input_map: TensorMap
    gradient_map: TensorMap
    work: ctypes.Structure

    def __call__(self, pieces: int, input: int, gradient: int) -> tuple[Any, ...]:
        return self.input_map.at(input), self.gradient_map.at(gradient), c_void_p(pieces), self.work


def source(
    tile: Tile, problem: Problem, kernel: str = "halo_conv", stages: tuple[int, ...] = ()
) -> Source:
    halo_stages, weight_stages = stages or tile.stages
    dtype, bias = problem.dtype, problem.bias
    mended, scaled = any(problem.window.replicate[-2:]), problem.window.phases > 1
    amplified = bool(problem.gain) and problem.rms_norm is None
    in_depth, *in_plane = (mode == "reflect" for mode in problem.window.as_volume().modes)
    config = f"""#pragma once
{type_names({"Element": dtype} | per_channel_types(problem))}
constexpr auto ACTIVATION = Nonlinearity::{problem.activation.name};
constexpr bool HAS_BIAS = {int(bias is not None)}, MARCHING = {int(tile.marching)};
constexpr bool RAGGED = {int(is_ragged(problem))}, MENDED = {int(mended)};
constexpr bool NORMALIZED = {int(problem.rms_norm is not None)}, SCALED = {int(scaled)};
constexpr bool REFLECTS_DEPTH = {int(in_depth)}, REFLECTS_PLANE = {int(any(in_plane))};
constexpr bool JOINS_CHANNELS = {int(problem.joins_channels)};
constexpr bool AMPLIFIED = {int(amplified)}, SHUFFLED = {int(bool(problem.shuffle))};
constexpr bool HAS_SHIFT = {int(bool(problem.shift))}, TALLIED = {int(bool(problem.measure))};
constexpr float TALLY_SCALE = {tally_scale(dtype)};
constexpr int OUT_CHANNELS = {tile.out_channels}, PIXEL_BYTES = {tile.pixel_bytes};
constexpr int PATCHES = {tile.patches}, SIDE = {tile.side}, STAGE_TAPS = {tile.stage_taps};
constexpr int HALO_STAGES = {halo_stages}, WEIGHT_STAGES = {weight_stages};
"""
    headers = (("config.cuh", config), ("wgmma.cuh", wgmma_header(tile.columns, dtype)))
    return Source(Path(__file__).with_name(f"{kernel}.cu"), headers)


def per_channel_types(problem: Problem) -> dict[str, torch.dtype]:
    operands = {"Bias": problem.bias, "Gain": problem.gain, "Shift": problem.shift}
    return {name: (operand or problem).dtype for name, operand in operands.items()}


def type_names(types: dict[str, torch.dtype]) -> str:
    """numbers.cuh names its types as PyTorch does."""
    return "\n".join(
        f"using {name} = {str(dtype).removeprefix('torch.')};" for name, dtype in types.items()
    )


def is_ragged(problem: Problem) -> bool:
    """Its output pixels are no whole groups of eight channels, so they are stored one by one."""
    return problem.weight.shape[0] % 8 > 0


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
