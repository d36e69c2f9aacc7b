"""A norm without its data. Dynamo traces this file, so sizes may be symbolic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from voxkern.runtime.arguments import autocast_dtype, check_tensor
from voxkern.runtime.layout import Layout
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity


class Norm(NamedTuple):
    op: str  # the public op's name
    eps: float
    activation: Nonlinearity = IDENTITY
    groups: int = 1  # of a group norm
    dim: int = 1  # the channels'
    channels_last: bool = False  # for the output, whatever the input is

    def measured_dims(self, rank: int) -> tuple[int, ...]:
        """The axes that each channel's statistics span."""
        return (0,) * (self.op == "batch_norm") + tuple(range(2, rank))

    def measured_count(self, input: Tensor) -> int:
        return math.prod([input.shape[dim] for dim in self.measured_dims(input.dim())])


class Problem(NamedTuple):
    """The result is activation((standardized * weight + bias) * scale + shift)."""

    input: Layout
    weight: Layout | None  # this and the next three: contiguous, with a value for each channel
    bias: Layout | None
    mean: Layout | None  # given, and so not measured
    variance: Layout | None
    scale: Layout | None  # this and the next are upsampled to the input, whose sizes theirs divide
    shift: Layout | None
    norm: Norm
    output: Layout
    keeps_statistics: bool = False  # the measured means and variances are outputs too


def output_layout(input: Layout, dtype: torch.dtype, channels_last: bool = False) -> Layout:
    channels_last = channels_last or (len(input.shape) in (4, 5) and input.looks_channels_last())
    return Layout.dense(input.shape, dtype, channels_last=channels_last)


def check(norm: Norm, input: Tensor, **per_channel: Tensor | None) -> None:
    least_rank = {"rms_norm": 1, "instance_norm": 3}.get(norm.op, 2)
    if input.dim() < least_rank:
        raise RuntimeError(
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
