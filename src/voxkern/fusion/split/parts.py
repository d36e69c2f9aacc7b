"""One rank's part of each value, and the exchanges that bring it the rows that it lacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from voxkern.fusion.graph import Messages, Node, cat, narrowed, resized
from voxkern.fusion.split.bands import MIN_ROWS, Bands, Transfer, common
from voxkern.runtime.link import Seat

# From some rows that this rank owns, to their nodes in each of the values that travel together.
Source = Callable[[range], Sequence[Node]]


@dataclass(frozen=True, eq=False)
class RankPart:
    """Hashed by identity: a value and its crop or padding have one node on only some ranks."""

    node: Node
    bands: Bands | None = None  # None if every rank has the whole value


class Rank:
    def __init__(self, seat: Seat) -> None:
        self.seat, self.index = seat, seat.rank
        self.sequence: list[Node] = []  # these run in this order, so that all ranks' exchanges meet
        self._wholes: dict[RankPart, Node] = {}

    def is_worth_splitting(self, rows: int) -> bool:
        return rows >= MIN_ROWS * self.seat.ranks

    def whole(self, part: RankPart) -> Node:
        """Each row is its owner's. Another rank may have rounded its margin otherwise."""
        node, bands = part.node, part.bands
        if bands is None:
            return node
        if part not in self._wholes:
            owned, everything = bands._replace(rows=tuple(bands.owned())), range(bands.size)
            first = bands.rows[self.index].start
            self._wholes[part] = self._joined(node, first, owned, [everything] * self.seat.ranks)
        return self._wholes[part]

    def held(self, part: RankPart, axis: int) -> Sequence[range]:
        """The rows that `rows` gives with no exchange, but for a gather from another axis."""
        if part.bands and part.bands.axis == axis:
            return part.bands.rows
        return [range(part.node.shape[axis])] * self.seat.ranks

    def rows(self, part: RankPart, axis: int, wanted: Sequence[range]) -> Node:
        """This rank's range of the value. `wanted` has every rank's, as all must ask together."""
        node, bands = part.node, part.bands
        if bands is None or bands.axis != axis:
            return sliced(self.whole(part), axis, 0, wanted[self.index])
        return self._joined(node, bands.rows[self.index].start, bands, wanted)

    def _joined(self, node: Node, first: int, bands: Bands, wanted: Sequence[range]) -> Node:
        """The wanted rows: from `node`, which begins at row `first`, and from the other ranks."""
        axis, transfers = bands.axis, list(bands.transfers(wanted))
        sending = self.send(transfers, axis, [node], lambda rows: [sliced(node, axis, first, rows)])
        pieces = {row: piece for row, (piece,) in self.receive(sending).items()}
        if kept := common(bands.rows[self.index], wanted[self.index]):
            pieces[kept.start] = sliced(node, axis, first, kept)
        return cat([pieces[row] for row in sorted(pieces)], axis)

    def send(
        self, transfers: Sequence[Transfer], axis: int, like: Sequence[Node], source: Source
    ) -> "_Sending | None":
        """Start an exchange of rows of the values `like`, if this rank has a part in it."""
        outgoing = [each for each in transfers if each.source == self.index]
        incoming = [each for each in transfers if each.target == self.index]
        if not (outgoing or incoming):
            return None
        pieces = {rows: source(rows) for rows in dict.fromkeys(each.rows for each in outgoing)}
        sent = [
            (each.target, pieces[each.rows][at]) for at in range(len(like)) for each in outgoing
        ]
        expected = tuple(
            (each.source, resized(value.shape, axis, len(each.rows)), value.dtype)
            for value in like
            for each in incoming
        )
        messages = Messages(tuple(peer for peer, _ in sent), expected)
        self.sequence.append(
            Node("send", [piece for _, piece in sent], (), like[0].dtype, messages)
        )
        return _Sending(self.sequence[-1], [each.rows.start for each in incoming])

    def receive(self, sending: "_Sending | None") -> dict[int, list[Node]]:
        """Finish the exchange. Returns each value's piece, by the first row of those pieces."""
        if sending is None:
            return {}
        send, firsts = sending
        self.sequence.append(wait := Node("wait", (send,), (), send.dtype))
        pieces = [
            Node("received", (wait,), shape, dtype, index)
            for index, (_, shape, dtype) in enumerate(send.settings.expected)
        ]
        return {first: pieces[at :: len(firsts)] for at, first in enumerate(firsts)}


class _Sending(NamedTuple):
    send: Node
    firsts: list[int]  # of each transfer to this rank


def sliced(node: Node, axis: int, first: int, rows: range) -> Node:
    """These rows of a node whose own begin at row `first`."""
    return narrowed(node, axis, rows.start - first, len(rows))
