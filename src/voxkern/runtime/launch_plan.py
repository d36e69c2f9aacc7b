"""A launch plan: the kernels that one op runs, in order, and the buffers that they use."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from voxkern.runtime import torch_internals as internals
from voxkern.runtime.device import describe, made_current
from voxkern.runtime.launch import KernelCall, Launch
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta, ceil_div

if TYPE_CHECKING:
    from voxkern.runtime.cuda.graph_cache import GraphCache

_MIN_GRAPH_STEPS = 2
_SCRATCH_ALIGNMENT = 512  # as PyTorch aligns a tensor of its own


def scratch_size(size: int) -> int:
    """A size in bytes, rounded up so that the next part of a scratch allocation is aligned."""
    return ceil_div(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT


class Buffer(NamedTuple):
    layout: TensorMeta
    role: str  # "input", "output" or "scratch"
    position: int  # among the tensors of its role
    offset: int = 0  # in bytes

    def part(self, layout: TensorMeta, first: int) -> "Buffer":
        """A view of the same memory, from its element `first` on."""
        offset = first * layout.dtype.itemsize
        aligned = self.layout.aligned and offset % VECTOR_BYTES == 0
        return self._replace(layout=layout._replace(aligned=aligned), offset=self.offset + offset)


class LaunchPlan:
    """A planner builds it once. Calling it allocates, launches, and returns the outputs."""

    def __init__(self, backend: str, *inputs: TensorMeta | None) -> None:
        self.backend = backend
        self.kernel = ""  # the main kernel's name and tile, for `explain`
        self.inputs: list[Any] = [
            layout and Buffer(layout, "input", position) for position, layout in enumerate(inputs)
        ]
        self.steps: list[tuple[Launch, tuple[Buffer | None, ...]]] = []
        self.scratch_bytes = 0
        self._held_bytes = 0  # the scratch that included plans may not reuse
        self.outputs: list[TensorMeta] = []

    @property
    def family(self) -> str:
        """The main kernel's name, without its tile."""
        return self.kernel.partition(" ")[0]

    def add_input(self, layout: TensorMeta) -> Buffer:
        self.inputs.append(buffer := Buffer(layout, "input", len(self.inputs)))
        return buffer

    def output(self, layout: TensorMeta) -> Buffer:
        self.outputs.append(layout._replace(shape=tuple(layout.shape)))  # and no `torch.Size`
        return Buffer(layout, "output", len(self.outputs) - 1)

    def scratch(self, layout: TensorMeta) -> Buffer:
        """A part of the call's one scratch allocation. A second would cost half a launch."""
        buffer = Buffer(layout, "scratch", 0, self._held_bytes)
        self._held_bytes += scratch_size(layout.span_bytes)
        self.scratch_bytes = max(self.scratch_bytes, self._held_bytes)
        return buffer

    @contextlib.contextmanager
    def temporary_scratch(self) -> Iterator[None]:
        """What `scratch` gives out meanwhile is free again for the steps that are added later."""
        held = self._held_bytes
        yield
        self._held_bytes = held

    def add(self, launch: Launch, *buffers: Buffer | None) -> None:
        self.steps.append((launch, buffers))

    def include(
        self, other: "LaunchPlan", *inputs: Buffer | None, outputs: list[Buffer] | None = None
    ) -> None:
        """Run another plan on these buffers. By default its outputs are new ones of this one.

        Its scratch memory is free again once its steps have run.
        """
        outputs = outputs or list(map(self.output, other.outputs))
        scratch = self.scratch_at(self._held_bytes, other.scratch_bytes)
        self.add_all(other, inputs, outputs, scratch)

    def scratch_at(self, offset: int, size: int) -> Buffer:
        """Scratch memory at a given offset, for a planner that knows which bytes are free."""
        self.scratch_bytes = max(self.scratch_bytes, offset + size)
        return Buffer(TensorMeta((size,), (1,), torch.uint8), "scratch", 0, offset)

    def add_all(
        self, other: "LaunchPlan", inputs: Sequence[Any], outputs: Sequence[Buffer], scratch: Buffer
    ) -> None:
        """Add another plan's launches, on these buffers in place of its own."""
        homes = {"input": inputs, "output": outputs, "scratch": [scratch]}

        def moved(buffer: Buffer) -> Buffer:
            home = homes[buffer.role][buffer.position]
            return Buffer(buffer.layout, home.role, home.position, home.offset + buffer.offset)

        for launch, buffers in other.steps:
            self.add(launch, *(buffer and moved(buffer) for buffer in buffers))

    def begin_compiling(self) -> list[Future[Any]]:
        """Start to compile every kernel for the current device, side by side, without waiting."""
        return [future for launch, _ in self.steps if (future := launch.begin_compiling())]

    def __call__(self, first: Tensor, *others: Tensor | None) -> list[Tensor]:
        device, index = first.device, first.get_device()
        addresses: list[Any] = [None, first.data_ptr()]
        for tensor in others:
            addresses.append(None if tensor is None else tensor.data_ptr())
        with made_current(device):
            tensors = []
            for layout in self._allocated:
                tensors.append(allocate(layout, device))
                addresses.append(tensors[-1].data_ptr())
            if not self._launch_graph(device, index, addresses):
                for launch, buffers in self._placed(addresses):
                    launch(index, *buffers)
        return tensors[: len(self.outputs)]

    def _launch_graph(self, device: torch.device, index: int, addresses: list[Any]) -> bool:
        if len(self.steps) < _MIN_GRAPH_STEPS or not (graph_cache := _graph_cache_on(device)):
            return False

        def calls() -> list[KernelCall | None]:
            return [launch.for_driver(index, *at) for launch, at in self._placed(addresses)]

        return graph_cache.launch((self, index, *addresses), index, calls)

    def _placed(self, addresses: list[Any]) -> list[tuple[Launch, Any]]:
        """Each launch, with the addresses of its buffers."""
        parts, launches = self._program
        if parts:
            addresses = addresses + [addresses[slot] + offset for slot, offset in parts]
        return [(launch, pick(addresses)) for launch, pick in launches]

    @functools.cached_property
    def _allocated(self) -> list[TensorMeta]:
        scratch = TensorMeta((self.scratch_bytes,), (1,), torch.uint8)
        return self.outputs + [scratch] * (self.scratch_bytes > 0)

    @functools.cached_property
    def _program(self) -> tuple[list[tuple[int, int]], list[tuple[Launch, Any]]]:
        """The (address, offset) of each buffer that starts inside another, and for each launch a
        function that picks its addresses from the list of all.
        """
        self.begin_compiling()
        first_output = 1 + len(self.inputs)
        starts = {"input": 1, "output": first_output, "scratch": first_output + len(self.outputs)}
        parts: dict[tuple[int, int], int] = {}

        def slot_of(buffer: Buffer | None) -> int:
            slot = starts[buffer.role] + buffer.position if buffer else 0
            if buffer is None or buffer.offset == 0:
                return slot
            unused = first_output + len(self._allocated) + len(parts)
            return parts.setdefault((slot, buffer.offset), unused)

        slots = [(launch, list(map(slot_of, buffers))) for launch, buffers in self.steps]
        launches = [(launch, _picker(wanted)) for launch, wanted in slots]
        return list(parts), launches


def _picker(slots: list[int]) -> Any:
    """Given one position, `itemgetter` would return no sequence."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


@functools.cache
def _graph_cache_on(device: torch.device) -> "GraphCache | None":
    """None where our CUDA kernels do not run, as graphs too need cuda-bindings."""
    if describe(device).no_ampere:
        return None
    from voxkern.runtime.cuda.graph_cache import graph_cache

    return graph_cache


def forget_graphs(device: torch.device) -> None:
    if graph_cache := _graph_cache_on(device):
        graph_cache.forget()


@functools.cache
def _is_cuda(device: torch.device) -> bool:
    """True for ROCm too. It is cached, as asking a device for its type is slow."""
    return device.type == "cuda"


def allocate(layout: TensorMeta, device: torch.device) -> Tensor:
    """Allocate on the current device as Inductor does: the dispatcher would triple the time."""
    if _is_cuda(device):
        return internals.empty_strided_cuda(layout.shape, layout.strides, layout.dtype)  # type: ignore[no-any-return]
    return layout.empty(device)
