"""The custom ops through which `torch.compile` sees our kernels. Autograd sits above them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

import torch

from voxkern.runtime import torch_internals as internals

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_library = torch.library.Library("voxkern", "DEF")
OPS: list[Any] = []


def is_compiling() -> bool:
    """Whether Dynamo is tracing, or AOTAutograd is, in a call that Dynamo has kept whole."""
    return torch.compiler.is_compiling() or internals.dispatch_mode(internals.FAKE_MODE) is not None


def custom_op(
    schema: str, fake: Callable[..., Result], **fields: str
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Register a function of typed values as an op. Eager calls skip the dispatcher, which is slow.

    Each argument of `schema` stands for the function's parameter of that name, or for that field of
    a named tuple among them, at any depth. `fields` gives the field's name where it differs. A
    field that the schema leaves out has its default. `fake` gets the function's parameters by
    keyword, and must return the true strides.

    Exported programs hold the forward ops, so those only gain arguments at the end, with defaults.
    """

    def register(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        OPS.append(op := getattr(torch.ops.voxkern, name).default)
        arguments = internals.schema_of(op).arguments
        defaults = {fields.get(each.name, each.name): each.default_value for each in arguments}
        types = get_type_hints(function)
        del types["return"]
        path_of = dict(_paths_of(types, defaults))
        paths = [path_of[field] for field in defaults]

        def from_flat(typed: Callable[..., Result]) -> Callable[..., Result]:
            def call(*values: Any) -> Result:  # the dispatcher leaves out trailing defaults
                return typed(**_nested(types, defaults | dict(zip(defaults, values, strict=False))))

            return call

        _library.impl(name, from_flat(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"voxkern::{name}", from_flat(fake), lib=_library)

        def call(*values: Parameters.args, **_: Parameters.kwargs) -> Result:
            if not is_compiling():
                return function(*values, **_)
            return op(*[_at(values, path) for path in paths])  # type: ignore[no-any-return]

        return call

    return register


def _named_tuple(hint: Any) -> Any:
    """The named tuple class in a hint such as `Window` or `Window | None`, if there is one."""
    return next((kind for kind in (hint, *get_args(hint)) if hasattr(kind, "_fields")), None)


def _paths_of(
    types: Mapping[str, Any], wanted: Mapping[str, Any]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each wanted field, with the indices that reach it through the nested parameters."""
    for index, (name, hint) in enumerate(types.items()):
        if kind := _named_tuple(hint):
            inner = _paths_of(get_type_hints(kind), wanted)
            yield from ((field, (index, *path)) for field, path in inner)
        elif name in wanted:
            yield name, (index,)


def _at(value: Any, path: Sequence[int]) -> Any:
    for index in path:
        value = value[index]
    return value


def _nested(types: Mapping[str, Any], flat: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, hint in types.items():
        if kind := _named_tuple(hint):
            if inner := _nested(kind.__annotations__, flat):
                values[name] = kind(**inner)
        elif name in flat:
            values[name] = tuple(flat[name]) if isinstance(flat[name], list) else flat[name]
    return values


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The function's `apply`, without the part for functorch, which `routing` has ruled out."""
    bare = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def apply(*arguments: object) -> Any:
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
