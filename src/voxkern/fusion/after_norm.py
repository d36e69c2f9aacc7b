"""Rules that move the ops after a norm into it, where gradients are needed: an RMS norm's gain and
shift, a residual, an activation, or a residual after that. One backward pass then serves them all.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from voxkern.fusion.graph import Graph, Node, NormSettings, pointwise, reshaped
from voxkern.norm.problem import Norm
from voxkern.runtime.activation import IDENTITY, NAMES, Activation

OPERANDS = "input", "weight", "bias", "mean", "variance", "slopes", "residual"


def absorb_readers(graph: Graph, node: Node) -> Node | None:
    if node.op == "rms_norm":
        axis, (eps, floor) = node.settings
        settings = NormSettings(Norm("rms_norm", eps, dim=axis, floor=floor), 0.0)
        node = Node("norm", (*node.inputs, *[None] * 6), node.shape, node.dtype, settings)
    if node.op == "norm":
        input, *others = node.inputs
        return node.over(input.inputs[0], *others) if input.is_widening() else node
    if node.op == "cast" and graph.is_sole(node.inputs[0], "norm"):
        norm: Node = node.inputs[0]
        return replace(norm, dtype=node.dtype)
    if node.op in NAMES:
        return _with_activation(graph, node)
    if node.op in ("add", "mul"):
        for first, second in (node.inputs, node.inputs[::-1]):
            found = _with_affine(graph, node, first, second) or (
                node.op == "add" and _with_residual(graph, node, first, second)
            )
            if found:
                return found
    return None


def _changed(norm: Node, reader: Node, **changes: Any) -> Node:
    """A copy of the norm that replaces its reader, with the named operands or settings changed."""
    inputs = [changes.pop(name, source) for name, source in zip(OPERANDS, norm.inputs, strict=True)]
    kind, momentum, fused = norm.settings
    fused = tuple(dict.fromkeys([*fused, reader.origin.name if reader.origin else reader.op]))
    settings = NormSettings(kind._replace(**changes), momentum, fused)
    return Node("norm", inputs, norm.shape, reader.dtype, settings, norm.origin)


def _takes(graph: Graph, norm: Node, reader: Node) -> bool:
    return graph.is_sole(norm, "norm") and norm.shape == reader.shape


def _along(node: Node, axis: int) -> Node | None:
    """The node as a 1D vector, if it is no constant and every other axis has size 1."""
    if node.op == "constant" or math.prod(node.shape) != node.shape[axis]:
        return None
    return reshaped(node, (node.shape[axis],))


def _with_activation(graph: Graph, node: Node) -> Node | None:
    norm, *slope = node.inputs
    if not _takes(graph, norm, node) or norm.settings.norm.activation != IDENTITY:
        return None
    if all(each.op == "constant" for each in slope):
        return _changed(norm, node, activation=Activation(node.op, *(s.settings for s in slope)))
    if norm.settings.norm.op == "rms_norm" or (slopes := _along(slope[0], 1)) is None:
        return None
    return _changed(norm, node, activation=Activation(node.op), slopes=slopes)


def _with_residual(graph: Graph, node: Node, norm: Node, other: Node) -> Node | None:
    if not _takes(graph, norm, node) or other.shape != node.shape or other.op == "constant":
        return None
    kind: Norm = norm.settings.norm
    if norm.inputs[OPERANDS.index("residual")] or kind.op == "rms_norm":
        return None
    return _changed(norm, node, residual=other, residual_last=kind.activation != IDENTITY)


def _with_affine(graph: Graph, node: Node, norm: Node, other: Node) -> Node | None:
    """Fuse an RMS norm's gain or shift, which models apply themselves, at times after a factor."""
    factor = None
    if node.op == "mul" and graph.is_sole(norm, "mul") and norm.inputs[1].op == "constant":
        norm, factor = norm.inputs[0], norm.inputs[1].settings
    if not _takes(graph, norm, node):
        return None
    kind, (_, weight, bias, *_) = norm.settings.norm, norm.inputs
    if kind.op != "rms_norm" or kind.activation != IDENTITY or bias:
        return None
    values = _along(other, kind.dim)
    if values is None or values.shape[0] != norm.shape[kind.dim]:
        return None
    if node.op == "add":
        return _changed(norm, node, bias=values)
    gain = values if factor is None else pointwise("mul", values, factor)
    return None if weight else _changed(norm, node, weight=gain)


def narrow_results(graph: Graph) -> None:
    """Under autocast a group norm gives fp32. It writes 16 bits if every reader rounds to them."""
    types_read = defaultdict(set)
    for node in graph.nodes():
        rounded = node.inputs[:1] if node.op == "cast" else []
        if node.op == "conv":
            rounded = node.inputs[0], node.inputs[3]
        for source in filter(None, node.inputs):
            is_rounded = node.inputs.count(source) == rounded.count(source)
            types_read[source].add(node.dtype if is_rounded else source.dtype)
    for node, dtypes in types_read.items():
        if node.op == "norm" and len(dtypes) == 1 and node not in graph.outputs:
            node.dtype = min(node.dtype, *dtypes, key=lambda dtype: dtype.itemsize)
