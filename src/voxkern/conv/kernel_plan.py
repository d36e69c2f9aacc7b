"""What both of our backends plan: one channels-last kernel, and the copies around it."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from voxkern.conv.problem import Problem
from voxkern.permute.plan import Relayout, plan_channels_first, plan_relayout
from voxkern.runtime.layout import Layout, ceil_div

_SCRATCH_ALIGNMENT = 512  # as PyTorch aligns a tensor of its own


@dataclass(frozen=True)
class KernelPlan:
    backend: str
    kernel: str  # its name and tile, for people
    launch: Callable[..., None]  # takes a device index, then output, input, weight and bias
    output: Layout
    input_copy: Relayout | None
    weight_copy: Relayout | None
    output_copy: Relayout | None

    def __call__(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        device, index = input.device, input.get_device()
        output = self.output.empty(device)
        read, filters, written = input.data_ptr(), weight.data_ptr(), output.data_ptr()
        room, (input_at, weight_at, output_at) = self._scratch
        if room:
            scratch = room.empty(device)
            base = scratch.data_ptr()
        if self.input_copy:
            self.input_copy.launch(index, base + input_at, read)
            read = base + input_at
        # On every call: `weight.data += ...` is invisible to any key that a cache could use.
        if self.weight_copy:
            self.weight_copy.launch(index, base + weight_at, filters)
            filters = base + weight_at
        if self.output_copy:
            written = base + output_at
        bias = None if bias is None else bias.contiguous()
        self.launch(index, written, read, filters, None if bias is None else bias.data_ptr())
        if self.output_copy:
            self.output_copy.launch(index, output.data_ptr(), written)
        return output

    @functools.cached_property
    def _scratch(self) -> tuple[Layout | None, list[int]]:
        """One buffer for the copies, and their offsets. An allocation costs half a launch."""
        copies = (self.input_copy, self.weight_copy, self.output_copy)
        sizes = [copy.target.numel * copy.target.dtype.itemsize if copy else 0 for copy in copies]
        padded = [ceil_div(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for size in sizes]
        *offsets, total = itertools.accumulate(padded, initial=0)
        return Layout((total,), (1,), torch.uint8) if total else None, offsets


def plan_weight(problem: Problem) -> Relayout | None:
    """The copy, if one is needed, to the dense channels-last weight that the kernels read."""
    weight, dtype = problem.weight, problem.dtype
    usable = weight.dtype == dtype and weight.aligned and weight.is_dense(channels_last=True)
    if usable and not problem.tf32:
        return None
    return plan_relayout(weight, dtype, channels_last=True, round_to_tf32=problem.tf32)


def plan_output(output: Layout) -> Relayout | None:
    """The copy, if one is needed, from the channels-last result that the kernels write.

    Storing channels-first from the kernels measured no faster than this separate pass.
    """
    if output.is_dense(channels_last=True):
        return None
    return plan_channels_first(Layout.dense(output.shape, output.dtype, channels_last=True))
