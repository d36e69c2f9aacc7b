"""The cases that are convolutions, ordinary or transposed."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import voxkern
from voxkern.bench.cases import Call, Case, Function, Sizes
from voxkern.bench.contenders import (
    MATMUL,
    PYTORCH,
    PYTORCH_BENCHMARK,
    PYTORCH_CONTIGUOUS,
    Contender,
)
from voxkern.conv import arguments as conv_arguments
from voxkern.conv import exact


@dataclass(frozen=True)
class Convolution(Case):
    weight: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int = 1
    bias: bool = False
    output_padding: Sizes | None = None  # of a transposed one
    weight_dtype: str | None = None  # if it is not the input's. The cast is then timed too.

    @property
    def peers(self) -> tuple[Contender, ...]:
        """PyTorch has kernels for few channels that take only contiguous tensors."""
        peers = [PYTORCH, PYTORCH_BENCHMARK]
        if self.layout == "channels_last" and (self.groups > 1 or min(self.weight[:2]) <= 4):
            peers.append(PYTORCH_CONTIGUOUS)
        return tuple(peers)

    @property
    def rounds_off(self) -> bool:
        return True

    @property
    def flops(self) -> int:
        met = math.prod(self.input) if self._transposed else self._outputs
        return 2 * met * math.prod(self.weight[1:])

    @property
    def bytes(self) -> int:
        elements = math.prod(self.input) + math.prod(self.weight) + self._outputs
        return elements * self.torch_dtype.itemsize

    def ours(self, *tensors: Any) -> Any:
        casts = {"cast_weight": True} if self.weight_dtype else {}
        return getattr(voxkern, self.op)(*tensors, **self._geometry, **casts)

    def pytorch(self, *tensors: Any) -> Any:
        input, weight, *bias = tensors
        return getattr(F, self.op)(input, weight.to(input.dtype), *bias, **self._geometry)

    def shrunk(self) -> Self:
        groups = min(self.groups, 2)
        in_channels, out_channels = min(self.weight[1], 32), min(self.weight[0] // self.groups, 32)
        axes = zip(self.input[2:], self.weight[2:], self.stride, self.dilation, strict=True)
        size = [min(extent, step * (taps - 1) + 3 * stride) for extent, taps, stride, step in axes]
        weight = (groups * out_channels, in_channels, *self.weight[2:])
        input = (
            min(self.input[0], 2),
            weight[0] if self._transposed else groups * weight[1],
            *size,
        )
        return replace(self, input=input, weight=weight, groups=groups)

    def tensors(self, device: torch.device) -> list[Tensor]:
        weight = self._random(self.weight, device, 1, math.prod(self.weight[1:]) ** -0.5)
        weight = weight.to(getattr(torch, self.weight_dtype or self.dtype))
        bias = [self._random(self._output[1:2], device, 2)] if self.bias else []
        return [*super().tensors(device), weight, *bias]

    def truth(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        bias = tensors[2] if self.bias else None
        return [exact.convolve(tensors[0], tensors[1], bias, self._window)]

    @property
    def _transposed(self) -> bool:
        return self.output_padding is not None

    @functools.cached_property
    def _geometry(self) -> dict[str, Any]:
        names = "stride", "padding", "dilation", "groups", *["output_padding"] * self._transposed
        return {name: getattr(self, name) for name in names}

    @property
    def _window(self) -> conv_arguments.Window:
        if self._transposed:
            return conv_arguments.parse_transposed_window(self.weight[2:], **self._geometry)
        return conv_arguments.parse_window(self.weight[2:], **self._geometry, padding_mode="zeros")

    @property
    def _outputs(self) -> int:
        return math.prod(self._output)

    @property
    def _output(self) -> Sizes:
        return conv_arguments.output_shape(self.input, self.weight, None, self._window)


@dataclass(frozen=True)
class ConvolutionGradients(Convolution):
    """Those of the input and the weight. The forward pass is not timed."""

    backward: bool = field(default=True, init=False)

    @property
    def flops(self) -> int:
        return 2 * super().flops

    @property
    def bytes(self) -> int:
        return 2 * super().bytes - self._outputs * self.torch_dtype.itemsize

    def tensors(self, device: torch.device) -> list[Tensor]:
        operands = [operand.requires_grad_() for operand in super().tensors(device)[:2]]
        return [*operands, self._random(self._output, device, 3)]

    def prepare(self, function: Function, tensors: Sequence[Tensor]) -> Call:
        *operands, gradient = tensors
        output = functools.cache(lambda: function(*operands))  # under the contender's backend
        return lambda: torch.autograd.grad(output(), operands, gradient, retain_graph=True)

    def truth(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        input, weight, gradient = (tensor.detach() for tensor in tensors)
        return exact.gradients(gradient, input, weight, self._window)


@dataclass(frozen=True)
class PatchEmbedding(Convolution):
    """Each image is one patch, so the equal matrix product is a peer too."""

    @property
    def peers(self) -> tuple[Contender, ...]:
        return *super().peers, MATMUL

    def function(self, contender: Contender) -> Function:
        if contender != MATMUL:
            return super().function(contender)
        size = (-1, self.weight[0], *[1] * len(self.stride))
        return lambda input, weight: (input.flatten(1) @ weight.flatten(1).T).view(size)
