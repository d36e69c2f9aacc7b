"""Reading a user's file as text, as JSON and as typed values, with errors that say where."""

import collections
import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import msgspec

MAX_BYTES = 64 * 2**20
# The bounds keep NaN out, and keep products of a file's numbers within a float's range.
Int = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Float = Annotated[float, msgspec.Meta(ge=-(2.0**63), le=2.0**63)]


class BadInput(ValueError):
    """A mistake in a file or an option. The command prints the message, with no traceback."""


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` before the message of any `BadInput` that the block raises."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def decode(kind: Any, value: Any, name: str = "") -> Any:
    """Convert JSON values to a type. Unknown keys are ignored: a later release may add some."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        cause, _, path = str(error).partition(" - at `$")
        place = (name + path.removesuffix("`")).lstrip(".")
        if cause.startswith("Invalid enum value") and isinstance(kind, type):  # it lists no choices
            options = get_args(get_type_hints(kind).get(place))
            if valid := [v for part in options for v in get_args(part) or [part] if type(v) is str]:
                cause = f"must be one of {', '.join(valid)}, not {reprlib.repr(value[place])}"
        raise BadInput(f"{place}: {cause}" if place else cause) from None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise BadInput(f"it is too large: the limit is {MAX_BYTES // 2**20} MiB")
    text = content.decode(json.detect_encoding(content), "replace")  # which reads a byte-order mark
    if not text.strip():
        raise BadInput("it is empty")
    return text


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object, parse_float=_number)
    except BadInput:
        raise
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
            raise BadInput(
                f"the file is ambiguous: more follows the end of its JSON, on line {error.lineno}. "
                "Put each part in a file of its own"
            ) from None
        raise BadInput(f"it is damaged or incomplete JSON: {error}") from None
    except RecursionError:
        raise BadInput("it is damaged: its JSON is nested too deeply") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep a repeated key's last value, and drop the others without a word."""
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise BadInput(f"the file is ambiguous: one object has the key {reprlib.repr(key)} twice")
    return found


def _number(text: str) -> float:
    """Data frames save the integer 2 as 2.0, which msgspec would not take for an `int`."""
    return int(value) if (value := float(text)).is_integer() else value
