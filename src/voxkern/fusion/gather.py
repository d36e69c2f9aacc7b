"""What a chain of views, pads and cats does, however it is spelled: for each axis of one source,
which of its positions are read, in order.

    cat([x[:, :, :1], x[:, :, :1], x], 2)        (0, 0, 0, 1, 2, ...)
    pad(interpolate(x, scale_factor=2), 1)       (ZERO, 0, 0, 1, 1, ..., ZERO)
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

import torch

from voxkern.fusion.graph import Node, cat, narrowed, repeated, view
from voxkern.runtime import strided
from voxkern.runtime.strided import Step, Strided, contiguous_strides

Item = TypeVar("Item")
Table = tuple[int, ...]
ZERO = -1  # in a table: zero padding, which reads nothing of the source


class IndexMap(NamedTuple):
    source: Node
    tables: tuple[Table, ...]  # the positions read along each of the source's axes
    axes: tuple[int | None, ...]  # the source's axis for each of the result's. None is a unit axis.

    @classmethod
    def whole(cls, node: Node) -> Self:
        axes = [axis if size > 1 else None for axis, size in enumerate(node.shape)]
        return cls(node, tuple([tuple(range(size)) for size in node.shape]), tuple(axes))

    def table(self, axis: int) -> Table:
        """The positions read along an axis of the result, counted from the lowest of them."""
        if (bound := self.axes[axis]) is None:
            return (0,)
        first = _first(self.tables[bound])
        return tuple([at if at == ZERO else at - first for at in self.tables[bound]])

    def box(self) -> Node | None:
        """The part of the source that the tables of `table` index, with the result's axes."""
        if any(max(table) == ZERO for table in self.tables):
            return None
        strides = contiguous_strides(self.source.shape)
        offset = sum(_first(table) * step for table, step in zip(self.tables, strides, strict=True))
        shape = [max(self.table(axis)) + 1 for axis in range(len(self.axes))]
        steps = [0 if axis is None else strides[axis] for axis in self.axes]
        return view(self.source, Strided.of(shape, steps, offset))

    def bound(self, axis: int, wanted: int | None = None) -> "IndexMap | None":
        """Bind a result axis that is about to grow to a source axis. Any free one will do."""
        if self.axes[axis] is not None:
            return self
        free = [other for other in range(len(self.tables)) if other not in self.axes]
        choice = next((a for a in (wanted, axis, *reversed(free)) if a in free), None)
        return None if choice is None else self._replace(axes=_with(self.axes, axis, choice))

    def reading(self, axis: int, positions: Sequence[int]) -> "IndexMap":
        """Select these positions along a result axis, which must be bound to a source axis."""
        bound = self.axes[axis]
        assert bound is not None
        table = tuple([at if at == ZERO else self.tables[bound][at] for at in positions])
        axes = self.axes if len(table) > 1 else _with(self.axes, axis, None)
        return IndexMap(self.source, _with(self.tables, bound, table), axes)


def trace(node: Node, dtype: torch.dtype, depth: int = 16) -> IndexMap:
    """Follow up to `depth` views, pads and cats back, for a reader that rounds to `dtype`."""
    found: IndexMap | None = None
    if depth and (node.is_widening() or (node.op == "cast" and node.dtype == dtype)):
        found = trace(node.inputs[0], dtype, depth)
    elif depth and node.op in ("view", "pad", "cat"):
        parts = [trace(source, dtype, depth - 1) for source in node.inputs]
        if node.op == "cat":
            found = _through_cat(node, *parts)
        else:
            found = (_through_view if node.op == "view" else _through_pad)(node, parts[0])
    return found or IndexMap.whole(node)


def padding_positions(size: int, sides: tuple[int, int], mode: str) -> Table:
    positions = range(-sides[0], size + sides[1])
    if mode == "replicate":
        return tuple([min(max(at, 0), size - 1) for at in positions])
    if mode == "reflect":
        return tuple([size - 1 - abs(size - 1 - abs(at)) for at in positions])
    if mode == "circular":
        return tuple([at % size for at in positions])
    return tuple([at if 0 <= at < size else ZERO for at in positions])


