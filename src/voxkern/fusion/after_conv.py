"""Rules that move the ops after a convolution into its epilogue, in this order: bias, scale and
shift, a pixel shuffle, a residual or an RMS norm, then an activation. The op must be its only
reader.
"""

import functools
import math

from voxkern.fusion.convolution import Target, changed, operand
from voxkern.fusion.graph import POINTWISE, Graph, Node, constant, pointwise, reshaped, view
from voxkern.fusion.shuffle import with_shuffle
from voxkern.runtime.activation import IDENTITY, NAMES, SILU, Activation
from voxkern.runtime.strided import Strided, contiguous_strides


def absorb_readers(graph: Graph, target: Target, node: Node) -> Node | None:
    if node.op == "normalize":
        return _without_bias(graph, node)
    if node.op == "view":
        return with_shuffle(graph, target, node)
    if node.op in NAMES:
        return _with_rms_norm(graph, target, node) or _with_activation(graph, target, node)
    if node.op not in ("add", "sub", "mul"):
        return None
    pairs = [tuple(node.inputs), tuple(node.inputs[::-1])][: 1 + (node.op != "sub")]
    # Of two convolutions, the larger hides the reading of a residual better.
    for first, second in sorted(pairs, key=lambda pair: -_gemm_k(pair[0])):
        if found := _with_affine(graph, target, node, first, second):
            return found
        if node.op == "add" and (found := _with_residual(graph, target, node, first, second)):
            return found
    return None


def release_bias(target: Target, node: Node) -> Node | None:
    """After cuDNN, PyTorch adds a bias in a slow pass of its own. The next of ours does it free."""
    if node.op != "conv" or (bias := operand(node, "bias")) is None:
        return None
    is_last = _is_linear(node) and not (operand(node, "gain") or node.settings.shuffle)
    if not (is_last and target.leaves_to_cudnn(node)):
        return None
    terms = changed(node, bias=None), reshaped(bias, (1, *bias.shape, *[1] * (len(node.shape) - 2)))
    return pointwise("add", *terms, dtype=node.dtype)


def _is_bare(graph: Graph, conv: Node) -> bool:
    """Whether it is a convolution with one reader, and no residual, activation or shuffle yet."""
    return _takes_a_residual(graph, conv) and not conv.settings.shuffle


def _takes_a_residual(graph: Graph, conv: Node) -> bool:
    return graph.is_sole(conv, "conv") and not operand(conv, "residual") and _is_linear(conv)


def _is_linear(conv: Node) -> bool:
    return bool(conv.settings.activation == IDENTITY)


def _gemm_k(node: Node) -> int:
    return math.prod(node.inputs[1].shape[1:]) if node.op == "conv" else 0


def _without_bias(graph: Graph, node: Node) -> Node | None:
    """Drop a convolution's bias before a norm that subtracts each channel's own mean."""
    conv, norm = node.inputs[0], node.settings
    each_channel = norm.op == "instance_norm" or norm.groups == node.shape[1]
    if each_channel and _is_bare(graph, conv) and operand(conv, "bias"):
        return node.over(changed(conv, bias=None))
    return None


def _with_affine(graph: Graph, target: Target, node: Node, conv: Node, other: Node) -> Node | None:
    """Fuse a per-channel add, sub or mul, as of a batch norm in eval mode, in the model's order."""
    if not _is_bare(graph, conv) or (node.shape, node.dtype) != (conv.shape, conv.dtype):
        return None
    if not _is_per_channel(other):
        return None
    name, scaled = node.origin.name if node.origin else node.op, operand(conv, "gain")
    values = _along_channels(other)
    if node.op == "mul":
        if scaled or conv.settings.params.transposed:  # a product of two scales could overflow
            return None
        fused = changed(conv, name, gain=_for_each_filter(conv, values))
        return fused if target.prefers(fused, conv) else None
    role = "shift" if scaled else "bias"
    earlier = operand(conv, role)
    if earlier is None and values.shape != conv.shape[1:2]:
        return None
    if earlier or node.op == "sub":
        values = pointwise(node.op, earlier or 0.0, values)
    return changed(conv, name, **{role: values})


