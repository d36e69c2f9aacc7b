"""Random data on which a kernel cannot be nearly right by luck. All of it is written in place."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_EMPHASIS = 512  # the largest factor on one element, so that fp16 cannot overflow


class Data(NamedTuple):
    """Identifies a set of random inputs, which is the same in every process."""

    seed: int
    edges: bool = False  # whether the first and last terms of long sums are made to count


def vary_statistics(tensor: Tensor, kept: Collection[int], generator: torch.Generator) -> None:
    """Plain noise has mean 0 and variance 1 everywhere, so a kernel need not measure them."""
    shape = [size if axis in kept else 1 for axis, size in enumerate(tensor.shape)]
    offset, spread = tensor.new_empty(2, *shape).normal_(generator=generator)
    tensor.mul_(spread.mul_(0.5).exp_()).add_(offset)
    if others := [axis for axis in range(tensor.dim()) if axis not in kept]:
        longest = max(others, key=tensor.size)
        ramp = torch.linspace(-1, 1, tensor.size(longest), device=tensor.device)
        tensor.add_(_along(ramp, longest, tensor))


def emphasize_edges(tensor: Tensor, axes: Sequence[int]) -> None:
    """Give each axis's two ends half of the energy. Otherwise a lost tail hides in the rounding."""
    for axis in axes:
        if (size := tensor.size(axis)) > 4:
            factors = torch.full((size,), math.sqrt(0.5), device=tensor.device)
            factors[:: size - 1].fill_(min(math.sqrt(size / 4), _MAX_EMPHASIS))
            tensor.mul_(_along(factors, axis, tensor)).clamp_(-8 * _MAX_EMPHASIS, 8 * _MAX_EMPHASIS)


def _along(values: Tensor, axis: int, tensor: Tensor) -> Tensor:
    return values.to(tensor.dtype).view(-1, *[1] * (tensor.dim() - axis - 1))
