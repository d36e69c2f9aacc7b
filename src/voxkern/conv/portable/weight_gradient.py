"""Tile, pieces and operand layouts for the weight gradient's matrix product."""

import math
import operator

import torch

from voxkern.conv.operands import channels_last_copy
from voxkern.conv.pieces import add_piece_sums, most_pieces
from voxkern.conv.portable.plan import Tile, strides_of
from voxkern.conv.portable.weight_gemm import weight_gemm
from voxkern.conv.problem import WeightProblem
from voxkern.reduce.plan import add_reduction
from voxkern.reduce.problem import Problem as Reduction
from voxkern.runtime.axes import axes_of, divisor, walk
from voxkern.runtime.device import Device
from voxkern.runtime.layout import VECTOR_BYTES, Layout, ceil_div, next_power_of_two
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type

_LEAST_STEPS = 4  # of a piece: a shorter one costs more to store than to compute


def choose_tile(problem: WeightProblem, device: Device) -> Tile:
    """Its `pixels` are summed in one step, and its `terms` are rows of the result."""
    dtype, (_, out_channels) = problem.gradient.dtype, _group_channels(problem)
    terms = max(next_power_of_two(math.prod(problem.result.shape[1:])), 16)
    channels = max(next_power_of_two(out_channels), 16)
    if dtype == torch.float32 and not problem.tf32:  # no tensor cores, and two sums
        return Tile(16, min(channels, 32), min(terms, 64), warps=4, stages=2)
    if not _vectors(problem)[0]:  # one address an element, and no asynchronous copies
        return Tile(128, min(channels, 64), min(terms, 32), warps=4, stages=1)
    tile = Tile(128 // dtype.itemsize, min(channels, 128), min(terms, 128), warps=4, stages=3)
    if tile.terms * tile.channels <= 512:  # a head: one warp holds the result, and needs no barrier
        return tile._replace(pixels=32, warps=1, stages=1)
    if tile.channels == 128:
        tile = tile._replace(warps=8)
    staged = tile.stages * (tile.terms + tile.channels) * tile.pixels * dtype.itemsize
    return tile if 2 * staged <= device.shared_bytes else tile._replace(pixels=tile.pixels // 2)


def can_total(problem: WeightProblem, of_input: bool) -> bool:
    """Whether the kernel should also sum the gradient, or the input: where it reads each element
    once, waits for memory, and has registers to spare.
    """
    window, size = problem.window, problem.result.shape[2:]
    if window.groups > 1 or problem.gradient.dtype.itemsize > 2 or not all(_vectors(problem)):
        return False
    if not of_input:
        return math.prod(problem.result.shape[1:]) <= 128 and problem.result.numel <= 128 * 64
    covered = tuple(map(operator.mul, problem.gradient.shape[2:], size))
    tiles = (window.stride, covered) == (size, problem.input.shape[2:])
    return tiles and not any(window.before) and max(window.dilation) == 1


def plan(
    problem: WeightProblem,
    device: Device,
    tile: Tile | None = None,
    total: Layout | None = None,
    of_input: bool = False,
) -> Pipeline:
    """Plan with the rule's tile, or with the one given. `total` is a second output, as `can_total`
    has it: one sum for each channel.
    """
    volume, vectors = problem.as_volume(), _vectors(problem)
    tile, window = tile or choose_tile(problem, device), volume.window
    pipeline = Pipeline("triton", volume.input, volume.gradient)
    operands = [
        channels_last_copy(pipeline, operand, operand.layout.dtype)
        if in_vectors and not operand.layout.has_channel_vectors()
        else operand
        for operand, in_vectors in zip(pipeline.inputs, vectors, strict=True)
    ]
    input, gradient = (operand.layout for operand in operands)

    images, _, *out_size = gradient.shape
    pixels, channels = images * math.prod(out_size), _group_channels(problem)
    terms = math.prod(problem.result.shape[1:])
    products = window.groups * ceil_div(terms, tile.terms) * ceil_div(channels[1], tile.channels)
    resident = 24 if tile.warps == 1 else 2 if tile.channels >= 64 else 4  # on one processor
    longest = pixels // (_LEAST_STEPS * tile.pixels)
    count = max(
        min(resident * device.processors // products, longest, most_pieces(problem.result)), 1
    )

    padded_size = [
        n + abs(a) + abs(b) for n, (a, b) in zip(input.shape[2:], window.padding, strict=True)
    ]
    pieces = Layout((count * problem.result.numel,), (1,), torch.float32)
    totals = None
    if total:
        shape = count * (terms // channels[0] if of_input else 1), total.numel
        totals = pipeline.scratch(Layout.dense(shape, torch.float32, channels_last=False))
    arguments = {
        "pixels": pixels,
        "count": count,
        "groups": window.groups,
        **dict(zip(("out_depth", "out_height", "out_width"), map(divisor, out_size), strict=True)),
        "in_size": input.shape[2:],
        "stride": window.stride,
        "before": window.before,
        "dilation": window.dilation,
        "input_strides": strides_of(input, vectors[0]),
        "gradient_step": strides_of(gradient, vectors[1])[1],
        "gradient_axes": walk(axes_of(gradient, (4, 3, 2, 0))),
    } | constants(
        FILTER=tuple(volume.result.shape[2:]),
        GROUP_CHANNELS=channels,
        VECTORS=vectors,
        GRADIENT_VECTOR=gradient.vector if vectors[1] else 1,
        PADDED=tuple(any(sides) for sides in window.padding),
        TOTALS_INPUT=of_input,
        TF32=problem.tf32,
        TILE_TERMS=tile.terms,
        TILE_CHANNELS=tile.channels,
        TILE_PIXELS=tile.pixels,
        INDEX=index_type(
            input.span,
            gradient.span,
            *padded_size,
            pixels + count * tile.pixels * tile.stages + tile.pixels,
            pieces.span + tile.terms,
        ),
    )
    tensors = pieces, totals and totals.layout, input, gradient
    launch = TritonLaunch(
        weight_gemm, products * count, tensors, arguments, tile.warps, tile.stages, outputs=2
    )
    add_piece_sums(pipeline, pipeline.output(problem.result), count, launch, totals, *operands)
    if total and totals:
        adding = Reduction("sum", totals.layout, (0,), False, total.dtype)
        add_reduction(pipeline, adding, device, [totals], [pipeline.output(total)])
    pipeline.kernel = f"weight_gemm {tile} in {count} pieces"
    return pipeline


def _group_channels(problem: WeightProblem) -> tuple[int, int]:
    out_channels, in_channels = problem.result.shape[:2]
    return in_channels, out_channels // problem.window.groups


def _vectors(problem: WeightProblem) -> tuple[bool, ...]:
    """Whether a group's channels are whole vectors, in the input and in the gradient."""
    itemsize = problem.gradient.dtype.itemsize
    return tuple(count * itemsize % VECTOR_BYTES == 0 for count in _group_channels(problem))
