"""implicit_gemm.py as a candidate: what it supports, what it costs, and with which tile."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from voxkern.conv.cost import Cost, Gemm, gemm_regime
from voxkern.conv.operands import KernelOperands
from voxkern.conv.params import ConvParams
from voxkern.conv.portable.implicit_gemm import implicit_gemm
from voxkern.conv.problem import Problem
from voxkern.runtime.launch import unsupported_grid
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type, strides_of


class GemmTile(NamedTuple):
    pixels: int
    channels: int
    k: int  # per step
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.pixels}x{self.channels}x{self.k}"

    def fits(self, dtype: torch.dtype, gpu: GpuSpec) -> bool:
        staged = self.stages * (self.pixels + self.channels) * self.k * dtype.itemsize
        return staged <= gpu.shared_bytes


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    if max(problem.params.in_dilation) > 1 or problem.rms_norm:
        return "takes no transposed stride, and fuses no RMS norm"
    programs = _programs(choose_tile(problem, gpu), problem)
    return problem.unsupported_join or unsupported_grid(programs)


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    (out_channels, in_channels, *size), params = problem.weight.shape, problem.params
    tile, k = choose_tile(problem, gpu), in_channels * math.prod(params.folded(size))
    k, batch = ceil_div(k, tile.k) * tile.k, params.groups * params.phases
    gemm = Gemm(phase_pixels(problem), out_channels // params.groups, k, batch)
    regime = gemm_regime(problem, has_vectors(problem))
    return Cost("implicit_gemm", gemm.cycles(problem, gpu, tile[:2]), regime)


def choose_tile(problem: Problem, gpu: GpuSpec) -> GemmTile:
    """The most efficient tile that fits in shared memory and leaves few SMs idle."""
    for tile in tiles(problem):
        if tile.fits(problem.dtype, gpu) and _programs(tile, problem) >= 0.9 * gpu.sms:
            break
    return tile


def tiles(problem: Problem) -> Iterator[GemmTile]:
    """Yield tiles from the most efficient on a large problem, down to one that fits any GPU."""
    out_channels, group_in_channels = problem.weight.shape[:2]
    group_out_channels = out_channels // problem.params.groups
    channels = min(max(next_power_of_two(group_out_channels), 16), 128)
    if -group_out_channels % 128 >= 64 and group_out_channels > 128:
        channels = 64  # the last wide tile would be half empty

    if problem.dtype == torch.float32 and not problem.tf32:  # no tensor cores, and a Kahan sum
        yield GemmTile(128, min(channels, 32), 16, warps=4, stages=3)
        return
    if not has_vectors(problem):  # one address an element, and no asynchronous copies
        yield GemmTile(128, min(channels, 64), 32, warps=4, stages=1)
        return
    whole_lines = group_in_channels * problem.dtype.itemsize % 128 == 0
    k = (128 if whole_lines else 64) // problem.dtype.itemsize
    wide_offsets = max(problem.input.span, problem.output().span) >= 2**31
    if channels == 128 and (wide_offsets or problem.earlier or problem.params.phases > 1):
        yield GemmTile(128, 128, k, warps=8, stages=3)  # the addresses need the registers
        yield GemmTile(64, 64, k, warps=4, stages=3)
        return
    if whole_lines and group_out_channels % 256 == 0:
        yield GemmTile(128, 256, k, warps=8, stages=4)
    if channels == 128 or not whole_lines:
        yield GemmTile(256, channels, k, warps=8, stages=4)
    yield GemmTile(128, channels, k, warps=4, stages=3)
    yield GemmTile(64, min(channels, 64), k, warps=4, stages=3)


def has_vectors(problem: Problem) -> bool:
    """Whether a group's input channels are whole vectors. Then a copy into that form pays for
    itself, as every element is read once per tap.
    """
    return problem.weight.shape[1] * problem.dtype.itemsize % VECTOR_BYTES == 0


def phase_pixels(problem: Problem) -> int:
    """The batch's output pixels in one phase of the upsampling or of the input dilation."""
    (images, _, *size), params = problem.output().shape, problem.params
    return images * math.prod(map(ceil_div, size, map(max, params.upsample, params.in_dilation)))


