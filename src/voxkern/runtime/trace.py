"""The record of ops that `explain` reads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from voxkern.runtime.backend import Fallback
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.library import is_compiling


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
        self.path = ""  # its name in the model, with a final dot
        self.fused = ""  # the model's other ops that the running op stands for
        self.unhooked: Callable[[], AbstractContextManager[Any]] = nullcontext  # see `explain`
        self.deferred = 0  # convolutions whose calls are still to come, or came late


recording = _Recording()


@contextmanager
def record() -> Iterator[list[Call]]:
    calls: list[Call] = []
    outer = dict(vars(recording))
    recording.calls, recording.layer, recording.path = calls, "", ""
    try:
        yield calls
    finally:
        vars(recording).update(outer)


@contextmanager
def labelled(layer: str, fused: str) -> Iterator[None]:
    """Name the layer and the fused ops of a captured graph's op, which runs in no module."""
    outer = recording.layer, recording.fused
    recording.layer, recording.fused = recording.path + layer if layer else recording.layer, fused
    try:
        yield
    finally:
        recording.layer, recording.fused = outer


def is_listening() -> bool:
    return not torch.compiler.is_compiling() and recording.calls is not None and not is_compiling()


def note(
    op: str,
    plan: LaunchPlan | Fallback,
    *tensors: torch.Tensor,
    dtype: torch.dtype | None = None,
    backward: str = "",
    fused: str | None = None,  # in place of the label's
) -> None:
    if not is_listening():
        return
    operands = described(dtype or tensors[0].dtype, *(tensor.shape for tensor in tensors))
    if isinstance(plan, LaunchPlan):
        call = Call(op, operands, plan.backend, plan.kernel, "", backward)
    else:
        needed = torch.is_grad_enabled() and tensors[0].requires_grad
        backward = backward or "torch" * needed
        call = Call(op, operands, "torch", "", plan.reason, backward)
    add(call, fused)


def add(call: Call, fused: str | None = None) -> None:
    assert recording.calls is not None
    fused = recording.fused if fused is None else fused
    recording.calls.append(replace(call, layer=recording.layer, fused=fused))


def described(dtype: torch.dtype, *shapes: Sequence[int]) -> str:
    sizes = " * ".join("x".join(map(str, shape)) for shape in shapes)
    return f"{sizes} {str(dtype).removeprefix('torch.')}"
