"""The steps that recipes are made of. Each takes any layout, and returns channels-last."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from voxkern.conv.arguments import Window, check_tensors, parse_window
from voxkern.conv.ops import convolve
from voxkern.norm.ops import normalize_modulated
from voxkern.norm.problem import Norm
from voxkern.permute.ops import contiguous
from voxkern.runtime.nonlinearity import SILU, Nonlinearity

Pairs = tuple[tuple[int, int], ...]

REPEAT_FRAMES = ("replicate", "zeros", "zeros")


def conv(
    layer: Any,
    input: Tensor,
    padding: Pairs = (),
    padding_mode: str | tuple[str, ...] = "zeros",
    *,
    earlier: Tensor | None = None,
    upsample: int | tuple[int, ...] = 1,
    residual: Tensor | None = None,
) -> Tensor:
    """`padding` adds to the layer's own, from the first axis on. A 2D layer takes each frame."""
    weight = layer.weight if layer.weight.dim() == input.dim() else layer.weight.unsqueeze(2)
    check_tensors(input.dim() - 2, input, weight, layer.bias)
    own = layer.stride, layer.padding, layer.dilation, layer.groups
    window = _window(weight.shape[2:], *own, padding, padding_mode, upsample)
    return convolve(input, weight, layer.bias, window, earlier, residual, prefer_channels_last=True)


@functools.lru_cache(maxsize=1024)
def _window(
    size: Sequence[int],
    stride: tuple[int, ...],
    own_padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    padding: Pairs,
    *options: Any,
) -> Window:
    if len(stride) < len(size):
        stride, own_padding, dilation = (1, *stride), (0, *own_padding), (1, *dilation)
    padding += ((0, 0),) * (len(size) - len(padding))
    total = [(own + a, own + b) for own, (a, b) in zip(own_padding, padding, strict=True)]
    return parse_window(size, stride, total, dilation, groups, *options)


def pairs(sides: Sequence[int]) -> Pairs:
    """From the order that `F.pad` takes."""
    return tuple((sides[i], sides[i + 1]) for i in range(len(sides) - 2, -1, -2))


def group_norm(
    layer: Any, input: Tensor, *modulation: Tensor, activation: Nonlinearity = SILU
) -> Tensor:
    """`modulation` is nothing, or a scale and a shift, which are upsampled to the input's size."""
    norm = Norm("group_norm", layer.eps, activation, layer.num_groups, channels_last=True)
    return normalize_modulated(norm, input, layer.weight, layer.bias, *modulation)


def rms_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *modulation: Tensor
) -> Tensor:
    """Over the channels, and then SiLU."""
    norm = Norm("rms_norm", eps, SILU, channels_last=True)
    return normalize_modulated(norm, input, weight, bias, *modulation)


def last_frames(input: Tensor, earlier: Tensor | None, count: int, *, private: bool) -> Tensor:
    """What a causal layer keeps for its next chunk: up to `count` frames, and no more memory.

    Nobody else can reach a `private` input, and so change it.
    """
    missing = count - input.shape[2]
    if missing > 0 and earlier is not None:
        return torch.cat([earlier[:, :, -missing:], input], 2)
    return input if private and missing >= 0 else input[:, :, -count:].clone()


def depth_to_space(input: Tensor, factors: Sequence[int]) -> Tensor:
    """The channels count (channel, frame, row, column), and the last three move to their axes."""
    blocks = contiguous(input.unflatten(1, (-1, *factors)).permute(0, 5, 2, 6, 3, 7, 4, 1))
    return blocks.flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a child that the recipe does not know, whose code may depend on layouts."""
    with torch._C._EnableTorchFunction():
        return module(*args, **kwargs)
