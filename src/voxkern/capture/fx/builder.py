"""The FX graph that is being written, and which of its tensors are *hidden*: in our layout."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from voxkern.capture.fx.calls import example, is_tensor, needs_gradient, present, stock_layout
from voxkern.capture.fx.skips import pass_skips_through
from voxkern.permute.reorder import reordered, with_its_own_gradient_order

_THIN = 4  # so few channels are read in place, in any layout


class Builder:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.hidden: set[fx.Node] = set()  # nodes whose strides may differ from stock PyTorch's
        self._values: dict[fx.Node, fx.Node] = {}  # the new node for each old one
        self._detached: set[fx.Node] = set()  # nodes that need no gradient
        self._taken_in: dict[tuple[fx.Node, bool, bool], fx.Node] = {}

    def call(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call, and mark its result as hidden."""
        op = "call_method" if isinstance(function, str) else "call_function"
        node = self.graph.create_node(op, function, args, kwargs)
        self.hidden.add(node)
        return node

    def define(self, old: fx.Node, value: fx.Node) -> None:
        self._values[old] = value
        if is_tensor(old) and not needs_gradient(old):
            self._detached.add(value)

    def value_of(self, old: fx.Node) -> fx.Node:
        return self._values[old]

    def taken_in(self, old: fx.Node, converts: bool, copies: bool = False) -> fx.Node:
        """The value for a reader that works in our layout. A model's tensor still gets its gradient
        in the stock layout. `converts` makes a batch of many channels channels-last, once.

        `copies` is for a reader that may save it where stock would not: the model may write to it.
        """
        value = self.value_of(old)
        if value in self.hidden or not is_tensor(old):
            return value
        tensor = example(old)
        is_small = isinstance(tensor, torch.nn.Parameter) or sum(map(_moves, tensor.shape)) < 2
        if is_small and not copies:
            return value
        converts = converts and tensor.dim() in (4, 5) and present(tensor.shape[1]) > _THIN
        if (key := (old, converts, copies)) not in self._taken_in:
            if converts or copies:
                last = (1, *reversed(range(2, tensor.dim())), 0)
                inner_first = last if converts else stock_layout(old).inner_first()
                value = self.graph.call_function(reordered, (value, inner_first, copies))
            elif needs_gradient(old):
                value = self.graph.call_function(with_its_own_gradient_order, (value,))
            self._taken_in[key] = value
        return self._taken_in[key]

    def start_segment(self) -> None:
        """Forget the converted inputs, as a write may have changed the model's tensors."""
        self._taken_in.clear()

    def handed_out(self, old: fx.Node, value: fx.Node, copies: bool) -> fx.Node:
        """The value in the stock layout. `copies` is for an alias, where stock's tensor is new."""
        return self.graph.call_function(reordered, (value, stock_layout(old).inner_first(), copies))

    def in_stock_layout(self, old: fx.Node) -> fx.Node:
        value = self.value_of(old)
        return self.handed_out(old, value, False) if is_tensor(old) else value

    def offer_passing(self, step: fx.Node, operands: Sequence[int], first: int) -> None:
        """Note that a step can return these operands as results from `first` on: see `skips`."""
        step.meta["passes"] = operands, first

    def finished(self) -> fx.Graph:
        pass_skips_through(self.graph, self.hidden, self._detached)
        return self.graph


def _moves(size: Any) -> bool:
    return type(size) is not int or size > 1


def layer_of(old: fx.Node) -> str:
    """The name of the module that made the call, within the one that was captured."""
    paths = [path for path, _ in (old.meta.get("nn_module_stack") or {}).values()]
    path = re.sub(r"^L\[.*?\]|\b_modules|\bgetattr", "", paths[-1]) if paths else ""
    return ".".join(re.findall(r"\w+", path))
