"""Users' files as text, and as JSON."""

import json
from pathlib import Path
from typing import Any

from voxkern.bench.decoding import BadInput

MOST_BYTES = 64 * 2**20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise BadInput(f"it is too large: the limit is {MOST_BYTES // 2**20} MiB")
    text = content.decode(json.detect_encoding(content), "replace")  # which reads a byte-order mark
    if not text.strip():
        raise BadInput("it is empty")
    return text


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadInput(f"it is damaged or incomplete JSON: {error}") from None
    except RecursionError:
        raise BadInput("it is damaged: its JSON is nested too deeply") from None
