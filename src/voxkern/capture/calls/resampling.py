"""Translations of upsampling and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.capture.calls.translation import (
    Computed,
    OpCall,
    TensorArg,
    like_sample,
    require,
    translates,
)
from voxkern.fusion.graph import Node, repeated, reshaped, view
from voxkern.pool.problem import parse_window
from voxkern.resample.problem import MAX_TAPS, Average, Linear
from voxkern.runtime.strided import Strided, contiguous_strides


def is_exact_factor(factor: float) -> bool:
    """Whether nearest resampling by this factor is exact. At others, fp32 rounding picks pixels."""
    return factor == 3 or math.log2(factor) % 1 == 0


@translates("interpolate", F, starts=True)
def _interpolate(
    call: OpCall,
    input: TensorArg,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Computed:
    sample, rank = _sample(call, input), len(input.shape) - 2
    sizes = list(zip(input.shape[2:], sample.shape[2:], strict=True))
    ratios = [new / old for old, new in sizes]
    given = scale_factor is not None and not recompute_scale_factor
    factors = _per_axis(scale_factor, rank) if given else ratios
    if mode.startswith("nearest"):
        require(all(map(is_exact_factor, factors)), "its factors are not 3 or powers of two")
        steps = [1, 1, *(max(round(1 / factor), 1) for factor in factors)]
        strides = contiguous_strides(input.shape)
        shape = [size // step for size, step in zip(input.shape, steps, strict=True)]
        moves = [step * stride for step, stride in zip(steps, strides, strict=True)]
        middle = sum(step // 2 * stride for step, stride in zip(steps, strides, strict=True))
        kept = view(input.node, Strided.of(shape, moves, middle * (mode == "nearest-exact")))
        return like_sample(repeated(kept, [1, 1, *(max(int(f), 1) for f in factors)]), sample)

    require(mode.endswith("linear") and not antialias, f"voxkern has no {mode} interpolation")
    resizes = all(old != new or f == 1 for (old, new), f in zip(sizes, factors, strict=True))
    require(resizes, "it scales without resizing")
    method = Linear.of(input.shape[2:], sample.shape[2:], factors, bool(align_corners))
    return _in_3d(input, "resample", method, sample)


@translates("avg_pool1d avg_pool2d avg_pool3d", F)
def _average_pool(
    call: OpCall,
    input: TensorArg,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: None = None,
) -> Computed:
    rank, sample = _rank(call, input), _sample(call, input)
    settings = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0)
    size, steps, sides = (_lifted(_per_axis(each, rank), unit) for each, unit in settings)
    require(divisor_override is None, "it has a divisor of its own")
    require(math.prod(size) <= MAX_TAPS, f"its window has over {MAX_TAPS} taps")
    method = Average(size, steps, sides, bool(count_include_pad))
    return _in_3d(input, "resample", method, sample)


@translates("adaptive_avg_pool2d adaptive_avg_pool3d", F)
def _global_pool(call: OpCall, input: TensorArg, output_size: Any) -> Computed:
    rank = _rank(call, input)
    require(_per_axis(output_size, rank) == [1] * rank, "its result is more than one pixel")
    shape, axes = (*input.shape[:2], *[1] * rank), tuple(range(2, 2 + rank))
    sample = call.sample(input, [2] * len(shape))
    return like_sample(Node("mean", (input.node,), shape, input.meta.dtype, axes), sample)


@translates("max_pool2d max_pool3d", F, starts=True)
def _max_pool(
    call: OpCall,
    input: TensorArg,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Computed:
    require(not return_indices, "it returns indices")
    rank, sample = _rank(call, input), _sample(call, input)
    settings = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1)
    size, steps, sides, gaps = (_lifted(_per_axis(each, rank), unit) for each, unit in settings)
    window = parse_window(size, steps, sides, gaps, bool(ceil_mode))
    return _in_3d(input, "max_pool", window, sample)


def _rank(call: OpCall, input: TensorArg) -> int:
    rank = int(call.name[-2])
    require(len(input.shape) == rank + 2, "its input is not a batch")
    return rank


def _sample(call: OpCall, input: TensorArg) -> Tensor:
    """The real result for few images and channels, but the full spatial size, which it tells."""
    require(len(input.shape) in (3, 4, 5), "its input is not a batch")
    return call.sample(input, [2, 2, *[None] * (len(input.shape) - 2)])


def _in_3d(input: TensorArg, op: str, settings: Any, sample: Tensor) -> Computed:
    leading, size = input.shape[:2], tuple(sample.shape[2:])
    volume = reshaped(input.node, leading + _lifted(input.shape[2:], 1))
    dtype = sample.dtype if op == "resample" else input.meta.dtype  # autocast may widen it
    node = Node(op, (volume,), leading + _lifted(size, 1), dtype, settings)
    return like_sample(reshaped(node, leading + size), sample)


def _per_axis(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple, torch.Size)) else [value]
    require(not any(isinstance(each, TensorArg) for each in values), "a size is a tensor")
    return values * rank if len(values) == 1 else values


def _lifted(values: Sequence[Any], unit: Any) -> tuple[Any, ...]:
    return (unit,) * (3 - len(values)) + tuple(values)
