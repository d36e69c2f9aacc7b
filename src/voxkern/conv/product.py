"""Matrix products in disguise: filters whose patches tile the input. cuBLAS multiplies them.

A patch becomes a row, with its terms in the order that memory holds them. That is a view for a 1x1
filter on channels-last, and for a filter that covers its input. Otherwise it is one copy.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from voxkern.conv.arguments import Window
from voxkern.conv.precision import cublas_sums_in_fp32
from voxkern.conv.problem import Problem
from voxkern.permute.ops import contiguous
from voxkern.runtime.backend import LeftToTorch
from voxkern.runtime.builtin import ops
from voxkern.runtime.layout import Layout

AS_PRODUCT = LeftToTorch("it is a matrix product, and cuBLAS runs it")
_NOT_AS_PRODUCT = LeftToTorch("it is a matrix product, but allow_fp16_accumulation is on")

_Chosen = TypeVar("_Chosen")


def is_product(input: Layout, weight: Layout, window: Window) -> bool:
    axes = zip(input.shape[2:], weight.shape[2:], window.stride, strict=True)
    return (
        all(size == taps or (taps == stride and size % taps == 0) for size, taps, stride in axes)
        and not (window.transposed or any(window.before + window.after))
        and max(window.groups, window.phases, *window.dilation) == 1
    )


def suits(problem: Problem) -> bool:
    """cuDNN pads a few channels to eight, and PyTorch adds the bias in a pass of its own.

    Only in 16 bits: `torch.backends.cudnn` has no say in whether cuBLAS uses TF32.
    """
    input, weight = problem[:2]
    if (
        problem.dtype.itemsize != 2
        or problem.earlier
        or not is_product(input, weight, problem.window)
    ):
        return False
    if math.prod(weight.shape[2:]) > 1:
        return weight.shape[1] % 8 > 0 or input.shape[2:] == weight.shape[2:]
    return bool(problem.bias) and input.is_dense(channels_last=True) and problem.is_channels_last


def unless_imprecise(chosen: _Chosen, dtype: torch.dtype) -> _Chosen | LeftToTorch:
    """The same plan, or cuDNN in place of a product that cuBLAS may sum in fp16.

    Asked at each call: plans are cached, and a program can change how cuBLAS sums.
    """
    return _NOT_AS_PRODUCT if chosen is AS_PRODUCT and not cublas_sums_in_fp32(dtype) else chosen


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, output: Layout) -> Tensor:
    last, dtype = _is_last(input), output.dtype
    rows, filters = _rows(input.to(dtype), weight.shape[2:], last), _filters(weight, dtype, last)
    sums = rows @ filters.T if bias is None else ops.addmm(bias.to(dtype), rows, filters.T)
    return _as(output, sums.view(output.shape[0], *output.shape[2:], -1).movedim(-1, 1))


def input_gradient(gradient: Tensor, weight: Tensor, result: Layout) -> Tensor:
    last, taps = result.looks_channels_last(), weight.shape[2:]
    rows = _pixels(gradient) @ _filters(weight, gradient.dtype, last)
    order = _patch_order(len(taps), last)
    split = _split_shape(result.shape, taps)
    patches = rows.view([split[axis] for axis in order]).movedim(list(range(len(order))), order)
    return _dense(patches.movedim(1, -1) if last else patches).as_strided(*result[:2])


def weight_gradient(gradient: Tensor, input: Tensor, result: Layout) -> Tensor:
    last, (out_channels, in_channels, *taps) = _is_last(input), result.shape
    sums = (_pixels(gradient).T @ _rows(input, taps, last)).to(result.dtype)
    if last:
        return _as(result, sums.view(out_channels, *taps, in_channels).movedim(-1, 1))
    return _as(result, sums.view(result.shape))


def _is_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1


def _split_shape(shape: Sequence[int], taps: Sequence[int]) -> list[int]:
    """Each spatial axis as patches, then taps."""
    parts = [n for size, count in zip(shape[2:], taps, strict=True) for n in (size // count, count)]
    return [*shape[:2], *parts]


def _patch_order(rank: int, last: bool) -> list[int]:
    """Of the split axes: the image and the patch, then the terms."""
    patch, taps = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    return [0, *patch, *taps, 1] if last else [0, *patch, 1, *taps]


def _rows(input: Tensor, taps: Sequence[int], last: bool) -> Tensor:
    patches = input.view(_split_shape(input.shape, taps)).permute(_patch_order(len(taps), last))
    return _dense(patches).view(-1, input.shape[1] * math.prod(taps))


def _filters(weight: Tensor, dtype: torch.dtype, last: bool) -> Tensor:
    return _dense(weight.movedim(1, -1) if last else weight).flatten(1).to(dtype)


def _pixels(gradient: Tensor) -> Tensor:
    return _dense(gradient.movedim(1, -1)).flatten(0, -2)


def _as(layout: Layout, tensor: Tensor) -> Tensor:
    ordered = tensor if layout.is_dense(channels_last=False) else tensor.movedim(1, -1)
    return _dense(ordered).as_strided(*layout[:2]).detach()


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else contiguous(tensor)
