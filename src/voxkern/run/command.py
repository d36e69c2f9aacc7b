"""Becoming the program. With no process in between, signals and the exit status are its own."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_STARTUP = str(Path(__file__).with_name("startup"))


def resolved(command: Sequence[str]) -> list[str] | None:
    """The arguments to execute, or None if the first is no script, option of Python or command."""
    first = command[0]
    if first.startswith("-") or (first.endswith(".py") and os.path.exists(first)):
        return [sys.executable, *command]
    # This environment's commands are found even if it has not been activated.
    if program := shutil.which(first) or shutil.which(first, path=sysconfig.get_path("scripts")):
        return [program, *command[1:]]
    return [sys.executable, *command] if os.path.exists(first) else None


def become(arguments: Sequence[str], backend: str) -> NoReturn:
    """Every Python that the program starts, however indirectly, inherits this environment."""
    log = os.path.join(tempfile.gettempdir(), f"voxkern-{secrets.token_hex(8)}")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH")))),
        "VOXKERN_RUN_BACKEND": backend,
        "VOXKERN_RUN_LOG": os.environ.get("VOXKERN_RUN_LOG", log),  # of a `voxkern run` around this
    }
    if sys.platform == "win32":  # its exec ends this process before the program has ended
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(arguments, env=environment))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(arguments[0], list(arguments), environment)
