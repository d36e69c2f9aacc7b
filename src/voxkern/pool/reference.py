"""Max pooling from PyTorch's own ops, with taps as our kernels define them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.pool.problem import Window


def max_pool(input: Tensor, window: Window, indices: bool) -> tuple[Tensor, ...]:
    """The maxima, then their indices if asked for. Quantised tensors have none to give."""
    if indices:
        return F.max_pool3d_with_indices(input, *window)
    return (torch.max_pool3d(input, *window),)


def taps_of(indices: Tensor, size: tuple[int, ...], window: Window) -> Tensor:
    """Convert PyTorch's indices to taps. In a window of only padding, no tap gets a gradient."""
    positions = indices // (size[1] * size[2]), indices // size[2] % size[1], indices % size[2]
    taps = torch.zeros_like(indices)
    for axis, position in enumerate(positions):
        tap = (position - _starts(indices, axis, window)) // window.dilation[axis]
        taps = taps * window.size[axis] + tap.clamp(0, window.size[axis] - 1)
    return taps.to(window.tap_dtype)


def gradient(of_output: Tensor, taps: Tensor, size: tuple[int, ...], window: Window) -> Tensor:
    """The input's gradient, in ops that can be differentiated again."""
    taps, (_, rows, columns) = taps.long(), window.size
    indices, inside = torch.zeros_like(taps), torch.ones_like(taps, dtype=torch.bool)
    for axis, tap in enumerate((taps // (rows * columns), taps // columns % rows, taps % columns)):
        position = _starts(taps, axis, window) + tap * window.dilation[axis]
        indices = indices * size[axis] + position
        inside &= (position >= 0) & (position < size[axis])
    flat = *taps.shape[:2], -1
    values = torch.where(inside, of_output.float(), 0).reshape(flat)
    total = values.new_zeros(*flat[:2], size[0] * size[1] * size[2])
    total = total.scatter_add(2, (indices * inside).reshape(flat), values)
    return total.reshape(*flat[:2], *size).to(of_output.dtype)


def _starts(output: Tensor, axis: int, window: Window) -> Tensor:
    positions = torch.arange(output.shape[2 + axis], device=output.device)
    return (positions * window.stride[axis] - window.padding[axis]).view(-1, *[1] * (2 - axis))
