"""The reference that results are checked against: a float64 convolution, one GEMM per tap.

PyTorch's own would unfold the input. Tensors here are (group, image, space..., channel).
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.conv.params import ConvParams, output_shape
from voxkern.conv.reference import pad, upsampled


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, params: ConvParams) -> Tensor:
    shape = output_shape(input.shape, weight.shape, None, params)
    if params.transposed:
        dgrad = params.for_dgrad(weight.shape[2:], input.shape[2:], shape[2:])
        result = _input_gradient(input, weight, shape, dgrad)
    else:
        padded = _grouped(pad(upsampled(input, params), params), params)
        filters = weight.double().unflatten(0, (params.groups, -1))
        sums = filters.new_zeros(params.groups, shape[0], *shape[2:], filters.shape[1])
        for tap, reached in _taps(weight, shape, params):
            _rows(sums).add_(_matmul(_rows(padded[reached]), filters[tap].mT))
        result = _ungrouped(sums)
    return result if bias is None else result.movedim(1, -1).add_(bias).movedim(-1, 1)


def gradients(gradient: Tensor, input: Tensor, weight: Tensor, params: ConvParams) -> list[Tensor]:
    """The input gradient and the weight gradient, for padding with zeros."""
    if params.transposed:
        params = params.for_dgrad(weight.shape[2:], input.shape[2:], gradient.shape[2:])
        of_input, (gradient, input) = convolve(gradient, weight, None, params), (input, gradient)
    else:
        of_input = _input_gradient(gradient, weight, input.shape, params)
    return [of_input, weight_gradient(gradient, input, weight, params)]


def weight_gradient(gradient: Tensor, input: Tensor, weight: Tensor, params: ConvParams) -> Tensor:
    """Of a layer that is not transposed."""
    padded, grad_rows = _grouped(pad(input, params), params), _rows(_grouped(gradient, params))
    of_weight: Tensor = grad_rows.new_empty(weight.shape).unflatten(0, (params.groups, -1))
    for tap, reached in _taps(weight, gradient.shape, params):
        of_weight[tap] = _matmul(grad_rows.mT, _rows(padded[reached]))
    return of_weight.flatten(0, 1)


def _input_gradient(
    gradient: Tensor, weight: Tensor, shape: Sequence[int], params: ConvParams
) -> Tensor:
    grad_rows = _rows(_grouped(gradient, params))
    filters = weight.double().unflatten(0, (params.groups, -1))
    size = [n + sum(sides) for n, sides in zip(shape[2:], params.padding, strict=True)]
    sums = grad_rows.new_zeros(params.groups, shape[0], *size, weight.shape[1])
    for tap, reached in _taps(weight, gradient.shape, params):
        sums[reached] += _matmul(grad_rows, filters[tap]).view_as(sums[reached])
    cropped = [-side for sides in params.padding[::-1] for side in sides]
    return F.pad(_ungrouped(sums), cropped)


def _taps(
    weight: Tensor, out_shape: Sequence[int], params: ConvParams
) -> Iterator[tuple[Any, Any]]:
    """Each tap's index in the weight, and the index of the padded input pixels that it reads."""
    for tap in itertools.product(*map(range, weight.shape[2:])):
        axes = zip(tap, params.dilation, out_shape[2:], params.stride, strict=True)
        pixels = [slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, gap, n, step in axes]
        yield (..., *tap), (..., *pixels, slice(None))


def _grouped(tensor: Tensor, params: ConvParams) -> Tensor:
    return torch.unflatten(tensor, 1, (params.groups, -1)).movedim((1, 2), (0, -1)).contiguous()


def _ungrouped(tensor: Tensor) -> Tensor:
    return tensor.movedim(0, -2).flatten(-2).movedim(-1, 1)


def _rows(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float64, memory_format=torch.contiguous_format).flatten(1, -2)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """cuBLAS is slow on a single column, which is what each group of a depthwise layer has."""
    if right.shape[-1] == 1 == min(left.shape[1:]):
        return torch.sum(left * right.mT, -1, keepdim=True)
    return left @ right
