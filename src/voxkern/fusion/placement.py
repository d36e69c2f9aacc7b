"""Where each value of a program is in memory. A view is free until a kernel cannot read it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from voxkern.fusion.graph import Node
from voxkern.fusion.program import Argument, ProgramStep, Stored
from voxkern.permute.plan import copy_launch
from voxkern.runtime import trace
from voxkern.runtime.launch import Launch
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.strided import AxisRun, Strided
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta


class Placed(NamedTuple):
    slot: int
    strided: Strided  # in that tensor's memory, from its first element


class Writer(NamedTuple):
    """A launch that fills a box of a new tensor."""

    launch: Launch
    box: Buffer
    sources: Sequence[Placed]


def channels_last(node: Node) -> TensorMeta:
    return TensorMeta.dense(node.shape, node.dtype, channels_last=len(node.shape) > 1)


def contiguous(node: Node) -> TensorMeta:
    return TensorMeta.dense(node.shape, node.dtype, channels_last=False)


class Placement:
    """Collects a program's steps."""

    def __init__(self, inputs: Sequence[Stored], device: torch.device) -> None:
        self.tensors = list(inputs)  # one for each slot
        self.steps: list[ProgramStep] = []
        self.reports: list[tuple[trace.Call, int]] = []
        self.places: dict[Node, Placed] = {}
        self._device = device
        self._copied: dict[Node, Placed] = {}  # copies for views that strides could not express

    def add(
        self,
        node: Node,
        run: Callable[..., Sequence[Tensor]],
        arguments: Sequence[Argument | None],
        result: TensorMeta,
        report: trace.Call | None,
    ) -> Placed:
        self.add_step(node, run, arguments, report)
        return self.add_result(result)

    def add_step(
        self,
        node: Node,
        run: Callable[..., Sequence[Tensor]],
        arguments: Sequence[Argument | None],
        report: trace.Call | None,
    ) -> None:
        self.steps.append(ProgramStep(run, tuple(arguments), ()))
        if report:
            self.reports.append((report, node.origin.position if node.origin else 0))

    def add_result(self, result: TensorMeta) -> Placed:
        """Add one more result to the last step."""
        step = self.steps.pop()
        self.steps.append(step._replace(results=(*step.results, len(self.tensors))))
        self.tensors.append(Stored(result, result.numel))
        return Placed(len(self.tensors) - 1, Strided.of(*result[:2]))

    def find(self, node: Node) -> Placed:
        """The place of an input, a view, a constant, or a node that has been computed."""
        if node not in self.places:
            if node.op == "input":
                layout = self.tensors[node.settings].layout
                self.places[node] = Placed(node.settings, Strided.of(*layout[:2]))
            elif node.op == "constant":
                self.places[node] = self._constant(node)
            else:
                self.places[node] = self._view(node)
        return self.places[node]

    def plain(self, node: Node) -> Placed:
        """A place with one stride for each axis, as a tensor has. This may add a copy."""
        if not self.find(node).strided.is_plain:
            self.places[node] = self.copy(node, channels_last(node))
        return self.places[node]

    def lies_as(self, node: Node, layout: TensorMeta) -> bool:
        return self.find(node).strided.axes == Strided.of(*layout[:2]).axes

    def dense(self, node: Node, layout: TensorMeta) -> Placed:
        return self.find(node) if self.lies_as(node, layout) else self.copy(node, layout)

    def copy(self, node: Node, layout: TensorMeta) -> Placed:
        writer, described = self.copier(node, layout, 0), trace.described(node.dtype, node.shape)
        cause = _why_copied(writer.sources[0].strided, layout)
        report = trace.Call("copy", described, "triton", "copy_tiles", fused=cause)
        return self.assemble(node, layout, [writer], report)

    def copier(self, part: Node, whole: TensorMeta, first: int) -> Writer:
        """A launch that copies `part` into a new tensor `whole`, from its element `first` on."""
        source = self.find(part)
        box = _box(Buffer(whole, "output", 0), source.strided, first)
        return Writer(copy_launch(box.layout, self.layout_of_runs(source)), box, [source])

    def assemble(
        self, node: Node, layout: TensorMeta, writers: Sequence[Writer], report: trace.Call
    ) -> Placed:
        sources = [source for writer in writers for source in writer.sources]
        plan = LaunchPlan("triton", *map(self.layout_of_runs, sources))
        plan.output(layout)
        inputs = iter(plan.inputs)
        for launch, box, own in writers:
            plan.add(launch, box, *itertools.islice(inputs, len(own)))
        return self.add(node, plan, list(map(self.address, sources)), layout, report)

    def overwrite(self, node: Node, target: Placed, source: Placed) -> None:
        """Copy over a part of a kernel's result. Both places are plain."""
        layouts = self.layout_of_runs(target), self.layout_of_runs(source)
        plan = LaunchPlan("triton", *layouts)
        plan.add(copy_launch(*layouts), *plan.inputs)
        self.add_step(node, plan, [self.address(target), self.address(source)], None)

    def layout(self, placed: Placed) -> TensorMeta:
        """The metadata of a plain place. Unit axes get the strides that PyTorch would expect."""
        shape, dtype = placed.strided.shape, self.tensors[placed.slot].layout.dtype
        last = len(shape) > 2 and all(run.stride == 1 for run in placed.strided.axes[1])
        strides, step = [0] * len(shape), 1
        for axis in (1, *range(len(shape) - 1, 1, -1), 0) if last else range(len(shape))[::-1]:
            strides[axis] = runs[0].stride if (runs := placed.strided.axes[axis]) else step
            step = max(step, strides[axis] * shape[axis])
        return TensorMeta(shape, tuple(strides), dtype, self.is_aligned(placed))

    def layout_of_runs(self, placed: Placed) -> TensorMeta:
        """The metadata of any place, with one axis for each run of evenly spaced elements."""
        runs = [run for axis in placed.strided.axes for run in reversed(axis)] or [AxisRun(1, 1)]
        shape, strides = zip(*runs, strict=True)
        dtype = self.tensors[placed.slot].layout.dtype
        return TensorMeta(shape, strides, dtype, self.is_aligned(placed))

    def is_aligned(self, placed: Placed) -> bool:
        whole = self.tensors[placed.slot].layout
        return whole.aligned and placed.strided.offset * whole.dtype.itemsize % VECTOR_BYTES == 0

    def address(self, placed: Placed) -> Argument:
        """An argument for one of our kernels, which need only a tensor's address."""
        if placed.strided.offset == 0:
            return Argument(placed.slot)
        return Argument(placed.slot, TensorMeta((), (), torch.uint8), placed.strided.offset)

    def tensor(self, placed: Placed, layout: TensorMeta | None = None) -> Argument:
        layout, offset = layout or self.layout(placed), placed.strided.offset
        as_it_is = offset == 0 and layout[:2] == self.tensors[placed.slot].layout[:2]
        return Argument(placed.slot, None if as_it_is else layout, offset)

    def dense_tensor(self, node: Node, layout: TensorMeta) -> Argument:
        return self.tensor(self.dense(node, layout), layout)

    def aligned_tensor(self, node: Node, layout: TensorMeta) -> Argument:
        """A dense tensor, copied if it is not aligned to 16 bytes, as PyTorch's attention needs."""
        placed = self.dense(node, layout)
        return self.tensor(placed if self.is_aligned(placed) else self.copy(node, layout), layout)

    def _constant(self, node: Node) -> Placed:
        one = TensorMeta((1,), (1,), node.dtype)
        fill = functools.partial(_filled, node.settings, node.dtype, self._device)
        slot = self.add(node, fill, (), one, None).slot
        return Placed(slot, Strided.of(node.shape, [0] * len(node.shape)))

    def _view(self, node: Node) -> Placed:
        """Place a view, on a channels-last or contiguous copy if strides cannot express it."""
        (source,) = node.inputs
        for placed in (self.find(source), self._copied.get(source)):
            if placed and (strided := node.settings.through(placed.strided)):
                return Placed(placed.slot, strided)
        layout = channels_last(source)
        if not node.settings.through(Strided.of(*layout[:2])):
            layout = contiguous(source)
        self._copied[source] = placed = self.copy(source, layout)
        if not self.places[source].strided.is_plain:
            self.places[source] = placed
        return Placed(placed.slot, node.settings.through(placed.strided))


def _box(whole: Buffer, part: Strided, first: int) -> Buffer:
    """The box of `whole` that has the part's shape, with an axis for each of the part's runs."""
    shape, strides = [], []
    for runs, stride in zip(part.axes, whole.layout.strides, strict=True):
        for index in reversed(range(len(runs))):
            shape.append(runs[index].size)
            strides.append(stride * math.prod(run.size for run in runs[:index]))
    layout = TensorMeta(tuple(shape or [1]), tuple(strides or [1]), whole.layout.dtype)
    return whole.part(layout, first)


def _why_copied(source: Strided, target: TensorMeta) -> str:
    if not source.is_plain:
        return "shuffle" if all(run.stride for run in source.runs) else "repeat"
    return "clone" if source.axes == Strided.of(*target[:2]).axes else "layout"


def _filled(value: float, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [torch.full((1,), value, dtype=dtype, device=device)]
