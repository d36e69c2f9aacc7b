"""PyTorch's conventions for a convolution's arguments, and its errors for bad ones.

Dynamo traces this file, so sizes may be symbolic.
"""

from collections.abc import Sequence
from typing import Any

import torch

from voxkern.conv.params import ConvParams, output_shape
from voxkern.runtime.arguments import (
    Sizes,
    autocast_dtype,
    check_tensor,
    integer,
    integers,
    is_plain,
    per_axis,
)
from voxkern.runtime.backend import Refusal

Padding = int | str | Sequence[int | Sequence[int]]
PaddingMode = str | Sequence[str]


def parse_params(
    filter_size: Sequence[int],
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    padding_mode: PaddingMode,
    upsample: Sizes = 1,
) -> ConvParams:
    rank = len(filter_size)
    strides = integers("stride", stride, rank, minimum=1)
    dilations = integers("dilation", dilation, rank, minimum=1)
    if not isinstance(padding, str):
        before, after = _padding_sides(padding, rank)
    elif padding == "valid":
        before = after = (0,) * rank
    elif padding != "same":
        raise RuntimeError(f"padding must be 'same', 'valid' or numbers, but got {padding!r}")
    elif strides != (1,) * rank:
        raise RuntimeError(f"padding='same' needs a stride of 1, but got stride={stride}")
    else:
        reach = [step * (size - 1) for step, size in zip(dilations, filter_size, strict=True)]
        before = tuple([total // 2 for total in reach])
        after = tuple([total - total // 2 for total in reach])
    replicate, factors = (False,) * rank, (1,) * rank
    reflect = None
    if padding_mode != "zeros":
        modes = _padding_modes(padding_mode, before, after)
        replicate = tuple([mode != "zeros" for mode in modes])
        reflect = tuple([mode == "reflect" for mode in modes]) if "reflect" in modes else None
    if upsample != 1:
        factors = _upsampling(upsample, filter_size, strides, dilations)
    groups = integer("groups", groups, 1)
    moves = strides, before, after, dilations, groups
    return ConvParams(*moves, replicate, factors, (1,) * rank, False, reflect)


def parse_transposed_params(
    filter_size: Sequence[int],
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> ConvParams:
    rank = len(filter_size)
    strides = integers("stride", stride, rank, minimum=1)
    dilations = integers("dilation", dilation, rank, minimum=1)
    cropped = integers("padding", padding, rank, minimum=0)
    added = integers("output_padding", output_padding, rank, minimum=0)
    if any(added[axis] >= max(strides[axis], dilations[axis]) for axis in range(rank)):
        raise RuntimeError(
            f"output_padding must be less than the stride or the dilation, but got "
            f"output_padding={output_padding}, stride={stride} and dilation={dilation}"
        )
    before = tuple([dilations[i] * (filter_size[i] - 1) - cropped[i] for i in range(rank)])
    after = tuple([before[i] + added[i] for i in range(rank)])
    ones, groups = (1,) * rank, integer("groups", groups, 1)
    return ConvParams(ones, before, after, dilations, groups, (False,) * rank, ones, strides, True)


def _padding_modes(mode: Any, before: Sequence[int], after: Sequence[int]) -> list[str]:
    """Each axis's padding mode. An axis with no padding counts as "zeros"."""
    rank = len(before)
    modes = per_axis("padding_mode", mode if isinstance(mode, (tuple, list)) else [mode], rank)
    if any(name not in ("zeros", "replicate", "reflect") for name in modes):
        raise ValueError(
            f"padding_mode must be 'zeros', 'replicate' or 'reflect', but got {mode!r}"
        )
    return [modes[i] if before[i] + after[i] > 0 else "zeros" for i in range(rank)]


def _upsampling(
    upsample: Sizes, filter_size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[int, ...]:
    factors = integers("upsample", upsample, len(filter_size), minimum=1)
    if max(factors) > 2:
        raise RuntimeError(f"upsample must be 1 or 2, but got upsample={upsample}")
    for axis, factor in enumerate(factors):
        if factor > 1 and (filter_size[axis] % 2, stride[axis], dilation[axis]) != (1, 1, 1):
            raise RuntimeError(
                f"upsample={upsample} needs an odd filter, stride 1 and dilation 1 on its axes, "
                f"but got a filter of {tuple(filter_size)}, stride={stride} and dilation={dilation}"
            )
    return factors


def _padding_sides(padding: Any, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if is_plain(padding, rank, 0) or not isinstance(padding, (tuple, list)):
        sides = integers("padding", padding, rank, 0)
        return sides, sides
    pairs = [
        axis if isinstance(axis, (tuple, list)) else (axis, axis)
        for axis in per_axis("padding", padding, rank)
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise RuntimeError(f"each axis takes an int or a pair, but got padding={padding}")
    before = integers("padding", tuple([pair[0] for pair in pairs]), rank, 0)
    return before, integers("padding", tuple([pair[1] for pair in pairs]), rank, 0)


def check_tensors(
    rank: int, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> None:
    check_tensor("input", input)
    device = input.device
    for name, tensor in (("weight", weight), ("bias", weight if bias is None else bias)):
        check_tensor(name, tensor)
        if tensor.device != device:
            raise RuntimeError(f"{name} is on {tensor.device}, but input is on {device}")
    if input.dim() not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"input must have {rank + 2} axes, or {rank + 1} if unbatched, "
            f"but has shape {tuple(input.shape)}"
        )
    if weight.dim() != rank + 2:
        raise RuntimeError(f"weight must have {rank + 2} axes, but has shape {tuple(weight.shape)}")


def check_fused(
    input: torch.Tensor,
    weight: torch.Tensor,
    params: ConvParams,
    earlier: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> None:
    """`earlier` and `residual` must need no broadcasting, and no cast but autocast's."""
    autocast = autocast_dtype(input)
    for name, tensor in (("earlier", earlier), ("residual", residual)):
        if tensor is None:
            continue
        check_tensor(name, tensor)
        if tensor.device != input.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")
        if _after_autocast(tensor.dtype, autocast) != _after_autocast(input.dtype, autocast):
            raise RuntimeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")
    shape = list(input.shape)
    if earlier is not None:
        if (*earlier.shape[:-3], *earlier.shape[-2:]) != (*shape[:-3], *shape[-2:]):
            raise RuntimeError(
                f"earlier must differ from input in depth alone, but has shape "
                f"{tuple(earlier.shape)} beside {tuple(shape)}"
            )
        shape[-3] += earlier.shape[-3]
    if residual is not None:
        unbatched = weight.dim() - input.dim()
        wanted = output_shape([1] * unbatched + shape, weight.shape, None, params)[unbatched:]
        if tuple(residual.shape) != wanted:
            raise RuntimeError(
                f"residual must have the result's shape {wanted}, but has {tuple(residual.shape)}"
            )


def check_algorithm(
    algorithm: str, weight: Sequence[int], params: ConvParams, dtype: torch.dtype
) -> None:
    if algorithm == "direct":
        return
    if algorithm != "winograd":
        raise ValueError(f"algorithm must be 'direct' or 'winograd', but got {algorithm!r}")
    if dtype != torch.bfloat16:  # its error is about bf16's own
        raise Refusal(f"algorithm='winograd' computes only in bfloat16, but got {dtype}")
    if tuple(weight[-2:]) != (3, 3):
        raise Refusal(
            f"algorithm='winograd' needs a 3x3 filter, but weight has shape {tuple(weight)}"
        )
    steps = {"stride": params.stride, "dilation": params.dilation, "upsample": params.upsample}
    for name, values in (*steps.items(), ("groups", (params.groups,))):
        if max(values) > 1:
            raise Refusal(f"algorithm='winograd' needs {name}=1, but got {name}={max(values)}")


def working_dtype(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, cast_weight: bool
) -> torch.dtype:
    """The type of the multiplications and of the result."""
    autocast = autocast_dtype(input)
    dtype = _after_autocast(input.dtype, autocast)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if (
            tensor is None
            or tensor.dtype == dtype
            or _after_autocast(tensor.dtype, autocast) == dtype
        ):
            continue
        castable = tensor.dtype.is_floating_point and dtype.is_floating_point
        if not (castable and cast_weight):
            advice = "; pass cast_weight=True to compute in the input's type" if castable else ""
            raise RuntimeError(f"{name} is {tensor.dtype}, but input is {input.dtype}{advice}")
    return dtype


def _after_autocast(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    if autocast is None or dtype == torch.float64 or not dtype.is_floating_point:
        return dtype
    return autocast
