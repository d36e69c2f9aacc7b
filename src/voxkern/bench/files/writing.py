"""Writing a command's output without harm to any other file."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from voxkern.bench.parsing import BadInput, parse_json, read_text
from voxkern.runtime.files import write_atomically

# A shell may have sent these to a file. Replacing it would lose all that the command prints.
_STREAMS = Path("/dev/stdout"), Path("/dev/stderr")


class Kind(NamedTuple):
    """A kind of output file. A command overwrites only a file of the kind that it writes."""

    name: str
    recognizes: Callable[[str], bool]  # from a file's text

    def holds(self, path: Path) -> bool:
        try:
            return self.recognizes(read_text(path))
        except BadInput:
            return False


def json_kind(name: str, format: str) -> Kind:
    def recognizes(text: str) -> bool:
        document = parse_json(text)
        return isinstance(document, dict) and document.get("format") == format

    return Kind(name, recognizes)


def check_output(path: Path, kind: Kind, inputs: Sequence[Path] = ()) -> None:
    """Refuse a path that cannot be written, or whose file is not ours to replace."""
    with _explaining(path):
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a regular file")
        target = destination(path)
        tempfile.TemporaryFile(dir=target.parent).close()
        try:
            status = target.stat()
        except FileNotFoundError:
            return
        if _is_among(target, inputs):
            raise BadInput(f"{path} is an input, and would be overwritten")
        if _is_among(target, _STREAMS):
            raise BadInput(f"{path} is where this command prints, and would be overwritten")
        if status.st_size and not kind.holds(target):  # `mktemp` leaves an empty one
            raise BadInput(
                f"{path} is not {kind.name}, and would be overwritten: "
                "choose another name, or remove it"
            )
        # A rename would replace a read-only file, and root has access to any.
        if not (status.st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
            raise BadInput(f"{path} cannot be written: it is read-only")


def write_output(path: Path, text: str) -> None:
    with _explaining(path):
        write_atomically(destination(path), text.encode(errors="replace"))


def destination(path: Path) -> Path:
    """Follow symlinks. Before Python 3.13, `Path.resolve` raises a RuntimeError on a loop."""
    return Path(os.path.realpath(path))


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    return any(os.path.exists(other) and path.samefile(other) for other in others)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}") from None
