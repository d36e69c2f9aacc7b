"""The translated calls between two writes: fused as one graph, then written back as FX calls."""

from collections.abc import Sequence
from operator import add, getitem, mul, sub, truediv
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from voxkern.capture.fx import steps
from voxkern.capture.fx.builder import Builder, layer_of
from voxkern.capture.fx.calls import needs_gradient, stock_layout
from voxkern.capture.fx.survey import Survey
from voxkern.conv.forward import Request
from voxkern.fusion import differentiable
from voxkern.fusion.convolution import grouping_for
from voxkern.fusion.graph import Graph, Node, Origin, ancestors
from voxkern.norm.problem import saved_for_activation
from voxkern.permute.join import join_channels
from voxkern.runtime.activation import NAMES
from voxkern.runtime.device import describe

_OPERATORS = {"add": add, "sub": sub, "mul": mul, "div": truediv}
_SAVING = {"conv", "norm", "mul", "div", *NAMES}  # ops that save operands for the backward pass


class Segment:
    def __init__(self, calls: Sequence[fx.Node], survey: Survey, builder: Builder) -> None:
        self._calls, self._survey, self._builder = calls, survey, builder
        nodes = self._nodes()
        members = set(calls)
        needed = [
            call
            for call in calls
            if survey.is_exposed(call) or not call.users or not members.issuperset(call.users)
        ]
        self._graph = graph = Graph([nodes[call] for call in needed])
        device = describe(survey.translated[calls[0]].signature.device)
        differentiable.rewrite(graph, device, any(map(needs_gradient, calls)))
        self.outputs = dict(zip(needed, graph.outputs, strict=True))

        norms = [node for node in graph.nodes() if node.op == "norm"]
        self._norms = {norm.inputs[0]: norm for norm in norms}  # by their inputs
        self._exposed = {self.outputs[call]: call for call in needed if survey.is_exposed(call)}
        self._values: dict[Node, Any] = {}
        self._statistics: dict[Node, fx.Node] = {}  # of each norm, if its convolution computes them

    def _nodes(self) -> dict[fx.Node, Node]:
        nodes: dict[fx.Node, Node] = {}
        inputs: dict[fx.Node, Node] = {}
        for position, call in enumerate(self._calls):
            signature, operands = self._survey.translated[call]
            read = {}
            for index in signature.reads:
                source, meta = operands[index], signature.operands[index]
                if source in nodes and not self._survey.is_exposed(source):
                    read[index] = nodes[source]
                else:
                    origin = Origin(position, "input")
                    new = Node("input", (), meta.shape, meta.dtype, source, origin)
                    read[index] = inputs.setdefault(source, new)
            nodes[call] = signature.applied_to(read, position)
        return nodes

    def write(self, call: fx.Node) -> fx.Node:
        """Add the FX calls for one of the segment's outputs, and for all that leads to it."""
        builder, output = self._builder, self.outputs[call]
        for node in ancestors([output]):
            if node not in self._values and node.op not in ("input", "constant"):
                self._values[node] = getattr(self, f"_{node.op}", self._pointwise)(node)
        value = self._as_it_is(output)
        is_shared = output.op in ("input", "view", "cast") or self._graph.readers[output] > 1
        is_saved = output.op == "norm" and _saved_by(output) == "output"
        if self._survey.is_exposed(call):
            return builder.handed_out(call, value, is_shared or is_saved)
        return value if value in builder.hidden else builder.call(torch.clone, value)

    def _as_it_is(self, node: Node | None) -> Any:
        if node is None or node.op == "constant":
            return node and node.settings
        if node.op == "input":
            return self._builder.value_of(node.settings)
        return self._values[node]

    def _operand(
        self, reader: Node, position: int, converts: bool = True, saves: bool = True
    ) -> Any:
        node = reader.inputs[position]
        if not node or node.op != "input":
            return self._as_it_is(node)
        source, survey = node.settings, self._survey
        # Stock would have saved the result of a pad, a cat or a copy in between.
        is_direct = reader.origin and source in self._calls[reader.origin.position].all_input_nodes
        copies = not is_direct or survey.memories[source].may_change
        return self._builder.taken_in(source, converts, copies and saves and reader.op in _SAVING)

    def _operands(self, reader: Node) -> list[Any]:
        return [self._operand(reader, position) for position in range(len(reader.inputs))]

    def _step(self, node: Node, step: steps.Step, *operands: Any) -> fx.Node:
        layer = layer_of(self._calls[node.origin.position]) if node.origin else ""
        return self._builder.call(steps.labelled(step, layer, node.settings.fused), *operands)

    def _conv(self, node: Node) -> fx.Node:
        conv, builder = node.settings, self._builder
        input, earlier = (self._operand(node, at) for at in (0, 3))
        residual = self._operand(node, 4, saves=False)
        weight, bias = map(self._as_it_is, node.inputs[1:3])
        # What only the model reads is written as the model expects it.
        call = self._exposed.get(node)
        last = call is None or not stock_layout(call).is_dense(channels_last=False)
        request = Request(conv.params, conv.activation, node.dtype, "", channels_last=last)
        request = request._replace(joins_channels=conv.joins_channels)
        if norm := self._norms.get(node):
            kind, momentum, _ = norm.settings
            if momentum is not None and kind.op != "rms_norm":
                request = request._replace(grouping=grouping_for(kind, node.shape[1]))
            cancels = differentiable.bias_cancels(self._graph, node, norm)
            request = request._replace(bias_cancels=cancels)
        step = self._step(node, steps.convolution(request), input, weight, bias, earlier, residual)
        if norm and request.grouping:
            self._statistics[norm] = builder.call(getitem, step, 1)
        builder.offer_passing(step, (0, 3), 2)
        return builder.call(getitem, step, 0)

    def _norm(self, node: Node) -> fx.Node:
        converts = node not in self._exposed  # a norm on its own takes any layout in place
        input = self._operand(node, 0, converts)
        others = list(map(self._as_it_is, node.inputs[1:6]))
        others.append(self._operand(node, 6, converts, saves=_saved_by(node) == "residual"))
        normalize = steps.normalization(node.settings, node.dtype)
        step = self._step(node, normalize, input, *others, self._statistics.get(node))
        self._builder.offer_passing(step, (0,), 1)
        return self._builder.call(getitem, step, 0)

    def _cast(self, node: Node) -> fx.Node:
        return self._builder.call("to", self._operand(node, 0), node.dtype)

    def _view(self, node: Node) -> fx.Node:
        factors = differentiable.repeats_of(node)
        is_unit = [size == factor for size, factor in zip(node.shape, factors, strict=True)]
        value = self._operand(node, 0, converts=max(factors) > 1)
        if is_unit != [size == 1 for size in node.inputs[0].shape]:
            value = self._builder.call(steps.with_unit_axes, value, is_unit)
        return self._builder.call(steps.repeated, value, factors) if max(factors) > 1 else value

    def _cat(self, node: Node) -> fx.Node:
        parts = self._operands(node)
        if node.settings == 1:
            return self._builder.call(join_channels, *parts)
        return self._builder.call(torch.cat, parts, node.settings)

    def _pad(self, node: Node) -> fx.Node:
        sides, mode, value = node.settings
        flat = [side for pair in sides[::-1] for side in pair]
        arguments = (flat, mode, value) if mode == "constant" else (flat[:-4], mode)
        padded = self._builder.call(F.pad, self._operand(node, 0), *arguments)
        return self._builder.call("to", padded, node.dtype)

    def _sum(self, node: Node) -> fx.Node:
        source = self._operand(node, 0)
        return self._builder.call(torch.sum, source, node.settings, True, dtype=node.dtype)

    def _pointwise(self, node: Node) -> fx.Node:
        builder, operands = self._builder, self._operands(node)
        tensors = [at for at, source in enumerate(node.inputs) if source.op != "constant"]
        if all(node.inputs[at].dtype.itemsize < node.dtype.itemsize for at in tensors):
            operands[tensors[0]] = builder.call("to", operands[tensors[0]], node.dtype)
        function = _OPERATORS.get(node.op) or getattr(F, node.op, None) or getattr(torch, node.op)
        if node.op == "leaky_relu" and len(tensors) > 1:
            function, operands[1] = F.prelu, builder.call("flatten", operands[1])
        return builder.call("to", builder.call(function, *operands), node.dtype)


def _saved_by(norm: Node) -> str | None:
    return saved_for_activation(norm.settings.norm, *norm.inputs[5:])
