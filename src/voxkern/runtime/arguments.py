"""PyTorch's conventions for numeric arguments, and its errors for bad ones. Dynamo traces this."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

Sizes = int | Sequence[int]


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a Tensor, but got {type(value).__name__}")


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    number: int = value
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be made of integers, but got {value!r}")
        number = operator.index(value)
    if minimum is not None and number < minimum:
        raise RuntimeError(f"{name} must be at least {minimum}, but got {number}")
    return number


def real(name: str, value: Any) -> float:
    if not (isinstance(value, (int, float)) or hasattr(value, "__float__")):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    return float(value)


def integers(name: str, value: Any, rank: int, minimum: int) -> tuple[int, ...]:
    """Parse an integer, or a sequence of integers, into one value for each of `rank` axes."""
    if is_plain(value, rank, minimum):
        return tuple(value)
    if not isinstance(value, (tuple, list)):
        return (integer(name, value, minimum),) * rank
    return tuple([integer(name, item, minimum) for item in per_axis(name, value, rank)])


def is_plain(value: Any, rank: int, minimum: int) -> bool:
    """Whether this is a valid tuple of ints, as modules pass. Parsing would take microseconds."""
    if type(value) is not tuple or len(value) != rank:
        return False
    for item in value:  # noqa: SIM110  (a generator is three times slower)
        if type(item) is not int or item < minimum:
            return False
    return True


def per_axis(name: str, values: Sequence[Any], rank: int) -> Sequence[Any]:
    if len(values) == rank:
        return values
    if len(values) == 1:
        return [values[0]] * rank
    raise RuntimeError(f"{name} must have 1 or {rank} values, but got {name}={values}")


def distinct_dims(name: str, values: Sequence[Any], rank: int) -> tuple[int, ...]:
    """Parse axis numbers, which must not repeat. Negative ones count from the end."""
    dims: list[int] = []
    for value in values:
        dim = operator.index(integer(name, value))  # Dynamo may have made it symbolic
        if not -rank <= dim < rank:
            raise IndexError(f"{name} must be from {-rank} to {rank - 1}, but got {dim}")
        if dim % rank in dims:
            raise RuntimeError(f"axis {dim % rank} appears twice in {name}={values}")
        dims.append(dim % rank)
    return tuple(dims)


def all_contiguous(*tensors: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The autocast dtype on the tensor's device, or None if autocast is off there."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # `device.type` is slow
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None
