"""transposed_gemm.py as a candidate: what it supports, what it costs, and with which tile."""

import math

import torch

from voxkern.conv.cost import Cost, Gemm, gemm_regime
from voxkern.conv.operands import KernelOperands
from voxkern.conv.portable.implicit_gemm_plan import GemmTile, has_vectors, phase_pixels
from voxkern.conv.portable.transposed_gemm import phased_gemm, scattered_gemm
from voxkern.conv.problem import Problem
from voxkern.runtime.launch import unsupported_grid
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type, strides_of


def tiles(problem: Problem) -> list[GemmTile]:
    """The tiles from the most efficient on a large problem, down to one that fits any GPU."""
    channels = min(max(next_power_of_two(_columns(problem)), 16), 128)
    if problem.dtype == torch.float32 and not problem.tf32:
        return [GemmTile(64, min(channels, 32), 16, warps=4, stages=2)]
    if not has_vectors(problem):
        return [GemmTile(128, min(channels, 64), 16, warps=4, stages=1)]
    itemsize = problem.dtype.itemsize
    k = (128 if problem.weight.shape[1] * itemsize % 128 == 0 else 64) // itemsize
    small = GemmTile(64, min(channels, 64), k, warps=4, stages=3)
    if _scatters(problem):  # a short K and many stores, which want many programs at once
        return [GemmTile(64, channels, k, warps=4, stages=2), small]
    warps, stages = 8 if channels == 128 else 4, 2 if channels < 64 else 3
    return [GemmTile(128, channels, k, warps, stages), small]


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    if max(problem.params.in_dilation) == 1:
        return "takes only transposed strides"
    programs = _programs(_choose_tile(problem, gpu), problem)
    return problem.unsupported_in_phases or unsupported_grid(programs)


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    tile, scatters = _choose_tile(problem, gpu), _scatters(problem)
    taps = math.prod(problem.weight.shape[2:]) / math.prod(problem.params.in_dilation)
    k = taps * ceil_div(problem.weight.shape[1], tile.k) * tile.k
    batch = problem.params.groups * (1 if scatters else math.prod(_phases(problem)))
    gemm = Gemm(phase_pixels(problem), _columns(problem), k, batch)
    cycles, regime = gemm.cycles(problem, gpu, tile[:2]), gemm_regime(problem, has_vectors(problem))
    return Cost("scattered_gemm" if scatters else "phased_gemm", cycles, regime)


def _choose_tile(problem: Problem, gpu: GpuSpec) -> GemmTile:
    for tile in tiles(problem):
        if tile.fits(problem.dtype, gpu) and _programs(tile, problem) >= gpu.sms:
            break
    return tile


def launches(problem: Problem, gpu: GpuSpec, tile: GemmTile | None = None) -> LaunchPlan:
    chosen = tile or _choose_tile(problem, gpu)
    output, vectors = problem.output(), has_vectors(problem)
    operands = KernelOperands("triton", problem, reads_vectors=vectors)
    problem, weight = operands.problem, operands.weight.layout
    input, params, filter_size = problem.input, problem.params, tuple(weight.shape[2:])
    strides, out_size = params.in_dilation, output.as_volume().shape[2:]
    start, lag = zip(*map(divmod, (-pad for pad in params.before), strides), strict=True)
    periods = (n // math.gcd(n, step) for n, step in zip(strides, params.dilation, strict=True))

    # Masked loads may point this far outside the input.
    axes = zip(params.before, out_size, filter_size, params.dilation, strict=True)
    reach = [abs(before) + n + taps * step + 2 * max(strides) for before, n, taps, step in axes]
    arguments = {
        "pixels": phase_pixels(problem),
        "groups": params.groups,
        "out_size": out_size,
        "in_size": input.shape[2:],
        "start": start,
        "lag": lag,
        "input_strides": strides_of(input, vectors),
    } | constants(
        FILTER=filter_size,
        STRIDE=strides,
        DILATION=params.dilation,
        PERIOD=tuple(periods),
        PHASES=_phases(problem),
        GROUP_CHANNELS=(weight.shape[1], weight.shape[0] // params.groups),
        TF32=problem.tf32,
        TILE_PIXELS=chosen.pixels,
        TILE_CHANNELS=chosen.channels,
        TILE_K=chosen.k,
        INDEX=index_type(
            input.span, *reach, weight.span + chosen.k, 2 * phase_pixels(problem), output.span
        ),
    )
    kernel = scattered_gemm if _scatters(problem) else phased_gemm
    bias = problem.bias and TensorMeta(problem.bias.shape, (1,), problem.bias.dtype, aligned=False)
    tensors, programs = (output, input, weight, bias, problem.residual), _programs(chosen, problem)
    launch = TritonLaunch(kernel, programs, tensors, arguments, chosen.warps, chosen.stages)
    return operands.finish(f"{kernel.__name__} {chosen}", launch, operands.residual, fused=False)


def _scatters(problem: Problem) -> bool:
    """Whether the filter equals the stride and nothing is cropped, as `scattered_gemm` needs."""
    params, size = problem.params, tuple(problem.weight.shape[2:])
    whole = params.before == params.after == tuple(taps - 1 for taps in size)
    return whole and size == params.in_dilation and max(params.groups, *params.dilation) == 1


def _columns(problem: Problem) -> int:
    taps = math.prod(problem.weight.shape[2:]) if _scatters(problem) else 1
    return taps * problem.weight.shape[0] // problem.params.groups


def _phases(problem: Problem) -> tuple[int, ...]:
    """The phases on each axis, capped: a stride far past the output would overflow the grid."""
    axes = zip(problem.params.in_dilation, problem.output().shape[2:], strict=True)
    return tuple(min(stride, max(next_power_of_two(size), 16)) for stride, size in axes)


def _programs(tile: GemmTile, problem: Problem) -> int:
    phases = 1 if _scatters(problem) else math.prod(_phases(problem))
    tiles = phases * problem.params.groups * ceil_div(_columns(problem), tile.channels)
    return tiles * ceil_div(phase_pixels(problem), tile.pixels)
