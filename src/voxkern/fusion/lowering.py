"""From a rewritten graph to a program: a kernel for each op or pass, and its result's layout."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch

from voxkern.conv.params import op_name
from voxkern.fusion import attention, exchanges, fallback, passes
from voxkern.fusion.convolution import Target, grouping_for
from voxkern.fusion.graph import IN_A_PASS, Graph, Node, constant
from voxkern.fusion.outputs import Outputs
from voxkern.fusion.placement import Placed, Placement, Writer, channels_last, contiguous
from voxkern.fusion.program import Program, Stored
from voxkern.fusion.scheduling import scheduled
from voxkern.norm.plan import plan_statistics
from voxkern.norm.problem import statistics_meta
from voxkern.permute.plan import copy_launch
from voxkern.pointwise import plan as pointwise
from voxkern.pointwise.problem import Operand
from voxkern.pointwise.problem import Problem as PassProblem
from voxkern.pool import plan as pool
from voxkern.pool.problem import Problem as Pooling
from voxkern.reduce import plan as reduce
from voxkern.reduce.problem import Problem as Reduction
from voxkern.resample import plan as resample
from voxkern.runtime import trace
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta

_plan_statistics = functools.lru_cache(maxsize=4096)(plan_statistics)


class Lowering:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Stored],
        visible: Sequence[TensorMeta | None],
        target: Target,
        device: torch.device,
    ) -> None:
        """`visible` has a layout for each output that the model is to get, or else None."""
        self._graph, self._target = graph, target
        self._order = graph.nodes()
        self._placement = Placement(inputs, device)
        self._outputs = Outputs(graph, visible, self._placement)
        self._exchanges = exchanges.Exchanges(self._placement, device)
        self._passes: dict[Node, passes.PointwisePass] = {}
        outputs = zip(graph.outputs, visible, strict=True)
        # A 5D output that the model does not get most likely feeds a later program's convolution.
        self._feeding_convs = {n for n, layout in outputs if layout is None and len(n.shape) == 5}
        self._written_by_a_cat: set[Node] = set()
        self._statistics_of = {n.inputs[0]: n for n in self._order if n.op == "statistics"}
        self._squares_of = {n.inputs[0]: n for n in self._order if n.op == "squares"}

    def program(self) -> Program:
        for node in self._written_nodes():
            if node.op in exchanges.OPS:
                self._exchanges.lower(node)
            else:
                lower = self._pass if node.op in IN_A_PASS else getattr(self, f"_{node.op}")
                self._placement.places[node] = lower(node)
            if node in self._graph.outputs:  # at once, so that a copy frees what it is a part of
                self._outputs.settle(node)
        outputs, placement = self._outputs.arguments(), self._placement
        steps = scheduled(placement.steps, placement.tensors, [at.slot for at, _ in outputs])
        return Program(steps, outputs, tuple(placement.reports))

    def _written_nodes(self) -> list[Node]:
        """The nodes that a kernel writes. The others are views, or stay in a pass's registers."""
        positions = {node: position for position, node in enumerate(self._order)}
        needed = {*self._graph.outputs, *self._graph.sequence}
        for node in reversed(self._order):
            moves = node.op in ("view", "cat", "pad")
            if node.op == "conv" or (moves and node in self._feeding_convs):
                self._feeding_convs.update(node.inputs)
            if node in needed and node.op in IN_A_PASS:
                self._passes[node] = passes.grow(node, self._graph, positions)
                needed.update(self._passes[node].operands)
            elif node in needed:
                needed.update(node.inputs)
                if node.op == "cat":
                    sole = (part for part in node.inputs if self._graph.is_sole(part, *IN_A_PASS))
                    self._written_by_a_cat.update(sole)
        needed -= self._written_by_a_cat
        outputs, lazy = self._graph.outputs, ("input", "constant", "view")
        return [n for n in self._order if n in needed and (n.op not in lazy or n in outputs)]

    def _input(self, node: Node) -> Placed:
        return self._placement.find(node)

    _view = _constant = _input

    def _conv(self, node: Node) -> Placed:
        placement, conv = self._placement, node.settings
        places = [
            source and (placement.plain(source) if len(source.shape) > 1 else self._packed(source))
            for source in node.inputs
        ]
        wanted = self._outputs.wanted.get(node)
        last = not (wanted and wanted.is_dense(channels_last=False))
        result = TensorMeta.dense(node.shape, node.dtype, channels_last=last)
        layouts = [placed and placement.layout(placed) for placed in places]
        statistics = self._statistics_of.get(node)
        grouping = grouping_for(statistics.settings, node.shape[1]) if statistics else None
        summed = statistics if grouping else self._squares_of.get(node)
        chosen = self._target.plan(node, layouts, last, grouping, bool(summed and not grouping))
        described = trace.described(node.dtype, node.inputs[0].shape, node.inputs[1].shape)
        op = op_name(conv.params)
        if isinstance(chosen, LaunchPlan):
            arguments = [placed and placement.address(placed) for placed in places]
            fused = " ".join(conv.fused + ("statistics",) * (len(chosen.outputs) > 1))
            report = trace.Call(op, described, chosen.backend, chosen.kernel, fused=fused)
            placed = placement.add(node, chosen, arguments[: len(chosen.inputs)], result, report)
            if summed and len(chosen.outputs) > 1:
                placement.places[summed] = placement.add_result(contiguous(summed))
            return placed
        run = functools.partial(fallback.convolve, conv, chosen, result)
        report = trace.Call(op, described, "torch", reason=chosen.reason)
        return placement.add(node, run, [p and placement.tensor(p) for p in places], result, report)

    def _packed(self, node: Node) -> Placed:
        return self._placement.dense(node, TensorMeta(node.shape, (1,), node.dtype))

    def _pass(self, node: Node) -> Placed:
        places = self._operands_of(node)
        result = self._outputs.wanted.get(node) or self._layout_like(node, places)
        plan, fused = self._planned_pass(node, places, result)
        described = trace.described(node.dtype, self._passes[node].shape)
        report = trace.Call("pointwise", described, "triton", plan.kernel, fused=fused)
        arguments = list(map(self._placement.address, places))
        return self._placement.add(node, plan, arguments, result, report)

    def _operands_of(self, node: Node) -> list[Placed]:
        if not self._passes[node].operands:  # a launch takes its device from its first operand
            self._passes[node].operands.append(constant(0, (1,) * len(node.shape)))
        return list(map(self._readable, self._passes[node].operands))

    def _planned_pass(
        self, node: Node, places: Sequence[Placed], result: TensorMeta
    ) -> tuple[LaunchPlan, str]:
        """A pass's launch plan, and the names of the model's calls that it runs."""
        found, placement = self._passes[node], self._placement
        operands = tuple(
            Operand(placed.strided._replace(offset=0), *placement.layout_of_runs(placed)[2:])
            for placed in places
        )
        code, scalars = found.code()
        problem = PassProblem(found.shape, result, operands, scalars, code, found.summed_axis)
        signs = tuple([math.copysign(1, scalar) for scalar in scalars])
        return _plan_pass(problem, signs), _names(found.calls)

    def _readable(self, node: Node) -> Placed:
        """Place a pass's operand. Pixel shuffles are copied, as a pass would not read vectors."""
        placed = self._placement.find(node)
        innermost = [runs[0] for runs in placed.strided.axes if runs]
        in_vectors = any(run.stride == 1 and run.size % 8 == 0 for run in innermost)
        return placed if in_vectors else self._placement.plain(node)

    def _layout_like(self, node: Node, operands: Sequence[Placed]) -> TensorMeta:
        """A pass's result layout: channels-last where that may help, or its largest operand's."""
        largest = max(math.prod(placed.strided.shape) for placed in operands)
        models = [p.strided for p in operands if math.prod(p.strided.shape) == largest]
        rank = len(node.shape)
        last = rank > 2 and any(run.stride == 1 for model in models for run in model.axes[1][:1])
        if last or node in self._feeding_convs or largest < math.prod(node.shape):
            return channels_last(node)
        steps = [min((r.stride for r in runs if r.stride), default=0) for runs in models[0].axes]
        inner_first = sorted(range(rank), key=steps.__getitem__)
        return TensorMeta.ordered(node.shape, node.dtype, inner_first)

    def _cat(self, node: Node) -> Placed:
        """A pass that only the cat reads writes straight into its part."""
        placement, axis = self._placement, node.settings
        copied = [part for part in node.inputs if part not in self._written_by_a_cat]
        result = self._outputs.wanted.get(node) or channels_last(node)
        # All ranks lay out what they gather alike, or else they would sum it in different orders.
        is_gathered = any(part.op == "received" for part in copied)
        if copied and not is_gathered and node not in self._outputs.wanted:
            largest = max(copied, key=lambda part: math.prod(part.shape))
            result = self._layout_of_parts(node, placement.find(largest))
        writers, fused, start = [], [], 0
        for part in node.inputs:
            first = start * result.strides[axis]
            start += part.shape[axis]
            if part in copied:
                writers.append(placement.copier(part, result, first))
                continue
            box = Buffer(result, "output", 0).part(result._replace(shape=part.shape), first)
            places = self._operands_of(part)
            plan, names = self._planned_pass(part, places, box.layout)
            writers.append(Writer(plan.steps[0][0], box, places))
            fused += names.split()
        described = trace.described(node.dtype, *(part.shape for part in node.inputs))
        kernel = "copy_tiles" if copied else "pointwise"
        report = trace.Call("cat", described, "triton", kernel, fused=_names(fused))
        return placement.assemble(node, result, writers, report)

    def _layout_of_parts(self, node: Node, largest: Placed) -> TensorMeta:
        along_rows = any(run.stride == 1 and run.size > 4 for run in largest.strided.axes[-1][:1])
        if along_rows and node not in self._feeding_convs:
            return contiguous(node)
        return channels_last(node)

    def _pad(self, node: Node) -> Placed:
        placement, (source,), (sides, mode, value) = self._placement, node.inputs, node.settings
        result = self._outputs.wanted.get(node) or self._layout_of_parts(
            node, placement.find(source)
        )
        described = trace.described(node.dtype, source.shape)
        if mode == "constant":
            first = sum(side[0] * step for side, step in zip(sides, result.strides, strict=True))
            parts = [(constant(value, node.shape, node.dtype), 0), (source, first)]
            writers = [placement.copier(part, result, at) for part, at in parts]
            report = trace.Call("pad", described, "triton", "copy_tiles")
            return placement.assemble(node, result, writers, report)
        placed = placement.plain(source)
        if mode != "replicate":
            reason = f"no convolution reads this {mode} padding in place"
            report = trace.Call("pad", described, "torch", reason=reason)
            run = functools.partial(fallback.pad, sides, mode, result)
            return placement.add(node, run, [placement.tensor(placed)], result, report)
        plan = LaunchPlan("triton", placement.layout(placed))
        launch = copy_launch(result, placement.layout(placed), border=sides)
        plan.add(launch, plan.output(result), *plan.inputs)
        plan.kernel = "copy_tiles"
        return self._unary(node, "pad", plan, placed, result)

    def _statistics(self, node: Node) -> Placed:
        if node in self._placement.places:  # the convolution's epilogue has computed them
            return self._placement.places[node]
        placed, norm = self._placement.plain(node.inputs[0]), node.settings
        layout = self._placement.layout(placed)
        plan = _plan_statistics(layout, norm, self._target.gpu)
        return self._unary(node, norm.op, plan, placed, statistics_meta(norm.op, layout.shape))

    def _squares(self, node: Node) -> Placed:
        if node in self._placement.places:  # as for statistics
            return self._placement.places[node]
        self._passes[node] = passes.sum_of_squares(node.inputs[0])
        return self._pass(node)

    def _mean(self, node: Node) -> Placed:
        placed = self._placement.plain(node.inputs[0])
        problem = Reduction("mean", self._placement.layout(placed), node.settings, True, node.dtype)
        plan = reduce.plan(problem, self._target.gpu)
        return self._unary(node, "mean", plan, placed, problem.output())

    def _max_pool(self, node: Node) -> Placed:
        placed = self._placement.plain(node.inputs[0])
        problem = Pooling(self._placement.layout(placed), node.settings)
        plan = pool.plan(problem, self._target.gpu, taps=False, indices=False)
        return self._unary(node, "max_pool3d", plan, placed, problem.output())

    def _resample(self, node: Node) -> Placed:
        (source,), result = node.inputs, channels_last(node)
        placed = self._placement.plain(source)
        if source.shape[1] > 4 and placed.strided.axes[1][0].stride != 1:  # each tap would stride
            placed = self._placement.copy(source, channels_last(source))
        plan = resample.plan(self._placement.layout(placed), result, node.settings)
        return self._unary(node, node.origin.name if node.origin else "", plan, placed, result)

    def _attention(self, node: Node) -> Placed:
        placement, parts = self._placement, attention.key_parts(node, self._target.gpu)
        operands = [placement.aligned_tensor(source, contiguous(source)) for source in node.inputs]
        described = trace.described(node.dtype, *(source.shape for source in node.inputs[:2]))
        reason = "voxkern has no kernel for it" + f". Its keys are in {parts} parts" * (parts > 1)
        report = trace.Call("attention", described, "torch", reason=reason)
        run = functools.partial(attention.attend, node.settings, parts, contiguous(node))
        return placement.add(node, run, operands, contiguous(node), report)

    def _unary(
        self, node: Node, op: str, plan: LaunchPlan, input: Placed, result: TensorMeta
    ) -> Placed:
        described = trace.described(node.inputs[0].dtype, node.inputs[0].shape)
        report = trace.Call(op, described, "triton", plan.kernel)
        return self._placement.add(node, plan, [self._placement.address(input)], result, report)


def _names(names: Iterable[str]) -> str:
    return " ".join(dict.fromkeys(names))


@functools.lru_cache(maxsize=4096)
def _plan_pass(problem: PassProblem, _signs: tuple[float, ...]) -> LaunchPlan:
    """Plan a pass, cached. The signs of its scalars are in the key, as 0.0 equals -0.0."""
    return pointwise.plan(problem)
