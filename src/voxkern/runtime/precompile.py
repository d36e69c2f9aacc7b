"""Compiling a whole step's kernels side by side. Otherwise each layer would wait for its own."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from voxkern.runtime.backend import Refusal
from voxkern.runtime.device import made_current
from voxkern.runtime.launch_plan import LaunchPlan


class _Precompiling(threading.local):
    is_on = False


_precompiling = _Precompiling()


@contextmanager
def precompiling() -> Iterator[None]:
    """Within it, an op that is called on fake tensors starts to compile its kernels."""
    outer, _precompiling.is_on = _precompiling.is_on, True
    try:
        yield
    finally:
        _precompiling.is_on = outer


def compile_ahead(plan: Callable[..., Any], tensors: Sequence[Tensor | None], *more: Any) -> None:
    """For a fake implementation. `plan` takes the tensors' cache keys, and then `more`."""
    if not _precompiling.is_on:
        return
    keys = [None if t is None else (t.shape, t.stride(), t.dtype, True) for t in tensors]
    if tensors[0] is None or any(
        type(n) is not int for key in keys if key for n in (*key[0], *key[1])
    ):
        return
    with made_current(tensors[0].device), suppress(Refusal):
        if isinstance(found := plan(tuple(keys), *more), LaunchPlan):
            found.begin_compiling()
