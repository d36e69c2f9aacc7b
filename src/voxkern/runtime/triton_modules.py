"""Keeps Triton's launchers apart while several threads load them.

Triton 3.6 builds a C module for each kernel's signature, and gives them all one name. Python loads
such a file for the second time into the module that last had that name. So one thread's launcher
could become another's, which passes a kernel the wrong arguments.
"""

import threading
from types import ModuleType
from typing import Any

from triton.runtime import build

_lock = threading.Lock()


def keep_modules_apart() -> None:
    """It lasts, since our threads also endanger the launchers that other code loads."""
    load = getattr(build, "_load_module_from_path", None)
    if load is None:
        return

    def load_a_copy(*args: Any, **kwargs: Any) -> ModuleType:
        with _lock:
            shared = load(*args, **kwargs)
            own = ModuleType(shared.__name__)
            vars(own).update(vars(shared))
        return own

    build._load_module_from_path = load_a_copy
