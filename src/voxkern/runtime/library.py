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
        flat = {fields.get(each.name, each.name): each for each in arguments}
        types = get_type_hints(function)
        del types["return"]
        path_of = dict(_paths_of(types, flat))
        paths = [path_of[field] for field in flat]
        _library.impl(name, _from_flat(function, types, flat), "CompositeExplicitAutograd")
        torch.library.register_fake(f"voxkern::{name}", _from_flat(fake, types, flat), lib=_library)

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


def _from_flat(typed: Callable[..., Any], types: Mapping[str, Any], flat: Mapping[str, Any]) -> Any:
    """`typed` as a function of the schema's arguments. It is written out as source, since walking
    the types on each call would double the host time of a compiled layer.
    """
    scope: dict[str, Any] = {"_typed": typed, "_frozen": _frozen}

    def keywords(types: Mapping[str, Any]) -> Iterator[str]:
        for name, hint in types.items():
            if kind := _named_tuple(hint):
                scope[alias := f"_{len(scope)}"] = kind
                if inner := ", ".join(keywords(kind.__annotations__)):
                    yield f"{name}={alias}({inner})"
            elif name in flat:
                yield (
                    f"{name}=_frozen({name})"
                    if "List" in str(flat[name].type)
                    else f"{name}={name}"
                )

    call = eval(f"lambda {', '.join(flat)}: _typed({', '.join(keywords(types))})", scope)
    # The dispatcher leaves out trailing defaults.
    call.__defaults__ = tuple(each.default_value for each in flat.values())
    return call


def _frozen(values: list[Any] | None) -> tuple[Any, ...] | None:
    return None if values is None else tuple(values)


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
