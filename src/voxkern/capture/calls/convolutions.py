"""Translations of convolutions."""

import functools
from typing import Any

import torch
from torch import Tensor

from voxkern.capture.calls.translation import (
    Computed,
    OpCall,
    TensorArg,
    Unknown,
    require,
    translates,
)
from voxkern.capture.meta import dense_strides
from voxkern.conv.arguments import parse_params, parse_transposed_params
from voxkern.conv.params import ConvParams, output_shape
from voxkern.conv.precision import CudnnSettings
from voxkern.fusion.convolution import Conv
from voxkern.fusion.graph import Node, reshaped
from voxkern.runtime import torch_internals as internals

NAMES = "conv2d conv3d conv_transpose2d conv_transpose3d cudnn_convolution"
FUNCTIONS = frozenset(getattr(torch, name) for name in NAMES.split())


@translates("conv2d conv3d", torch, starts=True)
def _conv(
    call: OpCall,
    input: TensorArg,
    weight: TensorArg,
    bias: TensorArg | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Computed:
    usual = isinstance(padding, (int, str)) or set(map(type, padding)) == {int}
    require(usual, "its padding is unusual")
    params = _parsed(parse_params, weight.shape[2:], stride, padding, dilation, groups, "zeros")
    return _convolution(call, input, weight, bias, Conv(params, CudnnSettings.now()))


@translates("conv_transpose2d conv_transpose3d", torch, starts=True)
def _conv_transpose(
    call: OpCall,
    input: TensorArg,
    weight: TensorArg,
    bias: TensorArg | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Computed:
    geometry = stride, padding, output_padding, groups, dilation
    params = _parsed(parse_transposed_params, weight.shape[2:], *geometry)
    return _convolution(call, input, weight, bias, Conv(params, CudnnSettings.now()))


@translates("cudnn_convolution", torch, starts=True)
def _cudnn_convolution(
    call: OpCall,
    input: TensorArg,
    weight: TensorArg,
    padding: Any,
    stride: Any,
    dilation: Any,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
) -> Computed:
    is_batch = len(input.shape) == len(weight.shape)
    require(call.device.type == "cuda" and is_batch, "cuDNN refuses it")
    params = _parsed(parse_params, weight.shape[2:], stride, padding, dilation, groups, "zeros")
    cudnn = CudnnSettings(True, deterministic, "tf32" if allow_tf32 else "ieee")
    return _convolution(call, input, weight, None, Conv(params, cudnn))


def _convolution(
    call: OpCall, input: TensorArg, weight: TensorArg, bias: TensorArg | None, conv: Conv
) -> Computed:
    rank, unbatched = len(weight.shape) - 2, len(weight.shape) - len(input.shape)
    suits_name = call.name == "cudnn_convolution" or call.name.endswith(f"{rank}d")
    require(rank in (2, 3) and suits_name and unbatched in (0, 1), "its ranks differ")
    dtype, kind = input.meta.dtype, call.device.type
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    else:
        require({each.meta.dtype for each in (weight, bias) if each} == {dtype}, "its types differ")
    batch = reshaped(input.node, (1,) * unbatched + input.shape)
    shape = _parsed(output_shape, batch.shape, weight.shape, bias and bias.shape, conv.params)
    node = Node("conv", (batch, weight.node, bias and bias.node, *[None] * 4), shape, dtype, conv)
    strides = dense_strides(shape, _is_channels_last(call, input, weight, conv.params, dtype))
    return Computed(reshaped(node, shape[unbatched:]), strides[unbatched:])


def _parsed(parse: Any, *arguments: Any) -> Any:
    try:
        return parse(*arguments)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Unknown(str(error)) from error


class _WithoutData(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Unknown("PyTorch needs its data to choose a format")


def _is_channels_last(
    call: OpCall, input: TensorArg, weight: TensorArg, params: ConvParams, dtype: torch.dtype
) -> bool:
    """Whether PyTorch's result is channels-last. Only some of its kernels follow their operands."""
    shape, strides = input.shape, input.meta.strides
    if len(shape) < len(weight.shape):
        shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
    batch = input.meta.layout._replace(shape=shape, strides=strides)
    if not (batch.looks_channels_last() or weight.meta.looks_channels_last):
        return False
    if call.name == "cudnn_convolution":
        return True
    make = functools.partial(internals.make_wrapper_subclass, dtype=dtype, device=call.device)
    tensors = [make(_WithoutData, *layout[:2]) for layout in (batch, weight.meta.layout)]
    stride, padding, added = params.for_torch(weight.shape[2:])
    geometry = stride, padding, params.dilation, params.transposed, added, params.groups
    kernel = _parsed(internals.select_conv_backend, *tensors, None, *geometry)
    memory_format = _parsed(internals.conv_memory_format, *tensors, kernel)
    return bool(memory_format != torch.contiguous_format)
