"""Which rows of a value each rank holds. Every rank works this out for all of them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

MARGIN = 1  # the rows on each side of a band, which are all that a 3x3 filter needs
MIN_ROWS = 2  # for each rank. With fewer, every rank computes the whole value.


class Bands(NamedTuple):
    """The ranges are in order, and together they cover the axis."""

    axis: int
    rows: tuple[range, ...]

    @classmethod
    def even(cls, axis: int, size: int, ranks: int, margin: int = MARGIN) -> Self:
        cuts = itertools.pairwise(size * rank // ranks for rank in range(ranks + 1))
        return cls(axis, tuple(range(max(a - margin, 0), min(b + margin, size)) for a, b in cuts))

    @property
    def size(self) -> int:
        return self.rows[-1].stop

    def owned(self) -> list[range]:
        """The rows that each rank sends to those who lack them. Some of these may be empty."""
        cuts = [(a.stop + b.start) // 2 for a, b in itertools.pairwise(self.rows)]
        return list(itertools.starmap(range, itertools.pairwise([0, *cuts, self.size])))

    def transfers(self, wanted: Sequence[range]) -> Iterator["Transfer"]:
        """The messages after which each rank has its wanted rows."""
        owned = self.owned()
        for target, (held, rows) in enumerate(zip(self.rows, wanted, strict=True)):
            for side in (range(rows.start, held.start), range(held.stop, rows.stop)):
                for source, own in enumerate(owned):
                    if lacking := common(side, rows, own):
                        yield Transfer(source, target, lacking)


class Transfer(NamedTuple):
    source: int
    target: int
    rows: range


def are_bands(rows: Sequence[range], size: int) -> bool:
    touch = (a.start <= b.start <= a.stop <= b.stop for a, b in itertools.pairwise(rows))
    return all(rows) and rows[0].start == 0 and rows[-1].stop == size and all(touch)


def common(*ranges: range) -> range:
    return range(max(each.start for each in ranges), min(each.stop for each in ranges))


def contains(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def scaled(ranges: Iterable[range], factor: int) -> tuple[range, ...]:
    return tuple(range(each.start * factor, each.stop * factor) for each in ranges)
