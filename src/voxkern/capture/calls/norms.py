"""Translations of norms, as statistics and pointwise ops that can share a neighbour's kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxkern.capture.calls.translation import (
    Computed,
    OpCall,
    TensorArg,
    Unknown,
    axis_of,
    like_sample,
    require,
    translates,
)
from voxkern.conv.problem import RmsNorm
from voxkern.fusion.graph import AxisNorm, Node, NormSettings, pointwise, reshaped, summed
from voxkern.norm.problem import Norm
from voxkern.pointwise.problem import MAX_SUMMED


@translates("group_norm", F, starts=True)
def _group_norm(
    call: OpCall,
    input: TensorArg,
    num_groups: int,
    weight: TensorArg | None = None,
    bias: TensorArg | None = None,
    eps: float = 1e-5,
) -> Computed:
    norm = Norm("group_norm", float(eps), groups=num_groups)
    if call.differentiable:
        return _one_node(call, norm, (input, weight, bias, None, None), True, 0.0)
    return _from_statistics(call, input, norm, weight, bias)


@translates("instance_norm", F, starts=True)
def _instance_norm(
    call: OpCall,
    input: TensorArg,
    running_mean: TensorArg | None = None,
    running_var: TensorArg | None = None,
    weight: TensorArg | None = None,
    bias: TensorArg | None = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Computed:
    norm = Norm("instance_norm", float(eps))
    if call.differentiable:
        operands = input, weight, bias, running_mean, running_var
        return _one_node(call, norm, operands, use_input_stats, momentum)
    if not use_input_stats:
        return _batch_norm(call, input, running_mean, running_var, weight, bias, eps=eps)
    require(running_mean is None and running_var is None, "it updates running statistics")
    return _from_statistics(call, input, norm, weight, bias)


@translates("batch_norm", F, starts=True)
def _batch_norm(
    call: OpCall,
    input: TensorArg,
    running_mean: TensorArg | None,
    running_var: TensorArg | None,
    weight: TensorArg | None = None,
    bias: TensorArg | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Computed:
    if call.differentiable:
        operands = input, weight, bias, running_mean, running_var
        return _one_node(call, Norm("batch_norm", float(eps)), operands, training, momentum)
    require(not training, "it is in training mode")
    sample, rank = _sample(call, input), len(input.shape)
    if running_mean is None or running_var is None:
        raise Unknown("it has no statistics")
    scale = pointwise("rsqrt", pointwise("add", _per_channel(running_var, rank), eps))
    if weight:
        scale = pointwise("mul", scale, _per_channel(weight, rank))
    node = pointwise("sub", input.node, _per_channel(running_mean, rank), dtype=sample.dtype)
    node = pointwise("mul", node, scale, dtype=sample.dtype)
    return like_sample(_affine(node, None, bias, rank - 2), sample)


def _from_statistics(
    call: OpCall, input: TensorArg, norm: Norm, weight: TensorArg | None, bias: TensorArg | None
) -> Computed:
    sample, rank = _sample(call, input), len(input.shape)
    node = Node("normalize", (input.node,), input.shape, sample.dtype, norm)
    return like_sample(_affine(node, weight, bias, rank - 2), sample)


def _one_node(
    call: OpCall, norm: Norm, operands: Sequence[Any], input_stats: bool, momentum: Any
) -> Computed:
    """A norm for training. `operands` are the input, weight, bias, running mean and variance."""
    input, sample = operands[0], _sample(call, operands[0])
    require(all(len(each.shape) == 1 for each in operands[1:] if each), "its operands are unusual")
    inputs = [*(each and each.node for each in operands), None, None]
    settings = NormSettings(norm, float(momentum or 0) if input_stats else None)
    return like_sample(Node("norm", inputs, input.shape, sample.dtype, settings), sample)


def _sample(call: OpCall, input: TensorArg) -> torch.Tensor:
    require(len(input.shape) > 2, "its input has no spatial axes")
    return call.sample(input, [2, None, *[2] * (len(input.shape) - 2)])


def _per_channel(operand: TensorArg, rank: int) -> Node:
    return reshaped(operand.node, (1, operand.meta.numel, *[1] * (rank - 2)))


def _affine(node: Node, weight: TensorArg | None, bias: TensorArg | None, later_axes: int) -> Node:
    for op, operand in (("mul", weight), ("add", bias)):
        if operand:
            values = reshaped(operand.node, (operand.meta.numel, *[1] * later_axes))
            node = pointwise(op, node, values, dtype=node.dtype)
    return node


@translates("normalize", F, starts=True)
def _normalize(
    call: OpCall,
    input: TensorArg,
    p: float = 2.0,
    dim: Any = 1,
    eps: float = 1e-12,
    out: None = None,
) -> Computed:
    axis = axis_of(dim, len(input.shape))
    size = input.shape[axis]
    # The kernels compare squares, which must be normal numbers.
    usual = p == 2 and out is None and (eps == 0 or 1e-16 < eps < 1e16)
    require(usual and size <= MAX_SUMMED, "it is no 2-norm over one short axis")
    node = _rms_norm_node(input.node, axis, RmsNorm(0.0, floor=eps**2 / size))
    sample = call.sample(input, [2] * len(input.shape))
    return like_sample(pointwise("mul", node, size**-0.5), sample)


@translates("rms_norm", F)
def _rms_norm(
    call: OpCall,
    input: TensorArg,
    normalized_shape: Any,
    weight: TensorArg | None = None,
    eps: Any = None,
) -> Computed:
    require(eps is not None, "its default eps differs between PyTorch's versions")
    sample = _sample_for_last_axis(call, input, normalized_shape)
    node = _rms_norm_node(input.node, len(input.shape) - 1, RmsNorm(float(eps)))
    return like_sample(_affine(node, weight, None, 0), sample)


@translates("layer_norm", F)
def _layer_norm(
    call: OpCall,
    input: TensorArg,
    normalized_shape: Any,
    weight: TensorArg | None = None,
    bias: TensorArg | None = None,
    eps: float = 1e-5,
) -> Computed:
    sample, axis = _sample_for_last_axis(call, input, normalized_shape), len(input.shape) - 1
    mean = pointwise("div", summed(input.node, axis), input.shape[axis])
    node = _rms_norm_node(pointwise("sub", input.node, mean), axis, RmsNorm(float(eps)))
    return like_sample(_affine(node, weight, bias, 0), sample)


def _sample_for_last_axis(call: OpCall, input: TensorArg, normalized_shape: Any) -> torch.Tensor:
    one_axis = isinstance(normalized_shape, (list, tuple)) and len(normalized_shape) == 1
    require(one_axis and math.prod(normalized_shape) <= MAX_SUMMED, "it is not over one short axis")
    return call.sample(input, [*[2] * (len(input.shape) - 1), None])


def _rms_norm_node(node: Node, axis: int, norm: RmsNorm) -> Node:
    return Node("rms_norm", (node,), node.shape, torch.float32, AxisNorm(axis, norm))
