"""Tile and operand layouts for the implicit GEMM."""

import math
from typing import NamedTuple

import triton.language as tl

from voxkern.conv.kernel_plan import KernelPlan
from voxkern.conv.portable.implicit_gemm import implicit_gemm
from voxkern.conv.problem import Problem
from voxkern.permute.plan import plan_relayout
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type


class Tile(NamedTuple):
    pixels: int
    channels: int
    terms: int  # products per step
    warps: int
    stages: int


def choose_tile(problem: Problem, device: Device) -> Tile:
    return Tile(128, 64, 32, 4, 3)


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> KernelPlan:
    """Plan with the rule's tile, or with the one given."""
    output = problem.output()
    problem = problem.as_volume()
    tile = tile or choose_tile(problem, device)
    input, weight, window = problem.input, problem.weight, problem.window
    out_channels, group_in_channels, *filter_size = weight.shape
    out_size = output.as_volume().shape[2:]

    # Every element is read once per tap, so one copy into vectors pays for itself.
    vectors = group_in_channels % input.vector == 0
    input_copy = weight_copy = None
    if vectors and not input.has_channel_vectors():
        input_copy = plan_relayout(input, problem.dtype, channels_last=True)
        input = input_copy.target
    if problem.tf32 or weight.dtype != problem.dtype or not weight.is_dense(channels_last=True):
        weight_copy = plan_relayout(weight, problem.dtype, channels_last=True, round_to_tf32=problem.tf32)
        weight = weight_copy.target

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
        "out_size": out_size,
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
        CHANNELS_LAST=output.is_dense(channels_last=True),
        TF32=problem.tf32,
        TILE_PIXELS=tile.pixels,
        TILE_CHANNELS=tile.channels,
        TILE_TERMS=tile.terms,
        INDEX=index_type(
            padded.span, *padded_size, weight.span + tile.terms, output.span + tile.pixels + tile.channels
        ),
    )
    programs = ceil_div(pixels, tile.pixels) * window.groups * ceil_div(group_out_channels, tile.channels)
    tensors = (output, input, weight, problem.bias)
    launch = TritonLaunch(implicit_gemm, programs, tensors, arguments, tile.warps, tile.stages)
    name = f"implicit_gemm {tile.pixels}x{tile.channels}x{tile.terms}"
    return KernelPlan("triton", name, output, launch, input_copy, weight_copy)
