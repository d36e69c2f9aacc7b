"""Groups of axes that a kernel walks with one flat index. The device's side is in indexing.py."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton.language as tl

from voxkern.runtime.divisor import Divisor
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div, next_power_of_two


class Axis(NamedTuple):
    size: int
    stride: int
    border: tuple[int, int] = (0, 0)  # the positions at each end of `size` that repeat the edge
    flipped: bool = False  # walked from its end. A flipped axis has no border.


def axes_of(layout: TensorMeta, dims: Iterable[int]) -> list[Axis]:
    return [Axis(layout.shape[dim], layout.strides[dim]) for dim in dims]


def memory_order(layout: TensorMeta, dims: Iterable[int]) -> list[int]:
    """Sort `dims` innermost first, and drop unit axes. Expanded axes come last."""
    longer = [dim for dim in dims if layout.shape[dim] > 1]
    return sorted(longer, key=lambda dim: (layout.strides[dim] or math.inf, -dim))


def extent(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes, but at least one, that visit the same offsets. All go innermost first."""
    result: list[Axis] = []
    for axis in axes:
        last = result[-1] if result else None
        if axis.size == 1:
            continue
        continues = last and (last.size * last.stride, last.flipped) == (axis.stride, axis.flipped)
        if last and continues and not any(last.border + axis.border):
            result[-1] = last._replace(size=last.size * axis.size)
        else:
            result.append(axis)
    return result or [Axis(1, 0)]


def vector_width(layout: TensorMeta, along: Iterable[Axis], *others: Iterable[Axis]) -> int:
    """How many elements one aligned access can move, along the first group of axes."""
    inner, *outer = merged(along)
    if not layout.aligned or inner.stride != 1 or any(inner.border) or inner.flipped:
        return 1
    strides = [axis.stride for group in (outer, *map(merged, others)) for axis in group]
    return math.gcd(layout.vector, inner.size, *strides)


def divisor(value: int) -> tuple[int, int, int]:
    """The kernel argument for `indexing.split`."""
    if value >= 2**31:  # then the index is 64-bit, and is really divided
        return value, 0, 0
    magic = Divisor.of(value)
    return value, ctypes.c_int32(magic.multiplier).value, magic.shift


def walk(axes: Sequence[Axis]) -> tuple[tuple[Any, ...], ...]:
    """The kernel argument for `indexing.offsets`.

    Every axis must hold a constant. Triton 3.6 tells a helper's variants apart by its flattened
    arguments and by where their constants lie, so it would confuse two nestings of plain integers.
    """

    def argument(axis: Axis) -> tuple[Any, ...]:
        last = axis.size - sum(axis.border) - 1
        more = (axis.border[0], last) if any(axis.border) else (last,) * axis.flipped
        return *divisor(axis.size), axis.stride, tl.constexpr(len(more)), *more

    return tuple(map(argument, merged(axes)))


def tile_side(size: int, most: int, minimum: int = 16) -> int:
    """The largest power of two, up to `most`, whose tiles cover `size` with little left over."""
    side = min(next_power_of_two(size), most)
    while side > minimum and ceil_div(size, side) * side > 1.25 * size:
        side //= 2
    return side
