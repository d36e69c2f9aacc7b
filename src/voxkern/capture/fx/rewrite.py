"""Rewriting Dynamo's graph so that known calls run on our ops, with channels-last between them."""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from voxkern.capture.calls.translation import Unknown, require
from voxkern.capture.fx import steps
from voxkern.capture.fx.builder import Builder, layer_of
from voxkern.capture.fx.calls import AVERAGE_POOLS, MAX_POOLS, FxCall, example, is_tensor, meta_for
from voxkern.capture.fx.segment import Segment
from voxkern.capture.fx.survey import Survey
from voxkern.pool.problem import MAX_TAPS, Window, parse_window
from voxkern.resample import problem as resample
from voxkern.resample.average import Request
from voxkern.runtime import routing
from voxkern.runtime import torch_internals as internals

# Whether these copy depends on their input's strides.
_MAY_ALIAS = "reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "einsum"
_WITHOUT_FAILING = {"view": "reshape", "view_as": "reshape_as"}


def rewrite(module: fx.GraphModule) -> None:
    """Rewrite the graph in place, or raise `Unknown` and leave one that still runs as stock."""
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    require(
        internals.TRANSFORM_ENTRIES.isdisjoint(names), "it uses torch.func or forward-mode autograd"
    )
    with internals.without_fake_mode(), torch.no_grad():  # translations run ops on real tensors
        module.graph = _Rewriting(Survey(module, rewrite)).graph()


class _Rewriting:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._builder = survey, Builder()

    def graph(self) -> fx.Graph:
        survey, builder = self._survey, self._builder
        members = defaultdict(list)
        for node in survey.translated:
            members[survey.segments[node]].append(node)
        segments = {key: Segment(calls, survey, builder) for key, calls in members.items()}
        current = 0
        for node in survey.graph.nodes:
            if survey.segments[node] != current:
                current = survey.segments[node]
                builder.start_segment()
            if node not in survey.translated:
                builder.define(node, self._untranslated(node))
            elif node in segments[current].outputs:
                builder.define(node, segments[current].write(node))
        return builder.finished()

    def _untranslated(self, node: fx.Node) -> fx.Node:
        survey, builder, call = self._survey, self._builder, FxCall.of(node)
        value = self._on_our_op(node, call) if node in survey.readers else None
        if value is None:
            value = self._copied(node, call)
        if value in builder.hidden and survey.is_exposed(node):
            return builder.handed_out(node, value, copies=call.name in _MAY_ALIAS)
        return value

    def _copied(self, node: fx.Node, call: FxCall) -> fx.Node:
        survey, builder = self._survey, self._builder
        hidden = [each for each in node.all_input_nodes if builder.value_of(each) in builder.hidden]
        memory = survey.memories.get(node)
        # `own.type_as(hidden)` may return the model's own tensor: it reads only the other's dtype.
        views_the_models = memory and memory.exposed and memory.maker is not node
        if not hidden or views_the_models or isinstance(example(node), (torch.SymInt, torch.Size)):
            value = builder.graph.node_copy(node, builder.value_of)
            vars(value).update(vars(node))  # such as where Dynamo found an input
            value.meta = node.meta  # from which Dynamo later drops its weak reference to it
        else:
            take = partial(builder.taken_in, converts=False)
            # Given our layout, PyTorch's 3D pool makes a slow copy, and on CUDA the backward pass
            # of its 2D one, which the 1D one calls, ignores the padding.
            is_average = call.function in (*AVERAGE_POOLS, F.avg_pool1d)
            value = builder.graph.node_copy(node, builder.in_stock_layout if is_average else take)
            builder.hidden.add(value)
            if node.op == "call_method" and call.args[0] in hidden:
                value.target = _WITHOUT_FAILING.get(call.name, value.target)
        if node.op == "call_function" and call.name.startswith("conv") and is_tensor(node):
            reason = survey.reasons.get(node, f"voxkern has no {call.name}")
            step = steps.reported(call.function, call.name, reason)
            value.target = steps.labelled(step, layer_of(node))
        return value

    def _on_our_op(self, node: fx.Node, call: FxCall) -> fx.Node | None:
        """Run a pool or an interpolation on our op, for any sizes. No rule fuses these."""
        if not (planner := _PLANNERS.get(call.function)):
            return None
        input = call.args[0] if call.args else call.kwargs["input"]
        try:
            meta = meta_for(input)
            require(meta.dtype in routing.DTYPES and meta.numel, "it has no values that we take")
            require(not routing.unsupported_on(meta.device, "triton"), "our kernels cannot run")
            step, *others = planner(call, len(meta.shape) - 2, example(node))
        except Unknown:
            return None
        builder = self._builder
        source = builder.taken_in(input, converts=not self._survey.is_exposed(node))
        others = fx.node.map_arg(others, builder.value_of)
        value = builder.call(steps.labelled(step, layer_of(node)), source, *others)
        if planner is _interpolation:
            return value
        builder.offer_passing(value, (0,), 1)
        return builder.call(operator.getitem, value, 0)


