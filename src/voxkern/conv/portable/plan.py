"""Tile and operand layouts for the implicit GEMM."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton.language as tl

from voxkern.conv.operands import Operands
from voxkern.conv.portable.implicit_gemm import implicit_gemm
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.layout import VECTOR_BYTES, Layout, ceil_div, next_power_of_two
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type


class Tile(NamedTuple):
    pixels: int
    channels: int
    terms: int  # products per step
    warps: int
    stages: int

    def fits(self, dtype: torch.dtype, device: Device) -> bool:
        staged = self.stages * (self.pixels + self.channels) * self.terms * dtype.itemsize
        return staged <= device.shared_bytes


def choose_tile(problem: Problem, device: Device) -> Tile:
    """The most efficient tile that fits in shared memory and leaves few processors idle."""
    output = problem.output()
    groups, out_channels = problem.window.groups, output.shape[1]
    for tile in tiles(problem):
        programs = _programs(tile, output.numel // out_channels, out_channels // groups, groups)
        if tile.fits(problem.dtype, device) and programs >= 0.9 * device.processors:
            break
    return tile


def tiles(problem: Problem) -> Iterator[Tile]:
    """From the most efficient on a large problem, down to one that fits any GPU."""
    out_channels, group_in_channels = problem.weight.shape[:2]
    group_out_channels = out_channels // problem.window.groups
    channels = min(max(next_power_of_two(group_out_channels), 16), 128)
    if -group_out_channels % 128 >= 64 and group_out_channels > 128:
        channels = 64  # the last wide tile would be half empty

    if problem.dtype == torch.float32 and not problem.tf32:  # no tensor cores, and two sums
        yield Tile(128, min(channels, 32), 16, warps=4, stages=3)
        return
    if not _has_vectors(problem):  # one address an element, and no asynchronous copies
        yield Tile(128, min(channels, 64), 32, warps=4, stages=1)
        return
    whole_lines = group_in_channels * problem.dtype.itemsize % 128 == 0
    terms = (128 if whole_lines else 64) // problem.dtype.itemsize
    if channels == 128 and max(problem.input.span, problem.output().span) >= 2**31:
        yield Tile(128, 128, terms, warps=8, stages=3)  # 64-bit offsets need the registers
    if whole_lines and group_out_channels % 256 == 0:
        yield Tile(128, 256, terms, warps=8, stages=4)
    if channels == 128 or not whole_lines:
        yield Tile(256, channels, terms, warps=8, stages=4)
    yield Tile(128, channels, terms, warps=4, stages=3)
    yield Tile(64, min(channels, 64), terms, warps=4, stages=3)


def _has_vectors(problem: Problem) -> bool:
    """Whether a group's input channels are whole vectors."""
    return problem.weight.shape[1] * problem.dtype.itemsize % VECTOR_BYTES == 0


def _programs(tile: Tile, pixels: int, group_out_channels: int, groups: int) -> int:
    return ceil_div(pixels, tile.pixels) * ceil_div(group_out_channels, tile.channels) * groups


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> Pipeline:
    """Plan with the rule's tile, or with the one given."""
    tile = tile or choose_tile(problem, device)
    operands, output = Operands("triton", problem), problem.output()
    problem = problem.as_volume()
    input, weight, window = problem.input, operands.weight.layout, problem.window
    out_channels, group_in_channels, *filter_size = weight.shape

    # Every element is read once per tap, so one copy into vectors pays for itself.
    vectors = _has_vectors(problem)
    if input.dtype != problem.dtype or (vectors and not input.has_channel_vectors()):
        operands.copy_input()
        input = operands.input.layout

    input_strides: tuple[object, ...] = input.strides
    if vectors:
        image, _, *spatial = (Multiple(step, input.vector) for step in input.strides)
        input_strides = (image, tl.constexpr(1), *spatial)
    pixels = output.numel // out_channels
    group_out_channels = out_channels // window.groups
    padded_size = [n + sum(sides) for n, sides in zip(input.shape[2:], window.padding, strict=True)]
    padded = input._replace(shape=(*input.shape[:2], *padded_size))
    arguments = {
        "pixels": pixels,
        "groups": window.groups,
        "group_out_channels": Multiple(group_out_channels, math.gcd(group_out_channels, 8)),
        "out_size": output.as_volume().shape[2:],
        "in_size": input.shape[2:],
        "stride": window.stride,
        "before": window.before,
        "dilation": window.dilation,
        "input_strides": input_strides,
    } | constants(
        FILTER=tuple(filter_size),
        GROUP_IN_CHANNELS=group_in_channels,
        PADDED=tuple(any(sides) for sides in window.padding),
        REPLICATE=window.replicate,
        TF32=problem.tf32,
        TILE_PIXELS=tile.pixels,
        TILE_CHANNELS=tile.channels,
        TILE_TERMS=tile.terms,
        INDEX=index_type(
            padded.span,
            *padded_size,
            weight.span + tile.terms,
            output.span + tile.pixels + tile.channels,
        ),
    )
    programs = _programs(tile, pixels, group_out_channels, window.groups)
    bias = problem.bias and Layout((out_channels,), (1,), problem.bias.dtype, aligned=False)
    tensors = (output, input, weight, bias)
    launch = TritonLaunch(implicit_gemm, programs, tensors, arguments, tile.warps, tile.stages)
    return operands.finish(f"implicit_gemm {tile.pixels}x{tile.channels}x{tile.terms}", launch)
