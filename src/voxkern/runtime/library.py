"""The private ops through which `torch.compile` sees our kernels. Autograd sits above them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("voxkern", "DEF")


def opaque(schema: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function as an op. Eager calls skip the dispatcher, which is slow.

    Both functions get tuples for the schema's lists. The fake must return the true strides.
    """

    def register(function: Function) -> Function:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, _with_tuples(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"voxkern::{name}", _with_tuples(fake), lib=_library)
        op = getattr(torch.ops.voxkern, name).default

        def call(*arguments: Any) -> Any:
            return op(*arguments) if torch.compiler.is_compiling() else function(*arguments)

        return cast(Function, call)

    return register


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`. Eager calls skip the part for functorch, which `routing` has ruled out."""
    bare = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def apply(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return function.apply(*_without_repeats(arguments))
        return bare(*arguments)

    return apply


def _without_repeats(arguments: Sequence[Any]) -> list[Any]:
    """Dynamo refuses a function that gets one tensor twice, as its input and its residual."""
    distinct: list[Any] = []
    for value in arguments:
        tensors = [other for other in distinct if isinstance(other, torch.Tensor)]
        repeats = isinstance(value, torch.Tensor) and any(value is other for other in tensors)
        distinct.append(value.view_as(value) if repeats else value)
    return distinct


def _with_tuples(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*(tuple(v) if isinstance(v, list) else v for v in values))
