"""Tiles and arguments for strided transposed convolutions."""

import math
from typing import Any

import torch

from voxkern.conv.operands import Operands
from voxkern.conv.portable.plan import Tile, has_vectors, strides_of
from voxkern.conv.portable.transposed_gemm import phased_gemm, scattered_gemm
from voxkern.conv.problem import Problem
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout, ceil_div, next_power_of_two
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type


def tiles(problem: Problem) -> list[Tile]:
    """From the most efficient on a large problem, down to one that fits any GPU."""
    channels = min(max(next_power_of_two(_columns(problem)), 16), 128)
    if problem.dtype == torch.float32 and not problem.tf32:
        return [Tile(64, min(channels, 32), 16, warps=4, stages=2)]
    if not has_vectors(problem):
        return [Tile(128, min(channels, 64), 16, warps=4, stages=1)]
    itemsize = problem.dtype.itemsize
    terms = (128 if problem.weight.shape[1] * itemsize % 128 == 0 else 64) // itemsize
    small = Tile(64, min(channels, 64), terms, warps=4, stages=3)
    if _scatters(problem):  # a short sum and many stores, which want many programs at once
        return [Tile(64, channels, terms, warps=4, stages=2), small]
    return [
        Tile(128, channels, terms, 8 if channels == 128 else 4, 2 if channels < 64 else 3),
        small,
    ]


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> Pipeline:
    """`problem` is flipped (see `Problem.ordinary`), and its input is spread."""
    for chosen in [tile] if tile else tiles(problem):
        if chosen.fits(problem.dtype, device) and _programs(chosen, problem) >= device.processors:
            break
    operands, output, vectors = Operands("triton", problem), problem.output(), has_vectors(problem)
    operands.copy_inputs_unless(lambda input: not vectors or input.has_channel_vectors())
    problem, weight = operands.problem, operands.weight.layout
    input, window, filter_size = problem.input, problem.window, tuple(weight.shape[2:])

    # Masked loads may point this far outside the input.
    reach = [
        abs(before) + n + taps * step + 2 * max(window.spread)
        for before, n, taps, step in zip(
            window.before, output.as_volume().shape[2:], filter_size, window.dilation, strict=True
        )
    ]
    arguments: dict[str, Any] = {
        "pixels": _phase_pixels(problem),
        "groups": window.groups,
        "out_size": output.as_volume().shape[2:],
        "in_size": input.shape[2:],
        "start": tuple(
            -pad // step for pad, step in zip(window.before, window.spread, strict=True)
        ),
        "lag": tuple(-pad % step for pad, step in zip(window.before, window.spread, strict=True)),
        "input_strides": strides_of(input, vectors),
    } | constants(
        FILTER=filter_size,
        STRIDE=window.spread,
        DILATION=window.dilation,
        PERIOD=tuple(
            step // math.gcd(step, dilation)
            for step, dilation in zip(window.spread, window.dilation, strict=True)
        ),
        PHASES=_phases(problem),
        GROUP_CHANNELS=(weight.shape[1], weight.shape[0] // window.groups),
        TF32=problem.tf32,
        TILE_PIXELS=chosen.pixels,
        TILE_CHANNELS=chosen.channels,
        TILE_TERMS=chosen.terms,
        INDEX=index_type(
            input.span, *reach, weight.span + chosen.terms, 2 * _phase_pixels(problem), output.span
        ),
    )
    kernel = scattered_gemm if _scatters(problem) else phased_gemm
    bias = problem.bias and Layout(problem.bias.shape, (1,), problem.bias.dtype, aligned=False)
    tensors, programs = (output, input, weight, bias, problem.residual), _programs(chosen, problem)
    launch = TritonLaunch(kernel, programs, tensors, arguments, chosen.warps, chosen.stages)
    return operands.finish(f"{kernel.__name__} {chosen}", launch, operands.residual, fused=False)


def _scatters(problem: Problem) -> bool:
    """The filter equals the stride, and the output is the whole blocks."""
    window, size = problem.window, tuple(problem.weight.shape[2:])
    whole = window.before == window.after == tuple(taps - 1 for taps in size)
    return whole and size == window.spread and max(window.groups, *window.dilation) == 1


def _columns(problem: Problem) -> int:
    taps = math.prod(problem.weight.shape[2:]) if _scatters(problem) else 1
    return taps * problem.weight.shape[0] // problem.window.groups


def _phases(problem: Problem) -> tuple[int, ...]:
    """A stride far past the output's size would need more programs than a grid has."""
    axes = zip(problem.window.spread, problem.output().shape[2:], strict=True)
    return tuple(min(stride, max(next_power_of_two(size), 16)) for stride, size in axes)


def _phase_pixels(problem: Problem) -> int:
    images, _, *size = problem.output().shape
    return images * math.prod(map(ceil_div, size, problem.window.spread))


def _programs(tile: Tile, problem: Problem) -> int:
    phases = 1 if _scatters(problem) else math.prod(_phases(problem))
    products = phases * problem.window.groups * ceil_div(_columns(problem), tile.channels)
    return products * ceil_div(_phase_pixels(problem), tile.pixels)
