"""What `explain` says of the calls that the recorder leaves to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.runtime import trace

_LARGE = 2**16  # elements


def note(function: Any, args: Sequence[Any], result: Any, reason: str, revealed: bool) -> None:
    """Add a row to the trace if the call is a convolution, is large, or read a placeholder."""
    calls, name = trace.recording.calls, getattr(function, "__name__", type(function).__name__)
    flat = [each for value in args for each in (value if type(value) in (list, tuple) else [value])]
    operands = [value for value in flat if isinstance(value, Tensor)]
    if calls is None or not operands or not all(map(_is_plain, operands)):
        return
    convolves = name.startswith("conv") and isinstance(result, Tensor)
    large = _is_plain(result) and max(each.numel() for each in (result, *operands)) >= _LARGE
    is_view = large and result is not operands[0] and _same_storage(result, operands[0])
    does_nothing = result is operands[0] and not name.endswith("_")
    if not (convolves or revealed or (large and not is_view and not does_nothing)):
        return
    if name.endswith("1d") and convolves:
        reason = f"voxkern has no {name}"
    if name in ("__get__", "__set__"):
        name = function.__self__.__name__
    dtype = (result if convolves else operands[0]).dtype
    described = trace.described(dtype, *(operand.shape for operand in operands[:2]))
    layer = trace.recording.layer
    calls.append(trace.Call(name.strip("_"), described, "torch", reason=reason, layer=layer))


def _same_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
