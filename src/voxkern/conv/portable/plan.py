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

    def __str__(self) -> str:
        return f"{self.pixels}x{self.channels}x{self.terms}"

    def fits(self, dtype: torch.dtype, device: Device) -> bool:
        staged = self.stages * (self.pixels + self.channels) * self.terms * dtype.itemsize
        return staged <= device.shared_bytes


def choose_tile(problem: Problem, device: Device) -> Tile:
    """The most efficient tile that fits in shared memory and leaves few processors idle."""
    for tile in tiles(problem):
        if tile.fits(problem.dtype, device) and _programs(tile, problem) >= 0.9 * device.processors:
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
    if not has_vectors(problem):  # one address an element, and no asynchronous copies
        yield Tile(128, min(channels, 64), 32, warps=4, stages=1)
        return
    whole_lines = group_in_channels * problem.dtype.itemsize % 128 == 0
    terms = (128 if whole_lines else 64) // problem.dtype.itemsize
    wide_offsets = max(problem.input.span, problem.output().span) >= 2**31
    if channels == 128 and (wide_offsets or problem.earlier or problem.window.phases > 1):
        yield Tile(128, 128, terms, warps=8, stages=3)  # the addresses need the registers
        yield Tile(64, 64, terms, warps=4, stages=3)
        return
    if whole_lines and group_out_channels % 256 == 0:
        yield Tile(128, 256, terms, warps=8, stages=4)
    if channels == 128 or not whole_lines:
        yield Tile(256, channels, terms, warps=8, stages=4)
    yield Tile(128, channels, terms, warps=4, stages=3)
    yield Tile(64, min(channels, 64), terms, warps=4, stages=3)


def has_vectors(problem: Problem) -> bool:
    """Whether a group's input channels are whole vectors."""
    return problem.weight.shape[1] * problem.dtype.itemsize % VECTOR_BYTES == 0


def _phase_pixels(problem: Problem) -> int:
    images, _, *size = problem.output().shape
    return images * math.prod(map(ceil_div, size, problem.window.upsample))


def _programs(tile: Tile, problem: Problem) -> int:
    window = problem.window
    channel_tiles = ceil_div(problem.weight.shape[0] // window.groups, tile.channels)
    pixel_tiles = ceil_div(_phase_pixels(problem), tile.pixels)
    return pixel_tiles * window.phases * window.groups * channel_tiles


def strides_of(input: Layout, vectors: bool) -> tuple[object, ...]:
    if not vectors:
        return input.strides
    image, _, *spatial = (Multiple(step, input.vector) for step in input.strides)
    return image, tl.constexpr(1), *spatial


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> Pipeline:
    """Plan with the rule's tile, or with the one given."""
    tile = tile or choose_tile(problem, device)
    operands, output, vectors = Operands("triton", problem), problem.output(), has_vectors(problem)
    # Every element is read once per tap, so one copy into vectors pays for itself.
    operands.copy_inputs_unless(lambda input: not vectors or input.has_channel_vectors())
    problem, weight = operands.problem, operands.weight.layout
    input, earlier, window = problem.input, problem.earlier, problem.window
    out_channels, group_in_channels = problem.weight.shape[:2]

    group_out_channels, in_size = out_channels // window.groups, problem.joined_shape[2:]
    padded_size = [n + abs(a) + abs(b) for n, (a, b) in zip(in_size, window.padding, strict=True)]
    padded = [
        source._replace(shape=(*problem.joined_shape[:2], *padded_size))
        for source in (input, earlier or input)
    ]
    joined_multiple = input.vector if problem.joins_channels else 1
    arguments = {
        "pixels": _phase_pixels(problem),
        "groups": window.groups,
        "group_out_channels": Multiple(group_out_channels, math.gcd(group_out_channels, 8)),
        "out_size": output.as_volume().shape[2:],
        "in_size": in_size,
        "stride": window.stride,
        "before": window.before,
        "dilation": window.dilation,
        "input_strides": strides_of(input, vectors),
        "earlier_strides": earlier and strides_of(earlier, vectors),
        "earlier_size": earlier and Multiple(problem.earlier_size, joined_multiple),
        "slope": problem.activation.slope,
    } | constants(
        FILTER=tuple(weight.shape[2:]),
        GROUP_IN_CHANNELS=group_in_channels,
        PADDED=tuple(any(sides) for sides in window.padding),
        REPLICATE=window.replicate,
        REFLECT=window.reflect or (False,) * 3,
        JOINS_CHANNELS=problem.joins_channels,
        UPSAMPLE=window.upsample,
        SHUFFLE=problem.shuffle or None,
        ACTIVATION=problem.activation.name,
        TF32=problem.tf32,
        TILE_PIXELS=tile.pixels,
        TILE_CHANNELS=tile.channels,
        TILE_TERMS=tile.terms,
        INDEX=index_type(
            *(source.span for source in padded),
            *padded_size,
            weight.span + tile.terms,
            output.span + tile.pixels + tile.channels,
        ),
    )
    bias = problem.bias and Layout((out_channels,), (1,), problem.bias.dtype, aligned=False)
    gain, shift = (each and each._replace(aligned=False) for each in (problem.gain, problem.shift))
    scales = operands.scales and operands.scales.layout
    tensors = (output, input, weight, bias, earlier, problem.residual, gain, shift, scales)
    programs = _programs(tile, problem)
    launch = TritonLaunch(implicit_gemm, programs, tensors, arguments, tile.warps, tile.stages)
    return operands.finish(f"implicit_gemm {tile}", launch, operands.scales)