def _max_pooling(call: FxCall, rank: int, result: Any) -> list[Any]:
    window = _window(_named(call, "dilation", "ceil_mode"), rank)
    require(window.taps <= MAX_TAPS, "its window is too large")
    return [steps.max_pooling(window, indices=isinstance(result, tuple))]


def _average_pooling(call: FxCall, rank: int, result: Any) -> list[Any]:
    named = _named(call, "ceil_mode", "count_include_pad", "divisor_override")
    window = _window(named, rank)
    require(window.taps <= resample.MAX_TAPS, "its window is too large")
    require(named.get("divisor_override") is None, "it has a divisor of its own")
    method = resample.Average(*window[:3], _flag(named.get("count_include_pad", True)))
    return [steps.average_pooling(Request(method, window.ceil_mode, rank == 2), result.dtype)]


def _named(call: FxCall, *later: str) -> dict[str, Any]:
    names = "input", "kernel_size", "stride", "padding", *later
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _window(named: dict[str, Any], rank: int) -> Window:
    size = named["kernel_size"]
    settings = (size, 1), (named.get("stride") or size, 1), (named.get("padding", 0), 0)
    size, stride, padding, dilation = [
        (unit,) * (3 - rank) + _constants(value, rank)
        for value, unit in (*settings, (named.get("dilation", 1), 1))
    ]
    return parse_window(size, stride, padding, dilation, _flag(named.get("ceil_mode", False)))


def _interpolation(call: FxCall, rank: int, result: Any) -> list[Any]:
    named = call.kwargs
    linear = named["mode"] in ("bilinear", "trilinear") and not named["antialias"]
    require(linear and not named["recompute_scale_factor"], "it is not plainly linear")
    size, factors = named["size"], named["scale_factor"]
    if factors is not None:
        factors = _constants(factors, rank)
        # PyTorch copies an axis that keeps its size, whatever the factor.
        require(all(factor == 1 or factor >= 2 for factor in factors), "it barely grows")
    elif not isinstance(size, (list, tuple)) and not isinstance(example(size), torch.Size):
        size = [size] * rank
    require(not (isinstance(size, (list, tuple)) and any(map(is_tensor, size))), "a size is data")
    corners = _flag(named["align_corners"] or False)
    return [steps.interpolation(result.dtype, factors, corners), size]


def _flag(value: Any) -> bool:
    return bool(*_constants(value, 1))


def _constants(value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(map(example, value if isinstance(value, (list, tuple)) else [value]))
    values = tuple([float(v) if isinstance(v, torch.SymFloat) else v for v in values])
    require(all(isinstance(each, (int, float)) for each in values), "an argument may change")
    return values * rank if len(values) == 1 else values


_PLANNERS: dict[Any, Callable[[FxCall, int, Any], list[Any]]] = {
    **dict.fromkeys(MAX_POOLS, _max_pooling),
    **dict.fromkeys(AVERAGE_POOLS, _average_pooling),
    F.interpolate: _interpolation,
}
