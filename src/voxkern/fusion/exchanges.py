"""The steps of a program that send rows to other ranks, and put those that arrive in place.

A row takes less time to copy than a kernel takes to start. So a band's two edges are packed by one
launch, arrive in one buffer, and are put in place by one launch.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from voxkern.fusion.graph import Node
from voxkern.fusion.placement import Placed, Placement, channels_last
from voxkern.fusion.program import Argument
from voxkern.runtime import link, trace
from voxkern.runtime.strided import AxisRun, Strided
from voxkern.runtime.tensor_meta import TensorMeta

OPS = "send", "wait", "received", "patch"


class Exchanges:
    def __init__(self, placement: Placement, device: torch.device) -> None:
        self._placement, self._device = placement, device
        self._arrived: dict[Node, list[tuple[int, int]]] = {}  # each message's slot and offset

    def lower(self, node: Node) -> None:
        getattr(self, f"_{node.op}")(node)

    def _send(self, node: Node) -> None:
        packed: dict[Node, Argument] = {}
        for _, alike in itertools.groupby(dict.fromkeys(node.inputs), lambda piece: piece.dtype):
            packed |= self._packed(list(alike))
        peers, inboxes = node.settings.peers, _inboxes(node)
        run = functools.partial(link.start_exchange, self._device, peers, inboxes)
        size = sum(piece.nbytes for piece in node.inputs)
        report = trace.Call("send", f"{len(node.inputs)} messages, {size} bytes", "torch")
        self._placement.add_step(node, run, [packed[piece] for piece in node.inputs], report)

    def _packed(self, pieces: Sequence[Node]) -> dict[Node, Argument]:
        """Each piece as a dense tensor. A pair that needs a copy shares one."""
        placement, layout = self._placement, channels_last(pieces[0])
        pair = _paired(list(map(placement.find, pieces)))
        if pair is None or placement.lies_as(pieces[0], layout):
            return {piece: placement.dense_tensor(piece, channels_last(piece)) for piece in pieces}
        both = replace(pieces[0], shape=pair.strided.shape)
        placement.places[both] = pair
        in_a_row = TensorMeta(both.shape, (layout.numel, *layout.strides), layout.dtype)
        slot = placement.copy(both, in_a_row).slot
        return {piece: Argument(slot, layout, at * layout.numel) for at, piece in enumerate(pieces)}

    def _wait(self, node: Node) -> None:
        self._placement.add_step(node, link.finish_exchange, (), None)
        self._arrived[node] = []
        for inbox in _inboxes(node.inputs[0]):
            slot = self._placement.add_result(inbox.layout).slot
            firsts = itertools.accumulate(inbox.sizes[:-1], initial=0)
            self._arrived[node] += ((slot, first) for first in firsts)

    def _received(self, node: Node) -> None:
        slot, first = self._arrived[node.inputs[0]][node.settings]
        strided = Strided.of(node.shape, channels_last(node).strides, first)
        self._placement.places[node] = Placed(slot, strided)

    def _patch(self, node: Node) -> None:
        placement, (base, *pieces), (axis, firsts) = self._placement, node.inputs, node.settings
        placement.places[node] = placed = placement.find(base)
        strides, offset = placement.layout(placed).strides, placed.strided.offset
        targets = [
            Placed(placed.slot, Strided.of(piece.shape, strides, offset + first * strides[axis]))
            for piece, first in zip(pieces, firsts, strict=True)
        ]
        sources = list(map(placement.find, pieces))
        if (target := _paired(targets)) and (source := _paired(sources)):
            targets, sources = [target], [source]
        for each in zip(targets, sources, strict=True):
            placement.overwrite(node, *each)


def _inboxes(send: Node) -> list[link.Inbox]:
    inboxes = []
    for dtype, alike in itertools.groupby(send.settings.expected, lambda message: message[2]):
        peers, shapes, _ = zip(*alike, strict=True)
        sizes = tuple(map(math.prod, shapes))
        inboxes.append(link.Inbox(TensorMeta.flat(sum(sizes), dtype), peers, sizes))
    return inboxes


def _paired(places: Sequence[Placed]) -> Placed | None:
    """Two equal parts of one tensor as one place, whose first axis chooses between them."""
    if len(places) != 2:
        return None
    (slot, (axes, first)), (other_slot, (other_axes, second)) = places
    if (slot, axes) != (other_slot, other_axes) or second <= first:
        return None
    return Placed(slot, Strided(((AxisRun(2, second - first),), *axes), first))
