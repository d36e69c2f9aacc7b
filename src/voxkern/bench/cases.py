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
from voxkern.bench.contenders import COMPILED, PYTORCH, Contender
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
    count: int = field(default=1, kw_only=True)  # of such calls in a workload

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

    def function(self, contender: Contender) -> Function:
        if contender.compiled:
            torch.compiler.reset()  # or Dynamo would stop compiling after a few cases
            return torch.compile(self.pytorch, dynamic=False, fullgraph=True)
        return self.ours if contender.backend else self.pytorch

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

    activation: str | None
    groups: int = 1  # of a group norm
    backward: bool = False  # then both passes are timed, and the gradients are checked

    @property
    def rounds_off(self) -> bool:
        return True

    @property
    def bytes(self) -> int:
        return (5 if self.backward else 2) * math.prod(self.input) * self.torch_dtype.itemsize

    def ours(self, *tensors: Any) -> Any:
        return self._call(getattr(voxkern, self.op), *tensors, activation=self.activation)

    def pytorch(self, *tensors: Any) -> Any:
        if self.op == "rms_norm":
            input, weight, bias = tensors
            output = F.rms_norm(input.movedim(1, -1), weight.shape, weight, eps=1e-6) + bias
            output = output.movedim(-1, 1)
        else:
            output = self._call(getattr(F, self.op), *tensors)
        return getattr(F, self.activation)(output) if self.activation else output

    def shrunk(self) -> Self:
        size = [min(extent, 5) for extent in self.input]
        return replace(self, input=(size[0], 8, *size[2:]), groups=min(self.groups, 2))

    def tensors(self, device: torch.device) -> list[Tensor]:
        per_channel = [self._random(self.input[1:2], device, seed) for seed in (1, 2)]
        operands = [*super().tensors(device), *per_channel]
        if not self.backward:
            return operands
        return [*(each.requires_grad_() for each in operands), self._random(self.input, device, 3)]

    def run(self, function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        output = function(*tensors[:3])
        return torch.autograd.grad(output, tensors[:3], tensors[3]) if self.backward else [output]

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
