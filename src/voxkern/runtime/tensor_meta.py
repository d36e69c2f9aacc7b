"""A tensor without its data: all that a plan may know about an operand."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import torch

VECTOR_BYTES = 16  # the widest load, and the alignment that TMA asks for

CacheKey = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # the first element lies on a VECTOR_BYTES boundary

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(*cache_key(tensor))

    @classmethod
    def of_fake(cls, tensor: torch.Tensor) -> Self:
        """The metadata of a tensor that may have no address. It counts as aligned."""
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, *, channels_last: bool) -> Self:
        axes = range(len(shape))
        inner_first = [1, *reversed(axes[2:]), 0] if channels_last else reversed(axes)
        return cls.ordered(shape, dtype, inner_first)

    @classmethod
    def ordered(cls, shape: Sequence[int], dtype: torch.dtype, inner_first: Iterable[int]) -> Self:
        """Dense, with its axes in this order in memory."""
        strides, step = [0] * len(shape), 1
        for axis in inner_first:
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(tuple(shape), tuple(strides), dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Elements from the first to the last in memory."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def vector(self) -> int:
        """Elements in the widest load."""
        return VECTOR_BYTES // self.dtype.itemsize

    def is_dense(self, *, channels_last: bool) -> bool:
        wanted = self.dense(self.shape, self.dtype, channels_last=channels_last).strides
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    def looks_channels_last(self) -> bool:
        """PyTorch's `suggest_memory_format`: slices count, and ambiguous strides do not."""
        shape, strides = self.shape, self.strides
        if strides[1] == 0:
            return False
        minimum = strides[1]
        for axis in (1, *range(len(shape) - 1, 1, -1), 0):
            if shape[axis] == 0 or strides[axis] < minimum or (axis == 0 and minimum == strides[1]):
                return False
            minimum = strides[axis] * shape[axis]
        return True

    def inner_first(self) -> tuple[int, ...]:
        """The order of its axes in memory. Unit axes go where PyTorch's formats have them."""
        axes = range(len(self.shape))
        usual = self.dense(self.shape, self.dtype, channels_last=False).strides
        if self.strides == usual or 0 in self.strides:
            return tuple(reversed(axes))
        if len(axes) in (4, 5) and self.looks_channels_last():
            return (1, *reversed(axes[2:]), 0)
        return tuple(sorted(axes, key=lambda axis: (self.strides[axis], self.shape[axis], -axis)))

    def has_channel_vectors(self) -> bool:
        """Whether each pixel's channels are whole, aligned vectors. Gaps between are fine."""
        axes = list(zip(self.shape, self.strides, strict=True))
        channels, channel_stride = axes.pop(1)
        return (
            self.aligned
            and channel_stride == 1
            and channels % self.vector == 0
            and all(n == 1 or (step > 0 and step % self.vector == 0) for n, step in axes)
        )

    @classmethod
    def flat(cls, count: int, dtype: torch.dtype) -> Self:
        return cls((count,), (1,), dtype)

    def as_volume(self) -> Self:
        """The same memory as (batch, channels, depth, height, width). Unit axes get stride 0."""
        shape, strides = list(self.shape), list(self.strides)
        if len(shape) == 4:
            shape.insert(2, 1)
            strides.insert(2, 0)
        strides = [0 if n == 1 else step for n, step in zip(shape, strides, strict=True)]
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def holding(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor if it has these strides and this type, or else a copy that has."""
        if (tensor.stride(), tensor.dtype) == (self.strides, self.dtype):
            return tensor
        return self.empty(tensor.device).copy_(tensor)


def cache_key(tensor: torch.Tensor) -> CacheKey:
    """The fields of `TensorMeta` as a plain tuple, which is quicker to make."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES == 0


def cache_keys(tensors: Iterable[torch.Tensor | None]) -> tuple[CacheKey | None, ...]:
    return tuple([None if tensor is None else cache_key(tensor) for tensor in tensors])


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
