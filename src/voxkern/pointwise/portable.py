"""Helpers for the generated kernels. Their tiles and arguments are those of the norms."""

import triton
import triton.language as tl

from voxkern.runtime.indexing import offsets


@triton.jit
def load_channels(tensor, at, space, axes, WHICH: tl.constexpr, TILE: tl.constexpr):
    """Load an operand that is the same for all of a tile's pixels."""
    VECTOR: tl.constexpr = TILE.vectors[WHICH]
    tensor += offsets(at[2], axes[WHICH][2], TILE.offset, VECTOR)
    tensor += offsets(at[1], axes[WHICH][1], TILE.offset, VECTOR, INNER=VECTOR > 1)
    return tl.load(tensor, at[1] < space[1], 0.0).to(tl.float32)[None, :]


@triton.jit
def load_pixels(tensor, at, space, axes, WHICH: tl.constexpr, TILE: tl.constexpr):
    """Load an operand that is the same for all of a tile's channels."""
    tensor += _pixel_offsets(at, axes, WHICH, TILE)
    return tl.load(tensor, at[0] < space[0], 0.0).to(tl.float32)[:, None]


@triton.jit
def load_at(tensor, strides, at, has_channel):
    """Load a prologue's operand at an image, channel, plane, row and column, which broadcast.

    A stride is None on a unit axis. Only the channel may lie outside.
    """
    for axis in tl.static_range(5):
        if strides[axis] is not None:
            tensor += at[axis] * strides[axis]
    values = tl.load(tensor) if strides[1] is None else tl.load(tensor, has_channel, 0.0)
    return values.to(tl.float32)


@triton.jit
def store_pixels(tensor, values, at, space, axes, WHICH: tl.constexpr, TILE: tl.constexpr):
    tensor += _pixel_offsets(at, axes, WHICH, TILE)[:, None]
    tl.store(tensor, values, (at[0] < space[0])[:, None])


@triton.jit
def _pixel_offsets(at, axes, WHICH: tl.constexpr, TILE: tl.constexpr):
    return offsets(at[2], axes[WHICH][2], TILE.offset) + offsets(at[0], axes[WHICH][0], TILE.offset)


@triton.jit
def sum_channels(values, at, space):
    return tl.sum(tl.where((at[1] < space[1])[None, :], values, 0.0), 1)[:, None]


@triton.jit
def tanh(x):
    """Near zero the closed form cancels, so there it is a series."""
    s = x * x
    series = x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    return tl.where(s < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def quick_silu(x):
    """Half the instructions of a division and `exp`, for a few more units of fp32's last place."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return x * root * root


@triton.jit
def elu(x, alpha):
    half = tanh(0.5 * x)  # exp(x) - 1 would cancel
    return tl.where(x > 0, x, alpha * 2 * half / (1 - half))


@triton.jit
def mish(x):
    power = tl.exp(x)
    grown = power * (power + 2)
    return tl.where(x > 20, x, x * grown / (grown + 2))
