"""The graph that the rules rewrite. A node is a value: it has a shape and a type, but no layout,
no aliases and no writes.

| `op` | `inputs` | `settings` |
|---|---|---|
| input | | Its position among the inputs |
| constant | | Its value |
| view | source | A `Strided`, whose offsets count the source's elements in order |
| cat | parts | The axis |
| pad | source | A `Padding` |
| cast, and those in `POINTWISE` | operands of its rank, or constants | |
| sum, rms_norm | source | The axis, which is kept; an `AxisNorm` |
| normalize, statistics | source | A `Norm` |
| squares | a conv, whose kernel may sum them over the channels | |
| conv | input, weight, bias, earlier, residual, gain, shift | A `Conv` |
| norm | input, weight, bias, mean, variance, slopes, residual | A `NormSettings` |
| mean | source | The axes, which are kept |
| max_pool, resample | a 5D source | A pooling `Window`; a `Linear` or an `Average` |
| attention | queries, keys, values | An `Attention` |
| send | what goes to other ranks | Its `Messages` |
| wait | the send whose messages it waits for | |
| received | a wait | Which of the expected messages it is |
| patch | a conv's result, and rows to write over it in place | Its `Patches` |
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from voxkern.conv.problem import RmsNorm
from voxkern.norm.problem import Norm
from voxkern.runtime.strided import AxisRun, Strided, contiguous_strides, merged

_BINARY = "add sub mul div maximum minimum elu leaky_relu"
POINTWISE = frozenset(f"{_BINARY} abs exp sqrt rsqrt sigmoid tanh mish relu silu gelu".split())
IN_A_PASS = POINTWISE | {"cast", "sum", "rms_norm"}  # ops that a generated pointwise kernel runs


class Origin(NamedTuple):
    """The model's call that a node comes from."""

    position: int
    name: str


class Padding(NamedTuple):
    sides: tuple[tuple[int, int], ...]  # for every axis
    mode: str = "constant"  # as `F.pad` names it
    value: float = 0.0


class AxisNorm(NamedTuple):
    axis: int
    norm: RmsNorm


class NormSettings(NamedTuple):
    norm: Norm
    momentum: float | None  # None where it uses the running statistics, not the input's
    fused: tuple[str, ...] = ()  # the names of the ops fused into it, for `explain`


class Attention(NamedTuple):
    scale: float | None
    kernel: Any  # the `SDPBackend` that PyTorch chose at the model's line
    is_a_band: bool = False  # whether the queries are one rank's share


class Messages(NamedTuple):
    peers: tuple[int, ...]  # the rank that gets each input
    expected: tuple[tuple[int, tuple[int, ...], torch.dtype], ...]  # from a rank, with a shape


class Patches(NamedTuple):
    axis: int
    firsts: tuple[int, ...]  # the position of each


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: str
    inputs: Sequence[Any]  # nodes. A convolution has None for those that it lacks.
    shape: tuple[int, ...]
    dtype: torch.dtype
    settings: Any = None
    origin: Origin | None = None

    def over(self, *inputs: "Node | None") -> "Node":
        """The same op, applied to other inputs of the same shapes."""
        if self.op == "view" and inputs[0]:
            return view(inputs[0], self.settings)
        return Node(self.op, inputs, self.shape, self.dtype, self.settings, self.origin)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.settings == value

    def is_widening(self) -> bool:
        """Whether this is a cast to fp32, which changes no value."""
        return self.op == "cast" and self.dtype == torch.float32

    def is_resampled(self) -> bool:
        """Whether this is a resampling, or a view of one: images are resampled as volumes."""
        return (self.inputs[0] if self.op == "view" else self).op == "resample"


@dataclass
class Graph:
    outputs: list[Node]
    readers: Counter[Node] = field(default_factory=Counter)  # being an output counts as one
    sequence: Sequence[Node] = ()  # nodes that run in this order, the outputs among them

    def nodes(self) -> list[Node]:
        """All nodes in topological order. This also recounts `readers`."""
        order = _in_order(self.sequence) if self.sequence else ancestors(self.outputs)
        self.readers = Counter(self.outputs)
        self.readers.update(source for node in order for source in node.inputs if source)
        return order

    def rewrite(self, rule: Callable[[Node], Node | None]) -> None:
        """Offer each node to the rule, which may return an equal one to take its place.

        `readers` is not recounted meanwhile. A stale count can cost speed, but never accuracy.
        """
        replaced: dict[Node | None, Node] = {}
        for node in self.nodes():
            new = node
            if any(source in replaced for source in node.inputs):
                new = node.over(*(replaced.get(source, source) for source in node.inputs))
            new = rule(new) or new
            if new is not node:
                replaced[node] = stamped(new, node.origin)
                self.readers[new] += self.readers[node]
        self.outputs = [replaced.get(node, node) for node in self.outputs]

    def is_sole(self, node: Node, *ops: str) -> bool:
        """Whether the node is one of these ops, and has exactly one reader."""
        return node.op in ops and self.readers[node] == 1


