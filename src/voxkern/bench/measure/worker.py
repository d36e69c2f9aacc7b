"""Worker processes, which may crash or hang without harming the run."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch

from voxkern.bench.parsing import BadInput
from voxkern.bench.results import Status
from voxkern.runtime.notice import notice

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

_LONGEST_REASON = 300
_GRACE_S = 5
_PAUSE, _RESUME = "pause", "resume"
_LONGEST_PAUSE_S = 3600

_to_parent: Connection | None = None  # in a worker only


class Failure(Exception):
    """A contender's status and its reason, raised in a worker and again in the parent."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


def describe_error(error: BaseException) -> str:
    summary = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0]
    return " ".join(summary.split())[:_LONGEST_REASON]


@contextmanager
def timeout_paused() -> Iterator[None]:
    """In a worker process, keep the block's time from counting towards the request's timeout."""
    if _to_parent:
        _to_parent.send(_PAUSE)
    try:
        yield
    finally:
        if _to_parent:
            _to_parent.send(_RESUME)


class WorkerProcess:
    """Runs methods of `kind(*arguments)` in another process, which starts on the first request."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        self._constructor = kind, arguments
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.stop(_GRACE_S if error is None else 0)

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def ask(
        self,
        method: Callable[Concatenate[Any, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Callable[[float | None], Answer]:
        """Send one request at a time. Call the result with a timeout to wait for the answer."""
        if self._process is None:
            spawn = multiprocessing.get_context("spawn")
            self._pipe, far_end = spawn.Pipe()
            self._process = spawn.Process(target=_serve, args=(far_end, *self._constructor))
            self._process.start()
            far_end.close()
        try:
            self._pipe.send((method, args, kwargs))
        except ConnectionError:
            raise self._crash() from None
        return self._answer

    def stop(self, grace_s: float = 0) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            self._pipe.close()
            try:
                process.join(grace_s)
            finally:
                process.kill()
                process.join()

    def _answer(self, timeout_s: float | None) -> Any:
        message: Any = _RESUME
        while message in (_PAUSE, _RESUME):
            message = self._receive(_LONGEST_PAUSE_S if message == _PAUSE else timeout_s)
        answer, is_last = message
        if is_last:
            self.stop()
        if isinstance(answer, Failure):
            raise answer
        return answer

    def _receive(self, timeout_s: float | None) -> Any:
        ready = wait([self._pipe, self._process.sentinel], timeout_s)
        if not ready:
            self.stop()
            raise Failure("hung", f"it was stopped after {timeout_s:g} s")
        with suppress(EOFError, ConnectionError):
            if self._pipe in ready:
                return self._pipe.recv()
        raise self._crash()

    def _crash(self) -> Failure:
        process = self._process
        self.stop(_GRACE_S)
        code = process.exitcode
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Failure("crashed", f"its process ended: {cause}")


class InProcess(AbstractContextManager["InProcess"]):
    """A `WorkerProcess` with no process: it starts at once, but shields nobody from a fault."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        self._worker = kind(*arguments)

    def __exit__(self, *_: object) -> None:
        del self._worker

    def ask(self, method: Callable[..., Answer], *args: Any) -> Callable[[float | None], Answer]:
        def answer(_: float | None) -> Answer:
            try:
                return method(self._worker, *args)
            except Exception as error:
                raise Failure("crashed", describe_error(error)) from None

        return answer


def _serve(pipe: Connection, kind: type, arguments: tuple[Any, ...]) -> None:
    global _to_parent
    _to_parent = pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt ends
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a contender's prints are not the report
    notice.is_wanted = False  # each worker would write it across the parent's progress bar
    threading.Thread(target=_end_with_parent, daemon=True).start()
    worker = None
    while True:
        try:
            method, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            worker = worker or kind(*arguments)
            reply = method(worker, *args, **kwargs), False
        except Failure as failure:
            reply = Failure(failure.status, failure.reason), has_lost_the_gpu()
        except BaseException as error:  # a contender may even call sys.exit
            if not is_out_of_memory(error):
                traceback.print_exc()
            reply = Failure("crashed", describe_error(error)), has_lost_the_gpu()
        pipe.send(reply)


def is_out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's allocator has a type for it. The driver and the libraries have words."""
    return bool(re.search("out.of.memory|alloc.*failed", str(error), re.IGNORECASE))


@contextmanager
def explaining_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, Failure) as error:
        if not is_out_of_memory(error):
            raise
        raise BadInput("the GPU has too little free memory: close what else uses it") from None


def has_lost_the_gpu() -> bool:
    """After a fault in a kernel, every later call in its process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
