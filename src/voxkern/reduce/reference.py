"""The same reductions from PyTorch's own ops."""

import math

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


def peak_gradient(gradient: Tensor, input: Tensor, peaks: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Ties share it evenly."""
    tied = input == with_unit_axes(peaks, input.shape, dims)
    return with_unit_axes(gradient, input.shape, dims) / tied.sum(dims, keepdim=True) * tied


def moments_gradient(
    of_variance: Tensor | None,
    of_mean: Tensor | None,
    input: Tensor,
    dims: tuple[int, ...],
    correction: float,
) -> Tensor:
    elements = math.prod([input.shape[dim] for dim in dims])
    total = torch.zeros_like(input)
    if of_variance is not None:
        deviations = input - input.mean(dims, keepdim=True)
        slopes = 2 * deviations / (elements - correction)
        total = total + with_unit_axes(of_variance, input.shape, dims) * slopes
    if of_mean is not None:
        total = total + with_unit_axes(of_mean, input.shape, dims) / elements
    return total
