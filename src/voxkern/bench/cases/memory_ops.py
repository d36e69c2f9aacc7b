"""The memory-bound cases: pooling, reductions, norms and permutations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.bench.cases.case import Case, Function, Sizes, TensorSpec, by
from voxkern.bench.cases.data import vary_statistics
from voxkern.bench.parsing import Int
from voxkern.pool import problem as pool_problem
from voxkern.reduce import reference as reduce_reference


@dataclass(frozen=True)
class Pooling(Case):
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes = (1, 1, 1)
    ceil_mode: bool = False
    backward: bool = False  # then both passes are timed, and the gradient is checked

    @property
    def is_inexact(self) -> bool:
        return self.backward

    @property
    def bytes(self) -> int:
        elements = math.prod(self.input) + math.prod(self.output)
        return (1 + self.backward) * elements * self.torch_dtype.itemsize

    @property
    def shapes(self) -> str:
        return f"{super().shapes} by {by(self.kernel)} / {by(self.stride)}"

    @property
    def operands(self) -> list[TensorSpec]:
        gradient = [TensorSpec("gradient", self.output)] * self.backward
        return [TensorSpec("input", self.input, self.backward), *gradient]

    @property
    def output(self) -> Sizes:
        return pool_problem.output_shape(self.input, pool_problem.parse_window(*self._window))

    def _validate_own(self) -> None:
        if len(self.input) != 5 or {len(sizes) for sizes in self._window[:4]} != {3}:
            raise ValueError("input must have 5 sizes, and each of the window's arguments 3")

    def call(self, op: Function, /, *tensors: Any) -> Any:
        return op(tensors[0], *self._window)

    def pytorch(self, *tensors: Any) -> Any:
        return self.call(F.max_pool3d, *tensors)

    def shrunk(self) -> Self:
        reaches = (gap * (n - 1) + 1 for n, gap in zip(self.kernel, self.dilation, strict=True))
        most = map(max, super().shrunk().input, (1, 1, *reaches))
        return replace(self, input=tuple(map(min, self.input, most)))

    def run(self, function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        output = function(tensors[0])
        return torch.autograd.grad(output, tensors[0], tensors[1]) if self.backward else [output]

    @property
    def _window(self) -> tuple[Sizes, Sizes, Sizes, Sizes, bool]:
        return self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode


@dataclass(frozen=True)
class Reduction(Case):
    dims: Sizes

    @property
    def is_inexact(self) -> bool:
        return self.op in ("sum", "mean", "var_mean")

    @property
    def bytes(self) -> int:
        size = self.torch_dtype.itemsize
        results = math.prod(n for dim, n in enumerate(self.input) if dim not in self.dims)
        each = {"argmax": 8, "argmin": 8, "var_mean": 2 * size}.get(self.op, size)
        return math.prod(self.input) * size + results * each

    @property
    def shapes(self) -> str:
        return f"{super().shapes} over {by(self.dims)}"

    @property
    def operands(self) -> list[TensorSpec]:
        return [TensorSpec("input", self.input, summed=self.dims * self.is_inexact)]

    def _shape_noise(self, tensors: Sequence[Tensor], generator: torch.Generator) -> None:
        if self.op == "var_mean":
            vary_statistics(tensors[0], set(range(len(self.input))) - set(self.dims), generator)

    def _validate_own(self) -> None:
        if not 0 < len(self.dims) == len(set(self.dims) & set(range(len(self.input)))):
            raise ValueError(f"dims must be distinct axes of the input, not {list(self.dims)}")

    def call(self, op: Function, /, *tensors: Any) -> Any:
        return op(tensors[0], self.dims[0] if len(self.dims) == 1 else self.dims)

    def pytorch(self, *tensors: Any) -> Any:
        return reduce_reference.reduce(self.op, tensors[0], self.dims, keepdim=False, correction=1)


@dataclass(frozen=True)
class Normalization(Case):
    """A norm with a weight and a bias, which computes its statistics from the input."""

    activation: Literal["relu", "leaky_relu", "silu", "gelu"] | None = None
    groups: Int = 1  # for `group_norm`
    backward: bool = False  # then both passes are timed, and the gradients are checked

    @property
    def bytes(self) -> int:
        return (5 if self.backward else 2) * math.prod(self.input) * self.torch_dtype.itemsize

    @property
    def shapes(self) -> str:
        return super().shapes + f" in {self.groups} groups" * (self.groups > 1)

    @property
    def operands(self) -> list[TensorSpec]:
        shapes = {"input": self.input, "weight": self.input[1:2], "bias": self.input[1:2]}
        gradient = TensorSpec("gradient", self.input, summed=(0, *range(2, len(self.input))))
        operands = [TensorSpec(*named, self.backward) for named in shapes.items()]
        return operands + [gradient] * self.backward

    def _shape_noise(self, tensors: Sequence[Tensor], generator: torch.Generator) -> None:
        vary_statistics(tensors[0], (0, 1), generator)
        if self.backward:  # or its terms through the statistics would average to nothing
            tensors[3].add_(tensors[0], alpha=0.25)

    def _validate_own(self) -> None:
        if len(self.input) < 2 or self.groups < 1 or self.input[1] % self.groups:
            raise ValueError(f"input must have channels that groups={self.groups} divides")

    def call(self, op: Function, /, *tensors: Any) -> Any:
        fused = {"activation": self.activation} if self.activation else {}
        return op(*self._arguments(*tensors), **fused)

    def pytorch(self, *tensors: Any) -> Any:
        if self.op == "rms_norm":
            input, weight, bias = tensors
            output = F.rms_norm(input.movedim(1, -1), weight.shape, weight, eps=1e-6) + bias
            output = output.movedim(-1, 1)
        else:
            output = getattr(F, self.op)(*self._arguments(*tensors))
        return getattr(F, self.activation)(output) if self.activation else output

    def shrunk(self) -> Self:
        if math.prod(self.input) <= 4000:
            return self
        size = [min(extent, 5) for extent in self.input]
        return replace(self, input=(size[0], 8, *size[2:]), groups=min(self.groups, 2))

    def run(self, function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        output = function(*tensors[:3])
        return torch.autograd.grad(output, tensors[:3], tensors[3]) if self.backward else [output]

    def _arguments(self, input: Tensor, *per_channel: Tensor) -> tuple[Any, ...]:
        if self.op == "rms_norm":
            return input, *per_channel
        if self.op == "group_norm":
            return input, self.groups, *per_channel
        return input, None, None, *per_channel, True


@dataclass(frozen=True)
class Permutation(Case):
    dims: Sizes

    @property
    def is_inexact(self) -> bool:
        return False

    @property
    def bytes(self) -> int:
        return 2 * math.prod(self.input) * self.torch_dtype.itemsize

    @property
    def shapes(self) -> str:
        return f"{super().shapes} to {by(self.dims)}"

    def _validate_own(self) -> None:
        if sorted(self.dims) != list(range(len(self.input))):
            raise ValueError(f"dims must name each axis of the input once, not {list(self.dims)}")

    def call(self, op: Function, /, *tensors: Any) -> Any:
        return op(tensors[0], self.dims)

    def pytorch(self, *tensors: Any) -> Any:
        return tensors[0].permute(self.dims).contiguous()
