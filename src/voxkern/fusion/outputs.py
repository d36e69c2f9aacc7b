"""A program's outputs: which may stay where they are, and which need a copy."""

import math
from collections import Counter
from collections.abc import Sequence

from voxkern.fusion.graph import Graph, Node
from voxkern.fusion.placement import Placement, channels_last
from voxkern.fusion.program import Argument, Stored
from voxkern.runtime.strided import Strided
from voxkern.runtime.tensor_meta import TensorMeta


class Outputs:
    def __init__(
        self, graph: Graph, visible: Sequence[TensorMeta | None], placement: Placement
    ) -> None:
        self._nodes, self._visible, self._placement = graph.outputs, visible, placement
        outputs = zip(graph.outputs, visible, strict=True)
        # A result that only the model reads is written as the model expects it.
        self.wanted = {n: layout for n, layout in outputs if layout and graph.readers[n] == 1}
        self._idle_elements = 0

    def settle(self, node: Node) -> None:
        """Copy an output where needed. It may alias our other values, but none of the model's."""
        placement, placed = self._placement, self._placement.places[node]
        whole = placement.tensors[placed.slot]
        if node in self.wanted:
            placement.places[node] = placement.dense(node, self.wanted[node])
        elif whole.borrowed or not placed.strided.is_plain or self._would_waste(node, whole):
            placement.places[node] = placement.copy(node, channels_last(node))

    def _would_waste(self, node: Node, whole: Stored) -> bool:
        """Whether to copy a slice, such as a causal layer's cache, so that the rest can be freed.

        Each copy is a pass over memory, but with none, a Wan decode's planned tensors outgrow the
        stock model's peak. So a program keeps about as many idle elements as it frees.
        """
        idle = whole.capacity - math.prod(node.shape)
        if node.op == "constant" or 2 * idle > whole.capacity:
            return True
        if 8 * idle <= whole.capacity:
            return False
        copies = self._idle_elements > 0
        self._idle_elements += -idle if copies else idle
        return copies

    def arguments(self) -> tuple[tuple[Argument, Stored], ...]:
        placement = self._placement
        users = Counter(placement.places[node].slot for node in self._nodes)
        outputs = []
        for node, layout in zip(self._nodes, self._visible, strict=True):
            placed = placement.places[node]
            whole = placement.tensors[placed.slot]
            shared = whole.shared or users[placed.slot] > 1
            if layout is None:
                stored = Stored(placement.layout(placed), whole.capacity, shared)
                outputs.append((placement.tensor(placed), stored))
                continue
            as_expected = placed.strided == Strided.of(*layout[:2])
            if shared or whole.borrowed or not as_expected or whole.capacity != layout.numel:
                placed = placement.copy(node, layout)
            outputs.append((placement.tensor(placed, layout), Stored(layout, layout.numel)))
        return tuple(outputs)
