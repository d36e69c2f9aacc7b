"""A captured call under saved-tensor hooks. A checkpoint must save the same in both its passes."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


class _Pass:
    """It lives until its backward pass begins, or until that cannot come any more."""


class Recomputations:
    def __init__(self) -> None:
        self._passes: weakref.WeakSet[_Pass] = weakref.WeakSet()

    def are_due(self) -> bool:
        """Until then, calls must take the route that the earlier ones took."""
        return bool(self._passes) or _is_in_backward()

    def run(self, graph: Callable[..., Sequence[Any]], form: int, *inputs: Any) -> Sequence[Any]:
        """It first saves an empty tensor whose shape tells the graph's form. If a hook or a mode
        sends the recomputation another way, the checkpoint then raises, and mixes no tensors up.
        """
        pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)
        module = getattr(pack, "__module__", None) or ""
        is_checkpoint = module == "torch.utils.checkpoint"
        held: list[Any] = [pack(torch.empty(0, form)) if is_checkpoint else None]
        with nullcontext() if module.startswith("torch.") else _in_stock_order(pack, unpack):
            outputs = graph(*inputs)
        if not _is_in_backward():
            held.append(_Pass())
            self._passes.add(held[-1])

        def begin(_: Any) -> None:
            del held[1:]

        for output in outputs:
            if isinstance(output, Tensor) and output.grad_fn:
                output.grad_fn.register_prehook(begin)
        return outputs


def _in_stock_order(pack: Any, unpack: Any) -> AbstractContextManager[None]:
    """A caller's own hook may depend on strides, as one that flattens with `view` does. So may a
    backward pass, as attention's does, which therefore gets a tensor back as it saved it.
    """

    def pack_contiguous(tensor: Tensor) -> tuple[Any, tuple[int, ...] | None]:
        if not _may_lie_our_way(tensor):
            return pack(tensor), None
        return pack(tensor.contiguous()), tensor.stride()

    def unpack_as_saved(packed: tuple[Any, tuple[int, ...] | None]) -> Any:
        tensor, strides = unpack(packed[0]), packed[1]
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor) if strides else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack_contiguous, unpack_as_saved)


def _may_lie_our_way(tensor: Tensor) -> bool:
    """As a channels-last tensor does, and any crop, flattening or other view of one."""
    if tensor.layout != torch.strided or tensor.is_contiguous() or 0 in tensor.stride():
        return False
    return not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