def ancestors(outputs: Iterable[Node]) -> list[Node]:
    """The outputs and all that they read, in topological order. Chains are too long to recurse."""
    return _in_order(sorted(outputs, key=lambda node: node.origin or (), reverse=True)[::-1])


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    done: dict[Node, None] = {}
    stack = list(reversed(nodes))
    while stack:
        missing = [source for source in stack[-1].inputs if source and source not in done]
        if missing:
            stack += reversed(missing)
        else:
            done[stack.pop()] = None
    return list(done)


def stamped(node: Node, origin: Origin | None) -> Node:
    """Give this origin to a node, and to the nodes behind it, where they have none yet."""
    node.origin = node.origin or origin
    for source in node.inputs:
        if origin and source and source.origin is None:
            stamped(source, origin)
    return node


def constant(value: float, shape: tuple[int, ...] = (), dtype: torch.dtype = torch.float32) -> Node:
    return Node("constant", (), shape, dtype, float(value))


def cast(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else Node("cast", (node,), node.shape, dtype)


def written_as(node: Node, dtype: torch.dtype) -> Node:
    """Cast a node. A resampling needs no cast, as it can store any dtype."""
    if node.dtype == dtype or not node.is_resampled():
        return cast(node, dtype)
    if node.op == "view":
        return node.over(written_as(node.inputs[0], dtype))
    return replace(node, dtype=dtype)


def pointwise(op: str, *operands: Node | float, dtype: torch.dtype = torch.float32) -> Node:
    """A pointwise op, broadcast as in PyTorch. `dtype` matters only if the result is stored."""
    nodes = [value if isinstance(value, Node) else constant(value) for value in operands]
    rank = max(len(node.shape) for node in nodes)
    nodes = [reshaped(node, (1,) * (rank - len(node.shape)) + node.shape) for node in nodes]
    shape = tuple(map(max, zip(*(node.shape for node in nodes), strict=True)))
    return Node(op, nodes, shape, dtype)


def summed(node: Node, axis: int) -> Node:
    if node.shape[axis] == 1:
        return node
    return Node("sum", (node,), resized(node.shape, axis, 1), torch.float32, axis)


def cat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Node("cat", parts, shape, parts[0].dtype, axis)


def padded(node: Node, padding: Padding) -> Node:
    shape = tuple([n + sum(sides) for n, sides in zip(node.shape, padding.sides, strict=True)])
    return node if shape == node.shape else Node("pad", (node,), shape, node.dtype, padding)


def view(node: Node, strided: Strided) -> Node:
    """A view of a node. A view of a view becomes one, wherever strides can express it."""
    shape = strided.shape
    if node.op == "constant":
        return constant(node.settings, shape, node.dtype)
    if node.op == "view" and (composed := strided.through(node.settings)):
        return view(node.inputs[0], composed)
    if shape == node.shape and strided == Strided.contiguous(shape):
        return node
    return Node("view", (node,), shape, node.dtype, strided)


def reshaped(node: Node, shape: tuple[int, ...]) -> Node:
    return node if shape == node.shape else view(node, Strided.contiguous(shape))


def permuted(node: Node, order: Iterable[int]) -> Node:
    return view(node, Strided.contiguous(node.shape).picked(order))


def narrowed(node: Node, axis: int, start: int, size: int) -> Node:
    strides = contiguous_strides(node.shape)
    return view(node, Strided.of(resized(node.shape, axis, size), strides, start * strides[axis]))


def repeated(node: Node, each: Sequence[int], whole: Sequence[int] = ()) -> Node:
    """Along every axis, repeat each element `each` times, and then the axis `whole` times."""
    axes = zip(Strided.contiguous(node.shape).axes, each, whole or [1] * len(each), strict=True)
    repeats = tuple([merged([AxisRun(a, 0), *runs, AxisRun(b, 0)]) for runs, a, b in axes])
    return view(node, Strided(repeats))


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