def padded_size(shape: Sequence[int], params: ConvParams) -> list[int]:
    """The spatial extent that masked loads may point into."""
    return [n + abs(a) + abs(b) for n, (a, b) in zip(shape[2:], params.padding, strict=True)]


def input_spans(problem: Problem, size: Sequence[int]) -> list[int]:
    """The spans of the input and of any `earlier`, if masked loads point into this spatial size."""
    shape = *problem.joined_shape[:2], *size
    return [each._replace(shape=shape).span for each in (problem.input, problem.earlier) if each]


def _programs(tile: GemmTile, problem: Problem) -> int:
    params = problem.params
    channel_tiles = ceil_div(problem.weight.shape[0] // params.groups, tile.channels)
    pixel_tiles = ceil_div(phase_pixels(problem), tile.pixels)
    return pixel_tiles * params.phases * params.groups * channel_tiles


def launches(problem: Problem, gpu: GpuSpec, tile: GemmTile | None = None) -> LaunchPlan:
    tile = tile or choose_tile(problem, gpu)
    operands = KernelOperands("triton", problem, reads_vectors=has_vectors(problem))
    scales = operands.scales and operands.scales.layout
    gemm = launch(operands.problem, operands.weight.layout, tile, scales=scales)
    return operands.finish(f"implicit_gemm {tile}", gemm, operands.scales, None)


def launch(
    problem: Problem,
    weight: TensorMeta,
    tile: GemmTile,
    *,
    scales: TensorMeta | None = None,
    only_if: TensorMeta | None = None,
) -> TritonLaunch:
    """`problem` is 3D, and its operands need no more copies. `weight` is the repacked one."""
    output, vectors = problem.output(), has_vectors(problem)
    input, earlier, params = problem.input, problem.earlier, problem.params
    out_channels, group_in_channels = problem.weight.shape[:2]

    group_out_channels, in_size = out_channels // params.groups, problem.joined_shape[2:]
    padded = padded_size(problem.joined_shape, params)
    spans = input_spans(problem, padded)
    spans += weight.span + tile.k, output.span + tile.pixels + tile.channels
    joined_multiple = input.vector if problem.joins_channels else 1
    arguments = {
        "pixels": phase_pixels(problem),
        "groups": params.groups,
        "group_out_channels": Multiple(group_out_channels, math.gcd(group_out_channels, 8)),
        "out_size": output.as_volume().shape[2:],
        "in_size": in_size,
        "stride": params.stride,
        "before": params.before,
        "dilation": params.dilation,
        "input_strides": strides_of(input, vectors),
        "earlier_strides": earlier and strides_of(earlier, vectors),
        "earlier_size": earlier and Multiple(problem.earlier_size, joined_multiple),
        "slope": problem.activation.slope,
    } | constants(
        FILTER=tuple(weight.shape[2:]),
        GROUP_IN_CHANNELS=group_in_channels,
        PADDED=tuple(any(sides) for sides in params.padding),
        REPLICATE=params.replicate,
        REFLECT=params.reflect or (False,) * 3,
        JOINS_CHANNELS=problem.joins_channels,
        UPSAMPLE=params.upsample,
        SHUFFLE=problem.shuffle or None,
        ACTIVATION=problem.activation.name,
        TF32=problem.tf32,
        TILE_PIXELS=tile.pixels,
        TILE_CHANNELS=tile.channels,
        TILE_K=tile.k,
        INDEX=index_type(*spans, *padded),
    )
    bias = problem.bias and TensorMeta((out_channels,), (1,), problem.bias.dtype, aligned=False)
    gain, shift = (each and each._replace(aligned=False) for each in (problem.gain, problem.shift))
    tensors = output, input, weight, bias, earlier, problem.residual, gain, shift, scales, only_if
    programs = _programs(tile, problem)
    return TritonLaunch(implicit_gemm, programs, tensors, arguments, tile.warps, tile.stages)
