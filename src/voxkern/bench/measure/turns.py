"""Sharing one GPU among processes that spend minutes compiling."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import torch

from voxkern.runtime import torch_internals as internals


class Turns:
    """A lock that its holder gives up while PyTorch compiles. It is a file, so a crash frees it.

    So processes compile side by side, and each still tunes its kernels on a GPU that is its own.
    """

    def __init__(self, path: Path) -> None:
        # Not thread-local, as a backward pass has its own thread.
        self._lock = filelock.FileLock(path, thread_local=False)
        self.waited_s = 0.0  # how long this process waited for the lock after compiling

    @contextmanager
    def take(self) -> Iterator[None]:
        compiler = internals.dynamo_callbacks
        compiler.register_start_callback(self._give_up)
        compiler.register_end_callback(self._take_again)
        try:
            with self._lock:
                yield
        finally:
            compiler.remove_start_callback(self._give_up)
            compiler.remove_end_callback(self._take_again)

    def _give_up(self, _: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._lock.release()

    def _take_again(self, _: object) -> None:
        start = time.perf_counter()
        self._lock.acquire()
        self.waited_s += time.perf_counter() - start
