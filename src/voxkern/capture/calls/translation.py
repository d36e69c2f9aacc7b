"""A translation turns one call into nodes of a graph, and says what stock would have returned.

It takes an `OpCall`, and then the function's own arguments, with a `TensorArg` for each tensor. It
runs once for each signature, so it may be slow. Wherever it is not sure, it raises `Unknown`: stock
PyTorch then runs the call, and raises its own error for a bad argument.
"""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from voxkern.capture.meta import Meta
from voxkern.capture.patches import Snapshot, callees_of, is_foreign
from voxkern.fusion.graph import Node, cast
from voxkern.runtime.tensor_meta import TensorMeta

Function = TypeVar("Function", bound=Callable[..., Any])


class Unknown(Exception):
    """We cannot translate a call, so PyTorch runs it. The message is the reason for `explain`."""


@dataclass(frozen=True, eq=False)
class TensorArg:
    meta: Meta
    node: Node

    @property
    def shape(self) -> tuple[int, ...]:
        return self.meta.shape


class Computed(NamedTuple):
    """The call returns a new tensor, or with `in_place`, overwrites its first operand."""

    node: Node
    strides: tuple[int, ...]
    in_place: bool = False


class Viewed(NamedTuple):
    """The call returns a view of its first operand, or a tuple of views."""

    views: Meta | tuple[Meta, ...]


class Unchanged(NamedTuple):
    """The call returns its first operand itself."""


class Known(NamedTuple):
    translate: Callable[..., Computed | Viewed | Unchanged]
    name: str
    starts: bool  # it is worth recording even where every operand is the model's own tensor
    callees: Snapshot | None  # the ops that it calls, whose patches a translation would skip


KNOWN: dict[Any, Known] = {}


def translates(names: str, *owners: Any, starts: bool = False) -> Callable[[Function], Function]:
    """Register a translation for the functions with these names in each of the `owners`."""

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
class OpCall:
    function: Callable[..., Any]
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    device: torch.device
    differentiable: bool = False  # if so, a norm stays one node, with our backward kernel

    def run(self, stand_in: Callable[[TensorArg], Tensor]) -> Any:
        """OpCall the real function, with a stand-in tensor for each operand."""
        args, kwargs = replaced((self.args, self.kwargs), TensorArg, stand_in)
        try:
            return self.function(*args, **kwargs)
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise Unknown("PyTorch refuses its arguments") from error

    def sample(self, input: TensorArg, most: Sequence[int | None]) -> Tensor:
        """The real result for a small input in the same layout, with sizes limited by `most`.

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

        def stand_in(operand: TensorArg) -> Tensor:
            if operand is input:
                return small.empty(self.device)
            return torch.empty(operand.shape, dtype=operand.meta.dtype, device=self.device)

        result: Tensor = self.run(stand_in)
        return result

    def result_type(self) -> torch.dtype:
        """The dtype of a pointwise op's result, after promotion and autocast."""

        def empty(operand: TensorArg) -> Tensor:
            shape = (0,) if operand.shape else ()
            return torch.empty(shape, dtype=operand.meta.dtype, device=self.device)

        dtype: torch.dtype = self.run(empty).dtype
        return dtype


def like_sample(node: Node, sample: Tensor) -> Computed:
    """The node, with the sample's type, and with its axes in the sample's order."""
    order = TensorMeta.of_fake(sample).inner_first()
    typed = Node(node.op, node.inputs, node.shape, sample.dtype, node.settings)
    if node.op in ("view", "pad", "operand", "max_pool"):  # these keep their input's dtype
        typed = cast(node, sample.dtype)
    return Computed(typed, TensorMeta.ordered(node.shape, sample.dtype, order).strides)


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Apply `replace` to each instance of `kind` in a value, within lists, tuples and dicts too."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(item, kind, replace) for item in value])
    if type(value) is dict:
        return {name: replaced(item, kind, replace) for name, item in value.items()}
    return value


def value_of(argument: Any) -> Node | float:
    if isinstance(argument, TensorArg):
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
