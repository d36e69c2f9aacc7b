"""Running a call to see which kernel each of its ops takes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from voxkern.models.stand_in import stand_ins
from voxkern.runtime import trace
from voxkern.runtime.trace import Call


class Explanation(tuple[Call, ...]):
    """A call's ops, in order. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No op of voxkern's, and no convolution, ran."
        rows = [("layer", "recipe", "op", "operands", "backend", "kernel, or why not", "backward")]
        rows += [
            (
                call.layer,
                call.recipe,
                call.op,
                call.operands,
                call.backend,
                call.kernel or call.reason,
                call.backward,
            )
            for call in self
        ]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def explain(model_or_op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run the call, and report each op's kernel, or the reason for leaving it to PyTorch."""
    with trace.record() as calls:
        labeller = _Labeller(getattr(model_or_op, "__self__", model_or_op), calls)
        # Global hooks, so that the model itself is not touched.
        with (
            register_module_forward_pre_hook(labeller.enter),
            register_module_forward_hook(labeller.leave),
            torch.autograd.set_multithreading_enabled(False),  # so a backward pass is seen too
        ):
            model_or_op(*args, **kwargs)
    return Explanation(calls)


class _Labeller:
    """Names the layer behind each call, and adds the convolution layers that made none."""

    def __init__(self, model: object, calls: list[Call]) -> None:
        named = model.named_modules() if isinstance(model, nn.Module) else ()
        self.names = {id(module): name for name, module in named}
        self.calls = calls
        self.first_call: dict[int, int] = {}
        self.thread = threading.get_ident()

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if self._is_listening():
            self.first_call[id(module)] = len(self.calls)

    def leave(self, module: nn.Module, inputs: Sequence[Any], output: Any) -> None:
        if not self._is_listening():
            return
        first = self.first_call[id(module)]
        if isinstance(module, _ConvNd) and first == len(self.calls):
            self.calls.append(_stock_call(module, inputs, output))
        name = self.names.get(id(module)) or type(module).__name__
        self.calls[first:] = [
            replace(call, layer=call.layer or name) for call in self.calls[first:]
        ]

    def _is_listening(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self.thread


def _stock_call(module: _ConvNd, inputs: Sequence[Any], output: Any) -> Call:
    op = f"conv{'_transpose' * module.transposed}{len(module.kernel_size)}d"
    if len(module.kernel_size) == 1:
        reason = f"voxkern has no {op}"
    elif stand_ins(module):
        reason = "its forward does not reach our op"
    else:
        reason = "the layer is not accelerated"
    dtype = getattr(output, "dtype", module.weight.dtype)
    operands = [tensor for tensor in inputs[:1] if isinstance(tensor, torch.Tensor)]
    backward = "torch" * getattr(output, "requires_grad", False)
    described = trace.operands(dtype, *operands, module.weight)
    return Call(op, described, "torch", reason=reason, backward=backward)
