"""A way around wrong code from Triton 3.6 on NVIDIA GPUs.

Its LLVM packs two scalar indices into one vector, and marks an operation on them as free of
overflow where only one lane is. Both lanes later share a 64-bit register, and the other's overflow
spills into the lane that is used. Without those marks the code is right.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import triton
from triton import knobs
from triton.compiler import ASTSource

from voxkern.runtime.background import shared_by_threads

_OVERFLOW_MARKS = re.compile(r"(?: nuw| nsw)+(?= <2 x i32>)")


class SeparatelyCachedSource(ASTSource):  # type: ignore[misc]
    """Triton's cache may hold the same kernel, built with the overflow marks."""

    def hash(self) -> str:
        """Triton parses this as hexadecimal when it dumps or overrides kernels."""
        return hashlib.sha256(f"{super().hash()} {_OVERFLOW_MARKS.pattern}".encode()).hexdigest()


@shared_by_threads
@contextlib.contextmanager
def avoiding_miscompiles() -> Iterator[None]:
    """Strip the overflow marks while Triton compiles. The hook is global, and harms no kernel."""
    if not triton.__version__.startswith("3.6."):
        yield
        return
    theirs = knobs.runtime.add_stages_inspection_hook

    def hook(*arguments: Any) -> Any:
        """The user's goes first, as it may replace a stage. Later builds also ask it for a key."""
        key = theirs(*arguments) if theirs else ("", "")
        if arguments:
            stages = arguments[1]
            to_llvm = stages["llir"]
            stages["llir"] = lambda *source: _OVERFLOW_MARKS.sub("", to_llvm(*source))
        return key

    knobs.runtime.add_stages_inspection_hook = hook
    try:
        yield
    finally:
        if knobs.runtime.add_stages_inspection_hook is hook:  # or another thread set its own
            knobs.runtime.add_stages_inspection_hook = theirs
