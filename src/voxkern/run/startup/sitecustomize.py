"""Python imports this file as it starts, since `voxkern run` puts its folder on PYTHONPATH.

It imports neither PyTorch nor voxkern: a program may first set variables that they read. And it
may find itself in an older Python that has neither, which the program has started.

Each process of the program appends to one log what it has accelerated, and what not and why. The
first one reports them all as it exits.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from typing import Any

_MAX_NAMES = 4
_NO_MODEL = "it found no model of 2D or 3D convolutions that it could take"


def _note(model: str, why_not: str) -> None:
    """One write is one whole line, whoever else appends."""
    with contextlib.suppress(OSError):  # the reporter may have ended
        log = os.open(_LOG, os.O_WRONLY | os.O_APPEND)
        os.write(log, f"{model}\t{' '.join(why_not.split())}\n".encode(errors="replace"))
        os.close(log)


def _report() -> None:
    if os.getpid() != _REPORTER:  # a fork has inherited this function
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):  # or stderr is closed or gone
        with open(_LOG, encoding="utf-8") as log:
            notes = [line.partition("\t")[::2] for line in log.read().splitlines()]
        os.remove(_LOG)
        sys.stderr.write(_summary(notes))


def _summary(notes: list[tuple[str, str]]) -> str:
    accelerated = list(dict.fromkeys(model for model, why_not in notes if not why_not))
    lines = [f"accelerated {_listed(accelerated, ', ')}"] if accelerated else []
    left: dict[str, list[str]] = {}
    for model, why_not in dict(notes).items():
        if model not in accelerated:
            left.setdefault(why_not, []).append(model)
    if reasons := [f"{_listed(models, ', ')}: {why_not}" for why_not, models in left.items()]:
        lines.append(f"did not accelerate {_listed(reasons, '; ')}")
    return "".join(f"voxkern: {line}.\n" for line in lines or [f"accelerated nothing: {_NO_MODEL}"])


def _listed(names: list[str], separator: str) -> str:
    more = len(names) - _MAX_NAMES
    return separator.join(names[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")


def _after_torch() -> None:
    try:
        __import__("voxkern")  # this does nothing if it is voxkern that imports PyTorch
    except Exception as error:
        _note(f"the models of {sys.executable}", f"it cannot import voxkern ({error})")


def _after_voxkern() -> None:
    from voxkern.run import hooks

    hooks.install(_BACKEND, _note)


class _AfterImports:
    """A finder that finds nothing itself, and calls a function once a module has been imported."""

    def __init__(self, **functions: Any) -> None:
        self._functions = functions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        then = self._functions.pop(name, None)
        if then is None:
            return None
        from importlib.util import find_spec

        try:
            spec: Any = find_spec(name)
        finally:
            self._functions[name] = then  # the caller may only be asking whether it is installed
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_then(module: Any) -> None:
                execute(module)
                if module.__name__ == name and self._functions.pop(name, None):
                    then()

            spec.loader.exec_module = execute_and_then
        return spec


def _import_the_hidden_sitecustomize() -> None:
    folder, own = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if _BACKEND := os.environ.get("VOXKERN_RUN_BACKEND", ""):
    _REPORTER = int(os.environ.setdefault("VOXKERN_RUN_REPORTER", str(os.getpid())))
    _LOG = f"{os.environ['VOXKERN_RUN_LOG']}-{_REPORTER}"
    if os.getpid() == _REPORTER:
        with contextlib.suppress(OSError):
            os.close(os.open(_LOG, os.O_CREAT | os.O_EXCL, 0o600))
        atexit.register(_report)
    sys.meta_path.insert(0, _AfterImports(torch=_after_torch, voxkern=_after_voxkern))
_import_the_hidden_sitecustomize()
