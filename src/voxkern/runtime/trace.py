"""The record of ops that `explain` reads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from voxkern.runtime.backend import LeftToTorch
from voxkern.runtime.pipeline import Pipeline


@dataclass(frozen=True)
class Call:
    op: str
    operands: str
    backend: str
    kernel: str = ""
    reason: str = ""  # why it was left to PyTorch
    backward: str = ""  # the backend of its gradients, if any are needed
    layer: str = ""
    recipe: str = ""  # the class of the block whose recipe made the call


class _Recording(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] | None = None  # None while nobody listens


recording = _Recording()


@contextmanager
def record() -> Iterator[list[Call]]:
    calls: list[Call] = []
    outer, recording.calls = recording.calls, calls
    try:
        yield calls
    finally:
        recording.calls = outer


def note(
    op: str,
    plan: Pipeline | LeftToTorch,
    *tensors: torch.Tensor,
    dtype: torch.dtype | None = None,
    backward: str = "",
) -> None:
    if torch.compiler.is_compiling() or recording.calls is None:
        return
    described = operands(dtype or tensors[0].dtype, *tensors)
    if isinstance(plan, Pipeline):
        recording.calls.append(Call(op, described, plan.backend, plan.kernel, backward=backward))
    else:
        needed = torch.is_grad_enabled() and tensors[0].requires_grad
        backward = backward or "torch" * needed
        recording.calls.append(Call(op, described, "torch", "", plan.reason, backward))


def operands(dtype: torch.dtype, *tensors: torch.Tensor) -> str:
    shapes = " * ".join("x".join(map(str, tensor.shape)) for tensor in tensors)
    return f"{shapes} {str(dtype).removeprefix('torch.')}"
