"""A norm's statistics, from those of the bands. Every rank adds them up in the same order."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from voxkern.fusion.graph import Node, cat, narrowed, pointwise
from voxkern.fusion.split.bands import Bands
from voxkern.fusion.split.parts import Rank, RankPart

_FIELDS = 3  # the mean, the variance, and what the mean lost in rounding


def split_statistics(rank: Rank, node: Node, source: RankPart) -> RankPart | None:
    assert source.bands
    axis, size, ranks = source.bands.axis, source.bands.size, rank.seat.ranks
    if axis < 2 or not rank.is_worth_splitting(size):
        return None
    counted = Bands.even(axis, size, ranks, margin=0).rows
    own = replace(node, inputs=[rank.rows(source, axis, counted)])
    stacked = rank.whole(RankPart(own, Bands.even(0, _FIELDS * ranks, ranks, margin=0)))
    means, variances, remainders = (
        [narrowed(stacked, 0, _FIELDS * each + field, 1) for each in range(ranks)]
        for field in range(_FIELDS)
    )

    def average(terms: Iterable[Node]) -> Node:
        shares = (len(rows) / size for rows in counted)
        weighted = map(functools.partial(pointwise, "mul"), terms, shares)
        return functools.reduce(functools.partial(pointwise, "add"), weighted)

    # Differences from one band's mean keep their precision under a large common offset.
    offsets = [
        pointwise("add", pointwise("sub", mean, means[0]), remainder)
        for mean, remainder in zip(means, remainders, strict=True)
    ]
    offset = average(offsets)
    gaps = [pointwise("sub", each, offset) for each in offsets]
    variance = pointwise("add", average(variances), average(pointwise("mul", g, g) for g in gaps))
    mean = pointwise("add", means[0], offset)
    remainder = pointwise("add", pointwise("sub", means[0], mean), offset)
    return RankPart(cat([mean, variance, remainder], 0))
