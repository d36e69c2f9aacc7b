"""transposed_gemm.py as a candidate: what it supports, what it costs, and with which tile."""

import math
from typing import Any

import torch

from voxkern.conv.cost import Cost, Gemm, gemm_regime
from voxkern.conv.operands import KernelOperands
from voxkern.conv.portable.implicit_gemm_plan import GemmTile, has_vectors, strides_of
from voxkern.conv.portable.transposed_gemm import phased_gemm, scattered_gemm
from voxkern.conv.problem import Problem
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type


def tiles(problem: Problem) -> list[GemmTile]:
    """From the most efficient on a large problem, down to one that fits any GPU."""
    channels = min(max(next_power_of_two(_columns(problem)), 16), 128)
    if problem.dtype == torch.float32 and not problem.tf32:
        return [GemmTile(64, min(channels, 32), 16, warps=4, stages=2)]
    if not has_vectors(problem):
        return [GemmTile(128, min(channels, 64), 16, warps=4, stages=1)]
    itemsize = problem.dtype.itemsize
    terms = (128 if problem.weight.shape[1] * itemsize % 128 == 0 else 64) // itemsize
    small = GemmTile(64, min(channels, 64), terms, warps=4, stages=3)
    if _scatters(problem):  # a short sum and many stores, which want many programs at once
        return [GemmTile(64, channels, terms, warps=4, stages=2), small]
    return [
        GemmTile(128, channels, terms, 8 if channels == 128 else 4, 2 if channels < 64 else 3),
        small,
    ]


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    return None if max(problem.params.in_dilation) > 1 else "takes only transposed strides"


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    tile, scatters = _choose_tile(problem, gpu), _scatters(problem)
    taps = math.prod(problem.weight.shape[2:]) / math.prod(problem.params.in_dilation)
    k = taps * ceil_div(problem.weight.shape[1], tile.terms) * tile.terms
    batch = problem.params.groups * (1 if scatters else math.prod(_phases(problem)))
    gemm = Gemm(_phase_pixels(problem), _columns(problem), k, batch)
    cycles, regime = gemm.cycles(problem, gpu, tile[:2]), gemm_regime(problem, has_vectors(problem))
    return Cost("scattered_gemm" if scatters else "phased_gemm", cycles, regime)


def _choose_tile(problem: Problem, gpu: GpuSpec) -> GemmTile:
    for tile in tiles(problem):
        if tile.fits(problem.dtype, gpu) and _programs(tile, problem) >= gpu.sms:
            break
    return tile


def launches(problem: Problem, gpu: GpuSpec, tile: GemmTile | None = None) -> LaunchPlan:
    chosen = tile or _choose_tile(problem, gpu)
    operands, output, vectors = (
        KernelOperands("triton", problem),
        problem.output(),
        has_vectors(problem),
    )
    operands.copy_inputs_unless(lambda input: not vectors or input.has_channel_vectors())
    problem, weight = operands.problem, operands.weight.layout
    input, params, filter_size = problem.input, problem.params, tuple(weight.shape[2:])

    # Masked loads may point this far outside the input.
    reach = [
        abs(before) + n + taps * step + 2 * max(params.in_dilation)
        for before, n, taps, step in zip(
            params.before, output.as_volume().shape[2:], filter_size, params.dilation, strict=True
        )
    ]
    arguments: dict[str, Any] = {
        "pixels": _phase_pixels(problem),
        "groups": params.groups,
        "out_size": output.as_volume().shape[2:],
        "in_size": input.shape[2:],
        "start": tuple(
            -pad // step for pad, step in zip(params.before, params.in_dilation, strict=True)
        ),
        "lag": tuple(
            -pad % step for pad, step in zip(params.before, params.in_dilation, strict=True)
        ),
        "input_strides": strides_of(input, vectors),
    } | constants(
        FILTER=filter_size,
        STRIDE=params.in_dilation,
        DILATION=params.dilation,
        PERIOD=tuple(
            step // math.gcd(step, dilation)
            for step, dilation in zip(params.in_dilation, params.dilation, strict=True)
        ),
        PHASES=_phases(problem),
        GROUP_CHANNELS=(weight.shape[1], weight.shape[0] // params.groups),
        TF32=problem.tf32,
        TILE_PIXELS=chosen.pixels,
        TILE_CHANNELS=chosen.channels,
        TILE_TERMS=chosen.terms,
        INDEX=index_type(
            input.span, *reach, weight.span + chosen.terms, 2 * _phase_pixels(problem), output.span
        ),
    )
    kernel = scattered_gemm if _scatters(problem) else phased_gemm
    bias = problem.bias and TensorMeta(problem.bias.shape, (1,), problem.bias.dtype, aligned=False)
    tensors, programs = (output, input, weight, bias, problem.residual), _programs(chosen, problem)
    launch = TritonLaunch(kernel, programs, tensors, arguments, chosen.warps, chosen.stages)
    return operands.finish(f"{kernel.__name__} {chosen}", launch, operands.residual, fused=False)


def _scatters(problem: Problem) -> bool:
    """The filter equals the stride, and the output is the whole blocks."""
    params, size = problem.params, tuple(problem.weight.shape[2:])
    whole = params.before == params.after == tuple(taps - 1 for taps in size)
    return whole and size == params.in_dilation and max(params.groups, *params.dilation) == 1


def _columns(problem: Problem) -> int:
    taps = math.prod(problem.weight.shape[2:]) if _scatters(problem) else 1
    return taps * problem.weight.shape[0] // problem.params.groups


def _phases(problem: Problem) -> tuple[int, ...]:
    """A stride far past the output's size would need more programs than a grid has."""
    axes = zip(problem.params.in_dilation, problem.output().shape[2:], strict=True)
    return tuple(min(stride, max(next_power_of_two(size), 16)) for stride, size in axes)


def _phase_pixels(problem: Problem) -> int:
    images, _, *size = problem.output().shape
    return images * math.prod(map(ceil_div, size, problem.params.in_dilation))


def _programs(tile: GemmTile, problem: Problem) -> int:
    phases = 1 if _scatters(problem) else math.prod(_phases(problem))
    products = phases * problem.params.groups * ceil_div(_columns(problem), tile.channels)
    return products * ceil_div(_phase_pixels(problem), tile.pixels)
