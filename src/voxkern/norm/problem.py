"""A norm without its data. Dynamo traces this file, so sizes may be symbolic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from voxkern.runtime.arguments import autocast_dtype, check_tensor
from voxkern.runtime.layout import Layout
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity

NORM_SCHEMA = "str op, float eps, str activation, float slope, int groups, int dim"


class Norm(NamedTuple):
    op: str  # the public op's name
    eps: float
    activation: Nonlinearity = IDENTITY
    groups: int = 1  # of a group norm
    dim: int = 1  # the channels'

    @property
    def flat(self) -> tuple[Any, ...]:
        """As `NORM_SCHEMA` has it."""
        return self.op, self.eps, *self.activation, self.groups, self.dim

    @classmethod
    def from_flat(cls, op: str, eps: float, name: str, slope: float, groups: int, dim: int) -> Self:
        return cls(op, eps, Nonlinearity(name, slope), groups, dim)

    def measured_dims(self, rank: int) -> tuple[int, ...]:
        """The axes that each channel's statistics span."""
        return (0,) * (self.op == "batch_norm") + tuple(range(2, rank))

    def measured_count(self, input: Tensor) -> int:
        return math.prod([input.shape[dim] for dim in self.measured_dims(input.dim())])


class Problem(NamedTuple):
    """The result is activation(standardized * weight + bias + residual)."""

    input: Layout
    weight: Layout | None  # this and the next three: contiguous, with a value for each channel
    bias: Layout | None
    mean: Layout | None  # given, and so not measured
    variance: Layout | None
    residual: Layout | None
    norm: Norm
    output: Layout
    keeps_statistics: bool = False  # as a second output: see `statistics_layout`


class Backward(NamedTuple):
    input: Layout
    gradient: Layout  # of the output
    weight: Layout | None  # this and the next three: contiguous
    bias: Layout | None
    mean: Layout | None  # this and the next, where they were given
    variance: Layout | None
    statistics: Layout | None  # where they were measured
    norm: Norm
    wanted: tuple[bool, ...]  # of the input, the weight and the bias

    def results(self) -> list[Layout | None]:
        affine = [found and Layout(found.shape, (1,), found.dtype) for found in self[2:4]]
        layouts = output_layout(self.input, self.input.dtype), *affine
        return [layout if wish else None for layout, wish in zip(layouts, self.wanted, strict=True)]


def output_layout(input: Layout, dtype: torch.dtype) -> Layout:
    channels_last = len(input.shape) in (4, 5) and input.looks_channels_last()
    return Layout.dense(input.shape, dtype, channels_last=channels_last)


def statistics_layout(op: str, shape: Sequence[int]) -> Layout:
    """Means, variances, and what the means lost in rounding, for each channel of each image."""
    images = () if op == "batch_norm" else shape[:1]
    return Layout.dense((3, *images, shape[1]), torch.float32, channels_last=False)


def check(norm: Norm, input: Tensor, **per_channel: Tensor | None) -> None:
    least_rank = {"rms_norm": 1, "instance_norm": 3}.get(norm.op, 2)
    if input.dim() < least_rank:
        raise (ValueError if norm.op == "instance_norm" else RuntimeError)(
            f"input must have at least {least_rank} axes, but has shape {tuple(input.shape)}"
        )
    channels = input.shape[norm.dim]
    if channels % norm.groups:
        raise RuntimeError(
            f"num_groups={norm.groups} must divide the channels of shape {tuple(input.shape)}"
        )
    for name, tensor in per_channel.items():
        if tensor is None:
            continue
        check_tensor(name, tensor)
        if tensor.shape != (channels,):
            raise RuntimeError(
                f"{name} must have shape ({channels},), but has shape {tuple(tensor.shape)}"
            )
        if tensor.device != input.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")
        if tensor.dtype not in (input.dtype, torch.float32) and not autocast_dtype(input):
            raise RuntimeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")
