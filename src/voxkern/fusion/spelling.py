"""Rules that give one form to arithmetic that models spell in many ways."""

import math

from voxkern.conv.problem import RmsNorm
from voxkern.fusion.graph import (
    IN_A_PASS,
    POINTWISE,
    AxisNorm,
    Graph,
    Node,
    cast,
    permuted,
    pointwise,
)
from voxkern.runtime.strided import Strided


def permute_last(node: Node) -> Node | None:
    """An op of a permuted tensor becomes the permuted op. A norm between two `movedim`s is then
    an ordinary one, as the two permutations meet and cancel.
    """
    if node.op not in IN_A_PASS:
        return None
    whole = max(node.inputs, key=lambda source: math.prod(source.shape))
    order = _permutation(whole)
    if order is None:
        return _view_last(node, whole)
    back = [order.index(axis) for axis in range(len(order))]
    settings = node.settings
    if node.op == "sum":
        settings = order[settings]
    elif node.op == "rms_norm":
        settings = settings._replace(axis=order[settings.axis])
    inputs = [permuted(source, back) for source in node.inputs]
    shape = tuple([node.shape[axis] for axis in back])
    return permuted(Node(node.op, inputs, shape, node.dtype, settings), order)


def _view_last(node: Node, whole: Node) -> Node | None:
    """Move a unary op before a reshape or a repeat, so that it can join the kernel there."""
    alone = all(source is whole or source.op == "constant" for source in node.inputs)
    if whole.op != "view" or node.op not in POINTWISE or not alone or whole.shape != node.shape:
        return None
    source = whole.inputs[0]
    if source.op in ("input", "view") or math.prod(source.shape) > math.prod(node.shape):
        return None
    inputs = [source if each is whole else each.settings for each in node.inputs]
    return whole.over(pointwise(node.op, *inputs, dtype=node.dtype))


def _permutation(node: Node) -> list[int] | None:
    """If the node is a view that only reorders axes: the source's axis for each of its own."""
    if node.op != "view" or sorted(node.shape) != sorted(node.inputs[0].shape):
        return None
    free = dict(enumerate(Strided.contiguous(node.inputs[0].shape).axes))
    order = []
    for runs in node.settings.axes:
        axis = next((axis for axis, theirs in free.items() if theirs == runs), None)
        if axis is None:
            return None
        order.append(axis)
        del free[axis]
    return order


def simplify_arithmetic(graph: Graph, node: Node) -> Node | None:
    if node.op not in IN_A_PASS - {"cast"} and node.op != "normalize":
        return None
    inputs = [_uncast(graph, source) for source in node.inputs]
    node = node.over(*inputs) if inputs != list(node.inputs) else node
    if node.op not in ("add", "sub", "mul", "div"):
        return node
    if node.op in ("add", "mul") and inputs[0].op == "constant":
        node = node.over(*inputs[::-1])
    return _without_constant(node) or _as_rms_norm(node) or node


def _uncast(graph: Graph, node: Node) -> Node:
    """Drop a cast within a pass, which computes in fp32. Keep it where the model may want the
    rounding itself: where the value is widened again, or is also read as it was.
    """
    source: Node = node.inputs[0] if node.op == "cast" else node
    needless = graph.is_sole(node, "cast") and graph.is_sole(source, *POINTWISE, "rms_norm")
    return source if node.is_widening() or needless else node


def _without_constant(node: Node) -> Node | None:
    first, second = node.inputs
    if second.op != "constant" or first.shape != node.shape:
        return None
    if second.settings == (0 if node.op in ("add", "sub") else 1):
        return cast(first, node.dtype)
    if node.op == first.op == "mul" and (inner := _constant_in(first, "mul")) is not None:
        factor = inner * second.settings
        if math.isclose(factor, 1, rel_tol=1e-12):
            return cast(first.inputs[0], node.dtype)
        if 1e-30 < abs(factor) < 1e30:
            return pointwise("mul", first.inputs[0], factor, dtype=node.dtype)
    return None


def _as_rms_norm(node: Node) -> Node | None:
    """Recognize x * rsqrt(mean(x * x) + eps), and x / sqrt(mean(x * x) + eps)."""
    root_op = {"mul": "rsqrt", "div": "sqrt"}.get(node.op)
    value, root = node.inputs
    if node.op == "mul" and value.op == root_op:
        root, value = value, root
    if root.op != root_op:
        return None
    eps = _constant_in(root.inputs[0], "add")
    mean = root.inputs[0] if eps is None else root.inputs[0].inputs[0]
    share = _constant_in(mean, "mul")
    if share is None or (total := mean.inputs[0]).op != "sum":
        return None
    squares, axis = total.inputs[0], total.settings
    if squares.op != "mul" or any(factor is not value for factor in squares.inputs):
        return None
    if not math.isclose(share * value.shape[axis], 1, rel_tol=1e-12):
        return None
    return Node("rms_norm", (value,), node.shape, node.dtype, AxisNorm(axis, RmsNorm(eps or 0.0)))


def _constant_in(node: Node, op: str) -> float | None:
    """The second operand's value, if the node is this op of a tensor and a constant."""
    if node.op == op and node.inputs[1].op == "constant" and node.inputs[0].shape == node.shape:
        return float(node.inputs[1].settings)
    return None
