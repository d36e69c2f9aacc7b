"""Compiling in threads. NVRTC, Triton's passes and the assembler all run without the GIL."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TypeVar

from voxkern.runtime.notice import notice

Result = TypeVar("Result")
Setting = Callable[[], AbstractContextManager[None]]

_cores = threading.Semaphore(os.cpu_count() or 1)


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Run in a new thread. An executor would refuse work once the main thread has ended."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            with notice.compiling(), _cores:
                future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="voxkern-compile").start()
    except RuntimeError:  # Python 3.12 starts no thread while it shuts down
        run()
    return future


def shared_by_threads(setting: Setting) -> Setting:
    """For a context that changes a global: the first thread enters it, and the last leaves it."""
    lock, entered, users = threading.Lock(), contextlib.ExitStack(), 0

    @functools.wraps(setting)
    @contextlib.contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                entered.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    entered.close()

    return shared
