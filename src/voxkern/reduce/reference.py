"""The same reductions from PyTorch's own ops."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


def reduce(
    op: str,
    input: Tensor,
    dims: tuple[int, ...],
    keepdim: bool,
    correction: float,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    if op in ("sum", "mean"):
        return [getattr(torch, op)(input, dims, keepdim, dtype=dtype)]
    if op == "var_mean":
        return list(torch.var_mean(input, dims, correction=correction, keepdim=keepdim))
    if op in ("amax", "amin"):
        return [getattr(torch, op)(input, dims, keepdim)]
    if len(dims) <= 1:
        return [getattr(torch, op)(input, dims[0] if dims else None, keepdim)]
    flat = input.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
    found = getattr(torch, op)(flat, -1)
    return [with_unit_axes(found, input.shape, dims) if keepdim else found]


def with_unit_axes(result: Tensor, shape: tuple[int, ...], dims: tuple[int, ...]) -> Tensor:
    return result.reshape([1 if dim in dims else size for dim, size in enumerate(shape)])


class Operands(NamedTuple):
    """What the backward pass of `amax`, `amin` or `var_mean` reads."""

    input: Tensor
    extrema: Tensor | None  # the result of `amax` or `amin`
    gradient: Tensor | None  # of the extrema or the variance
    of_mean: Tensor | None = None


def input_gradient(operands: Operands, dims: tuple[int, ...], correction: float) -> Tensor:
    input = operands.input
    extrema, gradient, of_mean = [
        None if each is None else with_unit_axes(each, input.shape, dims) for each in operands[1:]
    ]
    if extrema is not None and gradient is not None:  # ties share the gradient evenly
        tied = input == extrema
        return gradient / tied.sum(dims, keepdim=True) * tied
    elements, total = math.prod([input.shape[dim] for dim in dims]), torch.zeros_like(input)
    if gradient is not None:
        deviations = input - input.mean(dims, keepdim=True)
        total = total + gradient * (2 * deviations / (elements - correction))
    return total if of_mean is None else total + of_mean / elements
