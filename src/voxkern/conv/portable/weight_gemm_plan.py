"""weight_gemm.py as a candidate, which supports every problem: its cost, tile and split-K."""

import math
import operator

import torch

from voxkern.conv.cost import Cost, Gemm, gemm_regime
from voxkern.conv.operands import channels_last_copy
from voxkern.conv.portable.implicit_gemm_plan import GemmTile, padded_size
from voxkern.conv.portable.weight_gemm import weight_gemm
from voxkern.conv.problem import WgradProblem
from voxkern.conv.split_k import finish_wgrad, max_splits, splits_layout
from voxkern.reduce.plan import add_reduction
from voxkern.reduce.problem import Problem as Reduction
from voxkern.runtime.axes import axes_of, divisor, walk
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type, strides_of

_MIN_STEPS = 4  # of a split: a shorter one costs more to store than to compute


def unsupported(problem: WgradProblem, gpu: GpuSpec) -> None:
    return None


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    tile, (out_channels, *filter_shape) = choose_tile(problem, gpu), problem.weight.shape
    groups, pixels = problem.params.groups, problem.gradient.numel // out_channels
    gemm = Gemm(math.prod(filter_shape), out_channels // groups, pixels, groups)
    _, splits = _tiles_and_splits(problem, gpu, tile)
    cycles = gemm.cycles(problem, gpu, (tile.k, tile.channels), splits)
    return Cost("weight_gemm", cycles, gemm_regime(problem, all(_vectors(problem))))


def _tiles_and_splits(problem: WgradProblem, gpu: GpuSpec, tile: GemmTile) -> tuple[int, int]:
    """How many tiles cover the weight, and how many splits of the pixels then fill the GPU."""
    out_channels, *filter_shape = problem.weight.shape
    tiles = problem.params.groups * ceil_div(math.prod(filter_shape), tile.k)
    tiles *= ceil_div(out_channels // problem.params.groups, tile.channels)
    resident = 24 if tile.warps == 1 else 2 if tile.channels >= 64 else 4  # on one SM
    longest = problem.gradient.numel // out_channels // (_MIN_STEPS * tile.pixels)
    return tiles, max(min(resident * gpu.sms // tiles, longest, max_splits(problem.weight)), 1)


def choose_tile(problem: WgradProblem, gpu: GpuSpec) -> GemmTile:
    """In wgrad a tile's `pixels` are the step along K, and its `k` field is the size of M."""
    dtype, (_, out_channels) = problem.gradient.dtype, _group_channels(problem)
    m = max(next_power_of_two(math.prod(problem.weight.shape[1:])), 16)
    channels = max(next_power_of_two(out_channels), 16)
    if dtype == torch.float32 and not problem.tf32:  # no tensor cores, and a Kahan sum
        return GemmTile(16, min(channels, 32), min(m, 64), warps=4, stages=2)
    if not _vectors(problem)[0]:  # one address an element, and no asynchronous copies
        return GemmTile(128, min(channels, 64), min(m, 32), warps=4, stages=1)
    tile = GemmTile(128 // dtype.itemsize, min(channels, 128), min(m, 128), warps=4, stages=3)
    if tile.k * tile.channels <= 512:  # a head: one warp holds the result, and needs no barrier
        return tile._replace(pixels=32, warps=1, stages=1)
    if tile.channels == 128:
        tile = tile._replace(warps=8)
    staged = tile.stages * (tile.k + tile.channels) * tile.pixels * dtype.itemsize
    return tile if 2 * staged <= gpu.shared_bytes else tile._replace(pixels=tile.pixels // 2)


def _sums_bias(problem: WgradProblem) -> bool:
    """Whether the kernel also returns the bias's gradient.

    It does where it reads each element once, is bound by memory, and has registers to spare.
    """
    params, size = problem.params, problem.weight.shape[2:]
    if params.groups > 1 or problem.gradient.dtype.itemsize > 2 or not all(_vectors(problem)):
        return False
    if not problem.is_transposed:
        return math.prod(problem.weight.shape[1:]) <= 128 and problem.weight.numel <= 128 * 64
    covered = tuple(map(operator.mul, problem.gradient.shape[2:], size))
    tiles = (params.stride, covered) == (size, problem.input.shape[2:])
    return tiles and not any(params.before) and max(params.dilation) == 1


def launches(problem: WgradProblem, gpu: GpuSpec, tile: GemmTile | None = None) -> LaunchPlan:
    total = problem.bias if _sums_bias(problem) else None
    of_input = bool(total) and problem.is_transposed
    volume, vectors = problem.as_volume(), _vectors(problem)
    tile, params = tile or choose_tile(problem, gpu), volume.params
    plan = LaunchPlan("triton", volume.input, volume.gradient)
    operands = [
        channels_last_copy(plan, operand, operand.layout.dtype)
        if in_vectors and not operand.layout.has_channel_vectors()
        else operand
        for operand, in_vectors in zip(plan.inputs, vectors, strict=True)
    ]
    input, gradient = (operand.layout for operand in operands)

    images, _, *out_size = gradient.shape
    pixels, channels = images * math.prod(out_size), _group_channels(problem)
    m = math.prod(problem.weight.shape[1:])
    tiles, count = _tiles_and_splits(problem, gpu, tile)

    splits = splits_layout(problem.weight, count)
    totals = None
    if total:
        shape = count * (m // channels[0] if of_input else 1), total.numel
        totals = plan.scratch(TensorMeta.dense(shape, torch.float32, channels_last=False))
    arguments = {
        "pixels": pixels,
        "count": count,
        "groups": params.groups,
        **dict(zip(("out_depth", "out_height", "out_width"), map(divisor, out_size), strict=True)),
        "in_size": input.shape[2:],
        "stride": params.stride,
        "before": params.before,
        "dilation": params.dilation,
        "input_strides": strides_of(input, vectors[0]),
        "gradient_step": strides_of(gradient, vectors[1])[1],
        "gradient_axes": walk(axes_of(gradient, (4, 3, 2, 0))),
    } | constants(
        FILTER=tuple(volume.weight.shape[2:]),
        GROUP_CHANNELS=channels,
        VECTORS=vectors,
        GRADIENT_VECTOR=gradient.vector if vectors[1] else 1,
        PADDED=tuple(any(sides) for sides in params.padding),
        TOTALS_INPUT=of_input,
        TF32=problem.tf32,
        TILE_M=tile.k,
        TILE_CHANNELS=tile.channels,
        TILE_PIXELS=tile.pixels,
        INDEX=index_type(
            input.span,
            gradient.span,
            *padded_size(input.shape, params),
            pixels + count * tile.pixels * tile.stages + tile.pixels,
            splits.span + tile.k,
        ),
    )
    tensors = splits, totals and totals.layout, input, gradient
    launch = TritonLaunch(
        weight_gemm, tiles * count, tensors, arguments, tile.warps, tile.stages, outputs=2
    )
    finish_wgrad(plan, problem, f"weight_gemm {tile}", count, launch, totals, *operands)
    if total and totals:
        adding = Reduction("sum", totals.layout, (0,), False, total.dtype)
        add_reduction(plan, adding, gpu, [totals], [plan.output(total)])
    return plan


def _group_channels(problem: WgradProblem) -> tuple[int, int]:
    out_channels, in_channels = problem.weight.shape[:2]
    return in_channels, out_channels // problem.params.groups


def _vectors(problem: WgradProblem) -> tuple[bool, ...]:
    """Whether a group's channels are whole vectors, in the input and in the gradient."""
    itemsize = problem.gradient.dtype.itemsize
    return tuple(count * itemsize % VECTOR_BYTES == 0 for count in _group_channels(problem))
