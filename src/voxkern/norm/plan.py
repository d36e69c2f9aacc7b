"""The passes of a norm: statistics for each channel, their pooling into groups, and the result."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from voxkern.norm import portable
from voxkern.norm.problem import Problem
from voxkern.reduce.plan import add_reduction
from voxkern.reduce.problem import Problem as Reduction
from voxkern.runtime.axes import Axis, memory_order, tile_side, vector_width, walk
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout, ceil_div, next_power_of_two
from voxkern.runtime.pipeline import Buffer, Pipeline
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_WARPS = 4
_MEASURED_CHANNELS = 32  # by one program. Wider ones leave more pieces than a small input has.
_TILE_ELEMENTS = 4096  # four 16-bit vectors in flight for each thread


@dataclass(frozen=True)
class Tile:
    pixels: int
    channels: int
    along_channels: tuple[bool, ...]  # this and the next: how each tensor is accessed
    vectors: tuple[int, ...]
    loops: bool  # over the channels, twice: an RMS norm's pixel does not fit
    index: tl.dtype
    offset: tl.dtype


def plan(problem: Problem, device: Device) -> Pipeline:
    """Its inputs are the problem's operands. Its outputs are the result, then kept statistics."""
    pipeline, norm = Pipeline("triton", *problem[:7]), problem.norm
    input, weight, bias, mean, variance, scale, shift = pipeline.inputs
    output = pipeline.output(problem.output)
    remainder = None
    if norm.op != "rms_norm" and not mean:
        mean, variance, remainder = _add_statistics(pipeline, problem, device)

    # A tile stays within one image where each has statistics of its own.
    shape = problem.input.shape
    image_dims = [0] if mean and len(mean.layout.shape) > 1 else []
    pixel_dims = [dim for dim in range(len(shape)) if dim not in (norm.dim, *image_dims)]
    groups = memory_order(problem.output, pixel_dims), [norm.dim], image_dims
    pixels, channels, images = (math.prod(shape[dim] for dim in group) for group in groups)

    tensors = [buffer.layout for buffer in (output, input, scale, shift) if buffer]
    walks = [[_axes(tensor, shape, group) for group in groups] for tensor in tensors]
    accesses = list(map(_access, tensors, walks))
    along_channels, vectors = zip(*accesses, strict=True)
    sides = _tile_shape(norm.op, pixels, channels, along_channels[0], bool(image_dims))
    tile = Tile(
        *sides,
        along_channels,
        vectors,
        loops=norm.op == "rms_norm" and channels > sides[1],
        index=index_type(pixels + sides[0], channels + sides[1], images * channels),
        offset=index_type(*(tensor.span for tensor in tensors)),
    )
    pixel_vector = max((vector for along, vector in accesses if not along), default=1)
    arguments = {
        "space": (Multiple(pixels, pixel_vector), Multiple(channels, math.gcd(channels, 8))),
        "axes": tuple(tuple(map(walk, axes)) for axes in walks),
        "eps": norm.eps,
        "slope": norm.activation.slope,
    } | constants(TILE=tile, ACTIVATION=norm.activation.name)

    buffers = [output, input, weight, bias, scale, shift]
    kernel, programs = portable.rms_normalize, ceil_div(pixels, tile.pixels)
    if mean:
        kernel, buffers = portable.standardize, [*buffers, mean, variance, remainder]
        programs *= images * ceil_div(channels, tile.channels)
    _add(pipeline, kernel, programs, buffers, arguments, _WARPS)
    pipeline.kernel = f"{kernel.__name__} {tile.pixels}x{tile.channels}"
    return pipeline


def _add_statistics(pipeline: Pipeline, problem: Problem, device: Device) -> list[Buffer]:
    """Means and variances for each channel. Measured apart, channels are read as whole vectors."""
    input, norm = problem.input, problem.norm
    dims = norm.measured_dims(len(input.shape))
    reduction = Reduction("var_mean", input, dims, False, torch.float32)
    allocate = pipeline.output if problem.keeps_statistics else pipeline.scratch
    mean, variance = allocate(reduction.output()), allocate(reduction.output())
    remainder = pipeline.scratch(reduction.output())
    results = [variance, mean, remainder]
    add_reduction(pipeline, reduction, device, pipeline.inputs[:1], results, _MEASURED_CHANNELS)
    statistics = [mean, variance, remainder]
    members = input.shape[1] // norm.groups
    if norm.op == "group_norm" and members > 1:
        arguments = {"members": members} | constants(TILE=128)
        programs = input.shape[0] * norm.groups
        _add(pipeline, portable.pool_groups, programs, statistics, arguments, 1, outputs=3)
    return statistics


def _add(
    pipeline: Pipeline,
    kernel: Any,
    programs: int,
    buffers: list[Any],
    arguments: dict[str, Any],
    warps: int,
    outputs: int = 1,
) -> None:
    layouts = tuple(buffer and buffer.layout for buffer in buffers)
    pipeline.add(
        TritonLaunch(kernel, programs, layouts, arguments, warps, outputs=outputs), *buffers
    )


def _axes(tensor: Layout, shape: tuple[int, ...], dims: list[int]) -> list[Axis]:
    """A smaller tensor is upsampled by an inner axis of stride 0."""
    axes = []
    for dim in dims:
        size = tensor.shape[dim]
        if shape[dim] % size:
            raise RuntimeError(f"shape {tuple(tensor.shape)} does not divide {tuple(shape)}")
        axes += [Axis(shape[dim] // size, 0), Axis(size, tensor.strides[dim])]
    return axes


def _access(tensor: Layout, axes: list[list[Axis]]) -> tuple[bool, int]:
    """Whether accesses run along the channels, and their width."""
    pixels, channels, images = axes
    if any(axis.size > 1 and axis.stride == 1 for axis in channels):
        return True, vector_width(tensor, channels, pixels, images)
    return False, vector_width(tensor, pixels, channels, images)


def _tile_shape(
    op: str, pixels: int, channels: int, along_channels: bool, per_image: bool
) -> tuple[int, int]:
    if not along_channels:
        widest = 128 if op == "rms_norm" else tile_side(pixels, 1024, least=128)
        across = min(_TILE_ELEMENTS // widest, next_power_of_two(channels))
    elif op == "rms_norm":
        across = min(next_power_of_two(channels), _TILE_ELEMENTS)
    else:
        across = tile_side(channels, 128)
        if per_image:  # a small image cannot fill a tall tile
            wider = _TILE_ELEMENTS // max(next_power_of_two(pixels), 16)
            across = max(across, min(wider, next_power_of_two(channels)))
    return _TILE_ELEMENTS // across, across
