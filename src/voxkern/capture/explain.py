"""Running a call to see which kernel each of its ops takes."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from voxkern.capture.attach import MARK
from voxkern.capture.outermost import thread
from voxkern.runtime import torch_internals as internals
from voxkern.runtime import trace
from voxkern.runtime.trace import Call


class Explanation(tuple[Call, ...]):
    """A call's ops, in order. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No op of voxkern's, and no convolution, ran."
        rows = [("layer", "op", "operands", "fused", "backend", "kernel, or why not", "backward")]
        for call in self:
            how = call.backend, call.kernel or call.reason, call.backward
            rows.append((call.layer, call.op, call.operands, call.fused, *how))
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def explain(model_or_op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run the call, and report each op's kernel, or the reason for leaving it to PyTorch."""
    with trace.record() as calls:
        labeller = _Labeller(getattr(model_or_op, "__self__", model_or_op), calls)
        trace.recording.unhooked = labeller.unhooked
        # On one thread, so that a backward pass is seen too.
        with labeller.hooked(), torch.autograd.set_multithreading_enabled(False):
            model_or_op(*args, **kwargs)
    return Explanation(calls)


class _Labeller:
    """Tells the trace which layer is running, and adds rows for convolutions that PyTorch ran."""

    def __init__(self, model: object, calls: list[Call]) -> None:
        named = model.named_modules() if isinstance(model, nn.Module) else ()
        self.names = {id(module): name for name, module in named}
        self.calls = calls
        self.entered: dict[int, tuple[str, str, int]] = {}  # outer layer, its path, call count
        self.hooks = ExitStack()
        self.thread = threading.get_ident()

    def hooked(self) -> ExitStack:
        """Register global hooks, so that the model itself is not touched."""
        self.hooks.enter_context(register_module_forward_pre_hook(self.enter))
        self.hooks.enter_context(register_module_forward_hook(self.leave))
        return self.hooks

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """Remove the hooks for a captured call: its graph knows its layers, and would recompile."""
        self.hooks.close()
        try:
            yield
        finally:
            self.hooked()

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if self._is_listening():
            recording, name = trace.recording, self.names.get(id(module))
            self.entered[id(module)] = recording.layer, recording.path, self._count()
            recording.layer = name or type(module).__name__
            recording.path = f"{name}." if name else ""

    def leave(self, module: nn.Module, inputs: Sequence[Any], output: Any) -> None:
        if not self._is_listening():
            return
        *outer, before = self.entered[id(module)]
        if isinstance(module, internals.ConvNd) and before == self._count():
            self.calls.append(_stock_call(module, inputs, output))
        trace.recording.layer, trace.recording.path = outer

    def _count(self) -> int:
        return len(self.calls) + trace.recording.deferred

    def _is_listening(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self.thread


def _stock_call(module: Any, inputs: Sequence[Any], output: Any) -> Call:
    op = f"conv{'_transpose' * module.transposed}{len(module.kernel_size)}d"
    if len(module.kernel_size) == 1:
        reason = f"voxkern has no {op}"
    elif getattr(module, MARK, None):
        reason = thread.reason or "its forward does not reach our op"
    else:
        reason = "the layer is not accelerated"
    dtype = getattr(output, "dtype", module.weight.dtype)
    operands = [tensor for tensor in inputs[:1] if isinstance(tensor, torch.Tensor)]
    backward = "torch" * getattr(output, "requires_grad", False)
    described = trace.described(dtype, *(each.shape for each in (*operands, module.weight)))
    layer = trace.recording.layer
    return Call(op, described, "torch", reason=reason, backward=backward, layer=layer)
