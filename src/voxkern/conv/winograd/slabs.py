"""Cutting a layer into slabs of windows and of filters, so that its points fit in memory."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch

from voxkern.conv.problem import Problem
from voxkern.conv.winograd.points import POINTS
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div

_VECTOR = 8  # fp16 values
WINDOW_STEP = 4  # a slab of windows is whole tiles of the output transform, where that many fit
_FILTER_STEP = 128  # a slab of filters is whole tiles of a GEMM


class Products(NamedTuple):
    """One slab's GEMMs, one for each point. A row is one window of one plane.

    products[point, row] = sum over taps of input[point, row + (tap - before) * windows]
                                            x weight[point, tap]
    Rows outside the input count as zeros, which is the zero padding of depth.
    """

    windows: int
    in_planes: int
    out_planes: int
    depth: int  # of the filter
    before: int
    in_channels: int  # in whole vectors
    filters: int

    @property
    def in_rows(self) -> int:
        return self.in_planes * self.windows

    @property
    def out_rows(self) -> int:
        return self.out_planes * self.windows

    @property
    def columns(self) -> int:
        """The filters, in whole vectors."""
        return ceil_div(self.filters, _VECTOR) * _VECTOR

    @property
    def taps(self) -> range:
        """The depth taps that meet the input anywhere."""
        first = max(self.before - (self.out_planes - 1), 0)
        return range(first, min(self.before + self.in_planes, self.depth))

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The elements of the input's points, the weight's points and the products."""
        return (
            POINTS * self.in_rows * self.in_channels,
            POINTS * self.depth * self.filters * self.in_channels,
            POINTS * self.out_rows * self.columns,
        )

    @property
    def layouts(self) -> list[TensorMeta]:
        return [TensorMeta.flat(size, torch.float16) for size in self.sizes]

    def slab_counts(self, slab: Self) -> tuple[int, int]:
        """How many such slabs cover the windows, and how many the filters."""
        return ceil_div(self.windows, slab.windows), ceil_div(self.filters, slab.filters)

    @classmethod
    def of(cls, volume: Problem) -> Self:
        """The whole layer as one slab. Padding that repeats planes is written out as points."""
        (images, filters, out_planes, *size), depth = volume.output().shape, volume.weight.shape[2]
        windows = images * ceil_div(size[0], 4) * ceil_div(size[1], 4)
        in_planes, before = volume.joined_shape[2], volume.params.before[0]
        if volume.params.replicate[0]:
            in_planes, before = out_planes + depth - 1, 0
        in_channels = ceil_div(volume.weight.shape[1], _VECTOR) * _VECTOR
        return cls(windows, in_planes, out_planes, depth, before, in_channels, filters)


def fitting_slabs(whole: Products, budget: int) -> Iterator[Products]:
    """For each even cut of the filters, the largest slab whose points fit in `budget` bytes."""
    steps = ceil_div(whole.filters, _FILTER_STEP)
    for even_share in sorted({ceil_div(steps, parts) for parts in range(1, steps + 1)}):
        filters = min(even_share * _FILTER_STEP, whole.filters)
        input, weight, products = whole._replace(windows=1, filters=filters).sizes
        most = (budget // 2 - weight) // (input + products)
        if most >= whole.windows:
            yield whole._replace(filters=filters)
        elif most > 0:
            step = WINDOW_STEP if most >= WINDOW_STEP else 1
            count = ceil_div(whole.windows, most // step * step)
            windows = ceil_div(whole.windows, count * step) * step
            yield whole._replace(windows=windows, filters=filters)
