"""A plan that runs our kernels: its buffers, and the launches between them."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from voxkern.runtime.device import made_current
from voxkern.runtime.layout import Layout, ceil_div

Launch = Callable[..., None]  # takes a device index, then an address or None for each buffer

_SCRATCH_ALIGNMENT = 512  # as PyTorch aligns a tensor of its own


class Buffer(NamedTuple):
    layout: Layout
    role: str  # "input", "output" or "scratch"
    position: int  # among those of its role


class Pipeline:
    """A planner builds it once. Calling it allocates, launches, and returns the outputs."""

    def __init__(self, backend: str, *inputs: Layout | None) -> None:
        self.backend = backend
        self.kernel = ""  # the main one's name and tile, for people
        self.inputs: list[Any] = [
            layout and Buffer(layout, "input", position) for position, layout in enumerate(inputs)
        ]
        self.steps: list[tuple[Launch, tuple[Buffer | None, ...]]] = []
        self.scratch_bytes = 0
        self._outputs: list[Layout] = []
        self._scratch_layouts: list[Layout] = []
        self._scratch_offsets: list[int] = []

    def output(self, layout: Layout) -> Buffer:
        self._outputs.append(layout)
        return Buffer(layout, "output", len(self._outputs) - 1)

    def scratch(self, layout: Layout) -> Buffer:
        """A part of the call's one scratch allocation. Each more would cost half a launch."""
        self._scratch_layouts.append(layout)
        self._scratch_offsets.append(self.scratch_bytes)
        size = layout.span * layout.dtype.itemsize
        self.scratch_bytes += ceil_div(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return Buffer(layout, "scratch", len(self._scratch_offsets) - 1)

    def add(self, launch: Launch, *buffers: Buffer | None) -> None:
        self.steps.append((launch, buffers))

    def include(self, other: "Pipeline", *inputs: Buffer | None) -> list[Buffer]:
        """Run another pipeline on these buffers. Its outputs become outputs of this one."""
        outputs = list(map(self.output, other._outputs))
        scratch = list(map(self.scratch, other._scratch_layouts))
        own = {"input": inputs, "output": outputs, "scratch": scratch}
        for launch, buffers in other.steps:
            self.add(launch, *(b and own[b.role][b.position] for b in buffers))
        return outputs

    def __call__(self, first: torch.Tensor, *others: torch.Tensor | None) -> list[torch.Tensor]:
        device, index = first.device, first.get_device()
        addresses = [None, first.data_ptr()]
        for tensor in others:
            addresses.append(None if tensor is None else tensor.data_ptr())
        outputs = []
        for layout in self._outputs:
            outputs.append(layout.empty(device))
            addresses.append(outputs[-1].data_ptr())
        if self.scratch_bytes:
            scratch = self._scratch.empty(device)
            addresses += map(scratch.data_ptr().__add__, self._scratch_offsets)
        with made_current(device):
            for launch, pick in self._launches:
                launch(index, *pick(addresses))
        return outputs

    @functools.cached_property
    def _scratch(self) -> Layout:
        return Layout((self.scratch_bytes,), (1,), torch.uint8)

    @functools.cached_property
    def _launches(self) -> list[tuple[Launch, Callable[[Any], Any]]]:
        inputs, outputs = len(self.inputs), len(self._outputs)
        starts = {"input": 1, "output": 1 + inputs, "scratch": 1 + inputs + outputs}
        return [
            (launch, itemgetter(*(starts[b.role] + b.position if b else 0 for b in buffers)))
            for launch, buffers in self.steps
        ]
