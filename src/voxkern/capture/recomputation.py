"""A captured call in a checkpoint. Its recomputation must save what its first pass saved."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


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
        pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False)
        is_checkpoint = getattr(pack, "__module__", "") == "torch.utils.checkpoint"
        held: list[Any] = [pack(torch.empty(0, form)) if is_checkpoint else None]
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


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
