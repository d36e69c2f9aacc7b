"""Translations of pointwise ops, activations, sums and means."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.capture.calls.translation import (
    Computed,
    OpCall,
    TensorArg,
    Unchanged,
    Unknown,
    axis_of,
    require,
    translates,
    value_of,
)
from voxkern.capture.meta import dense_strides, pointwise_strides
from voxkern.fusion.graph import Node, cast, pointwise, reshaped, summed
from voxkern.fusion.passes import statistics_of
from voxkern.norm.problem import Norm
from voxkern.pointwise.problem import MAX_SUMMED


def _scaled(value: Any, alpha: float) -> Any:
    if isinstance(value, float) or alpha == 1:
        return value if alpha == 1 else value * alpha
    return pointwise("mul", value, alpha)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    low = input if min is None else pointwise("maximum", input, min)
    return low if max is None else pointwise("minimum", low, max)


def _power(input: Any, exponent: Any) -> Node:
    square = pointwise("mul", input, input)
    powers = {
        2: square,
        3: pointwise("mul", square, input),
        0.5: pointwise("sqrt", input),
        -0.5: pointwise("rsqrt", input),
        -1: pointwise("div", 1, input),
    }
    require(exponent in powers, "its exponent is not 2, 3, -1 or a square root")
    return powers[exponent]


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    require(rounding_mode is None, "it rounds")
    return pointwise("div", input, other)


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return pointwise("gelu", input)
    cubic = pointwise("add", input, pointwise("mul", _power(input, 3), 0.044715))
    gate = pointwise("sigmoid", pointwise("mul", cubic, 2 * math.sqrt(2 / math.pi)))
    return pointwise("mul", input, gate)


def _hard_sigmoid(input: Node) -> Node:
    return pointwise("div", _clamp(pointwise("add", input, 3), 0, 6), 6)


def _unary(op: str) -> Callable[..., Node]:
    return lambda input: pointwise(op, input)


_UNARY = "abs", "exp", "sqrt", "rsqrt", "sigmoid", "tanh", "relu", "silu", "mish"
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda input, other, *, alpha=1: pointwise("add", input, _scaled(other, alpha)),
    "sub": lambda input, other, *, alpha=1: pointwise("sub", input, _scaled(other, alpha)),
    "__rsub__": lambda input, other: pointwise("sub", other, input),
    "mul": lambda input, other: pointwise("mul", input, other),
    "div": _divide,
    "__rtruediv__": lambda input, other: pointwise("div", other, input),
    "neg": lambda input: pointwise("mul", input, -1),
    "reciprocal": lambda input: _power(input, -1),
    "square": lambda input: _power(input, 2),
    "pow": _power,
    "__pow__": _power,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: pointwise(
        "add", input, _scaled(pointwise("mul", tensor1, tensor2), value)
    ),
    "maximum": lambda input, other: pointwise("maximum", input, other),
    "minimum": lambda input, other: pointwise("minimum", input, other),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: _clamp(input, min_val, max_val),
    "relu6": lambda input: _clamp(input, 0, 6),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda input: pointwise("mul", input, _hard_sigmoid(input)),
    "leaky_relu": lambda input, negative_slope=0.01: pointwise("leaky_relu", input, negative_slope),
    "elu": lambda input, alpha=1.0: pointwise("elu", input, alpha),
    "gelu": _gelu,
    **{op: _unary(op) for op in _UNARY},
}
# For these ops PyTorch wraps Python numbers as tensors, which then affect the result's strides.
_WRAP_SCALARS = {"add", "sub", "mul", "div", "__rsub__", "__rtruediv__"}


@translates(" ".join(f"{name} {name}_" for name in _FORMULAS), torch, Tensor, F)
def _pointwise(call: OpCall, *args: Any, inplace: bool = False, **kwargs: Any) -> Computed:
    name = call.name if call.name in _FORMULAS else call.name.removesuffix("_")
    given = [*args, *kwargs.values()]
    operands = [value for value in given if isinstance(value, TensorArg)]
    require(args and args[0] is operands[0], "its first operand is no tensor")

    def converted(value: Any) -> Any:
        return value if value is None or isinstance(value, str) else value_of(value)

    dtype, shape = call.result_type(), _broadcast(operands)
    try:
        keywords = {key: converted(value) for key, value in kwargs.items()}
        node = _FORMULAS[name](*map(converted, args), **keywords)
    except TypeError as error:
        raise Unknown("it has arguments that voxkern does not know") from error
    node = Node(node.op, node.inputs, shape, dtype)
    if inplace or name != call.name:
        require(shape == operands[0].shape, "its result would not fit its input")
        return Computed(node, operands[0].meta.strides, in_place=True)
    metas = [operand.meta for operand in operands][:: -1 if name == "__rsub__" else 1]
    scalars = name in _WRAP_SCALARS and len(operands) == 1
    return Computed(node, pointwise_strides(shape, metas, scalars))


def _broadcast(operands: list[TensorArg]) -> tuple[int, ...]:
    rank = max(len(operand.shape) for operand in operands)
    shapes = [(1,) * (rank - len(operand.shape)) + operand.shape for operand in operands]
    require(all(len({1, *sizes}) <= 2 for sizes in zip(*shapes, strict=True)), "its shapes differ")
    return tuple(map(max, zip(*shapes, strict=True)))


@translates("prelu", torch, Tensor)
def _prelu(call: OpCall, input: TensorArg, weight: TensorArg) -> Computed:
    rank = len(input.shape)
    require(rank > 1, "its input has no channels")
    dtype = call.sample(input, [2, None, *[2] * (rank - 2)]).dtype
    slopes = reshaped(weight.node, (1, weight.meta.numel, *[1] * (rank - 2)))
    node = pointwise("leaky_relu", input.node, slopes, dtype=dtype)
    return Computed(node, pointwise_strides(input.shape, [input.meta], scalars=True))


@translates("dropout dropout1d dropout2d dropout3d", F)
def _dropout(
    call: OpCall, input: TensorArg, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Unchanged:
    require(p == 0 or (not training and 0 <= p <= 1), "it is random")
    batched = call.name == "dropout" or len(input.shape) == 2 + int(call.name[-2])
    require(batched, "its input is not a batch")
    return Unchanged()


def _axes_of(dim: Any, rank: int) -> list[int]:
    return sorted(axis_of(each, rank) for each in (dim if type(dim) in (list, tuple) else [dim]))


@translates("mean sum", torch, Tensor)
def _sum(call: OpCall, input: TensorArg, dim: Any, keepdim: bool = False) -> Computed:
    rank = len(input.shape)
    axes = _axes_of(dim, rank)
    dtype = call.sample(input, [2] * rank).dtype
    count = math.prod(input.shape[axis] for axis in axes)
    kept = tuple([1 if axis in axes else size for axis, size in enumerate(input.shape)])
    if len(axes) == 1 and count <= MAX_SUMMED:
        share = 1 / count if call.name == "mean" else 1
        node = pointwise("mul", summed(input.node, axes[0]), share, dtype=dtype)
    else:
        require(axes and call.name == "mean", "it is no mean, and no sum over one short axis")
        node = cast(Node("mean", (input.node,), kept, input.meta.dtype, tuple(axes)), dtype)
    shape = kept if keepdim else tuple([n for axis, n in enumerate(kept) if axis not in axes])
    return Computed(reshaped(node, shape), dense_strides(shape))


@translates("norm", torch, Tensor)
def _length(
    call: OpCall,
    input: TensorArg,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: None = None,
) -> Computed:
    rank = len(input.shape)
    axes = _axes_of(dim, rank)
    require(p in (2, "fro") and keepdim and out is dtype is None, "it is no plain 2-norm")
    count = math.prod(input.shape[axis] for axis in axes)
    if len(axes) == 1 and count <= MAX_SUMMED:
        squares = summed(pointwise("mul", input.node, input.node), axes[0])
    else:
        require(axes == list(range(2, rank)), "it is not over one short axis, or over space")
        mean, variance, _ = statistics_of(input.node, Norm("instance_norm", 0.0))
        squares = pointwise("mul", pointwise("add", variance, _power(mean, 2)), count)
    node = pointwise("sqrt", squares, dtype=call.sample(input, [2] * rank).dtype)
    return Computed(node, dense_strides(node.shape))