def repeats_of(table: Table) -> list[tuple[int, int]] | None:
    """If a table reads every position in order: its runs, as (positions, repeats of each)."""
    counts = [(at, len(list(same))) for at, same in itertools.groupby(table)]
    if [at for at, _ in counts] != list(range(len(counts))):
        return None
    runs = itertools.groupby(count for _, count in counts)
    return [(len(list(alike)), count) for count, alike in runs]


def with_repeats(node: Node, axis: int, runs: Sequence[tuple[int, int]]) -> Node:
    parts, start = [], 0
    for size, count in runs:
        each = [count if dim == axis else 1 for dim in range(len(node.shape))]
        parts.append(repeated(narrowed(node, axis, start, size), each))
        start += size
    return cat(parts, axis)


def _through_pad(node: Node, inner: IndexMap) -> IndexMap | None:
    sides, mode, value = node.settings
    found: IndexMap | None = None if value else inner
    for axis, size in enumerate(node.inputs[0].shape):
        if found and any(sides[axis]) and (found := found.bound(axis)):
            found = found.reading(axis, padding_positions(size, sides[axis], mode))
    return found


def _through_cat(node: Node, *parts: IndexMap) -> IndexMap | None:
    axis = node.settings
    wanted = next((part.axes[axis] for part in parts if part.axes[axis] is not None), None)
    first, *others = (part.bound(axis, wanted) for part in parts)
    if first is None or (joined := first.axes[axis]) is None:
        return None
    table = first.tables[joined]
    elsewhere = first._replace(tables=_with(first.tables, joined, ()))
    for part in others:
        if part is None or part._replace(tables=_with(part.tables, joined, ())) != elsewhere:
            return None
        table += part.tables[joined]
    return first._replace(tables=_with(first.tables, joined, table))


def _through_view(node: Node, inner: IndexMap) -> IndexMap | None:
    rank = len(inner.axes)
    found = node.settings.in_digits(node.inputs[0].shape[::-1])
    axes, starts = found or ([], [])
    digits = [{step.digit for step in steps} - {None} for steps in axes]
    used = [digit for own in digits for digit in own]
    if not found or any(len(own) > 1 for own in digits) or len(used) > len(set(used)):
        return _only_repeats(node)

    moving = {digit: steps for own, steps in zip(digits, axes, strict=True) for digit in own}
    result = inner
    for digit, start in enumerate(starts):
        if inner.axes[rank - 1 - digit] is not None:
            result = result.reading(rank - 1 - digit, _positions(moving.get(digit, ()), start))
    bound = [result.axes[rank - 1 - min(own)] if own else None for own in digits]
    gathered: IndexMap | None = result._replace(axes=tuple(bound))
    for axis, size in enumerate(node.shape):
        if gathered and size > 1 and not digits[axis] and (gathered := gathered.bound(axis)):
            gathered = gathered.reading(axis, [0] * size)
    return gathered


def _only_repeats(node: Node) -> IndexMap | None:
    """Treat a view that mixes axes as the source, and map only its repeats of each element."""
    counts = strided.inner_repeats(node.settings)
    if max(counts) == 1:
        return None
    found = IndexMap.whole(view(node.inputs[0], strided.without_repeats(node.settings, counts)))
    for axis, count in enumerate(counts):
        if count > 1:
            found = found.reading(axis, [at // count for at in range(node.shape[axis])])
    return found


def _positions(steps: Sequence[Step], start: int) -> list[int]:
    positions = [start]
    for step in steps:
        positions = [at + turn * step.distance for turn in range(step.size) for at in positions]
    return positions


def _first(table: Table) -> int:
    return min((at for at in table if at != ZERO), default=0)


def _with(values: tuple[Item, ...], position: int, value: Item) -> tuple[Item, ...]:
    return (*values[:position], value, *values[position + 1 :])
