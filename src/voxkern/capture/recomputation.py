"""A captured call under saved-tensor hooks. A checkpoint must save the same in both its passes."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from voxkern.permute.ops import contiguous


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

    def pack_contiguous(tensor: Tensor) -> tuple[Any, bool]:
        is_volume = tensor.dim() in (4, 5) and tensor.layout == torch.strided
        may_be_ours = is_volume and not (isinstance(tensor, nn.Parameter) or tensor.is_contiguous())
        moves = may_be_ours and tensor.movedim(1, -1).is_contiguous()
        return pack(contiguous(tensor) if moves else tensor), moves

    def unpack_as_saved(packed: tuple[Any, bool]) -> Any:
        tensor = unpack(packed[0])
        return contiguous(tensor.movedim(1, -1)).movedim(-1, 1) if packed[1] else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack_contiguous, unpack_as_saved)


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
