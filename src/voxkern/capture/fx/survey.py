"""One walk over Dynamo's graph: which calls we translate, and which tensors keep stock strides.

A tensor's memory is *exposed* if it comes in or goes out, is written to, or is read by a call whose
result may depend on strides. It then gets the stock layout as soon as it is made, and every view of
it runs as stock, so its aliases and its gradients are stock's too. The rest may take our layout.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from voxkern.capture.calls import KNOWN
from voxkern.capture.calls.translation import Unknown, require
from voxkern.capture.fx import calls
from voxkern.capture.fx.calls import FxCall, Translated, example, is_tensor
from voxkern.capture.meta import Meta
from voxkern.capture.purity import QUESTIONS
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.tensor_meta import TensorMeta

_ALWAYS_OURS = *calls.MAX_POOLS, *calls.AVERAGE_POOLS, F.interpolate
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size


@dataclass(eq=False)
class Allocation:
    """One allocation of the stock model's, from one write to the next."""

    maker: fx.Node
    mode: int  # counts the changes of the gradient mode, autocast and the like before it
    exposed: bool = False
    has_views: bool = False
    may_change: bool = False


class Survey:
    """Walks a graph, dropping no-ops and turning each write to a whole tensor into a new value."""

    def __init__(self, module: fx.GraphModule, rewrite_part: Callable[[Any], object]) -> None:
        self.graph = module.graph
        self.translated: dict[fx.Node, Translated] = {}
        self.reasons: dict[fx.Node, str] = {}  # why each other call is not translated
        self.readers: set[fx.Node] = set()  # untranslated calls that take any layout
        self.memories: dict[fx.Node, Allocation] = {}
        # Ops move within a segment as they are fused, so a write or a change of mode ends it.
        self.segments: dict[fx.Node, int] = {}

        self._module, self._rewrite_part = module, rewrite_part
        self._by_storage: dict[object, Allocation] = {}
        self._reached: set[fx.Node] = set()  # nodes that may get our layout
        self._corrected: set[fx.Node] = set()  # nodes whose example values we have replaced
        self._segment = self._mode = 0
        _drop_idle_questions(module.graph)
        with ExitStack() as self._state:
            self._autocasts: dict[Any, ExitStack] = {}
            for node in list(module.graph.nodes):
                self._visit(node)

    def is_exposed(self, node: fx.Node) -> bool:
        return node in self.memories and self.memories[node].exposed

    def _visit(self, node: fx.Node) -> None:
        self.segments[node] = self._segment
        if node.op == "output":
            self._expose(*node.all_input_nodes)
        elif node.op in ("placeholder", "get_attr"):
            self._place(node)
            self._expose(node)
        else:
            if not self._corrected.isdisjoint(node.all_input_nodes):
                self._run_example_again(node)
            if not self._translate(node, call := FxCall.of(node)):
                self._run_as_stock(node, call)

    def _correct_example(self, node: fx.Node, real: Meta) -> None:
        """Give a node the real op's dtype and strides, which fake tensors sometimes get wrong."""
        fake, tensor = calls.meta_for(node), example(node)
        axes = zip(real.shape, real.strides, fake.strides, strict=True)
        strides_differ = any(size > 1 and ours != theirs for size, ours, theirs in axes)
        if real.dtype != fake.dtype or strides_differ:
            layout = TensorMeta.ordered(tensor.shape, real.dtype, real.layout.inner_first())
            with tensor.fake_mode as self._fake_mode:
                calls.correct_example(node, layout.empty(tensor.device))
            self._corrected.add(node)

    def _run_example_again(self, node: fx.Node) -> None:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
        try:
            with self._fake_mode:
                if node.op == "call_method":
                    value = getattr(args[0], str(node.target))(*args[1:], **kwargs)
                else:
                    value = node.target(*args, **kwargs)  # type: ignore[operator]
        except Exception as error:
            raise Unknown(f"Dynamo has a wrong example of the input of {node.name}") from error
        calls.correct_example(node, value)
        self._corrected.add(node)

    def _translate(self, node: fx.Node, call: FxCall) -> bool:
        known = KNOWN.get(call.function)
        reached = [each for each in node.all_input_nodes if each in self._reached]
        volumes = any(is_tensor(each) and example(each).dim() in (4, 5) for each in reached)
        if known is None or not (known.starts or volumes):
            return False
        try:
            found = calls.translated(node, call)
        except Unknown as reason:
            self.reasons[node] = str(reason)
            return False
        if found.signature.node is None:
            self._drop(node, found.operands[0])
            return True
        if found.signature.result and not found.signature.in_place:
            self._correct_example(node, found.signature.result)
            self._place(node)
        elif not self._replace_write(node, found.operands[0]):
            return False
        self.translated[node] = found
        self._reached.add(node)
        if _must_keep_its_place(found):
            self._segment += 1
        return True

    def _run_as_stock(self, node: fx.Node, call: FxCall) -> None:
        if torch.Tag.inplace_view in calls.tags_of(call.name):
            raise Unknown(f"{call.name} changes a tensor's shape or strides in place")
        tensors = list(filter(is_tensor, node.all_input_nodes))
        if call.function is F.interpolate and (real := calls.interpolated(node, call)):
            self._correct_example(node, real)
        if self._write_elsewhere(node, call):
            reads = True
        else:
            reads = calls.only_reads(node, call) or _is_symbolic(node)
            self._place(node)
        if reads and calls.ignores_strides(node, call):
            self.readers.add(node)
            if call.function in _ALWAYS_OURS or not self._reached.isdisjoint(node.all_input_nodes):
                self._reached.add(node)
            return
        self._expose(*node.all_input_nodes)
        for tensor in () if reads else tensors:
            self.memories[tensor].may_change = True
        if not reads and (not tensors or any(example(t).is_floating_point() for t in tensors)):
            self._segment += 1  # a batch norm's counter is no operand of ours
        if not reads and not tensors:
            self._change_mode(node, call)
        if call.name == "tag_activation_checkpoint":
            self._rewrite_part(getattr(self._module, node.args[0].target))  # type: ignore[union-attr, arg-type]

    def _change_mode(self, node: fx.Node, call: FxCall) -> None:
        """Follow the graph's autocast blocks, as a translation reads the autocast of its line."""
        self._mode += 1
        if call.function is internals.enter_autocast:
            self._autocasts[node] = self._state.enter_context(ExitStack())
            self._autocasts[node].enter_context(torch.autocast(*call.args))
        elif call.function is internals.exit_autocast and call.args[0] in self._autocasts:
            self._autocasts[call.args[0]].close()

    def _place(self, node: fx.Node) -> None:
        if not is_tensor(node):
            return
        memory = self._by_storage.setdefault(_storage_of(node), Allocation(node, self._mode))
        memory.has_views |= memory.maker is not node
        self.memories[node] = memory

    def _expose(self, *nodes: fx.Node) -> None:
        for node in nodes:
            if node in self.memories:
                self.memories[node].exposed = True
            elif node in self._reached:
                require(_is_symbolic(node), "a call takes a whole tuple of results")

    def _drop(self, node: fx.Node, same: fx.Node) -> None:
        self._by_storage[_storage_of(node)] = self.memories[same]  # a fake may be a copy
        node.replace_all_uses_with(same)
        node.graph.erase_node(node)

    def _replace_write(self, node: fx.Node, target: fx.Node) -> bool:
        """Make later readers take an in-place op's result, unless a view could see the write."""
        old = self.memories[target]
        if old.exposed or old.has_views or old.mode != self._mode:
            return False
        target.replace_all_uses_with(node, lambda reader: reader not in self.segments)
        new = self.memories[node] = Allocation(node, self._mode)
        self._by_storage.update({key: new for key, m in self._by_storage.items() if m is old})
        return True

    def _write_elsewhere(self, node: fx.Node, call: FxCall) -> bool:
        """Make an untranslated activation with `inplace=True` out-of-place, where that is safe."""
        is_write = call.function in KNOWN and call.kwargs.get("inplace")
        if not is_write or calls.draws_by_layout(call):
            return False
        if call.args[0] not in self._reached or not self._replace_write(node, call.args[0]):
            return False
        node.args, node.kwargs = call.args, call.kwargs | {"inplace": False}
        return True


def _storage_of(node: fx.Node) -> object:
    tensor = example(node)
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def _is_symbolic(node: fx.Node) -> bool:
    return isinstance(example(node), (*_SYMBOLS, int, float))


def _must_keep_its_place(found: Translated) -> bool:
    """Whether a norm may update running statistics that another call uses. An instance norm's
    position also decides whether a checkpoint's recomputation gets as far as the update.
    """
    norm: Any = found.signature.node
    running = list(filter(None, norm.inputs[3:5])) if norm.op == "norm" else []
    if running and norm.settings.norm.op == "instance_norm":
        return True
    return any(len(found.operands[each.settings].users) > 1 for each in running)


def _drop_idle_questions(graph: fx.Graph) -> None:
    """Erase unused metadata queries. Each would count as a reader, and so block a fusion."""
    for node in reversed(graph.nodes):
        is_idle = node.op in ("call_method", "call_function") and not node.users
        if is_idle and (_is_symbolic(node) or FxCall.of(node).function in QUESTIONS):
            graph.erase_node(node)
