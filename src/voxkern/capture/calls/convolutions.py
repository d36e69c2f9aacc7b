"""Convolutions."""

from typing import Any

import torch
from torch import Tensor

from voxkern.capture.calls.translation import Call, Computed, Operand, Unknown, require, translates
from voxkern.capture.meta import dense_strides
from voxkern.conv.arguments import parse_params, parse_transposed_params
from voxkern.conv.params import ConvParams, output_shape
from voxkern.conv.precision import CudnnSettings
from voxkern.fusion.convolution import Conv
from voxkern.fusion.graph import Node, reshaped

NAMES = "conv2d conv3d conv_transpose2d conv_transpose3d cudnn_convolution"
FUNCTIONS = frozenset(getattr(torch, name) for name in NAMES.split())


@translates("conv2d conv3d", torch, starts=True)
def _conv(
    call: Call,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Computed:
    require(
        isinstance(padding, (int, str)) or set(map(type, padding)) == {int},
        "its padding is unusual",
    )
    params = _parsed(parse_params, weight.shape[2:], stride, padding, dilation, groups, "zeros")
    return _convolution(
        call, input, weight, bias, Conv(params, CudnnSettings.now()), int(call.name[-2])
    )


@translates("conv_transpose2d conv_transpose3d", torch, starts=True)
def _conv_transpose(
    call: Call,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Computed:
    geometry = stride, padding, output_padding, groups, dilation
    params = _parsed(parse_transposed_params, weight.shape[2:], *geometry)
    return _convolution(
        call, input, weight, bias, Conv(params, CudnnSettings.now()), int(call.name[-2])
    )


@translates("cudnn_convolution", torch, starts=True)
def _cudnn_convolution(
    call: Call,
    input: Operand,
    weight: Operand,
    padding: Any,
    stride: Any,
    dilation: Any,
    groups: int,
    benchmark: bool,
    deterministic: bool,
    allow_tf32: bool,
) -> Computed:
    require(
        call.device.type == "cuda" and len(input.shape) == len(weight.shape), "cuDNN refuses it"
    )
    params = _parsed(parse_params, weight.shape[2:], stride, padding, dilation, groups, "zeros")
    cudnn = CudnnSettings(True, deterministic, "tf32" if allow_tf32 else "ieee")
    return _convolution(call, input, weight, None, Conv(params, cudnn), len(weight.shape) - 2)


def _convolution(
    call: Call, input: Operand, weight: Operand, bias: Operand | None, conv: Conv, rank: int
) -> Computed:
    unbatched = len(weight.shape) - len(input.shape)
    require(
        rank in (2, 3) and len(weight.shape) == rank + 2 and unbatched in (0, 1), "its ranks differ"
    )
    dtype, kind = input.meta.dtype, call.device.type
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    else:
        require(
            all(each.meta.dtype == dtype for each in (weight, bias) if each), "its types differ"
        )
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
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Unknown("PyTorch needs its data to choose a format")


def _is_channels_last(
    call: Call, input: Operand, weight: Operand, params: ConvParams, dtype: torch.dtype
) -> bool:
    """The stock result. Some of PyTorch's kernels follow their operands, and some do not."""
    shape, strides = input.shape, input.meta.strides
    if len(shape) < len(weight.shape):
        shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
    batch = input.meta.layout._replace(shape=shape, strides=strides)
    if not (batch.looks_channels_last() or weight.meta.looks_channels_last):
        return False
    if call.name == "cudnn_convolution":
        return True
    tensors = [
        Tensor._make_wrapper_subclass(_WithoutData, *layout[:2], dtype=dtype, device=call.device)
        for layout in (batch, weight.meta.layout)
    ]
    padding, added = params.before, (0,) * len(params.stride)
    if params.transposed:
        axes = zip(params.dilation, weight.shape[2:], params.before, strict=True)
        padding = tuple([gap * (taps - 1) - before for gap, taps, before in axes])
        added = tuple([after - before for before, after in params.padding])
    stride = params.in_dilation if params.transposed else params.stride
    geometry = stride, padding, params.dilation, params.transposed, added, params.groups
    kernel = _parsed(torch._C._select_conv_backend, *tensors, None, *geometry)
    memory_format = _parsed(torch._C._conv_determine_backend_memory_format, *tensors, kernel)
    return bool(memory_format != torch.contiguous_format)
