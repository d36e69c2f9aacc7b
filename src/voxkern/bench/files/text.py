"""Users' files as text, and ours written without harm to theirs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from voxkern.bench.decoding import BadInput
from voxkern.runtime.files import write_atomically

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


def check_target(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Before any work is done."""
    folder = path.resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise BadInput(f"{path.parent} is not a writable folder")
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a regular file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise BadInput(f"{path} is an input, and would be overwritten")


def write_text(path: Path, text: str) -> None:
    try:
        write_atomically(path.resolve(), text.encode(errors="replace"))
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}") from None
