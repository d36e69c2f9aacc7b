"""Rules about views, cats and casts, which move as little data as possible, in as few bits."""

import itertools
import math

from voxkern.fusion.graph import Graph, Node, Padding, cast, cat, padded, repeated, reshaped, view
from voxkern.runtime import strided
from voxkern.runtime.strided import AxisRun, Step, Strided, contiguous_strides, merged


def share_views(known: dict[tuple[Node, Strided], Node], node: Node) -> Node | None:
    """Equal views become one node, so that one copy serves all their readers."""
    return known.setdefault((node.inputs[0], node.settings), node) if node.op == "view" else None


def simplify_movement(graph: Graph, node: Node) -> Node | None:
    source = node.inputs[0] if node.inputs else node
    if node.op == "cast" and source.is_widening():
        return cast(source.inputs[0], node.dtype)
    if node.op == "view" and source.is_widening():
        return cast(node.over(source.inputs[0]), node.dtype)
    if node.op == "view" and source.op == "cat":
        return _view_of_parts(node.settings, source)
    if node.op == "cat":
        node = _flattened(graph, node)
        return _cat_of_zeros(node) or _cat_as_view(node) or _cat_before_repeating(node) or node
    if node.op == "add":
        return _add_before_slicing(node)
    return None


def _view_of_parts(viewed: Strided, joined: Node) -> Node | None:
    """Push a view of a cat into its parts, if it reads one part or is a slice across some."""
    found = viewed.in_digits(joined.shape[::-1])
    if found is None:
        return None
    (axes, starts), digit = found, len(joined.shape) - 1 - joined.settings
    along = [axis for axis, steps in enumerate(axes) if any(s.digit == digit for s in steps)]
    reach = sum((s.size - 1) * s.distance for steps in axes for s in steps if s.digit == digit)
    is_slice = len(along) == 1 and axes[along[0]] == [Step(reach + 1, digit, 1)]
    slices, first = [], starts[digit]
    for part in joined.inputs:
        size, strides = part.shape[joined.settings], contiguous_strides(part.shape)[::-1]
        starts[digit] = max(first, 0)
        if 0 <= first < size - reach:
            return view(part, Strided.from_digits(axes, starts, strides))
        if is_slice and (count := min(first + reach + 1, size) - starts[digit]) > 0:
            cut = [*axes[: along[0]], [Step(count, digit, 1)], *axes[along[0] + 1 :]]
            slices.append(view(part, Strided.from_digits(cut, starts, strides)))
        first -= size
    return cat(slices, along[0]) if slices and reach + 1 < joined.shape[joined.settings] else None


def _flattened(graph: Graph, node: Node) -> Node:
    """Merge a cat of cats, so that it copies once."""
    parts: list[Node] = []
    for part in node.inputs:
        inner = graph.is_sole(part, "cat") and part.settings == node.settings
        parts += part.inputs if inner else [part]
    return node if len(parts) == len(node.inputs) else cat(parts, node.settings)


def _cat_of_zeros(node: Node) -> Node | None:
    """Turn zeros at either end of a cat into padding."""
    axis, parts = node.settings, list(node.inputs)
    before = after = 0
    while len(parts) > 1 and parts[0].is_constant(0):
        before += parts.pop(0).shape[axis]
    while len(parts) > 1 and parts[-1].is_constant(0):
        after += parts.pop().shape[axis]
    if not before + after:
        return None
    sides = [(before, after) if dim == axis else (0, 0) for dim in range(len(node.shape))]
    return padded(cat(parts, axis), Padding(tuple(sides)))


def _cat_as_view(node: Node) -> Node | None:
    """Turn a cat of evenly spaced views of one tensor into a view, as from channels to frames."""
    source = node.inputs[0].inputs[0] if node.inputs[0].op == "view" else None
    if not all(part.op == "view" and part.inputs[0] is source for part in node.inputs):
        return None
    views: list[Strided] = [part.settings for part in node.inputs]
    gaps = {second.offset - first.offset for first, second in itertools.pairwise(views)}
    if source is None or len({each.axes for each in views}) > 1 or len(gaps) > 1 or min(gaps) < 0:
        return None
    axes = list(views[0].axes)
    axes[node.settings] = merged([*axes[node.settings], AxisRun(len(views), min(gaps))])
    return view(source, Strided(tuple(axes), views[0].offset))


def _cat_before_repeating(node: Node) -> Node | None:
    """Parts that were upsampled alike are joined at their small size."""
    if any(part.op != "view" for part in node.inputs):
        return None
    counts = [strided.inner_repeats(part.settings) for part in node.inputs]
    shared = [own[0] if len(set(own)) == 1 else 1 for own in zip(*counts, strict=True)]
    if max(shared) == 1:
        return None
    parts = [view(p.inputs[0], strided.without_repeats(p.settings, shared)) for p in node.inputs]
    return repeated(cat(parts, node.settings), shared)


def _add_before_slicing(node: Node) -> Node | None:
    """If both terms drop the same few frames, add first: one may then be a conv's residual."""
    if any(term.op != "view" for term in node.inputs):
        return None
    (first, second), (whole, other) = node.inputs, (term.inputs[0] for term in node.inputs)
    count = math.prod(whole.shape)
    alike = first.settings == second.settings and count == math.prod(other.shape)
    if not alike or not 1 < count / math.prod(node.shape) <= 2:
        return None
    total = Node("add", (whole, reshaped(other, whole.shape)), whole.shape, node.dtype)
    return view(total, first.settings)
