"""The cases that are convolutions, ordinary or transposed."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import voxkern
from voxkern.bench.cases import contenders, exact
from voxkern.bench.cases.case import Call, Case, Dtype, Function, Sizes, TensorSpec, by
from voxkern.bench.cases.contenders import Contender
from voxkern.bench.parsing import Int
from voxkern.conv import arguments as conv_arguments
from voxkern.conv.params import ConvParams, output_shape
from voxkern.runtime.tensor_meta import ceil_div


@dataclass(frozen=True)
class Convolution(Case):
    weight: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: Int = 1
    bias: bool = False
    output_padding: Sizes | None = None  # set only for a transposed convolution
    weight_dtype: Dtype | None = None  # if it is not the input's. The cast is then timed too.

    @property
    def peers(self) -> tuple[Contender, ...]:
        """PyTorch has kernels for few channels that take only contiguous tensors."""
        peers = [contenders.PYTORCH, contenders.PYTORCH_BENCHMARK]
        if self.layout == "channels_last" and (self.groups > 1 or min(self.weight[:2]) <= 4):
            peers.append(contenders.PYTORCH_CONTIGUOUS)
        return tuple(peers)

    @property
    def flops(self) -> int:
        met = math.prod(self.input if self._transposed else self.output)
        return 2 * met * math.prod(self.weight[1:])

    def flops_on(self, kernel: str) -> int:
        """Winograd multiplies 36 points for each 4x4 outputs, and not 9 taps for each one.

        Along depth, m planes take m + 2 points, or one fewer if the output cuts them short.
        """
        if not kernel.startswith("winograd"):
            return self.flops
        if along_depth := re.search(r"F\((\d),3\)", kernel):
            (whole, left), planes = divmod(self.output[2], m := int(along_depth[1])), self.output[2]
            return self.flops // (3 * planes) * (whole * (m + 2) + (left > 0) * (m + 1))
        windows = math.prod(self.output[:-2]) * math.prod(ceil_div(n, 4) for n in self.output[-2:])
        return 2 * 36 * windows * math.prod(self.weight[1:-2])

    @property
    def bytes(self) -> int:
        read = self.input
        if not self._transposed:  # a stride may skip pixels
            axes = zip(self.input[2:], self.output[2:], self.weight[2:], strict=True)
            read = (*read[:2], *(min(extent, outputs * taps) for extent, outputs, taps in axes))
        elements = sum(map(math.prod, (read, self.weight, self.output)))
        return elements * self.torch_dtype.itemsize

    @property
    def shapes(self) -> str:
        options = ("/", self.stride, 1), ("pad", self.padding, 0), ("dilation", self.dilation, 1)
        unusual = [f"{word} {by(sizes)}" for word, sizes, usual in options if max(sizes) > usual]
        return " ".join([super().shapes, "*", by(self.weight), *unusual])

    @property
    def operands(self) -> list[TensorSpec]:
        deviation = math.prod(self.weight[1:]) ** -0.5
        weight = TensorSpec("weight", self.weight, False, deviation, self.weight_dtype)
        return [*super().operands, weight, *[TensorSpec("bias", self.output[1:2])] * self.bias]

    @functools.cached_property
    def output(self) -> Sizes:
        return output_shape(self.input, self.weight, None, self.params)

    def _validate_own(self) -> None:
        rank = 3 if self.op.endswith("3d") else 2
        lengths = dict.fromkeys(("input", "weight"), rank + 2)
        lengths |= dict.fromkeys(("stride", "padding", "dilation"), rank)
        for name, length in lengths.items():
            if len(sizes := getattr(self, name)) != length:
                raise ValueError(f"{name} must have {length} sizes, not {list(sizes)}")
        if min(self.weight) < 1:
            raise ValueError(f"weight must have sizes of 1 or more, not {list(self.weight)}")
        if self._transposed != ("transpose" in self.op):
            raise ValueError("a transposed convolution has output_padding, and no other does")

    def call(self, op: Function, /, *tensors: Any) -> Any:
        return op(tensors[0], tensors[1], tensors[2] if tensors[2:] else None, *self._geometry)

    def function(self, contender: Contender) -> Function:
        if contender.algorithm == "direct":
            return super().function(contender)
        op = functools.partial(getattr(voxkern, self.op), algorithm=contender.algorithm)
        return functools.partial(self._call_ours, op)

    def ours(self, *tensors: Any) -> Any:
        return self._call_ours(getattr(voxkern, self.op), *tensors)

    def _call_ours(self, op: Function, *tensors: Any) -> Any:
        if self.weight_dtype is None:
            return self.call(op, *tensors)
        if self._transposed:  # these ops have no `cast_weight`
            input, weight, *bias = tensors
            return self.call(op, input, weight.to(input.dtype), *bias)
        return self.call(functools.partial(op, cast_weight=True), *tensors)

    def pytorch(self, *tensors: Any) -> Any:
        input, weight, *bias = tensors
        return self.call(getattr(F, self.op), input, weight.to(input.dtype), *bias)

    def shrunk(self) -> Self:
        if self.flops <= 2e7 and self.bytes <= 2**17:
            return self
        groups = min(self.groups, 2)
        in_channels, out_channels = min(self.weight[1], 32), min(self.weight[0] // self.groups, 32)
        axes = zip(self.input[2:], self.weight[2:], self.stride, self.dilation, strict=True)
        size = [min(extent, step * (taps - 1) + 3 * stride) for extent, taps, stride, step in axes]
        weight = (groups * out_channels, in_channels, *self.weight[2:])
        channels = weight[0] if self._transposed else groups * weight[1]
        input = (min(self.input[0], 2), channels, *size)
        return replace(self, input=input, weight=weight, groups=groups)

    def truth(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        bias = tensors[2] if self.bias else None
        return [exact.convolve(tensors[0], tensors[1], bias, self.params)]

    @property
    def _transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def _geometry(self) -> tuple[Any, ...]:
        """In PyTorch's order, which differs between the two kinds."""
        if self._transposed:
            return self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def params(self) -> ConvParams:
        names = "stride", "padding", "dilation", "groups", *["output_padding"] * self._transposed
        geometry = {name: getattr(self, name) for name in names}
        if self._transposed:
            return conv_arguments.parse_transposed_params(self.weight[2:], **geometry)
        return conv_arguments.parse_params(self.weight[2:], **geometry, padding_mode="zeros")


