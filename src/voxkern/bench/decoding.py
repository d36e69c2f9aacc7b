"""Dataclasses from JSON values, checked against their annotations."""

import dataclasses
import functools
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}
_LARGEST = 2**63
_hints = functools.cache(get_type_hints)


class BadInput(ValueError):
    """Its message is for the user."""


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where a fault lies."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def decode(kind: Any, value: Any, name: str = "it") -> Any:
    """Keys that a dataclass lacks are ignored, as a later release may have added them."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any or (value is None and NoneType in parts):
        return value
    if origin in (Union, UnionType):
        return decode(parts[0], value, name)
    if origin is Literal:
        if value not in parts:
            raise BadInput(f"{name} must be one of {', '.join(parts)}, not {reprlib.repr(value)}")
        return value
    if origin in (list, tuple):
        items = decode(list, list(value) if type(value) is tuple else value, name)
        return origin(decode(parts[0], item, f"each of {name}") for item in items)
    if origin is dict:
        items = decode(dict, value, name).items()
        return {key: decode(parts[1], item, f"each of {name}") for key, item in items}
    if kind not in _WORDS:
        return _record(kind, decode(dict, value, name))
    if kind is int and type(value) is float and value.is_integer():  # as a data frame saves it
        value = int(value)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise BadInput(f"{name} must be {_WORDS[kind]}, not {reprlib.repr(value)}")
    if kind in (int, float) and not abs(value) < _LARGEST:  # NaN too
        raise BadInput(f"{name} is out of range: {reprlib.repr(value)}")
    return value


def _record(kind: Any, values: dict[str, Any]) -> Any:
    given = {}
    for field in dataclasses.fields(kind):
        if field.init and field.name in values:
            given[field.name] = decode(_hints(kind)[field.name], values[field.name], field.name)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise BadInput(f"{field.name} is missing")
    return kind(**given)
