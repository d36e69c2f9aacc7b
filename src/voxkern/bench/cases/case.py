"""One call of an op, described without data. Fields follow PyTorch's conventions."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

import voxkern
from voxkern.bench.cases.contenders import COMPILED, PYTORCH, Contender
from voxkern.bench.cases.data import Data, emphasize_edges
from voxkern.bench.parsing import Int
from voxkern.runtime.tensor_meta import TensorMeta

Sizes = tuple[Int, ...]
Function = Callable[..., Any]
Call = Callable[[], Sequence[Tensor]]
Dtype = Literal["bfloat16", "float16", "float32"]
MemoryFormat = Literal["contiguous", "channels_last"]

_MAX_AXES = 16
_MAX_BYTES = 2**44


class TensorSpec(NamedTuple):
    name: str
    shape: Sizes
    needs_gradient: bool = False
    deviation: float = 1
    dtype: str | None = None  # if it is not the case's
    summed: Sizes = ()  # the axes along which the op sums many terms


@dataclass(frozen=True)
class Case(ABC):
    name: str
    op: str
    input: Sizes
    dtype: Dtype = field(default="bfloat16", kw_only=True)
    layout: MemoryFormat = field(default="contiguous", kw_only=True)
    count: Int = field(default=1, kw_only=True)  # how often a network makes this call

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def peers(self) -> tuple[Contender, ...]:
        return PYTORCH, COMPILED

    @property
    def is_inexact(self) -> bool:
        """Whether rounding errors are allowed. If not, a result must equal the reference."""
        return True

    @property
    def flops(self) -> int:
        """The FLOPs that tensor cores can do: zero for all ops but convolutions."""
        return 0

    def flops_on(self, kernel: str) -> int:
        """The FLOPs that a kernel, as `explain` names it, really does."""
        return self.flops

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The memory traffic, if each operand is read once and each result written once."""

    @property
    def shapes(self) -> str:
        """A description for reports, which names a case that has no name."""
        return f"{self.op} {by(self.input)}"

    @property
    def operands(self) -> list[TensorSpec]:
        return [TensorSpec("input", self.input)]

    def validate(self) -> None:
        """Raise a ValueError or a RuntimeError, unless PyTorch would take the call."""
        if len(self.input) > _MAX_AXES or min(self.input, default=1) < 1:
            raise ValueError(f"input must have up to {_MAX_AXES} sizes of 1 or more")
        if self.count < 1:
            raise ValueError(f"count must be 1 or more, not {self.count}")
        self._validate_own()
        if self.bytes > _MAX_BYTES:
            raise ValueError(f"its tensors would take over {_MAX_BYTES // 2**40} TiB")

    @abstractmethod
    def _validate_own(self) -> None: ...

    @abstractmethod
    def call(self, op: Function, /, *tensors: Any) -> Any:
        """Call anything that has the op's signature. PyTorch's arguments go by position."""

    @abstractmethod
    def pytorch(self, *tensors: Any) -> Any: ...

    def ours(self, *tensors: Any) -> Any:
        return self.call(getattr(voxkern, self.op), *tensors)

    def function(self, contender: Contender) -> Function:
        """The function of the operands that a built-in contender runs."""
        if contender.compiled:
            torch.compiler.reset()  # or Dynamo would stop compiling after a few cases
            return torch.compile(self.pytorch, dynamic=False, fullgraph=True)
        return self.ours if contender.backend else self.pytorch

    def shrunk(self) -> Self:
        """The same kind of call, at a size that Triton's interpreter finishes in a moment."""
        if math.prod(self.input) <= 4000:
            return self
        most = round(4000 ** (1 / len(self.input)))
        return replace(self, input=tuple(min(size, most) for size in self.input))

    def tensors(self, device: torch.device, data: Data) -> list[Tensor]:
        tensors = []
        for operand in self.operands:
            last = self.layout == "channels_last" and len(operand.shape) > 1
            dtype = getattr(torch, operand.dtype or self.dtype)
            tensor = TensorMeta.dense(operand.shape, dtype, channels_last=last).empty(device)
            tensors.append(tensor.requires_grad_(operand.needs_gradient))
        self.draw(tensors, data)
        return tensors

    def draw(self, tensors: Sequence[Tensor], data: Data) -> None:
        """Refill with random data. Addresses and version counters stay, so no cache can tell."""
        generator = torch.Generator(tensors[0].device).manual_seed(data.seed)
        values = [tensor.data for tensor in tensors]
        for tensor, operand in zip(values, self.operands, strict=True):
            tensor.normal_(0, operand.deviation, generator=generator)
        self._shape_noise(values, generator)
        for tensor, operand in zip(values, self.operands, strict=True):
            emphasize_edges(tensor, operand.summed * data.edges)

    def _shape_noise(self, tensors: Sequence[Tensor], generator: torch.Generator) -> None:  # noqa: B027
        """Adjust the random data in place, for an op that plain noise would not test."""

    def run(self, function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        results = function(*tensors)
        return results if isinstance(results, tuple | list) else [results]

    def prepare(self, function: Function, tensors: Sequence[Tensor]) -> Call:
        """The call that is timed. It can be made only once."""
        return functools.partial(self.run, function, tensors)

    def truth(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.run(self.pytorch, [tensor.double() for tensor in tensors])


def by(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))
