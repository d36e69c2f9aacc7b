"""Patches that let Triton compile in several threads, with no kernel taken for another.

They are never undone, since our threads race with other code's Triton kernels too.
"""

import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from triton.runtime import build, jit

from voxkern.runtime import torch_internals as internals

_lock = threading.RLock()  # one is enough: loading, parsing and hashing all need the GIL


def make_safe_for_threads() -> None:
    if hasattr(build, "_load_module_from_path"):
        _keep_launchers_apart()
    if hasattr(jit, "JITCallable"):
        # Python 3.11.2's `ast.parse` fails if another thread parses while it collects garbage.
        jit.JITCallable.parse = _in_turns(jit.JITCallable.parse)
        _forget_unfinished_keys()
    if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that a lost thread holds
        release = _lock.release
        os.register_at_fork(before=_lock.acquire, after_in_parent=release, after_in_child=release)


def _in_turns(function: Callable[..., Any]) -> Callable[..., Any]:
    def locked(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            return function(*args, **kwargs)

    # Dynamo would take its lock within ours, and a thread that traces a kernel does the reverse.
    return internals.hidden_from_dynamo(locked)


def _keep_launchers_apart() -> None:
    """Triton 3.6 builds a C module for each kernel's signature, and gives them all one name. Python
    loads such a file for the second time into the module that last had that name. So one thread's
    launcher could become another's, which passes a kernel the wrong arguments.
    """
    load = build._load_module_from_path

    def load_a_copy(*args: Any, **kwargs: Any) -> ModuleType:
        shared = load(*args, **kwargs)
        own = ModuleType(shared.__name__)
        vars(own).update(vars(shared))
        return own

    build._load_module_from_path = _in_turns(load_a_copy)


def _forget_unfinished_keys() -> None:
    """After an error or Ctrl-C while it is hashed, a function would keep its name as its cache key.
    Our generated kernels share a name, so one would get another's binary, in later processes too.
    """
    hashed = jit.JITCallable.cache_key.fget

    def cache_key(function: Any) -> Any:
        try:
            return hashed(function)
        except BaseException:
            function.hash = None
            raise

    jit.JITCallable.cache_key = property(_in_turns(cache_key))
