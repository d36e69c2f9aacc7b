"""A reduction without its data."""

import math
from typing import NamedTuple

import torch

from voxkern.runtime.tensor_meta import TensorMeta


class Problem(NamedTuple):
    op: str  # a public op's name, or "ties", which counts the elements equal to an amax or amin
    input: TensorMeta
    dims: tuple[int, ...]  # ascending
    keepdim: bool
    dtype: torch.dtype  # of the results
    correction: float = 0

    @property
    def kept_dims(self) -> list[int]:
        return [dim for dim in range(len(self.input.shape)) if dim not in self.dims]

    @property
    def elements(self) -> int:
        """How many input elements each result reduces."""
        return math.prod(self.input.shape[dim] for dim in self.dims)

    @property
    def freedom(self) -> float:
        """The variance's divisor."""
        return float(max(self.elements - self.correction, 0))

    def output(self) -> TensorMeta:
        """As in PyTorch, results are contiguous whatever the input is."""
        sizes, dims = enumerate(self.input.shape), self.dims
        shape = [1 if dim in dims else n for dim, n in sizes if self.keepdim or dim not in dims]
        return TensorMeta.dense(shape, self.dtype, channels_last=False)

    def gradient(self) -> TensorMeta:
        """The input's gradient: dense, in the input's memory order, so that one tile suits both."""
        shape, strides = self.input.shape, self.input.strides
        order = sorted(range(len(shape)), key=lambda dim: (strides[dim] == 0, strides[dim], -dim))
        return TensorMeta.ordered(shape, self.input.dtype, order)
