"""The steps that recipes are made of. Each takes any layout, and returns channels-last."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxkern.conv.arguments import check_tensors, parse_window
from voxkern.conv.ops import convolve
from voxkern.models.layers import transposed_window
from voxkern.runtime.arguments import autocast_dtype
from voxkern.runtime.backend import beside_hopper
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity

_window = functools.lru_cache(maxsize=1024)(parse_window)


def conv(
    layer: Any,
    input: Tensor,
    *,
    residual: Tensor | None = None,
    activation: Nonlinearity = IDENTITY,
    bias_cancels: bool = False,
) -> Tensor:
    if residual is not None and autocast_dtype(input) not in (None, residual.dtype):
        return activation(conv(layer, input) + residual)  # in the wider type
    weight, bias = layer.weight, layer.bias
    check_tensors(input.dim() - 2, input, weight, bias)
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    operands = input, weight, bias, _window(weight.shape[2:], *geometry, "zeros")
    return convolve(
        *operands, None, residual, activation, channels_last=True, bias_cancels=bias_cancels
    )


def conv_transpose(layer: Any, input: Tensor, *, bias_cancels: bool) -> Tensor:
    weight, bias = layer.weight, layer.bias
    check_tensors(input.dim() - 2, input, weight, bias)
    operands = input, weight, bias, transposed_window(layer, weight, layer.output_padding)
    with beside_hopper():
        return convolve(*operands, channels_last=True, bias_cancels=bias_cancels)


def call(module: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a child that the recipe does not know, whose code may depend on layouts."""
    with torch._C._EnableTorchFunction():
        return module(*args, **kwargs)
