"""The thread's choice of backend."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

CUDA_BACKENDS = ("hopper", "ampere")  # they have only convolutions
BACKENDS = ("auto", *CUDA_BACKENDS, "triton", "torch")


class _Choice(threading.local):  # not a ContextVar, which Dynamo cannot trace
    default = "auto"

    def __init__(self) -> None:
        self.name = self.default


_choice = _Choice()


def current_backend() -> str:
    return _choice.name


def set_default_backend(name: str) -> None:
    """For this thread, and for every thread that has yet to run an op."""
    _Choice.default = _choice.name = name


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's ops on one backend: "auto", "hopper", "ampere", "triton" or "torch".

    Any but "auto" is forced: it runs its own kernels or raises a RuntimeError that says why not.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, but got {name!r}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def beside_cuda(name: str | None = None) -> str:
    """The backend of a model's other ops: Triton, where a CUDA backend takes its convolutions."""
    name = name or _choice.name
    return "triton" if name in CUDA_BACKENDS else name


@dataclass(frozen=True)
class Fallback:
    """The plan that runs PyTorch's own op."""

    reason: str


class Refusal(RuntimeError):
    """A forced backend or algorithm cannot run a valid call."""


def fall_back(backend_name: str, reason: str) -> Fallback:
    """Leave a call to PyTorch, unless one of our backends is forced."""
    if backend_name in (*CUDA_BACKENDS, "triton"):
        raise Refusal(f"the {backend_name} backend cannot run this call: {reason}")
    return Fallback(reason)
