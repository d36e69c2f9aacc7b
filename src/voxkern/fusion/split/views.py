"""A view of a band, and its padding. Each gives None if its result would not be a band."""

import math

from voxkern.fusion.graph import Node, padded, view
from voxkern.fusion.split.bands import Bands, are_bands, scaled
from voxkern.fusion.split.parts import Rank, RankPart
from voxkern.runtime.strided import Strided
from voxkern.runtime.tensor_meta import ceil_div

_ROWS = 1  # the digit of an offset, between those of all later and of all earlier axes


def split_view(rank: Rank, node: Node, source: RankPart) -> RankPart | None:
    """The view's longest step along the rows makes its *blocks*, which no band may cut.

    A block is one row, or the two that a pixel unshuffle joins, or a row's worth of tokens.
    """
    assert source.bands
    shape, split = node.inputs[0].shape, source.bands.axis
    inner = math.prod(shape[split + 1 :])
    found = node.settings.in_digits([inner, shape[split], math.prod(shape[:split])])
    if found is None:
        return None
    axes, starts = found
    moves = [
        (step, axis) for axis, steps in enumerate(axes) for step in steps if step.digit == _ROWS
    ]
    if not moves:
        return None
    (blocks, _, distance), axis = longest = max(moves, key=lambda move: move[0].distance)
    if axes[axis][-1] is not longest[0]:  # as when frames and rows become one axis of tokens
        return None
    height = 1 + sum((step.size - 1) * step.distance for step, _ in moves) - (blocks - 1) * distance

    def blocks_in(rows: range) -> range:
        first = ceil_div(rows.start - starts[_ROWS], distance)
        end = (rows.stop - height - starts[_ROWS]) // distance + 1
        return range(max(first, 0), min(end, blocks))

    def rows_of(kept: range) -> range:
        first = starts[_ROWS] + kept.start * distance
        return range(first, first + (len(kept) - 1) * distance + height)

    kept, local, held = list(map(blocks_in, source.bands.rows)), source.node, source.bands.rows
    if not are_bands(kept, blocks):
        if not rank.is_worth_splitting(blocks):
            return None
        kept = list(Bands.even(axis, blocks, rank.seat.ranks).rows)
        local = rank.rows(source, split, held := tuple(map(rows_of, kept)))
    mine = kept[rank.index]
    axes[axis][-1] = longest[0]._replace(size=len(mine))
    starts[_ROWS] = rows_of(mine).start - held[rank.index].start
    strided = Strided.from_digits(axes, starts, [1, inner, inner * local.shape[split]])
    return RankPart(view(local, strided), Bands(axis, scaled(kept, node.shape[axis] // blocks)))


def split_padding(rank: Rank, node: Node, source: RankPart) -> RankPart | None:
    """The ranks at the ends of the rows pad them."""
    assert source.bands
    (sides, mode, _), (axis, held), size = node.settings, source.bands, source.bands.size
    before, after = sides[axis]
    if before + after and mode == "circular":
        return None
    own = [(before * (rows.start == 0), after * (rows.stop == size)) for rows in held]
    if mode == "reflect" and any(
        max(pair) >= len(rows) for pair, rows in zip(own, held, strict=True)
    ):
        return None
    rows = tuple(
        range(each.start + before - first, each.stop + before + last)
        for each, (first, last) in zip(held, own, strict=True)
    )
    padding = node.settings._replace(sides=(*sides[:axis], own[rank.index], *sides[axis + 1 :]))
    return RankPart(padded(source.node, padding), Bands(axis, rows))
