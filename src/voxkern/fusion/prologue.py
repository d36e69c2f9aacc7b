"""The rule that has a convolution run the pass before it, such as a norm and an activation.

Winograd's input transform can: it reads every value and writes others in any case. An RMS norm
leaves a pass for each pixel's factor, which is tiny if the layer before has summed the squares.
Where the model also keeps a few planes of the result, as for a causal cache, they get their own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from voxkern.fusion.convolution import Target, changed
from voxkern.fusion.graph import (
    IN_A_PASS,
    Graph,
    Node,
    narrowed,
    pointwise,
    resized,
    stamped,
    summed,
)
from voxkern.fusion.passes import PointwisePass, grow

_MAX_OPS = 16  # each runs for 36 pixels at a time, in straight-line code


def absorb_passes(graph: Graph, target: Target) -> None:
    """This is the last rule, and changes nodes in place: it must see all of a pass's readers."""
    order = graph.nodes()
    positions = {node: position for position, node in enumerate(order)}
    readers = defaultdict(list)
    for node in order:
        for source in filter(None, node.inputs):
            readers[source].append(node)

    changes: dict[Node, Node] = {}

    def has_squares(node: Node) -> bool:
        return node.op == "conv" and target.sums_squares(changes.get(node, node))

    for conv in order:
        if conv.op != "conv" or (result := conv.inputs[0]).op not in IN_A_PASS:
            continue
        slices = [reader for reader in readers[result] if reader is not conv]
        if graph.readers[result] != 1 + len(slices) or not _are_few_planes(slices, result):
            continue
        whole = grow(result, graph, positions)
        if (found := _without_sums(whole, has_squares)) is None:
            continue
        (input, *others), (code, scalars) = found.operands, found.code()
        prologue = tuple(map(float.hex, scalars)), code
        fused = changed(conv, *whole.calls, input=input, prologue=prologue)
        fused.inputs = [*fused.inputs, *others]
        reads_twice = whole.summed_axis and not has_squares(input)
        if target.prefers(fused, conv, passes=0.5 if reads_twice else 1):
            changes |= {conv: fused} | {planes: _of_planes(found, planes) for planes in slices}
    for node, new in changes.items():
        node.op, node.inputs, node.settings = new.op, new.inputs, new.settings


def _first_plane(planes: Node) -> int:
    first: int = planes.settings.offset // math.prod(planes.shape[3:])
    return first


def _are_few_planes(slices: Sequence[Node], whole: Node) -> bool:
    """Whether these are views of whole planes, and of half of them at most."""
    for planes in slices:
        if planes.op != "view" or len(planes.shape) != 5 or len(whole.shape) != 5:
            return False
        if planes.settings != narrowed(whole, 2, _first_plane(planes), planes.shape[2]).settings:
            return False
    return 2 * sum(planes.shape[2] for planes in slices) <= whole.shape[2]


def _without_sums(
    found: PointwisePass, has_squares: Callable[[Node], bool]
) -> PointwisePass | None:
    """The pass as a prologue, with its one whole operand first, and each RMS factor as another."""
    small = [each for each in found.operands if 1 in (each.shape[1], math.prod(each.shape[2:]))]
    whole = [each for each in found.operands if each not in small]
    if [each.shape for each in whole] != [found.shape] or len(found.members) > _MAX_OPS:
        return None
    sums = [member.op for member in found.members if member.op in ("sum", "rms_norm")]
    if sums not in ([], ["rms_norm"]) or found.summed_axis not in (None, 1):
        return None
    if whole[0].op == "view" and not whole[0].settings.is_plain:  # it would have to be copied
        return None
    copies: dict[Node, Node] = {}
    for member in found.members:
        copy = member.over(*(copies.get(source, source) for source in member.inputs))
        if member.op == "rms_norm":
            small.append(factor := _rms_factor(member, found.members, has_squares))
            copy = replace(copy, op="mul", inputs=(*copy.inputs, factor), settings=None)
        copies[member] = copy
    return PointwisePass(found.shape, None, list(copies.values()), whole + small)


def _rms_factor(norm: Node, members: Iterable[Node], has_squares: Callable[[Node], bool]) -> Node:
    """It gets its own copy of the ops before the norm, or their results would be stored."""
    copies: dict[Node, Node] = {}
    for member in members:
        copies[member] = member.over(*(copies.get(source, source) for source in member.inputs))
    (values,), (eps, floor) = copies[norm].inputs, norm.settings.norm
    total = summed(pointwise("mul", values, values), 1)
    if has_squares(stored := values.inputs[0] if values.is_widening() else values):
        total = Node("squares", (stored,), total.shape, total.dtype)
    mean = pointwise("mul", total, 1 / norm.shape[1])
    factor = pointwise("rsqrt", pointwise("add", pointwise("maximum", mean, floor), eps))
    return stamped(factor, norm.origin)


def _of_planes(found: PointwisePass, planes: Node) -> Node:
    """The pass on only the planes that this view has."""
    first, count = _first_plane(planes), planes.shape[2]
    deep = (each for each in found.operands if each.shape[2] > 1)
    copies = {each: stamped(narrowed(each, 2, first, count), planes.origin) for each in deep}
    for member in found.members:
        inputs = [copies.get(source, source) for source in member.inputs]
        shape = resized(member.shape, 2, min(member.shape[2], count))
        copies[member] = replace(member, inputs=inputs, shape=shape)
    return copies[found.members[-1]]
