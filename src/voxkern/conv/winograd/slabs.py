"""Cutting a layer into slabs of windows and of filters, so that its points fit in memory."""

from typing import NamedTuple, Self

from voxkern.conv.problem import Problem
from voxkern.conv.winograd.points import POINTS
from voxkern.runtime.tensor_meta import ceil_div

_VECTOR = 8  # fp16 values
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


def largest_slab(whole: Products, budget: int) -> Products | None:
    """Of the slabs whose points fit in `budget` bytes, the one that repeats the least traffic."""
    options = []
    steps = ceil_div(whole.filters, _FILTER_STEP)
    for even_share in sorted({ceil_div(steps, parts) for parts in range(1, steps + 1)}):
        filters = min(even_share * _FILTER_STEP, whole.filters)
        input, weight, products = whole._replace(windows=1, filters=filters).sizes
        if (most := (budget // 2 - weight) // (input + products)) > 0:
            count = ceil_div(whole.windows, most)
            options.append(whole._replace(windows=ceil_div(whole.windows, count), filters=filters))
    return min(options, key=lambda slab: _repeated(whole, slab), default=None)


def _repeated(whole: Products, slab: Products) -> int:
    """Each slab of filters reads the input's points, and each slab of windows the weight's.

    Where the filters are cut too, each slab of windows must also write the weight's points anew.
    """
    (of_windows, of_filters), (input, weight, _) = whole.slab_counts(slab), whole.sizes
    return input * of_filters + weight * of_windows * (2 if of_filters > 1 else 1)
