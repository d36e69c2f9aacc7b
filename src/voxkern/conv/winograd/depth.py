"""F(m, 3) along depth, for the halo kernel: its matrices.

A window is the m + 2 input planes under m output planes. It has m inner points, which read only its
m inner planes, and two edge points, zero and infinity, which add only to its first and last output.
With m = 1 nothing is transformed: each depth tap is an edge point, narrowed to fp16.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

# Points that add up to zero give an edge point one plane fewer to read.
_INNER_POINTS = {2: "1 -1", 3: "1/2 4/3 -11/6", 4: "3/2 -3/2 2/3 -2/3"}


class Matrices(NamedTuple):
    mix: tuple[float, ...]  # inner products to outputs, as L and U without their unit diagonals
    inner: tuple[float, ...]  # for each inner point, the factors of planes 1 to m
    edge: tuple[float, ...]  # the factors of planes 0 to m for zero, and of 1 to m + 1 for infinity
    weight: tuple[float, ...]  # for each point, inner ones first, the factors of the three taps


@functools.cache
def matrices(planes: int) -> Matrices:
    """Toom-Cook's, for this many output planes. The weight takes the pivots of the outputs' one."""
    points = [Fraction(each) for each in _INNER_POINTS[planes].split()]
    mix = [[point**power for point in points] for power in range(planes)]
    for pivot, row in itertools.combinations(range(planes), 2):
        mix[row][pivot] /= mix[pivot][pivot]
        for column in range(pivot + 1, planes):
            mix[row][column] -= mix[row][pivot] * mix[pivot][column]

    inner, edge, weight = [], _polynomial(points), []
    for column, point in enumerate(points):
        others, diagonal = [other for other in points if other != point], mix[column][column]
        inner += _polynomial(others)
        divisor = point * math.prod((point - other for other in others), start=Fraction(1))
        weight += [point**tap * diagonal / divisor for tap in range(3)]
        for row in range(column):
            mix[row][column] /= diagonal
    weight += [1 / edge[0], *map(Fraction, (0, 0, 0, 0, 1))]
    flat = itertools.chain(*mix), inner, edge, weight
    return Matrices(*(tuple(map(float, each)) for each in flat))


def _polynomial(roots: Sequence[Fraction]) -> list[Fraction]:
    """The coefficients of the product of (x - root), lowest first."""
    found = [Fraction(1)]
    for root in roots:
        pairs = itertools.pairwise([Fraction(0), *found, Fraction(0)])
        found = [low - root * high for low, high in pairs]
    return found
