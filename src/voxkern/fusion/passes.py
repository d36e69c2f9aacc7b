"""Which pointwise ops and sums share a *pass*, one generated kernel, and its instructions."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from voxkern.fusion.graph import IN_A_PASS, Graph, Node, narrowed, pointwise, reshaped, summed
from voxkern.norm.problem import Norm
from voxkern.pointwise.problem import MAX_OPERANDS, Instruction

_MAX_REPEATED = 8192  # a value with so few elements is recomputed by each pass that reads it
_MAX_OPS = 96


class PointwisePass(NamedTuple):
    shape: tuple[int, ...]
    summed_axis: int | None
    members: list[Node]  # each after its inputs, so the result is the last
    operands: list[Node]

    @property
    def calls(self) -> list[str]:
        """The names of the model's calls that it runs."""
        calls = sorted({member.origin for member in self.members if member.origin})
        return [call.name for call in calls]

    def code(self) -> tuple[tuple[Instruction, ...], tuple[float, ...]]:
        """The pass's instructions, and the scalars that they refer to."""
        code = [Instruction("operand", (position,)) for position in range(len(self.operands))]
        values = {operand: position for position, operand in enumerate(self.operands)}
        scalars: list[float] = []

        def emit(op: str, *arguments: int) -> int:
            code.append(Instruction(op, arguments))
            return len(code) - 1

        def scalar(value: float) -> int:
            scalars.append(value)
            return emit("scalar", len(scalars) - 1)

        for node in self.members:
            inputs = [values[s] if s in values else scalar(s.settings) for s in node.inputs]
            if node.op == "rms_norm":
                (axis, (eps, floor)), (value,) = node.settings, inputs
                total = emit("sum", emit("mul", value, value))
                mean = emit("mul", total, scalar(1 / node.shape[axis]))
                mean = emit("maximum", mean, scalar(floor))
                values[node] = emit("mul", value, emit("rsqrt", emit("add", mean, scalar(eps))))
            elif node.op != "cast":
                values[node] = emit(node.op, *inputs)
            elif node.dtype == torch.float32 or node is self.members[-1]:  # the store rounds
                values[node] = inputs[0]
            else:
                values[node] = emit(str(node.dtype).removeprefix("torch."), *inputs)
        if values[self.members[-1]] != len(code) - 1:
            emit("copy", values[self.members[-1]])
        return tuple(code), tuple(scalars)


def grow(root: Node, graph: Graph, positions: Mapping[Node, int]) -> PointwisePass:
    """Build a pass backwards from its result, taking each op that no other kernel needs."""
    shape, axis = root.shape, None
    members: list[Node] = []
    operands: list[Node] = []
    reads = Counter([root])
    waiting = {root}
    while waiting:
        node = max(waiting, key=positions.__getitem__)  # so all its readers have had their turn
        waiting.remove(node)
        if node.op == "constant":
            continue
        fits = len(members) < _MAX_OPS and len(operands) + len(waiting) < MAX_OPERANDS
        joins = node.op in IN_A_PASS and fits
        if node.op in ("sum", "rms_norm"):
            own, whole = node.settings if node.op == "sum" else node.settings.axis, node.inputs[0]
            widens = axis is None and shape == node.shape
            joins &= axis in (None, own) and (whole.shape == shape or widens)
            joins &= node is root or reads[node] >= graph.readers[node]
            if joins:
                shape, axis = whole.shape, own
        elif node is not root and (node.shape == shape or math.prod(node.shape) > _MAX_REPEATED):
            joins &= reads[node] >= graph.readers[node]
        if joins:
            members.append(node)
            reads.update(node.inputs)
            waiting.update(node.inputs)
        else:
            operands.append(node)
    return PointwisePass(shape, axis, members[::-1], operands[::-1])


def sum_of_squares(node: Node) -> PointwisePass:
    """The pass that sums a node's squares over its channels."""
    squares = pointwise("mul", node, node)
    return PointwisePass(node.shape, 1, [squares, summed(squares, 1)], [node])


def statistics_of(node: Node, norm: Norm) -> list[Node]:
    """For each image and channel: the mean, the variance, and what the mean lost in rounding."""
    images, channels, *size = node.shape
    statistics = Node("statistics", (node,), (3, images, channels), torch.float32, norm)
    shape = images, channels, *[1] * len(size)
    return [reshaped(narrowed(statistics, 0, row, 1), shape) for row in range(3)]


def split_norms(node: Node) -> Node | None:
    """Split a norm over space into its statistics, and pointwise ops that fuse like any other."""
    if node.op != "normalize":
        return None
    (input,) = node.inputs
    mean, variance, remainder = statistics_of(input, node.settings)
    centered = pointwise("sub", pointwise("sub", input, mean), remainder)
    factor = pointwise("rsqrt", pointwise("add", variance, node.settings.eps))
    return pointwise("mul", centered, factor, dtype=node.dtype)
