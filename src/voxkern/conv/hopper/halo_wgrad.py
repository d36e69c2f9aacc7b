"""Which weight gradients halo_wgrad.cu takes, with which tile, and its launch."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int
from pathlib import Path
from typing import NamedTuple

import torch

from voxkern.conv.hopper.launch import WeightArguments, fields, volume_map
from voxkern.conv.hopper.tile import BARRIER_BYTES
from voxkern.conv.operands import MOST_GAP_BYTES_BESIDE_PIECES, gap_bytes, in_channel_vectors
from voxkern.conv.pieces import InPieces, add_piece_sums, piece_counts
from voxkern.conv.problem import WeightProblem
from voxkern.runtime.device import Device
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.hopper.launch import CudaLaunch
from voxkern.runtime.hopper.limits import MOST_SHARED_BYTES
from voxkern.runtime.hopper.nvrtc import Source
from voxkern.runtime.hopper.wgmma import wgmma_header
from voxkern.runtime.layout import ceil_div
from voxkern.runtime.pipeline import Pipeline

_CHUNK_COLUMNS = 8


class Tile(NamedTuple):
    """A block's part of the weight, and the chunk of pixels that one stage holds."""

    in_channels: int
    out_channels: int
    depths: int  # taps
    chunk_planes: int
    chunk_rows: int
    stride: int = 1

    def __str__(self) -> str:
        chunk = f"{self.chunk_planes}x{self.chunk_rows}x{_CHUNK_COLUMNS}"
        name = f"{self.in_channels}x{self.out_channels}x{9 * self.depths} over {chunk}"
        return name + " strided" * (self.stride > 1)

    @property
    def consumers(self) -> int:
        return ceil_div(3 * self.depths, min(64 // self.in_channels, 3))

    @property
    def wgmma_columns(self) -> list[int]:
        return [taps * self.out_channels for taps in ((3,) if self.stride == 1 else (2, 1))]

    @property
    def input_box(self) -> tuple[int, ...]:
        """At stride 2 it is loaded in two halves, of every other column."""
        planes = (self.chunk_planes - 1) * self.stride + self.depths
        rows = (self.chunk_rows - 1) * self.stride + 3
        return self.in_channels, _CHUNK_COLUMNS * self.stride, rows, planes

    @property
    def gradient_box(self) -> tuple[int, ...]:
        return self.out_channels, _CHUNK_COLUMNS + 2, self.chunk_rows, self.chunk_planes

    @property
    def stage_bytes(self) -> int:
        return 2 * (math.prod(self.input_box) + math.prod(self.gradient_box))

    @property
    def stages(self) -> int:
        return MOST_SHARED_BYTES // (self.stage_bytes + BARRIER_BYTES)


TILES = (
    Tile(16, 16, 1, 1, 16),
    Tile(16, 16, 3, 4, 8),
    Tile(16, 32, 1, 1, 16),
    Tile(16, 32, 3, 4, 8),
    Tile(32, 32, 1, 1, 16),
    Tile(32, 32, 3, 4, 8),
    Tile(64, 32, 1, 1, 8),
    Tile(64, 32, 1, 1, 16),
    Tile(16, 32, 1, 1, 16, stride=2),
    Tile(16, 32, 3, 2, 8, stride=2),
    Tile(32, 32, 1, 1, 16, stride=2),
    Tile(32, 32, 3, 2, 4, stride=2),
)


class _Work(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "in_tiles out_tiles depth_tiles chunks_across chunks_down chunks_deep"),
        *fields(c_int, "chunks pieces out_depth in_channels out_channels filter_depth"),
        *fields(c_int, "pad_depth pad_height pad_width"),
        ("group_outputs", Divisor),
        *fields(c_int, "depth_stride last_tap_lead"),
    )


def takes(problem: WeightProblem) -> bool:
    _, in_channels, *size = problem.result.as_volume().shape
    gaps = sum(gap_bytes(operand.shape, operand.dtype) for operand in problem[:2])
    return (
        size in ([1, 3, 3], [3, 3, 3])
        and gaps <= MOST_GAP_BYTES_BESIDE_PIECES
        and (problem.window.groups == 1 or in_channels % 8 == 0)
        and bool(tiles(problem))
        and min(_read_size(problem.as_volume())) > 0
        and max(problem.window.dilation) == 1
    )


def schedules(
    problem: WeightProblem, device: Device, offered: Sequence[Tile] = ()
) -> list[InPieces[Tile]]:
    """The fastest first. The pieces are of the chunks."""
    volume = problem.as_volume()
    return sorted(
        InPieces(_cycles(volume, tile, pieces, device), tile, pieces)
        for tile in offered or tiles(problem)
        for pieces in _piece_counts(volume, tile, device)
    )


def tiles(problem: WeightProblem) -> list[Tile]:
    volume = problem.as_volume()
    (out_channels, _, depth, *_), groups = volume.result.shape, volume.window.groups
    depth_stride, *strides = volume.window.stride
    return [
        tile
        for tile in TILES
        if tile.depths <= depth
        and strides == [tile.stride] * 2
        and (depth_stride == tile.stride or (tile.chunk_planes == 1 and depth_stride == 1))
        and (groups == 1 or out_channels // groups % tile.out_channels == 0)
    ]


def plan(problem: WeightProblem, schedule: InPieces[Tile]) -> Pipeline:
    _, tile, pieces = schedule
    volume = problem.as_volume()
    pipeline = Pipeline("hopper", volume.input, volume.gradient)
    pipeline.kernel = f"halo_wgrad {tile} in {pieces} pieces"
    input, gradient = (in_channel_vectors(pipeline, operand) for operand in pipeline.inputs)
    out_channels, in_channels, filter_depth = volume.result.shape[:3]
    weight_tiles, chunks = _weight_tiles(volume, tile), _chunks(volume, tile)
    work = _Work(
        *map(Divisor.of, (*weight_tiles, *chunks[:3])),
        *(math.prod(chunks), pieces, volume.gradient.shape[2]),
        *(in_channels, out_channels, filter_depth, *volume.window.before),
        Divisor.of(out_channels // volume.window.groups),
        *(volume.window.stride[0], ceil_div(volume.window.before[2] - 2, tile.stride)),
    )
    read = input.layout._replace(shape=(*input.layout.shape[:2], *_read_size(volume)))
    maps = (
        volume_map(read, tile.input_box, column_step=tile.stride),
        volume_map(gradient.layout, tile.gradient_box),
    )
    launch = CudaLaunch(
        source(tile, volume.gradient.dtype),
        blocks=math.prod(weight_tiles) * pieces,
        threads=128 * tile.consumers + 32,
        shared_bytes=tile.stages * (tile.stage_bytes + BARRIER_BYTES),
        arguments=WeightArguments(*maps, work),
    )
    add_piece_sums(pipeline, pipeline.output(problem.result), pieces, launch, input, gradient)
    return pipeline


def source(tile: Tile, dtype: torch.dtype) -> Source:
    config = f"""#pragma once
constexpr int IN_CHANNELS = {tile.in_channels}, OUT_CHANNELS = {tile.out_channels};
constexpr int DEPTHS = {tile.depths}, STRIDE = {tile.stride}, STAGES = {tile.stages};
constexpr int CHUNK_PLANES = {tile.chunk_planes}, CHUNK_ROWS = {tile.chunk_rows};
"""
    wgmma = "".join(wgmma_header(n, dtype, transposed=True) for n in tile.wgmma_columns)
    headers = ("config.cuh", config), ("wgmma.cuh", wgmma)
    return Source(Path(__file__).with_name("halo_wgrad.cu"), headers)


def _weight_tiles(volume: WeightProblem, tile: Tile) -> tuple[int, ...]:
    out_channels, in_channels, depth = volume.result.shape[:3]
    return tuple(map(ceil_div, (in_channels, out_channels, depth), tile[:3]))


def _read_size(volume: WeightProblem) -> list[int]:
    """A stride may leave the input's last pixels unread, and a NaN there must meet no zero."""
    window, sizes = volume.window, (layout.shape[2:] for layout in volume[:3])
    return [
        min(size, (outputs - 1) * stride + taps - before)
        for size, outputs, taps, stride, before in zip(
            *sizes, window.stride, window.before, strict=True
        )
    ]


def _chunks(volume: WeightProblem, tile: Tile) -> tuple[int, ...]:
    """Across, down, deep, and in images."""
    images, _, depth, height, _ = volume.gradient.shape
    across = ceil_div(_read_size(volume)[2], _CHUNK_COLUMNS * tile.stride)
    return across, ceil_div(height, tile.chunk_rows), ceil_div(depth, tile.chunk_planes), images


def _piece_counts(volume: WeightProblem, tile: Tile, device: Device) -> set[int]:
    blocks, chunks = math.prod(_weight_tiles(volume, tile)), math.prod(_chunks(volume, tile))
    return piece_counts(volume.result, blocks, chunks, device)


def _cycles(volume: WeightProblem, tile: Tile, pieces: int, device: Device) -> float:
    """A chunk takes as long as its slowest unit, as in schedule.py."""
    chunks = _chunks(volume, tile)
    wgmmas = tile.consumers * tile.chunk_rows / 2 * volume.gradient.shape[2] / chunks[2]
    loaded_rows = math.prod(tile.input_box[1:]) + math.prod(tile.gradient_box[1:])
    wgmma = sum(max(columns / 2, 16 + columns / 4) for columns in tile.wgmma_columns)
    multiplying = wgmmas * wgmma + 0.17 * loaded_rows
    chunk = max(multiplying, 1.7 * loaded_rows, tile.stage_bytes / 28)
    storing = 3000 + 9 * math.prod(tile[:3]) / 8
    waves = ceil_div(math.prod(_weight_tiles(volume, tile)) * pieces, device.processors)
    adding = pieces * volume.result.numel / 400
    return waves * (ceil_div(math.prod(chunks), pieces) * chunk + storing) + adding