@dataclass(frozen=True)
class ConvolutionGradients(Convolution):
    """A convolution's dgrad and wgrad, timed together. The forward pass is not timed."""

    backward: bool = field(default=True, init=False)

    @property
    def flops(self) -> int:
        return 2 * super().flops

    @property
    def bytes(self) -> int:
        written = math.prod(self.input) + math.prod(self.weight)
        return super().bytes + written * self.torch_dtype.itemsize

    @property
    def operands(self) -> list[TensorSpec]:
        wanted = [operand._replace(needs_gradient=True) for operand in super().operands[:2]]
        pixels = 0, *range(2, len(self.input))
        return [*wanted, TensorSpec("gradient", self.output, summed=pixels)]

    def prepare(self, function: Function, tensors: Sequence[Tensor]) -> Call:
        *operands, gradient = tensors
        output = function(*operands)
        if not getattr(output, "requires_grad", False):
            raise TypeError("its result is not a tensor that can be differentiated")
        return lambda: torch.autograd.grad(output, operands, gradient)

    def truth(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        input, weight, gradient = (tensor.detach() for tensor in tensors)
        return exact.gradients(gradient, input, weight, self.params)


@dataclass(frozen=True)
class PatchEmbedding(Convolution):
    """Each image is one patch, so the equivalent GEMM is a peer too."""

    @property
    def peers(self) -> tuple[Contender, ...]:
        return *super().peers, contenders.MATMUL

    def function(self, contender: Contender) -> Function:
        if contender != contenders.MATMUL:
            return super().function(contender)
        size = (-1, self.weight[0], *[1] * len(self.stride))
        return lambda input, weight: (input.flatten(1) @ weight.flatten(1).T).view(size)
