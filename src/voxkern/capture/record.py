"""The recorded ops of one accelerated call that have not run yet, and how they are launched."""

import collections
import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.capture import stretch
from voxkern.capture.meta import Meta
from voxkern.capture.pace import Pace
from voxkern.capture.placeholder import Box, Memory, Placeholder, fill, retire, sweep
from voxkern.capture.signature import Signature
from voxkern.fusion.program import Program
from voxkern.runtime import torch_internals as internals
from voxkern.runtime import trace
from voxkern.runtime.device import made_current
from voxkern.runtime.link import Link
from voxkern.runtime.routing import is_transformed
from voxkern.runtime.tensor_meta import VECTOR_BYTES

_MAX_ENTRIES = 512
_MAX_WAITING = 32  # stretches of a shared call. Each may hold copies of the model's own tensors.
_LOST = "voxkern could not compute this tensor: an earlier error ended the kernels that make it"

_version_of = internals.version_of
_compiled: weakref.WeakSet[Program] = weakref.WeakSet()


class _QueuedProgram(NamedTuple):
    program: Program
    inputs: list[Box]
    outputs: list[Box]
    compiling: Sequence[Future[Any]]
    layers: Mapping[int, str]


class Record:
    """Pending ops, which share one device, stream, backend and inference mode: see `switch`."""

    def __init__(self, link: Link | None) -> None:
        self.link = link  # to the ranks that share the call
        self.lock = threading.RLock()  # a hook may hand a placeholder to another thread
        self.device: Any = None
        self.stream: Any = None
        self.backend, self.inference = "auto", False
        self.settings: tuple[Any, ...] = ()  # device, backend and inference, for one comparison
        self.young: list[Placeholder] = []  # placeholders made since the last sweep
        self._entries: list[Any] = []
        self._memories: list[Any] = []  # each entry's `Memory`, or None
        self._boxes: dict[int, Box] = {}  # the tensors of the slots that are inputs
        self._layers: dict[int, str] = {}  # for `explain`: the module of each call
        self._pace = Pace()
        self._waiting: collections.deque[_QueuedProgram] = collections.deque()
        # As a set that keeps its order, in which all ranks gather what the model still holds.
        self._made: weakref.WeakKeyDictionary[Memory, None] = weakref.WeakKeyDictionary()
        self._formers: list[weakref.ref[Placeholder]] = []
        self._ran_late = False  # whether deferred kernels have been launched
        self._trace = trace.recording.calls

    def slot_of(self, memory: Memory) -> int:
        if memory.slot < 0:
            if memory.box is None:
                raise RuntimeError(_LOST)
            memory.slot = self._append(memory.entry, memory, memory.box)
        return memory.slot

    def borrow(self, tensor: Tensor, meta: Meta) -> int:
        """Add one of the model's tensors as an input. Its alias survives a swap of `.data`."""
        box = Box()
        box.tensor, box.address = tensor.detach(), tensor.data_ptr()
        box.version = None if tensor.is_inference() else _version_of(tensor)
        return self._append(stretch.borrowed(meta, box.address % VECTOR_BYTES == 0), None, box)

    def add(self, signature: Signature, entry: tuple[Any, ...], memory: Memory) -> None:
        slot = len(self._entries)
        memory.box, memory.slot = None, slot
        self._entries.append(entry)
        self._memories.append(memory)
        if self._trace is not None:
            self._layers[slot] = trace.recording.layer
            trace.recording.deferred += signature.convolves
        if (signature.convolves and self._pace.is_due(signature.flops)) or slot >= _MAX_ENTRIES:
            self._run(None)

    def run_all(self) -> None:
        if self._entries or self._waiting:
            self._run(())

    def reveal(self, memories: Iterable[Memory]) -> None:
        """Run all pending ops, and make these memories' placeholders ordinary tensors."""
        with self.lock, torch.DisableTorchFunction():
            sweep(self.young)
            # The placeholders are held here, or the garbage collector could take one halfway.
            held = {memory: memory.placeholders() for memory in memories}
            hidden = [memory for memory, handles in held.items() if handles]
            self._run(tuple(sorted(map(self.slot_of, hidden))))
            with _outside_transforms():
                for memory in hidden:
                    assert memory.box
                    self._formers += map(weakref.ref, fill(memory, memory.box.tensor))
            if self.stream is not None and hidden:
                self._hand_over(torch.accelerator.current_stream(self.device.index))

    def finish(self) -> None:
        """Whatever the model still holds becomes an ordinary tensor."""
        with self.lock:
            sweep(self.young)
            held = [each for each in (*self._memories, *self._made) if each and each.is_held()]
            self.reveal(memory for memory in held if memory.slot >= 0 or memory.box)
        with torch.DisableTorchFunction():
            for reference in self._formers:
                if (former := reference()) is not None:
                    retire(former)
        self._formers.clear()

    def finish_after_an_error(self) -> None:
        """Other ranks may not have failed, so nothing is gathered, and hidden values are lost."""
        if self.link is None:
            return self.finish()
        with self.lock:
            self._drop_recorded()
            self.run_all()  # other ranks may have launched these already, and wait for us
            for memory in self._made:
                memory.box = None

    def switch(self, device: torch.device, backend: str, inference: bool) -> None:
        """Run the pending ops as they were recorded, and make the current stream wait for them."""
        self.run_all()
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device.index)
        if device == self.device and stream is not None:
            self._hand_over(stream)
        self.device, self.stream, self.backend, self.inference = device, stream, backend, inference
        self.settings = device, backend, inference

    def _hand_over(self, stream: Any) -> None:
        """Make `stream` wait for our launches, which may have followed the model's own wait."""
        if self._ran_late and stream != self.stream:
            stream.wait_stream(self.stream)

    def _append(self, entry: Any, memory: Memory | None, box: Box) -> int:
        slot = len(self._entries)
        self._entries.append(entry)
        self._memories.append(memory)
        self._boxes[slot] = box
        if self._trace is not None:
            self._layers[slot] = trace.recording.layer
        return slot

    def _run(self, visible: tuple[int, ...] | None) -> None:
        """Launch pending ops. With `visible` None: only the older ones that `_is_ready`."""
        if not (self._entries or self._waiting):
            return
        try:
            with torch.DisableTorchFunction(), made_current(self.device), self._as_recorded():
                sweep(self.young)
                if self._entries:
                    self._end_stretch(visible)
                while self._waiting and (visible is not None or self._is_ready(self._waiting[0])):
                    self._launch(self._waiting.popleft())
        except BaseException:
            self._lose_pending()
            raise

    def _is_ready(self, queued: _QueuedProgram) -> bool:
        """Ranks must launch at the same line of the model, or one may wait there for rows while
        another waits for it further on. Their compiles end at different times, so a rank asks only
        what is the same on all: whether the group has run the graph, and how long the queue is.
        """
        if self.link:
            is_known = queued.program.shared in self.link.known_graphs
            return is_known or len(self._waiting) > _MAX_WAITING
        return all(each.done() for each in queued.compiling)

    def _end_stretch(self, visible: tuple[int, ...] | None) -> None:
        owners = {
            slot: memory
            for slot, memory in enumerate(self._memories)
            if memory and memory.handles and memory.slot == slot and memory.is_held()
        }
        entries, held = tuple(self._entries), tuple(owners)
        seat = self.link and self.link.seat(self.device)
        planned = stretch.plan(entries, held, visible, self.device, self.backend, seat)
        if planned is None:
            return
        boxes, program = self._boxes, planned.program
        inputs, outputs = [boxes[slot] for slot in planned.inputs], []
        for slot, entry in planned.outputs:
            boxes[slot] = Box()
            outputs.append(boxes[slot])
            if memory := owners.get(slot):
                memory.box, memory.entry, memory.slot = boxes[slot], entry, -1
                self._made[memory] = None
        for new, old in enumerate(planned.left_slots):
            if memory := owners.get(old):
                memory.slot = new
        compiling = () if program in _compiled else program.begin_compiling()
        self._waiting.append(_QueuedProgram(program, inputs, outputs, compiling, self._layers))
        self._pace.launched(planned.left_convolutions)
        left = list(enumerate(planned.left_slots))
        self._entries = list(planned.left)
        self._memories = [self._memories[old] for _, old in left]
        self._boxes = {new: boxes[old] for new, old in left if old in boxes}
        self._layers = self._layers and {new: self._layers[old] for new, old in left}

    def _launch(self, queued: _QueuedProgram) -> None:
        program, inputs, outputs, _, layers = queued
        tensors = list(map(_unchanged, inputs))
        inputs.clear()  # so that the program can free them
        self._ran_late, link = True, self.link
        results = link.run(program.run, program.shared, tensors) if link else program.run(tensors)
        for box, tensor in zip(outputs, results, strict=True):
            box.tensor = tensor
        _compiled.add(program)
        if self._trace is not None:
            for report, position in program.reports:
                self._trace.append(dataclasses.replace(report, layer=layers[position]))

    def _as_recorded(self) -> contextlib.AbstractContextManager[Any]:
        usual = torch.is_inference_mode_enabled() == self.inference and not is_transformed()
        if usual and (self.stream is None or self.stream == torch.accelerator.current_stream()):
            return contextlib.nullcontext()
        return self._entering_recorded_state()

    @contextlib.contextmanager
    def _entering_recorded_state(self) -> Iterator[None]:
        stream = self.stream or contextlib.nullcontext()
        with _outside_transforms(), torch.inference_mode(self.inference), torch.no_grad(), stream:
            yield

    def _lose_pending(self) -> None:
        """Drop the pending ops after a failure, such as out of memory: inputs may be gone."""
        self._drop_recorded()
        for memory in self._made:
            if memory.box and not hasattr(memory.box, "tensor"):
                memory.box = None
        self._waiting.clear()

    def _drop_recorded(self) -> None:
        for memory in filter(None, self._memories):
            memory.slot = -1
        self._entries, self._memories, self._boxes, self._layers = [], [], {}, {}
        self._pace = Pace()


@contextlib.contextmanager
def _outside_transforms() -> Iterator[None]:
    """Suspend dispatch modes and transforms, which must not see calls made before they began."""
    if not is_transformed():
        yield
        return
    with internals.without_dispatch_modes(), internals.without_transforms():
        yield


def _unchanged(box: Box) -> Tensor:
    tensor = box.tensor
    if hasattr(box, "address") and (
        tensor.data_ptr() != box.address
        or (box.version is not None and box.version != _version_of(tensor))
    ):
        raise RuntimeError(
            f"a parameter of shape {tuple(tensor.shape)} was changed or freed where voxkern could "
            f"not see it, as by another thread, between a layer's call and its kernel"
        )
    return tensor
