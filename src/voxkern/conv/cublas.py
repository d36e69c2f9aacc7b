"""cuBLAS as a candidate, for a convolution that is one GEMM: its filter's patches tile the input.

A patch becomes a row, with its values in the order that memory holds them. That is a view for a 1x1
filter on channels-last, and for a filter that covers its input. Otherwise it is one copy.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from voxkern.conv import cudnn
from voxkern.conv.cost import Cost, Gemm, gemm_regime
from voxkern.conv.params import ConvParams
from voxkern.conv.precision import cublas_sums_in_fp32
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.permute.ops import contiguous
from voxkern.runtime.backend import Fallback
from voxkern.runtime.builtin import ops
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta

AS_GEMM = Fallback("it is one GEMM, and cuBLAS runs it")
_NOT_AS_GEMM = Fallback("it is one GEMM, but allow_fp16_accumulation is on")

_Chosen = TypeVar("_Chosen")


def unsupported(problem: Problem | WgradProblem, gpu: GpuSpec) -> str | None:
    params = problem.params
    if problem.dtype.itemsize != 2:  # `torch.backends.cudnn` has no say in whether it uses TF32
        return "takes only 16 bits"
    if max(params.groups, params.phases, *params.dilation) > 1:
        return "takes only one group, with no dilation and no upsampling"
    if isinstance(problem, WgradProblem):
        return _unless_tiled(problem.input, problem.weight, params)
    if problem.earlier or problem.shuffle or (params.transposed and problem.bias):
        return "takes no cat and no shuffle, and no bias in a transposed layer"
    if params.transposed:
        sizes = (each.shape[2:] for each in (problem.weight, problem.input, problem.output()))
        return _unless_tiled(problem.output(), problem.weight, params.for_dgrad(*sizes))
    return _unless_tiled(problem.input, problem.weight, params)


def _unless_tiled(input: TensorMeta, weight: TensorMeta, params: ConvParams) -> str | None:
    axes = zip(input.shape[2:], weight.shape[2:], params.stride, strict=True)
    tiles = all(size == n or (n == stride and size % n == 0) for size, n, stride in axes)
    if tiles and not any(params.before + params.after):
        return None
    return "takes only unpadded filters whose patches tile the input"


def cost(problem: Problem | WgradProblem, gpu: GpuSpec) -> Cost:
    is_wgrad = isinstance(problem, WgradProblem)
    patches = problem.input
    rows = problem.gradient if isinstance(problem, WgradProblem) else problem.output()
    channels, *patch = problem.weight.shape
    k = math.prod(patch)
    if problem.params.transposed:
        patches, rows = rows, patches
    pixels = rows.numel // channels
    sides = (pixels, k, channels) if problem.params.transposed else (pixels, channels, k)
    sides = (k, channels, pixels) if is_wgrad else sides
    compute = Gemm(*sides).library_cycles(problem, gpu, 128)

    passes = [*cudnn.torch_passes(problem)]
    is_last = patches.is_dense(channels_last=True)
    is_view = patches.shape[2:] == problem.weight.shape[2:] or (k == patch[0] and is_last)
    copied = [patches] * (not is_view) + [rows] * (not rows.is_dense(channels_last=True))
    copied += [problem.weight] * (not problem.weight.is_dense(channels_last=is_last))
    passes += [("copy_tiles", 2 * operand.nbytes) for operand in copied]
    is_thin = min(sides[1], sides[2] // 4) < 64
    regime = gemm_regime(problem, k % 8 == channels % 8 == 0) or "thin" * is_thin
    return Cost("cublas", compute, f"{'wgrad' * is_wgrad} {regime}".strip(), tuple(passes))


def launches(problem: Problem | WgradProblem, gpu: GpuSpec) -> Fallback:
    return AS_GEMM


def unless_imprecise(chosen: _Chosen, dtype: torch.dtype) -> _Chosen | Fallback:
    """The same plan, or cuDNN in place of a GEMM that cuBLAS may sum in fp16.

    Ask at each call: plans are cached, and a program can change how cuBLAS sums.
    """
    return _NOT_AS_GEMM if chosen is AS_GEMM and not cublas_sums_in_fp32(dtype) else chosen


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, params: ConvParams, output: TensorMeta
) -> Tensor:
    last, dtype = _is_last(input), output.dtype
    if params.transposed:
        return _dgrad(input.to(dtype), weight, output)
    rows, filters = _rows(input.to(dtype), weight.shape[2:], last), _filters(weight, dtype, last)
    sums = rows @ filters.T if bias is None else ops.addmm(bias.to(dtype), rows, filters.T)
    return _as(output, sums.view(output.shape[0], *output.shape[2:], -1).movedim(-1, 1))


def _dgrad(gradient: Tensor, weight: Tensor, result: TensorMeta) -> Tensor:
    last, taps = result.looks_channels_last(), weight.shape[2:]
    rows = _pixels(gradient) @ _filters(weight, gradient.dtype, last)
    order = _patch_order(len(taps), last)
    split = _split_shape(result.shape, taps)
    patches = rows.view([split[axis] for axis in order]).movedim(list(range(len(order))), order)
    return _dense(patches.movedim(1, -1) if last else patches).as_strided(*result[:2]).detach()


def wgrad(gradient: Tensor, input: Tensor, result: TensorMeta) -> Tensor:
    last, (out_channels, in_channels, *taps) = _is_last(input), result.shape
    sums = (_pixels(gradient).T @ _rows(input, taps, last)).to(result.dtype)
    if last:
        return _as(result, sums.view(out_channels, *taps, in_channels).movedim(-1, 1))
    return _as(result, sums.view(result.shape))


def _is_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1


def _split_shape(shape: Sequence[int], taps: Sequence[int]) -> list[int]:
    """The shape with each spatial axis split in two: patches, then taps."""
    parts = [n for size, count in zip(shape[2:], taps, strict=True) for n in (size // count, count)]
    return [*shape[:2], *parts]


def _patch_order(rank: int, last: bool) -> list[int]:
    """The order of the split axes: the image and the patch, then the GEMM's K."""
    patch, taps = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    return [0, *patch, *taps, 1] if last else [0, *patch, 1, *taps]


def _rows(input: Tensor, taps: Sequence[int], last: bool) -> Tensor:
    patches = input.view(_split_shape(input.shape, taps)).permute(_patch_order(len(taps), last))
    return _dense(patches).view(-1, input.shape[1] * math.prod(taps))


def _filters(weight: Tensor, dtype: torch.dtype, last: bool) -> Tensor:
    return _dense(weight.movedim(1, -1) if last else weight).flatten(1).to(dtype)


def _pixels(gradient: Tensor) -> Tensor:
    return _dense(gradient.movedim(1, -1)).flatten(0, -2)


def _as(layout: TensorMeta, tensor: Tensor) -> Tensor:
    ordered = tensor if layout.is_dense(channels_last=False) else tensor.movedim(1, -1)
    return _dense(ordered).as_strided(*layout[:2]).detach()


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else contiguous(tensor)
