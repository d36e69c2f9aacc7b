"""A translation turns one call into nodes of a graph, and says what stock would have returned.

It takes a `Call`, and then the function's own arguments, with an `Operand` for each tensor. It runs
once for each signature, so it may be slow. Wherever it is not sure, it raises `Unknown`: the call
then runs as stock, which also raises stock's error for a bad argument.
"""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from voxkern.capture.meta import Meta
from voxkern.capture.patches import Snapshot, callees_of, is_foreign
from voxkern.fusion.graph import Node
from voxkern.runtime.tensor_meta import TensorMeta

Function = TypeVar("Function", bound=Callable[..., Any])


class Unknown(Exception):
    """With the reason, for `explain`."""


@dataclass(frozen=True, eq=False)
class Operand:
    meta: Meta
    node: Node

    @property
    def shape(self) -> tuple[int, ...]:
        return self.meta.shape


class Computed(NamedTuple):
    """A new tensor, or with `in_place`, new values for the first operand."""

    node: Node
    strides: tuple[int, ...]
    in_place: bool = False


class Viewed(NamedTuple):
    """Views of the first operand: one, or a tuple."""

    views: Meta | tuple[Meta, ...]


class Unchanged(NamedTuple):
    """The first operand itself."""


class Known(NamedTuple):
    translate: Callable[..., Computed | Viewed | Unchanged]
    name: str
    starts: bool  # it is worth recording even where every operand is the model's own tensor
    callees: Snapshot | None  # a translation would skip their patches


KNOWN: dict[Any, Known] = {}


def translates(names: str, *owners: Any, starts: bool = False) -> Callable[[Function], Function]:
    """Register for the functions of these names, in each of the modules or classes that has one."""

    def register(translate: Function) -> Function:
        for name in names.split():
            for function in filter(None, (getattr(owner, name, None) for owner in owners)):
                # It may be a patch, or another op that has been put under this name.
                is_own = name.startswith("__") or getattr(function, "__name__", "") == name
                if is_own and not is_foreign(function):
                    KNOWN[function] = Known(translate, name, starts, callees_of(function))
        return translate

    return register


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    device: torch.device
    differentiable: bool = False  # then a norm stays one node, whose backward pass is ours

    def run(self, stand_in: Callable[[Operand], Tensor]) -> Any:
        """The real function, on a stand-in for each operand."""
        args = [replaced(value, Operand, stand_in) for value in self.args]
        kwargs = {name: replaced(value, Operand, stand_in) for name, value in self.kwargs.items()}
        try:
            return self.function(*args, **kwargs)
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise Unknown("PyTorch refuses its arguments") from error

    def sample(self, input: Operand, most: Sequence[int | None]) -> Tensor:
        """The real result for an input that lies alike, but is at most so large along each axis.

        A result's type and format depend on the device, on autocast and on PyTorch's version.
        """
        if 0 in input.meta.strides:
            raise Unknown("its input is expanded")
        shape = [min(size, limit or size) for size, limit in zip(input.shape, most, strict=True)]
        small = TensorMeta.ordered(shape, input.meta.dtype, input.meta.layout.inner_first())
        if not input.meta.is_dense:  # some kernels keep the format only of a tensor with no gaps
            small = small._replace(strides=tuple([2 * stride for stride in small.strides]))
        if len(shape) in (4, 5) and small.looks_channels_last() != input.meta.looks_channels_last:
            raise Unknown("its input's format is ambiguous")

        def stand_in(operand: Operand) -> Tensor:
            if operand is input:
                return small.empty(self.device)
            return torch.empty(operand.shape, dtype=operand.meta.dtype, device=self.device)

        result: Tensor = self.run(stand_in)
        return result

    def result_type(self) -> torch.dtype:
        """Of a pointwise op, after promotion and autocast."""

        def empty(operand: Operand) -> Tensor:
            shape = (0,) if operand.shape else ()
            return torch.empty(shape, dtype=operand.meta.dtype, device=self.device)

        dtype: torch.dtype = self.run(empty).dtype
        return dtype


def like_sample(node: Node, sample: Tensor) -> Computed:
    """The node, with the sample's type, and with its axes in the sample's order."""
    order = TensorMeta.of_fake(sample).inner_first()
    typed = Node(node.op, node.inputs, node.shape, sample.dtype, node.settings)
    if node.op in ("view", "pad", "operand", "max_pool"):  # these keep their input's
        typed = (
            node if node.dtype == sample.dtype else Node("cast", (node,), node.shape, sample.dtype)
        )
    return Computed(typed, TensorMeta.ordered(node.shape, sample.dtype, order).strides)


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Within lists and tuples too."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(item, kind, replace) for item in value])
    return value


def value_of(argument: Any) -> Node | float:
    if isinstance(argument, Operand):
        return argument.node
    if not isinstance(argument, numbers.Real):
        raise Unknown(f"an operand is a {type(argument).__name__}")
    return float(argument)


def axis_of(dim: Any, rank: int) -> int:
    require(type(dim) is int and -rank <= dim < rank, "its axis is not one of the input's")
    return int(dim % rank)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unknown(reason)
