"""The private ops through which `torch.compile` sees our kernels. Autograd sits above them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("voxkern", "DEF")
OPS: list[Any] = []
_dispatch_mode, _FAKE = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE


def is_compiling() -> bool:
    """Also while AOTAutograd traces a call that Dynamo has kept whole."""
    return torch.compiler.is_compiling() or _dispatch_mode(_FAKE) is not None


def opaque(schema: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function as an op. Eager calls skip the dispatcher, which is slow.

    Both functions get tuples for the schema's lists. The fake must return the true strides.
    Exported programs hold the forward ops, so those only gain arguments at the end, with defaults.
    """

    def register(function: Function) -> Function:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        OPS.append(op := getattr(torch.ops.voxkern, name).default)
        _library.impl(name, _as_called(function, op), "CompositeExplicitAutograd")
        torch.library.register_fake(f"voxkern::{name}", _as_called(fake, op), lib=_library)

        def call(*arguments: Any) -> Any:
            return op(*arguments) if is_compiling() else function(*arguments)

        return cast(Function, call)

    return register


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`. Eager calls skip the part for functorch, which `routing` has ruled out."""
    bare = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def apply(*arguments: Any) -> Any:
        if is_compiling():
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


def _as_called(function: Callable[..., Any], op: Any) -> Callable[..., Any]:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    defaults = tuple(argument.default_value for argument in op._schema.arguments)

    def call(*values: Any) -> Any:
        values += defaults[len(values) :]
        return function(*(tuple(value) if isinstance(value, list) else value for value in values))

    return call
