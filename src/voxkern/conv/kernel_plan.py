"""What both of our backends plan: one channels-last kernel, and the copies around it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from voxkern.conv.problem import Problem
from voxkern.permute.plan import Relayout, plan_channels_first, plan_relayout
from voxkern.runtime.layout import Layout


@dataclass(frozen=True)
class KernelPlan:
    backend: str
    kernel: str  # its name and tile, for people
    launch: Callable[..., None]  # takes output, input, weight and bias
    written: Layout
    input_copy: Relayout | None
    weight_copy: Relayout | None
    output_copy: Relayout | None

    def __call__(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        output = self.written.empty(input.device)
        if self.input_copy:
            input = self.input_copy(input)
        # On every call: `weight.data += ...` is invisible to any key that a cache could use.
        if self.weight_copy:
            weight = self.weight_copy(weight)
        self.launch(output, input, weight, None if bias is None else bias.contiguous())
        return self.output_copy(output) if self.output_copy else output


def plan_weight(problem: Problem) -> Relayout | None:
    """The copy, if one is needed, to the dense channels-last weight that the kernels read."""
    weight, dtype = problem.weight, problem.dtype
    usable = weight.dtype == dtype and weight.aligned and weight.is_dense(channels_last=True)
    if usable and not problem.tf32:
        return None
    return plan_relayout(weight, dtype, channels_last=True, round_to_tf32=problem.tf32)


def plan_output(output: Layout) -> tuple[Layout, Relayout | None]:
    """What the kernel writes, and the copy from there to a channels-first output.

    Storing channels-first from the kernels measured no faster than this separate pass.
    """
    if output.is_dense(channels_last=True):
        return output, None
    written = Layout.dense(output.shape, output.dtype, channels_last=True)
    return written, plan_channels_first(written)
