"""The steps that recipes are made of. Each takes any layout, and returns channels-last."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.conv.arguments import Window, check_tensors, parse_window
from voxkern.conv.ops import convolve, convolve_and_normalize
from voxkern.models.layers import transposed_window
from voxkern.norm.ops import normalize_modulated
from voxkern.norm.problem import Norm
from voxkern.permute.ops import contiguous
from voxkern.runtime.arguments import autocast_dtype
from voxkern.runtime.backend import beside_hopper
from voxkern.runtime.nonlinearity import IDENTITY, SILU, Nonlinearity

Pairs = tuple[tuple[int, int], ...]

REPEAT_FRAMES = ("replicate", "zeros", "zeros")


class Rms(NamedTuple):
    """An RMS norm over the channels, and then SiLU."""

    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    modulation: tuple[Tensor, ...] = ()  # as for `group_norm`

    def __call__(self, input: Tensor) -> Tensor:
        norm = Norm("rms_norm", self.eps, SILU, channels_last=True)
        return normalize_modulated(norm, input, self.weight, self.bias, *self.modulation)


def conv(
    layer: Any,
    input: Tensor,
    padding: Pairs = (),
    padding_mode: str | tuple[str, ...] = "zeros",
    *,
    earlier: Tensor | None = None,
    upsample: int | tuple[int, ...] = 1,
    residual: Tensor | None = None,
    activation: Nonlinearity = IDENTITY,
    then: Rms | None = None,
    bias_cancels: bool = False,
) -> Tensor:
    """`padding` adds to the layer's own, from the first axis on. A 2D layer takes each frame."""
    if residual is not None and autocast_dtype(input) not in (None, residual.dtype):
        narrow = conv(layer, input, padding, padding_mode, earlier=earlier, upsample=upsample)
        total = activation(narrow + residual)  # in the wider type
        return then(total) if then else total
    weight, bias = layer.weight, layer.bias
    weight = weight if weight.dim() == input.dim() else weight.unsqueeze(2)
    check_tensors(input.dim() - 2, input, weight, bias)
    own = layer.stride, layer.padding, layer.dilation, layer.groups
    window = _window(weight.shape[2:], *own, padding, padding_mode, upsample)
    if then and residual is None and then.bias is None and not then.modulation:
        output = convolve_and_normalize(input, weight, bias, window, earlier, then.weight, then.eps)
        if output is not None:
            return output
    operands = input, weight, bias, window, earlier, residual, activation
    output = convolve(*operands, channels_last=True, bias_cancels=bias_cancels)
    return then(output) if then else output


def conv_transpose(layer: Any, input: Tensor, *, bias_cancels: bool) -> Tensor:
    weight, bias = layer.weight, layer.bias
    check_tensors(input.dim() - 2, input, weight, bias)
    operands = input, weight, bias, transposed_window(layer, weight, layer.output_padding)
    with beside_hopper():
        return convolve(*operands, channels_last=True, bias_cancels=bias_cancels)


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


def last_frames(input: Tensor, earlier: Tensor | None, count: int, *, private: bool) -> Tensor:
    """What a causal layer keeps for its next chunk: up to `count` frames, and no more memory.

    Nobody else can reach a `private` input, and so change it.
    """
    missing = count - input.shape[2]
    if missing > 0 and earlier is not None:
        return torch.cat([earlier[:, :, -missing:], input], 2)
    return input if private and missing >= 0 else input[:, :, -count:].clone()


def depth_to_space(blocks: Tensor) -> Tensor:
    """From (image, channel, 3 axes within a block, 3 axes of blocks) to a video."""
    video = contiguous(blocks.permute(0, 5, 2, 6, 3, 7, 4, 1))
    return video.flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def call(module: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a child that the recipe does not know, whose code may depend on layouts."""
    with torch._C._EnableTorchFunction():
        return module(*args, **kwargs)
