"""What both of our backends plan: up to two copies, then one convolution kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from voxkern.runtime.layout import Layout

Copy = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class KernelPlan:
    backend: str
    kernel: str  # its name and tile, for people
    output: Layout
    launch: Callable[..., None]  # takes output, input, weight and bias
    input_copy: Copy | None
    weight_copy: Copy | None

    def __call__(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        output = self.output.empty(input.device)
        if self.input_copy:
            input = self.input_copy(input)
        # On every call: `weight.data += ...` is invisible to any key that a cache could use.
        if self.weight_copy:
            weight = self.weight_copy(weight)
        self.launch(output, input, weight, bias)
        return output
