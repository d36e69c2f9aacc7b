"""Compiled kernels on disk, shared safely between processes."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from voxkern.runtime.files import write_atomically

_CHECKSUM_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("VOXKERN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "voxkern"


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """Return what `build` made for this key before, or call it.

    Racing processes may each build, but all publish the same bytes, whole, so there is no lock for
    a killed process to leave behind. A damaged or unwritable cache costs only a rebuild.
    """
    path = directory() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() == checksum:
            return payload
    payload = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(payload).digest() + payload)
    return payload
