"""What the stock model's tensor would look like, and PyTorch's rules for a result's strides."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from voxkern.runtime.tensor_meta import TensorMeta


@dataclass(frozen=True, eq=False, slots=True)
class Meta:
    """A tensor's metadata, hashed by identity for speed. `meta_of` shares equal ones."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int
    numel: int
    # Dropped placeholders, kept for reuse: those made outside inference mode, and those made in it.
    spares: tuple[list[Any], list[Any]] = field(default_factory=lambda: ([], []), repr=False)

    @property
    def layout(self) -> TensorMeta:
        return TensorMeta(self.shape, self.strides, self.dtype)

    @property
    def is_dense(self) -> bool:
        """Whether the elements have no gaps and no overlaps, in some order of the axes."""
        step = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != step:
                return False
            step *= size
        return True

    @property
    def looks_channels_last(self) -> bool:
        return len(self.shape) in (4, 5) and self.layout.looks_channels_last()


@functools.lru_cache(maxsize=2**16)
def meta_of(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    offset: int = 0,
) -> Meta:
    return Meta(tuple(shape), strides, dtype, device, offset, math.prod(shape))


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    return TensorMeta.dense(shape, torch.float32, channels_last=channels_last).strides


def preserved_strides(meta: Meta) -> tuple[int, ...]:
    """The strides of a copy made with `torch.preserve_format`."""
    return meta.strides if meta.is_dense else _in_order_of(meta.shape, [meta.strides])


def pointwise_strides(
    shape: tuple[int, ...], operands: Sequence[Meta], scalars: bool
) -> tuple[int, ...]:
    """A pointwise result's strides, by TensorIterator's rule. `scalars`: it takes numbers too."""
    if not scalars and all(operand.shape == shape for operand in operands):
        for channels_last in (False, True)[: 1 + (len(shape) == 4)]:
            if all(operand.layout.is_dense(channels_last=channels_last) for operand in operands):
                return dense_strides(shape, channels_last)
        if all(each.is_dense and each.strides == operands[0].strides for each in operands):
            return operands[0].strides
    broadcast = []
    for operand in operands:
        axes = zip(operand.shape[::-1], operand.strides[::-1], shape[::-1], strict=False)
        strides = [stride if own == size else 0 for own, stride, size in axes]
        broadcast.append([0] * (len(shape) - len(strides)) + strides[::-1])
    return _in_order_of(shape, broadcast)


def _in_order_of(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Dense strides, with the axes sorted by the first operand that tells two of them apart."""

    def compare(first: int, second: int) -> int:
        for strides in operands:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] - strides[second]
                if shape[first] > shape[second]:
                    return 1
        return 0

    # The comparison is no total order, so the result depends on this being an insertion sort.
    order = list(range(len(shape)))[::-1]
    for moving in range(1, len(order)):
        for other in range(moving - 1, -1, -1):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return TensorMeta.ordered(shape, torch.float32, order).strides
