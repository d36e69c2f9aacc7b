"""The steps of a program that send rows to other ranks, and put those that arrive in place."""

import functools

import torch

from voxkern.fusion.graph import Node
from voxkern.fusion.placement import Placed, Placement, channels_last
from voxkern.runtime import link, trace
from voxkern.runtime.tensor_meta import TensorMeta

OPS = "send", "wait", "received", "patch"


class Exchanges:
    def __init__(self, placement: Placement, device: torch.device) -> None:
        self._placement, self._device = placement, device
        self._arrived: dict[Node, list[Placed]] = {}

    def lower(self, node: Node) -> None:
        getattr(self, f"_{node.op}")(node)

    def _send(self, node: Node) -> None:
        placement = self._placement
        packed = {
            piece: placement.dense_tensor(piece, channels_last(piece))
            for piece in dict.fromkeys(node.inputs)
        }
        expected = list(
            zip((peer for peer, *_ in node.settings.expected), _layouts(node), strict=True)
        )
        run = functools.partial(link.start_exchange, self._device, node.settings.peers, expected)
        size = sum(piece.nbytes for piece in node.inputs)
        report = trace.Call("send", f"{len(node.inputs)} messages, {size} bytes", "torch")
        placement.add_step(node, run, [packed[piece] for piece in node.inputs], report)

    def _wait(self, node: Node) -> None:
        self._placement.add_step(node, link.finish_exchange, (), None)
        self._arrived[node] = list(map(self._placement.add_result, _layouts(node.inputs[0])))

    def _received(self, node: Node) -> None:
        self._placement.places[node] = self._arrived[node.inputs[0]][node.settings]

    def _patch(self, node: Node) -> None:
        (base, *pieces), (axis, firsts) = node.inputs, node.settings
        self._placement.places[node] = self._placement.overwrite(base, pieces, axis, firsts)


def _layouts(send: Node) -> list[TensorMeta]:
    """Of the messages that it expects."""
    return [
        TensorMeta.dense(shape, dtype, channels_last=len(shape) > 1)
        for _, shape, dtype in send.settings.expected
    ]