def _for_each_filter(conv: Node, values: Node) -> Node:
    channels = conv.shape[1:2]
    return values if values.shape == channels else pointwise("mul", constant(1, channels), values)


def _is_per_channel(node: Node) -> bool:
    return math.prod(node.shape) == node.shape[1]


def _along_channels(node: Node) -> Node:
    """Make a per-channel value 1D. Only its leaves are reshaped, so one kernel runs all its ops."""

    @functools.cache  # an op may have several readers
    def moved(node: Node) -> Node:
        shape = (math.prod(node.shape),)
        if node.op not in POINTWISE:
            return reshaped(node, shape)
        return Node(node.op, list(map(moved, node.inputs)), shape, node.dtype, None, node.origin)

    return moved(node)


def _with_residual(
    graph: Graph, target: Target, node: Node, term: Node, other: Node
) -> Node | None:
    """Fuse an addition, also through a pixel shuffle or a reshape, which `other` then undoes."""
    conv = term.inputs[0] if graph.is_sole(term, "view") else term
    if not _takes_a_residual(graph, conv):
        return None
    if conv.settings.params.transposed or other.op == "constant":
        return None
    if {(each.shape, each.dtype) for each in (term, other)} != {(node.shape, node.dtype)}:
        return None
    residual = other if term is conv else _unviewed(other, term)
    if residual is None:
        return None
    fused = changed(conv, "add", residual=residual)
    if not target.prefers(fused, conv):
        return None
    return fused if term is conv else term.over(fused)


def _unviewed(node: Node, shuffle: Node) -> Node | None:
    """Apply the inverse of the view `shuffle` to a node, if that view reads each element once."""
    runs = []
    for axis, place in zip(shuffle.settings.axes, contiguous_strides(node.shape), strict=True):
        for size, stride in axis:
            runs.append((stride, size, place))
            place *= size
    strides, sizes, places = zip(*sorted(runs, reverse=True), strict=True) if runs else ((),) * 3
    whole = shuffle.inputs[0].shape
    if strides != contiguous_strides(sizes) or math.prod(sizes) != math.prod(whole):
        return None
    return reshaped(view(node, Strided.of(sizes, places)), whole)


def _with_activation(graph: Graph, target: Target, node: Node) -> Node | None:
    conv, *slope = node.inputs
    if not graph.is_sole(conv, "conv") or not _is_linear(conv) or conv.settings.params.transposed:
        return None
    is_constant = all(each.op == "constant" for each in slope)
    if not is_constant or (node.shape, node.dtype) != (conv.shape, conv.dtype):
        return None
    fused = changed(conv, node.op, activation=Activation(node.op, *(s.settings for s in slope)))
    return fused if target.prefers(fused, conv) else None


def _with_rms_norm(graph: Graph, target: Target, node: Node) -> Node | None:
    """Fuse silu(rms_norm(conv) * gain), where one tile holds all of a pixel's channels."""
    norm, gain = node.inputs[0], None
    if graph.is_sole(norm, "mul"):
        norm, gain = sorted(norm.inputs, key=lambda factor: factor.op != "rms_norm")
    if node.op != "silu" or not graph.is_sole(norm, "rms_norm") or norm.settings.axis != 1:
        return None
    conv = norm.inputs[0]
    if not _is_bare(graph, conv) or conv.settings.params.transposed or node.dtype != conv.dtype:
        return None
    if operand(conv, "gain"):  # a scale has taken the gain's place
        return None
    if gain and not (_is_per_channel(gain) and gain.shape[1] == conv.shape[1]):
        return None
    gain = gain and _along_channels(gain)
    rms_norm = norm.settings.norm
    fused = changed(conv, "rms_norm", "silu", rms_norm=rms_norm, activation=SILU, gain=gain)
    return fused if target.prefers(fused, conv) else None
