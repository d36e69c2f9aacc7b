"""Planning a stretch of recorded calls as one program. This is the slow path, and is cached.

A record is a tuple of entries, and an entry's position is its slot. An entry is an `Input`, or a
signature followed by the slot of each operand that it reads.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxkern.capture.meta import Meta
from voxkern.capture.signature import Signature
from voxkern.fusion import graph
from voxkern.fusion.graph import Graph, Node, Origin, ancestors, stamped
from voxkern.fusion.program import Program, Stored
from voxkern.runtime.link import Seat
from voxkern.runtime.strided import Strided

_MOVES = "view", "cat", "pad", "cast"  # ops that a convolution may fold into its loads
_MIN_LEFT = 32  # entries that stay, when a long record has no convolution to cut at


class Input:
    """A record's entry for an existing tensor, hashed by identity. `input_of` shares equal ones."""

    __slots__ = "meta", "stored"

    def __init__(self, meta: Meta, stored: Stored) -> None:
        self.meta, self.stored = meta, stored


input_of = functools.lru_cache(maxsize=2**16)(Input)


@functools.lru_cache(maxsize=2**16)
def borrowed(meta: Meta, aligned: bool) -> Input:
    """The entry for one of the model's own tensors."""
    return Input(meta, Stored(meta.layout._replace(aligned=aligned), meta.numel, borrowed=True))


class Stretch(NamedTuple):
    program: Program
    inputs: tuple[int, ...]  # slots
    outputs: tuple[tuple[int, Input], ...]  # each one's slot, and its entry in later records
    left: tuple[Any, ...]  # the entries that stay pending
    left_slots: tuple[int, ...]  # the old slot of each of those
    left_convolutions: int


@functools.lru_cache(maxsize=2048)
def plan(
    record: tuple[Any, ...],
    held: tuple[int, ...],
    visible: tuple[int, ...] | None,
    device: torch.device,
    backend: str,
    seat: Seat | None,
) -> Stretch | None:
    """Plan a record. The model can still reach the slots `held`, and is to get those in `visible`.

    With `visible` None, only the older part of the record runs, or nothing.
    """
    from voxkern.fusion.fuse import fuse  # imports Triton, which may be missing

    nodes, inputs = _nodes(record)
    end = len(record) if visible is not None else _cut(record, nodes)
    if end <= 0:
        return None
    carried = sorted({slot for entry in record[end:] for slot in _reads(entry) if slot < end})
    slots = sorted({slot for slot in held if slot < end}.union(carried))
    types, shown = _types_read(record, held, end), visible or ()
    outputs = [nodes[at] if at in shown else _as_kept(nodes[at], types.get(at)) for at in slots]
    inputs = [slot for slot in inputs if slot < end]
    metas = [_meta(record[slot]) for slot in slots]
    layouts = [m.layout if slot in shown else None for slot, m in zip(slots, metas, strict=True)]
    stored = [record[slot].stored for slot in inputs]
    program = fuse(Graph(outputs), stored, layouts, device, backend, seat)

    entries = {
        slot: input_of(meta, stored)
        for slot, meta, (_, stored) in zip(slots, metas, program.outputs, strict=True)
    }
    left_slots = (*carried, *range(end, len(record)))
    renumbered = {old: new for new, old in enumerate(left_slots)}
    left = [entries[slot] for slot in carried] + [
        entry if type(entry) is Input else (entry[0], *map(renumbered.get, entry[1:]))
        for entry in record[end:]
    ]
    convs = sum(type(entry) is tuple and entry[0].convolves for entry in left)
    return Stretch(program, tuple(inputs), tuple(entries.items()), tuple(left), left_slots, convs)


def _meta(entry: Any) -> Meta:
    meta: Meta = entry.meta if type(entry) is Input else entry[0].result
    return meta


def _reads(entry: Any) -> Sequence[int]:
    return () if type(entry) is Input else entry[1:]


def _nodes(record: Sequence[Any]) -> tuple[list[Node], list[int]]:
    """A node for each slot, and the slots of the inputs."""
    nodes: list[Node] = []
    inputs: list[int] = []
    for slot, entry in enumerate(record):
        if type(entry) is Input:
            shape, dtype = entry.stored.whole_shape, entry.stored.layout.dtype
            node = Node("input", (), shape, dtype, len(inputs), Origin(slot, "input"))
            nodes.append(stamped(graph.cast(node, entry.meta.dtype), node.origin))
            inputs.append(slot)
            continue
        signature: Signature = entry[0]
        operands = {
            position: _seen_as(nodes[read], record[read], signature.operands[position])
            for position, read in zip(signature.reads, entry[1:], strict=True)
        }
        nodes.append(signature.applied_to(operands, slot))
    return nodes, inputs


def _seen_as(node: Node, entry: Any, operand: Meta) -> Node:
    """The node as the model's view `operand` sees it, whose offsets are in the stock layout."""
    whole = _meta(entry)
    if operand is whole or (type(entry) is Input and entry.stored.borrowed):
        return node
    order = sorted(range(len(whole.shape)), key=lambda axis: -whole.strides[axis])
    in_memory = graph.permuted(node, order)
    return graph.view(in_memory, Strided.of(operand.shape, operand.strides, operand.offset))


def _cut(record: Sequence[Any], nodes: Sequence[Node]) -> int:
    """Where to end a stretch: just after a convolution's input, which is written out in any case.

    The last convolution is skipped: the functions around it still hold their temporaries.
    """
    convolutions = [
        next(node for node in _behind_moves(nodes[slot]) if node.op == "conv")
        for slot, entry in enumerate(record)
        if type(entry) is tuple and entry[0].convolves
    ]
    sources = [node for conv in convolutions[:-1] for node in _behind_moves(conv.inputs[0])]
    ends = [node.origin.position + 1 for node in sources if node.origin and node.op != "input"]
    end = max(ends, default=len(record) - _MIN_LEFT)
    while end > 0 and type(record[end - 1]) is Input:  # it belongs to the call after it
        end -= 1
    return end


def _behind_moves(node: Node) -> Iterator[Node]:
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        if node.op not in _MOVES:
            yield node
        else:
            waiting += [source for source in node.inputs if source not in seen]
            seen.update(node.inputs)


def _types_read(record: Sequence[Any], held: Sequence[int], end: int) -> dict[int, Any]:
    """For each slot that only later convolutions read, the dtype that they work in."""
    types: dict[int, Any] = dict.fromkeys(held)
    for slot in reversed(range(end, len(record))):
        for order, read in enumerate(_reads(entry := record[slot])):
            moves = all(node.op in (*_MOVES, "operand") for node in ancestors([entry[0].node]))
            dtype = types.get(slot) if moves else None
            if entry[0].convolves and order == 0:
                dtype = entry[0].result.dtype
            types[read] = dtype if types.get(read, dtype) == dtype else None
    return types


def _as_kept(node: Node, dtype_read: torch.dtype | None) -> Node:
    """Narrow a hidden value to the bits that it really has, or to those that its readers take."""
    kept = node.inputs[0] if node.is_widening() else node
    if dtype_read and dtype_read.itemsize < kept.dtype.itemsize and kept.op != "input":
        return stamped(graph.written_as(kept, dtype_read), node.origin)
    return kept
