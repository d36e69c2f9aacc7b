"""Which weight gradients im2col_wgrad.cu takes, with which tile, and its launch."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from pathlib import Path
from typing import NamedTuple

import torch

from voxkern.conv.hopper.gather import CLUSTER, Gather, GatherArgument
from voxkern.conv.hopper.launch import THREADS, WeightArguments, fields
from voxkern.conv.hopper.tile import BARRIER_BYTES, CONSUMERS
from voxkern.conv.operands import channels_last_copy, in_channel_vectors
from voxkern.conv.pieces import InPieces, add_piece_sums, piece_counts
from voxkern.conv.problem import WeightProblem, is_ready
from voxkern.runtime.device import Device
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.hopper.limits import MOST_SHARED_BYTES
from voxkern.runtime.hopper.nvrtc import Source
from voxkern.runtime.hopper.tensor_map import TensorMap
from voxkern.runtime.hopper.wgmma import wgmma_header
from voxkern.runtime.layout import ceil_div
from voxkern.runtime.pipeline import Pipeline

_SLICE = 64  # channels of one tap
_RUN = 64  # pixels


class Tile(NamedTuple):
    """A block's part of the weight."""

    slices: int
    out_channels: int

    def __str__(self) -> str:
        return f"{self.slices * _SLICE}x{self.out_channels}"

    @property
    def stage_bytes(self) -> int:
        return 2 * _RUN * (self.slices * _SLICE + self.out_channels) + BARRIER_BYTES

    @property
    def stages(self) -> int:
        return MOST_SHARED_BYTES // self.stage_bytes


TILES = (Tile(2, 128), Tile(2, 192), Tile(2, 256), Tile(4, 128), Tile(4, 192))


class _Work(ctypes.Structure):
    _fields_ = (
        ("gather", GatherArgument),
        *fields(Divisor, "slice_tiles out_tiles tap_slices"),
        *fields(c_int, "runs pieces in_channels out_channels taps"),
    )


def takes(problem: WeightProblem) -> bool:
    return _gather(problem).obstacle() is None


def pays(problem: WeightProblem) -> bool:
    """TMA takes longer over the zeros past the last channel than over data. 1x1 is cuBLAS's."""
    out_channels, in_channels, *size = problem.result.shape
    fills_its_tiles = out_channels > _SLICE and in_channels > _SLICE // 2
    return fills_its_tiles and max(*size, *problem.window.stride) > 1


def schedules(
    problem: WeightProblem, device: Device, tiles: Sequence[Tile] = TILES
) -> list[InPieces[Tile]]:
    """The fastest first. The pieces are of the runs."""
    runs = _runs(problem)
    return sorted(
        InPieces(_cycles(problem, tile, pieces, device), tile, pieces)
        for tile in tiles
        for pieces in piece_counts(problem.result, _blocks(problem, tile), runs, device)
    )


def plan(problem: WeightProblem, schedule: InPieces[Tile]) -> Pipeline:
    _, tile, pieces = schedule
    volume, gather, dtype = problem.as_volume(), _gather(problem), problem.gradient.dtype
    pipeline = Pipeline("hopper", volume.input, volume.gradient)
    pipeline.kernel = f"im2col_wgrad {tile} in {pieces} pieces"
    input, gradient = pipeline.inputs
    input = in_channel_vectors(pipeline, input)
    if not (gradient.layout.aligned and is_ready(gradient.layout, dtype)):
        gradient = channels_last_copy(pipeline, gradient, dtype)

    out_channels, in_channels, *size = volume.result.shape
    work = _Work(
        gather.argument(),
        *map(Divisor.of, (*_weight_tiles(problem, tile), ceil_div(in_channels, _SLICE))),
        *(_runs(problem), pieces, in_channels, out_channels, math.prod(size)),
    )
    gradient_map = TensorMap(
        dtype,
        sizes=(out_channels, gather.pixels, 1),
        strides=(out_channels, 0),
        box=(_SLICE, _RUN // CLUSTER, 1),
    )
    launch = CudaLaunch(
        source(tile, dtype),
        blocks=_blocks(problem, tile) * pieces,
        threads=THREADS,
        shared_bytes=tile.stages * tile.stage_bytes,
        arguments=WeightArguments(gather.input_map(input.layout, _SLICE, _RUN), gradient_map, work),
    )
    add_piece_sums(pipeline, pipeline.output(problem.result), pieces, launch, input, gradient)
    return pipeline


def source(tile: Tile, dtype: torch.dtype) -> Source:
    config = f"""#pragma once
constexpr int OWN_SLICES = {tile.slices // CONSUMERS}, OUT_CHANNELS = {tile.out_channels};
constexpr int STAGES = {tile.stages};
"""
    wgmma = wgmma_header(tile.out_channels, dtype, transposed=True)
    headers = ("config.cuh", config), ("wgmma.cuh", wgmma)
    return Source(Path(__file__).with_name("im2col_wgrad.cu"), headers)


def reading_cycles(problem: WeightProblem) -> float:
    """From DRAM. A stride may skip pixels of the input."""
    terms = problem.result.numel // problem.result.shape[0]
    gathered = problem.gradient.numel // problem.result.shape[0] * terms
    return (problem.gradient.numel + min(problem.input.numel, gathered)) / 800


def _gather(problem: WeightProblem) -> Gather:
    volume = problem.as_volume()
    return Gather(volume.window, volume.result.shape, volume.gradient.shape)


def _runs(problem: WeightProblem) -> int:
    return ceil_div(problem.gradient.numel // problem.result.shape[0], _RUN)


def _weight_tiles(problem: WeightProblem, tile: Tile) -> tuple[int, int]:
    """Of the slices, in whole clusters, and of the output channels."""
    out_channels, in_channels, *size = problem.result.shape
    slices = math.prod(size) * ceil_div(in_channels, _SLICE)
    clusters = ceil_div(slices, CLUSTER * tile.slices)
    return CLUSTER * clusters, ceil_div(out_channels, tile.out_channels)


def _blocks(problem: WeightProblem, tile: Tile) -> int:
    """For each piece."""
    return math.prod(_weight_tiles(problem, tile))


def _cycles(problem: WeightProblem, tile: Tile, pieces: int, device: Device) -> float:
    """A run takes as long as its slowest unit. The constants are fitted to an H100's times."""
    waves = ceil_div(_blocks(problem, tile) * pieces, device.processors)
    wgmmas = tile.slices * _RUN // 16
    run = max(wgmmas * tile.out_channels / 2, 2.8 * (tile.slices * _SLICE + tile.out_channels))
    multiplying = max(waves * ceil_div(_runs(problem), pieces) * run, reading_cycles(problem))
    storing = waves * tile.slices * _SLICE * tile.out_channels / 5
    return multiplying + storing + pieces * problem.result.numel / 380
