"""The record of ops that `explain` reads."""

import threading
from collections.abc import Iterator, Sequence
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
    fused: str = ""  # the model's other ops that ran in the same kernel


class _Recording(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] | None = None  # None while nobody listens
        self.layer = ""  # the module that is running
        self.deferred = 0  # convolutions whose calls are still to come, or came late


recording = _Recording()


@contextmanager
def record() -> Iterator[list[Call]]:
    calls: list[Call] = []
    outer = recording.calls, recording.layer
    recording.calls, recording.layer = calls, ""
    try:
        yield calls
    finally:
        recording.calls, recording.layer = outer


def note(
    op: str,
    plan: Pipeline | LeftToTorch,
    *tensors: torch.Tensor,
    dtype: torch.dtype | None = None,
    backward: str = "",
) -> None:
    if torch.compiler.is_compiling() or recording.calls is None:
        return
    operands = described(dtype or tensors[0].dtype, *(tensor.shape for tensor in tensors))
    if isinstance(plan, Pipeline):
        call = Call(op, operands, plan.backend, plan.kernel, "", backward, recording.layer)
    else:
        needed = torch.is_grad_enabled() and tensors[0].requires_grad
        backward = backward or "torch" * needed
        call = Call(op, operands, "torch", "", plan.reason, backward, recording.layer)
    recording.calls.append(call)


def described(dtype: torch.dtype, *shapes: Sequence[int]) -> str:
    sizes = " * ".join("x".join(map(str, shape)) for shape in shapes)
    return f"{sizes} {str(dtype).removeprefix('torch.')}"
