"""A norm without its data. Dynamo traces this file, so sizes may be symbolic."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from voxkern.runtime.activation import IDENTITY, Activation
from voxkern.runtime.arguments import autocast_dtype, check_tensor
from voxkern.runtime.tensor_meta import TensorMeta


class Norm(NamedTuple):
    op: str  # the public op's name
    eps: float
    activation: Activation = IDENTITY
    groups: int = 1  # of a group norm
    dim: int = 1  # the channel axis
    floor: float = 0.0  # an RMS norm clamps its mean square to at least this
    residual_last: bool = False  # a residual is added after the activation, and not before it

    def reduced_dims(self, rank: int) -> tuple[int, ...]:
        """The axes that each channel's statistics span."""
        return (0,) * (self.op == "batch_norm") + tuple(range(2, rank))

    def reduced_count(self, shape: Sequence[int]) -> int:
        return math.prod([shape[dim] for dim in self.reduced_dims(len(shape))])


class Grouping(NamedTuple):
    """Which values of a norm's input share a mean and a variance."""

    channel_groups: int
    whole_batch: bool = False  # statistics span the batch, and not one image

    @classmethod
    def of(cls, norm: Norm, channels: int) -> Self:
        return cls(norm.groups if norm.op == "group_norm" else channels, norm.op == "batch_norm")

    @property
    def norm(self) -> Norm:
        op = "batch_norm" if self.whole_batch else "group_norm"
        return Norm(op, 0.0, groups=self.channel_groups)

    def statistics(self, shape: Sequence[int]) -> TensorMeta:
        return statistics_meta(self.norm.op, shape)


class Problem(NamedTuple):
    """The result is activation(normalized * weight + bias + residual)."""

    norm: Norm
    output: TensorMeta
    keeps_statistics: bool  # the computed statistics are a second output: see `statistics_meta`
    input: TensorMeta
    weight: TensorMeta | None = None  # contiguous (channels,), as are bias, mean and variance
    bias: TensorMeta | None = None
    slopes: TensorMeta | None = None  # PReLU weights, with any stride. They replace `slope`.
    residual: TensorMeta | None = None
    mean: TensorMeta | None = None  # if it and the variance are given, no statistics are computed
    variance: TensorMeta | None = None
    statistics: TensorMeta | None = None  # of the input, if the previous layer computed them

    @property
    def operands(self) -> tuple[TensorMeta | None, ...]:
        return self[3:]


class Backward(NamedTuple):
    norm: Norm
    wanted: tuple[bool, ...]  # which gradients: of the input, the weight, the bias and the slopes
    gradient: TensorMeta  # of the output
    input: TensorMeta  # this and the next five are as in `Problem`
    weight: TensorMeta | None = None
    bias: TensorMeta | None = None
    slopes: TensorMeta | None = None
    mean: TensorMeta | None = None
    variance: TensorMeta | None = None
    # Where a residual came before the activation: the output if that determines the activation's
    # gradient, as the next layer saves it anyway, or else the residual.
    kept: TensorMeta | None = None
    statistics: TensorMeta | None = None  # of the input, unless a mean and a variance were given
    added: TensorMeta | None = None  # the input's gradient from its other readers

    @property
    def operands(self) -> tuple[TensorMeta | None, ...]:
        return self[2:]

    def results(self) -> list[TensorMeta | None]:
        """The four gradients, or None where unwanted, and then the residual's if `kept` is set."""
        per_channel = self.weight, self.bias, self.slopes
        layouts = [
            output_layout(self.input, self.input.dtype),
            *(found and TensorMeta(found.shape, (1,), found.dtype) for found in per_channel),
        ]
        wanted = [each if wish else None for each, wish in zip(layouts, self.wanted, strict=True)]
        return [*wanted, self.kept and output_layout(self.input, self.gradient.dtype)]


def saved_for_activation(
    norm: Norm, slopes: object, residual: object
) -> Literal["output", "residual", None]:
    """Which tensor the backward pass needs as `Backward.kept`, for a norm with these operands."""
    if residual is None or norm.residual_last or norm.activation == IDENTITY:
        return None
    return "output" if norm.activation.keeps_sign and slopes is None else "residual"


def output_layout(input: TensorMeta, dtype: torch.dtype) -> TensorMeta:
    channels_last = len(input.shape) in (4, 5) and input.looks_channels_last()
    return TensorMeta.dense(input.shape, dtype, channels_last=channels_last)


def statistics_meta(op: str, shape: Sequence[int]) -> TensorMeta:
    """Means, variances, and what the means lost in rounding, for each channel of each image."""
    images = () if op == "batch_norm" else shape[:1]
    return TensorMeta.dense((3, *images, shape[1]), torch.float32, channels_last=False)


def check(norm: Norm, input: Tensor, **per_channel: Tensor | None) -> None:
    min_rank = {"rms_norm": 1, "instance_norm": 3}.get(norm.op, 2)
    if input.dim() < min_rank:
        raise (ValueError if norm.op == "instance_norm" else RuntimeError)(
            f"input must have at least {min_rank} axes, but has shape {tuple(input.shape)}"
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
