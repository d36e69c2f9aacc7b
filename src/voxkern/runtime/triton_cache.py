"""Triton's disk cache, with checksums and a way past an unwritable folder.

Triton's own cache trusts every file, and has no setting for either. This one goes in through its
public hook for cache managers.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager, triton_key

from voxkern.runtime.background import shared_by_threads


class _CheckedFiles(FileCacheManager):  # type: ignore[misc]
    """A file counts only if it matches the checksum beside it. Others may share the folder."""

    def __init__(self, key: str, **options: bool) -> None:
        try:
            super().__init__(key, **options)
        except OSError:
            self._move_to_private_folder()

    def has_file(self, filename: str) -> bool:
        return _is_intact(self._path(filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """The group's own file names each member by a path, which a moved cache makes stale."""
        if not self.has_file(listing := f"{filename}.members"):
            return None
        names = Path(self._path(listing)).read_text("utf-8").splitlines()
        group = {name: self._path(name) for name in names}
        return group if all(map(_is_intact, group.values())) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self.put("\n".join(group), f"{filename}.members")

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        try:
            return self._put_checked(content, filename)
        except OSError:
            self._move_to_private_folder()
            return self._put_checked(content, filename)

    def _path(self, filename: str) -> str:
        return os.path.join(self.cache_dir, filename)

    def _put_checked(self, content: bytes, filename: str) -> str:
        super().put(hashlib.sha256(content).digest(), f"{filename}.sha256")
        path: str = super().put(content, filename)
        return path

    def _move_to_private_folder(self) -> None:
        """Triton loads what it builds from files, so they must go somewhere."""
        self.cache_dir = os.path.join(_private_folder().name, self.key)
        os.makedirs(self.cache_dir, exist_ok=True)


def _is_intact(path: str) -> bool:
    with contextlib.suppress(OSError):
        checksum = hashlib.sha256(Path(path).read_bytes()).digest()
        return checksum == Path(f"{path}.sha256").read_bytes()
    return False


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="voxkern-")


@shared_by_threads
@contextlib.contextmanager
def checked_cache() -> Iterator[None]:
    """A user's own manager stays."""
    # Every cache key includes this hash of Triton's own files, which takes half a second. Threads
    # that begin to compile before it is known would each work it out, and contend for the GIL.
    triton_key()
    if knobs.cache.manager_class is not None:
        yield
        return
    knobs.cache.manager_class = _CheckedFiles
    try:
        yield
    finally:
        del knobs.cache.manager_class
