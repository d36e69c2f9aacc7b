"""F(4, 3) along one axis, on tuples of tensors. Applied along two, it is F(4x4, 3x3).

The points are 0, +-2/3, +-3/2 and infinity, which lose less than the textbook's.
"""

import triton
import triton.language as tl

POINTS = 36  # on both axes
_A, _B = tl.constexpr(2 / 3), tl.constexpr(3 / 2)


@triton.jit
def input_points(d):
    """From six pixels."""
    even_a, odd_a = d[4] - d[2] * (_B * _B), d[3] * _A - d[1] * _B
    even_b, odd_b = d[4] - d[2] * (_A * _A), d[3] * _B - d[1] * _A
    SUM: tl.constexpr = _A * _A + _B * _B
    zero, infinity = d[0] - d[2] * SUM + d[4], d[1] - d[3] * SUM + d[5]
    return zero, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, infinity


@triton.jit
def weight_points(g):
    """From three taps."""
    OF_A: tl.constexpr = 1 / (2 * _A * _A * (_A * _A - _B * _B))
    OF_B: tl.constexpr = 1 / (2 * _B * _B * (_B * _B - _A * _A))
    even_a, odd_a = (g[0] + g[2] * (_A * _A)) * OF_A, g[1] * (_A * OF_A)
    even_b, odd_b = (g[0] + g[2] * (_B * _B)) * OF_B, g[1] * (_B * OF_B)
    return g[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g[2]


@triton.jit
def output_pixels(m):
    """Four, from six products."""
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_a + even_b,
        odd_a * _A + odd_b * _B,
        even_a * (_A * _A) + even_b * (_B * _B),
        odd_a * (_A * _A * _A) + odd_b * (_B * _B * _B) + m[5],
    )


@triton.jit
def column_of(lines, J: tl.constexpr):
    return lines[0][J], lines[1][J], lines[2][J], lines[3][J], lines[4][J], lines[5][J]
