"""Caching plans, and compiling a whole step's kernels in parallel and not one layer at a time."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from voxkern.runtime.backend import Refusal
from voxkern.runtime.device import made_current
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta


class _Precompiling(threading.local):
    is_on = False


_precompiling = _Precompiling()


@contextmanager
def precompiling() -> Iterator[None]:
    """In this context, an op that is called on fake tensors starts to compile its kernels."""
    outer, _precompiling.is_on = _precompiling.is_on, True
    try:
        yield
    finally:
        _precompiling.is_on = outer


def plan_cache(plan: Callable[..., LaunchPlan]) -> Callable[..., LaunchPlan]:
    """Cache a planner. Callers pass `cache_keys(tensors)` first, and it gets their `TensorMeta`."""
    return functools.lru_cache(maxsize=4096)(
        lambda keys, *more: plan([key and TensorMeta(*key) for key in keys], *more)
    )


def compile_ahead(plan: Callable[..., Any], tensors: Sequence[Tensor | None], *more: Any) -> None:
    """While precompiling, start to compile the kernels of `plan(cache_keys(tensors), *more)`."""
    if not _precompiling.is_on or tensors[0] is None:
        return
    keys = [None if t is None else (t.shape, t.stride(), t.dtype, True) for t in tensors]
    if any(type(n) is not int for key in keys if key for n in (*key[0], *key[1])):  # symbolic
        return
    with made_current(tensors[0].device), suppress(Refusal):
        if isinstance(found := plan(tuple(keys), *more), LaunchPlan):
            found.begin_compiling()
