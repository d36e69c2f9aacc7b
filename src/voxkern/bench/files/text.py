"""Users' files as text, and as JSON."""

import collections
import json
import reprlib
from pathlib import Path
from typing import Any

from voxkern.bench.decoding import BadInput

MAX_BYTES = 64 * 2**20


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
        return json.loads(text, object_pairs_hook=_object)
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
