"""Whether a result is right: its error against float64, beside PyTorch's own."""

from typing import NamedTuple

import torch
from torch import Tensor

_TF32_ROUNDOFF = 2.0**-11
_NEVER_RIGHT = 1 / 32  # so that a wrong PyTorch cannot excuse itself, or anyone else


class Error(NamedTuple):
    rms: float  # relative to the reference's RMS
    peak: float  # relative to its peak; finds the few wrong elements that RMS would hide

    def is_within(self, allowed: "Error") -> bool:
        return self.rms <= allowed.rms and self.peak <= allowed.peak  # false for NaN


def measure(result: Tensor, truth: Tensor) -> Error:
    if result.shape != truth.shape:
        raise ValueError(f"the result has shape {tuple(result.shape)}, not {tuple(truth.shape)}")
    if truth.numel() == 0:
        return Error(0, 0)
    truth = truth.detach().double()
    difference = result.detach() - truth

    def relative(order: float) -> float:
        error, scale = (torch.linalg.vector_norm(values, order) for values in (difference, truth))
        return float(error / scale.clamp(min=torch.finfo(scale.dtype).tiny))

    return Error(relative(2), relative(float("inf")))


def allowance(pytorch: Error, dtype: torch.dtype, *, tf32: bool = False) -> Error:
    """Twice PyTorch's RMS error or four times its peak, and never less than four unit roundoffs."""
    floor = 4 * (_TF32_ROUNDOFF if tf32 else torch.finfo(dtype).eps / 2)
    rms, peak = max(floor, 2 * pytorch.rms), max(floor, 4 * pytorch.peak)
    return Error(min(rms, _NEVER_RIGHT), min(peak, _NEVER_RIGHT))
