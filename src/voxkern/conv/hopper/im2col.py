"""Which convolutions im2col_conv.cu takes, with which tile, and its launch."""

import ctypes
import math
from ctypes import c_int
from dataclasses import dataclass
from typing import Any

import torch

from voxkern.conv.hopper.launch import Epilogue, fields, source, volume_map
from voxkern.conv.hopper.tile import BARRIER_BYTES, CONSUMERS, PATCH, SHARED_BYTES, Tile
from voxkern.conv.operands import Operands
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda_launch import CudaLaunch
from voxkern.runtime.device import Device
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.nvrtc import Source
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.tensor_map import Gather, TensorMap

TILES = tuple(
    Tile(*sizes, side=1)
    for sizes in (
        (32, 2, 64),
        (64, 1, 128),
        (64, 2, 64),
        (64, 2, 128),
        (96, 2, 64),
        (96, 2, 128),
        (128, 1, 128),
        (128, 2, 64),
        (128, 2, 128),
        (160, 1, 128),
        (192, 1, 128),
        (192, 2, 128),
        (256, 1, 128),
    )
)

_CLUSTER = 2
_CORNERS = range(-16, 16)  # as many bits as a tensor map has for them
_MOST_STRIDE = 8


class _Runs(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "channel_tiles width height depth"),
        *fields(c_int, "items pixels in_channels steps"),
        *fields(c_int * 4, "deep down across"),
    )


@dataclass(frozen=True)
class _Arguments:
    input_map: TensorMap
    weight_map: TensorMap
    epilogue: tuple[float, ...]  # its fields after the addresses
    runs: _Runs

    def __call__(
        self,
        output: int,
        input: int,
        weight: int,
        bias: int | None,
        earlier: None,
        residual: int | None,
    ) -> tuple[Any, ...]:
        epilogue = Epilogue(output, residual, bias, None, *self.epilogue)
        return self.input_map.at(input), self.weight_map.at(weight), epilogue, self.runs


def obstacle(problem: Problem) -> str | None:
    """Why the kernel cannot take this problem, which is not transposed."""
    window, (out_channels, in_channels, *_) = problem.window, problem.weight.shape
    if problem.dtype == torch.float32 and not problem.tf32:
        return "Hopper takes float32 only where torch.backends.cudnn allows TF32"
    if window.groups > 1 or max(window.spread) > 1:
        return "Hopper takes this filter only in one group, and with no transposed stride"
    if problem.needs_halos:
        return "Hopper fuses earlier frames, replicate padding and upsampling only at stride 1"
    if in_channels % 8 or out_channels % 8:
        return "Hopper takes this filter only with channels in multiples of 8"
    gather = _gather(problem.as_volume())
    corners = all(corner in _CORNERS for corner in gather.lower + gather.upper)
    if not corners or max(window.stride) > _MOST_STRIDE or _pixels(problem) >= 2**31 - 1024:
        return "this layer's padding, dilation, stride or size is too large for Hopper"
    return None


def fastest(problem: Problem, device: Device) -> tuple[float, Tile]:
    """Its cycles by the model, and the tile."""
    return min((cycles(problem, tile, device), tile) for tile in TILES)


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> Pipeline:
    """Plan with the tile that the cycle model rates fastest, or with the one given."""
    tile, operands = tile or fastest(problem, device)[1], Operands("hopper", problem)
    operands.copy_inputs_unless(Layout.has_channel_vectors)
    volume, items = operands.problem, _items(problem, tile)
    (out_channels, in_channels, *taps), window = volume.weight.shape, volume.window
    out_size, block = volume.output().shape[2:], tile.pixel_bytes // problem.dtype.itemsize

    runs = _Runs(
        *map(Divisor.of, (ceil_div(out_channels, tile.out_channels), *out_size[::-1])),
        *(items, _pixels(problem), in_channels, _steps(problem, tile)),
        *zip(taps, window.stride, window.dilation, window.before, strict=True),
    )
    weight_map = TensorMap(
        problem.dtype,
        sizes=(in_channels, out_channels, math.prod(taps)),
        strides=(math.prod(taps) * in_channels, in_channels),
        box=(block, tile.out_channels // _CLUSTER, 1),
    )
    input_map = volume_map(volume.input, (block, _tile_pixels(tile)), gather=_gather(volume))
    epilogue = out_channels, *out_size, problem.activation.slope, 0.0, False
    launch = CudaLaunch(
        tile_source(tile, problem),
        blocks=_CLUSTER * min(items, device.processors // _CLUSTER),
        threads=(CONSUMERS + 1) * 128,
        shared_bytes=_stages(tile) * _stage_bytes(tile),
        arguments=_Arguments(input_map, weight_map, epilogue, runs),
    )
    name = f"im2col_conv {_tile_pixels(tile)}x{tile.out_channels}x{tile.pixel_bytes}B"
    return operands.finish(name, launch)


def tile_source(tile: Tile, problem: Problem) -> Source:
    return source(tile, problem, "im2col_conv", (_stages(tile),) * 2)


def cycles(problem: Problem, tile: Tile, device: Device) -> float:
    """A step takes as long as its slowest unit, as in schedule.py."""
    wgmmas = CONSUMERS * tile.patches * tile.pixel_bytes // 32
    loaded_rows = _tile_pixels(tile) + tile.out_channels / _CLUSTER
    multiplying = wgmmas * max(tile.columns / 2, 16 + tile.columns / 4) + 0.17 * loaded_rows
    step = max(multiplying, 1.7 * loaded_rows, loaded_rows * tile.pixel_bytes / 40)
    storing = 17 * tile.patches * tile.out_channels + 300
    waves = ceil_div(_items(problem, tile), device.processors // _CLUSTER)
    return waves * (_steps(problem, tile) * step + storing)


def _gather(volume: Problem) -> Gather:
    window, taps = volume.window, volume.weight.shape[2:]
    axes = zip(window.after, taps, window.dilation, strict=True)
    upper = [after - (count - 1) * dilation for after, count, dilation in axes]
    return Gather(
        tuple(-pad for pad in window.before[::-1]), tuple(upper[::-1]), window.stride[::-1]
    )


def _pixels(problem: Problem) -> int:
    return problem.output().numel // problem.weight.shape[0]


def _tile_pixels(tile: Tile) -> int:
    return CONSUMERS * tile.patches * PATCH**2


def _items(problem: Problem, tile: Tile) -> int:
    pairs = ceil_div(_pixels(problem), _CLUSTER * _tile_pixels(tile))
    return pairs * ceil_div(problem.weight.shape[0], tile.out_channels)


def _steps(problem: Problem, tile: Tile) -> int:
    _, in_channels, *taps = problem.weight.shape
    return math.prod(taps) * ceil_div(in_channels * problem.dtype.itemsize, tile.pixel_bytes)


def _stage_bytes(tile: Tile) -> int:
    return _tile_pixels(tile) * tile.pixel_bytes + tile.tap_bytes + BARRIER_BYTES


def _stages(tile: Tile) -> int:
    return SHARED_BYTES // _stage_bytes(tile)
