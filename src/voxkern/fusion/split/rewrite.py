"""From the fused graph to one rank's. An op that has no rule for bands gathers its operands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from voxkern.fusion.convolution import Target
from voxkern.fusion.graph import IN_A_PASS, Graph, Node, resized, stamped
from voxkern.fusion.program import Stored
from voxkern.fusion.split.bands import Bands, are_bands, common
from voxkern.fusion.split.convolutions import rows_before_shuffle, split_convolution
from voxkern.fusion.split.parts import Rank, RankPart
from voxkern.fusion.split.statistics import split_statistics
from voxkern.fusion.split.views import split_padding, split_view
from voxkern.runtime.link import Seat

_OF_ONE_OPERAND = {"view": split_view, "pad": split_padding, "statistics": split_statistics}


def split(
    graph: Graph, inputs: Sequence[Stored], visible: Sequence[Any], target: Target, seat: Seat
) -> tuple[Graph, list[Bands | None]]:
    """This rank's graph, and the bands of each output. Those that the model gets are whole."""
    rank, order = Rank(seat), graph.nodes()
    squares_of = {node.inputs[0]: node for node in order if node.op == "squares"}
    parts: dict[Node, RankPart] = {}
    outputs: dict[int, RankPart] = {}
    for node in order:
        operands = [source and parts[source] for source in node.inputs]
        first = len(rank.sequence)
        if node.op == "input":
            layout, bands = inputs[node.settings].layout, inputs[node.settings].bands
            parts[node] = RankPart(replace(node, shape=layout.shape), bands)
        elif node.op == "conv" and rank.is_worth_splitting(rows_before_shuffle(node)):
            results = split_convolution(rank, target, node, operands, node in squares_of)
            parts.update(zip((node, squares_of.get(node, node)), results, strict=False))
        elif node not in parts:
            parts[node] = _banded(rank, node, operands) or _whole(rank, node, operands)
        for position, output in enumerate(graph.outputs):
            if output is node:
                outputs[position] = (
                    RankPart(rank.whole(parts[node])) if visible[position] else parts[node]
                )
                rank.sequence.append(outputs[position].node)
        for new in (parts[node].node, *rank.sequence[first:]):
            stamped(new, node.origin)
    found = [outputs[position] for position in range(len(outputs))]
    local = Graph([part.node for part in found], sequence=rank.sequence)
    return local, [part.bands for part in found]


def _whole(rank: Rank, node: Node, operands: Sequence[RankPart | None]) -> RankPart:
    return RankPart(node.over(*(rank.whole(part) if part else None for part in operands)))


def _banded(rank: Rank, node: Node, operands: Sequence[Any]) -> RankPart | None:
    bands = next((part.bands for part in operands if part and part.bands), None)
    if bands is None:
        return None
    if node.op in _OF_ONE_OPERAND:
        return _OF_ONE_OPERAND[node.op](rank, node, *operands)
    if node.op == "attention":
        return _by_queries(rank, node, *operands)
    return _row_by_row(rank, node, operands, bands.axis) if _keeps_apart(node, bands.axis) else None


def _keeps_apart(node: Node, axis: int) -> bool:
    """Whether each position of the result along the axis reads only that of its operands."""
    if node.op in ("cat", "sum"):
        return bool(axis != node.settings)
    if node.op == "rms_norm":
        return bool(axis != node.settings.axis)
    if node.op == "mean":
        return axis not in node.settings
    return node.op in IN_A_PASS


def _row_by_row(rank: Rank, node: Node, operands: Sequence[RankPart], axis: int) -> RankPart | None:
    size = node.shape[axis]
    spans = [len(each.shape) > axis and each.shape[axis] == size for each in node.inputs]
    held = (rank.held(part, axis) for part, span in zip(operands, spans, strict=True) if span)
    rows = tuple(map(common, *held))
    if not are_bands(rows, size):
        if not rank.is_worth_splitting(size):
            return None
        rows = Bands.even(axis, size, rank.seat.ranks).rows
    inputs = [
        rank.rows(part, axis, rows) if span else rank.whole(part)
        for part, span in zip(operands, spans, strict=True)
    ]
    shape = resized(node.shape, axis, len(rows[rank.index]))
    return RankPart(replace(node, inputs=inputs, shape=shape), Bands(axis, rows))


def _by_queries(rank: Rank, node: Node, queries: RankPart, *others: RankPart) -> RankPart | None:
    """Only the keys and values are gathered. Or else every rank would attend for every pixel."""
    if queries.bands is None or queries.bands.axis != len(node.shape) - 2:
        return None
    inputs = [queries.node, *map(rank.whole, others)]
    shape = (*queries.node.shape[:-1], node.shape[-1])
    settings = node.settings._replace(is_a_band=True)
    return RankPart(replace(node, inputs=inputs, shape=shape, settings=settings), queries.bands)
