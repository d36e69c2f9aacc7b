"""The `activation` argument. Kernels compute it in activate.py and cuda/activate.cuh."""

import numbers
from typing import Any, NamedTuple

from torch import Tensor

from voxkern.runtime.builtin import aten

NAMES = ("silu", "relu", "leaky_relu", "gelu")

ActivationArgument = str | tuple[str, float] | None


class Activation(NamedTuple):
    name: str = "identity"
    slope: float = 0.0  # of a leaky ReLU, below zero

    def __call__(self, input: Tensor) -> Tensor:
        slope = [self.slope] * (self.name == "leaky_relu")
        return input if self.name == "identity" else getattr(aten, self.name)(input, *slope)

    @property
    def keeps_sign(self) -> bool:
        """Whether its gradient follows from the sign of its result."""
        return self.name == "relu" or (self.name == "leaky_relu" and self.slope > 0)

    def gradient_by_result(self, gradient: Tensor, result: Tensor) -> Any:
        if self.name == "relu":
            return aten.threshold_backward(gradient, result, 0)
        return aten.leaky_relu_backward(gradient, result, self.slope, True)


IDENTITY, SILU = Activation(), Activation("silu")


def parse_activation(activation: Any) -> Activation:
    if activation is None:
        return IDENTITY
    if isinstance(activation, str) and activation in NAMES:
        return Activation(activation, 0.01 if activation == "leaky_relu" else 0.0)
    if isinstance(activation, tuple) and len(activation) == 2:
        name, slope = activation
        if name == "leaky_relu" and isinstance(slope, (int, float, numbers.Real)):
            return Activation(name, float(slope))
    raise ValueError(
        f"activation must be None, one of {NAMES} or ('leaky_relu', slope), but got {activation!r}"
    )
