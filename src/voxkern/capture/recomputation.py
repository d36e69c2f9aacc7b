"""A captured call under saved-tensor hooks. A checkpoint must save the same in both its passes."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from voxkern.runtime import torch_internals as internals

_tracker = ModuleTracker()  # only for `is_bw`: whether a backward pass is running


class _PendingBackward:
    """A token that lives until a call's backward pass begins, or can no longer come."""


class Recomputations:
    def __init__(self) -> None:
        self._passes: weakref.WeakSet[_PendingBackward] = weakref.WeakSet()

    def are_due(self) -> bool:
        """Whether a recomputation may yet come. If so, calls must run as the earlier ones did."""
        return bool(self._passes) or _tracker.is_bw

    def run(self, graph: Callable[..., Sequence[Any]], form: int, *inputs: Any) -> Sequence[Any]:
        """Run the graph, after saving an empty tensor whose shape is its checksum, `form`. If a
        hook or a mode changes the recomputation, the checkpoint raises and mixes nothing up.
        """
        pack, unpack = internals.saved_tensor_hooks(False)
        module = getattr(pack, "__module__", None) or ""
        is_checkpoint = module == "torch.utils.checkpoint"
        held: list[Any] = [pack(torch.empty(0, form)) if is_checkpoint else None]
        with nullcontext() if module.startswith("torch.") else _in_stock_order(pack, unpack):
            outputs = graph(*inputs)
        if not _tracker.is_bw:
            held.append(_PendingBackward())
            self._passes.add(held[-1])

        def begin(_: Any) -> None:
            del held[1:]

        for output in outputs:
            if isinstance(output, Tensor) and output.grad_fn:
                output.grad_fn.register_prehook(begin)
        return outputs


def _in_stock_order(pack: Any, unpack: Any) -> AbstractContextManager[None]:
    """Give a caller's own hooks contiguous tensors, as a hook may flatten them with `view`. A
    backward pass may depend on strides too, as attention's does, so it gets back those it saved.
    """

    def pack_contiguous(tensor: Tensor) -> tuple[Any, tuple[int, ...] | None]:
        if not _may_have_our_layout(tensor):
            return pack(tensor), None
        return pack(tensor.contiguous()), tensor.stride()

    def unpack_as_saved(packed: tuple[Any, tuple[int, ...] | None]) -> Any:
        tensor, strides = unpack(packed[0]), packed[1]
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor) if strides else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack_contiguous, unpack_as_saved)


def _may_have_our_layout(tensor: Tensor) -> bool:
    """Whether it may be one of our channels-last tensors, or a crop or other view of one."""
    if tensor.layout != torch.strided or tensor.is_contiguous() or 0 in tensor.stride():
        return False
    base = internals.base_of(tensor)
    return not isinstance(tensor if base is None else base, nn.Parameter)
