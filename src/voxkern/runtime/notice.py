"""Telling a person at a terminal, once, why a first call takes so long."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE_S = 3.0
_PAUSE_S = 1.0  # compiles that follow each other more closely are one wait
_TEXT = "voxkern: compiling kernels for this model. They are kept on disk for the next run.\n"


class _Notice:
    def __init__(self) -> None:
        self.is_wanted = True
        self._timers: set[threading.Timer] = set()  # one for each compile under way
        self._began, self._ended = 0.0, -math.inf
        self._unsaid = [_TEXT]  # only one thread can pop it, and a fork inherits no held lock

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        if not (self.is_wanted and self._unsaid and _is_on_a_terminal()):
            yield
            return
        now = time.monotonic()
        if not self._timers and now - self._ended > _PAUSE_S:
            self._began = now
        self._timers.add(timer := threading.Timer(self._began + _PATIENCE_S - now, self._say))
        try:
            with contextlib.suppress(RuntimeError):  # Python starts no thread while it shuts down
                timer.start()
            yield
        finally:
            timer.cancel()
            self._ended = time.monotonic()
            self._timers.remove(timer)

    def _say(self) -> None:
        with contextlib.suppress(IndexError):
            sys.stderr.write(self._unsaid.pop())


def _is_on_a_terminal() -> bool:
    """A program may have closed its error stream, or replaced it with a logger or with None."""
    with contextlib.suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False


notice = _Notice()
