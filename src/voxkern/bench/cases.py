"""What is measured: one call, described without data. Fields follow PyTorch's conventions."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import voxkern
from voxkern.bench.contenders import COMPILED, PYTORCH, PYTORCH_BENCHMARK, Contender
from voxkern.conv import arguments as conv_arguments
from voxkern.conv import reference as conv_reference
from voxkern.pool import problem as pool_problem
from voxkern.reduce import reference as reduce_reference
from voxkern.runtime.layout import Layout

Sizes = tuple[int, ...]
Function = Callable[..., Any]
Call = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Case(ABC):
    name: str
    op: str
    input: Sizes
    dtype: str = field(default="bfloat16", kw_only=True)
    layout: str = field(default="contiguous", kw_only=True)  # or "channels_last"

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def peers(self) -> tuple[Contender, ...]:
        return PYTORCH, COMPILED

    @property
    def rounds_off(self) -> bool:
        """Otherwise a result must equal the truth."""
        return False

    @property
    def flops(self) -> int:
        """On tensor cores."""
        return 0

    @property
    @abstractmethod
    def bytes(self) -> int:
        """With each operand read once, and each result written once."""

    @abstractmethod
    def ours(self, *tensors: Any) -> Any: ...

    @abstractmethod
    def pytorch(self, *tensors: Any) -> Any: ...

    def shrunk(self) -> Self:
        """The same kind of call, at a size that Triton's interpreter finishes in a moment."""
        most = round(4000 ** (1 / len(self.input)))
        return replace(self, input=tuple(min(size, most) for size in self.input))

    def tensors(self, device: torch.device) -> list[Tensor]:
        """The same random data in every process."""
        return [self._random(self.input, device, seed=0)]

    def run(self, function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        results = function(*tensors)
        return [results] if isinstance(results, Tensor) else results

    def prepare(self, function: Function, tensors: Sequence[Tensor]) -> Call:
        """The call that is timed."""
        return functools.partial(self.run, function, tensors)

    def truth(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.run(self.pytorch, [tensor.double() for tensor in tensors])

    def _random(
        self, shape: Sizes, device: torch.device, seed: int, deviation: float = 1
    ) -> Tensor:
        last = self.layout == "channels_last" and len(shape) > 1
        tensor = Layout.dense(shape, self.torch_dtype, channels_last=last).empty(device)
        return tensor.normal_(0, deviation, generator=torch.Generator(device).manual_seed(seed))


@dataclass(frozen=True)
class Convolution(Case):
    weight: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int = 1
    bias: bool = False

    @property
    def peers(self) -> tuple[Contender, ...]:
        return PYTORCH, PYTORCH_BENCHMARK

    @property
    def rounds_off(self) -> bool:
        return True

    @property
    def flops(self) -> int:
        return 2 * self._outputs * math.prod(self.weight[1:])

    @property
    def bytes(self) -> int:
        elements = math.prod(self.input) + math.prod(self.weight) + self._outputs
        return elements * self.torch_dtype.itemsize

    def ours(self, *tensors: Any) -> Any:
        return self._call(getattr(voxkern, self.op), *tensors)

    def pytorch(self, *tensors: Any) -> Any:
        return self._call(getattr(F, self.op), *tensors)

    def shrunk(self) -> Self:
        groups = min(self.groups, 2)
        in_channels, out_channels = min(self.weight[1], 32), min(self.weight[0] // self.groups, 32)
        axes = zip(self.input[2:], self.weight[2:], self.stride, self.dilation, strict=True)
        size = [min(extent, step * (taps - 1) + 3 * stride) for extent, taps, stride, step in axes]
        input = (min(self.input[0], 2), groups * in_channels, *size)
        weight = (groups * out_channels, in_channels, *self.weight[2:])
        return replace(self, input=input, weight=weight, groups=groups)

    def tensors(self, device: torch.device) -> list[Tensor]:
        weight = self._random(self.weight, device, 1, math.prod(self.weight[1:]) ** -0.5)
        bias = [self._random(self.weight[:1], device, 2)] if self.bias else []
        return [*super().tensors(device), weight, *bias]

    def truth(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        bias = tensors[2] if self.bias else None
        return [conv_reference.exact(tensors[0], tensors[1], bias, self._window)]

    def _call(self, op: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return op(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    @property
    def _window(self) -> conv_arguments.Window:
        geometry = self.stride, self.padding, self.dilation
        return conv_arguments.parse_window(self.weight[2:], *geometry, self.groups, "zeros")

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
        return conv_reference.exact_gradients(gradient, input, weight, self._window)


@dataclass(frozen=True)
class Pooling(Case):
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes = (1, 1, 1)
    ceil_mode: bool = False
    backward: bool = False  # then both passes are timed, and the gradient is checked

    @property
    def rounds_off(self) -> bool:
        return self.backward

    @property
    def bytes(self) -> int:
        elements = math.prod(self.input) + math.prod(self._output)
        return (1 + self.backward) * elements * self.torch_dtype.itemsize

    def ours(self, *tensors: Any) -> Any:
        return voxkern.max_pool3d(tensors[0], *self._window)

    def pytorch(self, *tensors: Any) -> Any:
        return F.max_pool3d(
            tensors[0], self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode
        )

    def tensors(self, device: torch.device) -> list[Tensor]:
        (input,) = super().tensors(device)
        return (
            [input.requires_grad_(), self._random(self._output, device, 1)]
            if self.backward
            else [input]
        )

    def run(self, function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        output = function(tensors[0])
        return torch.autograd.grad(output, tensors[0], tensors[1]) if self.backward else [output]

    @property
    def _window(self) -> pool_problem.Window:
        return pool_problem.Window(
            self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode
        )

    @property
    def _output(self) -> Sizes:
        return pool_problem.output_shape(self.input, self._window)


@dataclass(frozen=True)
class Reduction(Case):
    dims: Sizes

    @property
    def rounds_off(self) -> bool:
        return self.op in ("sum", "mean", "var_mean")

    @property
    def bytes(self) -> int:
        size = self.torch_dtype.itemsize
        results = math.prod(n for dim, n in enumerate(self.input) if dim not in self.dims)
        each = {"argmax": 8, "argmin": 8, "var_mean": 2 * size}.get(self.op, size)
        return math.prod(self.input) * size + results * each

    def ours(self, *tensors: Any) -> Any:
        return getattr(voxkern, self.op)(tensors[0], self.dims)

    def pytorch(self, *tensors: Any) -> Any:
        return reduce_reference.reduce(self.op, tensors[0], self.dims, keepdim=False, correction=1)


@dataclass(frozen=True)
class Normalization(Case):
    """With a weight and a bias, and the input's own statistics."""

    activation: str
    groups: int = 1  # of a group norm

    @property
    def rounds_off(self) -> bool:
        return True

    @property
    def bytes(self) -> int:
        return 2 * math.prod(self.input) * self.torch_dtype.itemsize

    def ours(self, *tensors: Any) -> Any:
        return self._call(getattr(voxkern, self.op), *tensors, activation=self.activation)

    def pytorch(self, *tensors: Any) -> Any:
        if self.op != "rms_norm":
            return getattr(F, self.activation)(self._call(getattr(F, self.op), *tensors))
        input, weight, bias = tensors
        output = F.rms_norm(input.movedim(1, -1), weight.shape, weight, eps=1e-6) + bias
        return getattr(F, self.activation)(output.movedim(-1, 1))

    def shrunk(self) -> Self:
        size = [min(extent, 5) for extent in self.input]
        return replace(self, input=(size[0], 8, *size[2:]), groups=min(self.groups, 2))

    def tensors(self, device: torch.device) -> list[Tensor]:
        per_channel = [self._random(self.input[1:2], device, seed) for seed in (1, 2)]
        return [*super().tensors(device), *per_channel]

    def _call(self, op: Function, input: Tensor, *per_channel: Tensor, **options: Any) -> Any:
        if self.op == "rms_norm":
            return op(input, *per_channel, **options)
        if self.op == "group_norm":
            return op(input, self.groups, *per_channel, **options)
        return op(input, None, None, *per_channel, True, **options)


@dataclass(frozen=True)
class Permutation(Case):
    dims: Sizes

    @property
    def bytes(self) -> int:
        return 2 * math.prod(self.input) * self.torch_dtype.itemsize

    def ours(self, *tensors: Any) -> Any:
        return voxkern.permute(tensors[0], self.dims)

    def pytorch(self, *tensors: Any) -> Any:
        return tensors[0].permute(self.dims).contiguous()
