"""What a node of Dynamo's graph calls, and what we know of that call."""

import functools
import inspect
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from voxkern.capture.calls import KNOWN
from voxkern.capture.calls.translation import Unknown, require
from voxkern.capture.meta import Meta, meta_of
from voxkern.capture.purity import is_pure
from voxkern.capture.signature import Signature, translate
from voxkern.conv.precision import CudnnSettings
from voxkern.fusion.differentiable import only_moves_unit_axes, only_upsamples
from voxkern.fusion.graph import Node, ancestors
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.activation import NAMES
from voxkern.runtime.tensor_meta import TensorMeta

_SAME_NAME = "add", "sub", "mul", "pow", "neg", "matmul", "lt", "le", "gt", "ge", "eq", "ne"
_METHODS = {
    operator.truediv: "div",
    operator.iadd: "add_",
    operator.isub: "sub_",
    operator.imul: "mul_",
    operator.itruediv: "div_",
    operator.getitem: "__getitem__",
    **{getattr(operator, name): name for name in _SAME_NAME},
}
_REFLECTED = {"add": "add", "mul": "mul", "sub": "__rsub__", "div": "__rtruediv__"}

# The ops that a rule may fuse. One that stays unfused runs as a PyTorch op, no slower than before.
_ARITHMETIC = {"add", "sub", "mul", "div", "sqrt", "rsqrt", "sum", *NAMES}
_OTHERS = {"operand", "constant", "cast", "view", "cat", "pad", "conv", "norm", "rms_norm"}
_MAX_ARITHMETIC = 2  # nodes for one call
# From this size on, padding and upsampling cannot be taken for each other.
_MIN_FREE_SIZE = 4

# Ops that take any strides, besides translated and pointwise ones. Some others refuse unusual ones.
_TAKE_ANY_STRIDES = (
    "linear matmul bmm einsum softmax log_softmax amax amin argmax max min var std var_mean size "
    "dim numel roll flip unbind repeat where zeros_like ones_like new_ones getattr getitem "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
MAX_POOLS = F.max_pool2d, F.max_pool3d, F.max_pool2d_with_indices, F.max_pool3d_with_indices
AVERAGE_POOLS = F.avg_pool2d, F.avg_pool3d
_CHANNEL_DROPOUTS = F.dropout1d, F.dropout2d, F.dropout3d
_PLAIN_ATTRIBUTES = "shape", "dtype", "device", "ndim", "T", "mT"


class FxCall(NamedTuple):
    """An FX node's call, in the form in which a torch function mode would see it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, node: fx.Node) -> "FxCall":
        function: Any = node.target
        args, kwargs = node.args, dict(node.kwargs)
        if node.op == "call_method" and is_tensor(args[0]):
            function = getattr(Tensor, str(function), None)
        elif node.op == "call_function" and (name := _METHODS.get(function)):
            if is_tensor(args[0]):
                function = getattr(Tensor, name)
            elif name in _REFLECTED and is_tensor(args[1]):
                function, args = getattr(Tensor, _REFLECTED[name]), args[::-1]
        if function is internals.nn_functions.pad:  # Dynamo has traced into `F.pad`
            function = F.pad
        if inspect.isfunction(function) and function in KNOWN and function.__module__ == F.__name__:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            if "input" in bound.arguments:  # the others then go by name
                kwargs = dict(bound.arguments)
                args = (kwargs.pop("input"),)
        return cls(function, args, kwargs)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")


def example(value: Any) -> Any:
    """The value that stock PyTorch would compute for a node, as a fake tensor or a symbol."""
    return value.meta.get("example_value") if isinstance(value, fx.Node) else value


def needs_gradient(node: fx.Node) -> bool:
    return bool(node.meta.get("requires_grad", getattr(example(node), "requires_grad", False)))


def correct_example(node: fx.Node, value: Any) -> None:
    node.meta.update(requires_grad=needs_gradient(node), example_value=value)


def is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(example(value), Tensor)


def present(size: Any) -> int:
    """The value of a symbolic size in the call that is being compiled."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    require(value is not None, "a size depends on the data")
    return int(value)


def is_free(size: Any) -> bool:
    """Whether the size is dynamic, so that the graph may run with another value of it."""
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def stock_layout(node: fx.Node) -> TensorMeta:
    tensor = example(node)
    shape, strides = (tuple(map(present, each)) for each in (tensor.shape, tensor.stride()))
    return TensorMeta(shape, strides, tensor.dtype)


def meta_for(node: fx.Node) -> Meta:
    tensor = example(node)
    plain = type(tensor) is internals.FakeTensor and tensor.layout == torch.strided
    require(plain and not (tensor.is_nested or tensor.is_neg()), "an operand is no plain tensor")
    return meta_of(*stock_layout(node)[:3], tensor.device)


class Translated(NamedTuple):
    signature: Signature
    operands: Sequence[fx.Node]


def translated(node: fx.Node, call: FxCall) -> Translated:
    """Translate a call into nodes that hold for every size of the graph, or raise `Unknown`."""
    known, operands = KNOWN.get(call.function), []
    if known is None or (known.callees and known.callees.has_changed()):
        raise Unknown("voxkern has no kernel for it")
    is_layer = getattr(F, known.name, None) is call.function

    def plain(argument: fx.Node) -> Any:
        value = example(argument)
        if isinstance(value, Tensor):
            operands.append(argument)
            return value
        if isinstance(value, torch.SymFloat) and is_layer:  # an eps, a slope or a momentum
            return float(value)  # this specializes the graph on its value
        require(isinstance(value, torch.SymInt) and not is_free(value), "an argument may change")
        return present(value)

    args, kwargs = _as_builtin(fx.node.map_arg((call.args, call.kwargs), plain))
    metas = list(map(meta_for, operands))
    found = translate(call.function, known, args, kwargs, metas, "triton", differentiable=True)
    if isinstance(found, str):
        raise Unknown(found)
    require(found.views is None, "it is a view")
    if found.node:
        require(meta_for(node).shape == found.node.shape, "Dynamo expects another result")
        _check_nodes(ancestors([found.node]), example(operands[0]).shape if operands else ())
        _check_sizes(call, found, operands)
    return Translated(found, operands)


def _as_builtin(value: Any) -> Any:
    """Replace FX's immutable lists and dicts with Python's own."""
    if isinstance(value, dict):
        return {name: _as_builtin(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_as_builtin, value))
    return value


def _check_nodes(nodes: Sequence[Node], first_shape: Sequence[Any]) -> None:
    count = sum(node.op in _ARITHMETIC for node in nodes)
    require(count <= _MAX_ARITHMETIC, "PyTorch has one kernel for it")
    for node in nodes:
        require(node.op in _ARITHMETIC | _OTHERS, "no rule fuses it with gradients")
        if node.op == "view":
            require(only_moves_unit_axes(node) or only_upsamples(node), "it moves data")
        elif node.op in ("sum", "rms_norm"):
            axis = node.settings if node.op == "sum" else node.settings.axis
            require(not is_free(first_shape[axis]), "its count may change")
        elif node.op == "conv":
            require(node.settings.cudnn == CudnnSettings.now(), "it has its own settings for cuDNN")
    require(nodes[-1].op != "constant", "it has no operand")


def _check_sizes(call: FxCall, signature: Signature, operands: Sequence[fx.Node]) -> None:
    shapes = [example(operand).shape for operand in operands]
    if signature.convolves:
        require(not any(map(is_free, shapes[1])), "its weight's size may change")
    if signature.name in ("pad", "interpolate"):
        free = [size for size in shapes[0][2:] if is_free(size)]
        require(all(size >= _MIN_FREE_SIZE for size in free), "its input is tiny")
        by_size = signature.name == "interpolate" and call.kwargs["size"] is not None
        require(not (free and by_size), "its factors may change")


def interpolated(node: fx.Node, call: FxCall) -> Meta | None:
    """The metadata of an `F.interpolate` call's result, with the dtype that the real op gives."""
    try:
        input, result = meta_for(call.args[0]), meta_for(node)
        sample = torch.zeros([1] * len(input.shape), dtype=input.dtype, device=input.device)
        mode, antialias = call.kwargs["mode"], call.kwargs["antialias"]
        real = F.interpolate(sample, 2, None, mode, antialias=antialias)
    except (Unknown, RuntimeError):
        return None
    return meta_of(result.shape, result.strides, real.dtype, result.device)


def only_reads(node: fx.Node, call: FxCall) -> bool:
    if call.function is getattr:
        return call.args[1] in _PLAIN_ATTRIBUTES
    if call.function is operator.getitem:  # of a tuple
        return True
    known = KNOWN.get(call.function)
    if known and known.name in ("layer_norm", "group_norm", "rms_norm", "normalize", "norm"):
        return call.kwargs.get("out") is None
    if call.function in MAX_POOLS:
        return True
    if call.function in _CHANNEL_DROPOUTS:
        return not call.kwargs["inplace"]
    return node.op != "call_module" and is_pure(call.function, call.kwargs)


def ignores_strides(node: fx.Node, call: FxCall) -> bool:
    """Whether a call that only reads gives the same values for operands in any layout."""
    usual = call.function in KNOWN or torch.Tag.pointwise in tags_of(call.name)
    if not (usual or call.name in _TAKE_ANY_STRIDES.split()) or draws_by_layout(call):
        return False
    arguments = *call.args, *call.kwargs.values()
    if pooling := re.search(r"pool(\d)d", call.name):  # unbatched, it takes channels for planes
        return bool(example(arguments[0]).dim() == int(pooling[1]) + 2)
    if call.name == "view" and any(isinstance(each, torch.dtype) for each in arguments):
        return False
    tensors = filter(is_tensor, [node, *node.all_input_nodes])
    # A copy between devices may still be in flight.
    return len({example(each).device for each in tensors if example(each).dim()}) <= 1


def draws_by_layout(call: FxCall) -> bool:
    """Whether the call gives random numbers to the elements in their order in memory."""
    return "dropout" in call.name and call.function not in _CHANNEL_DROPOUTS


@functools.cache
def tags_of(name: str) -> set[torch.Tag]:
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    overloads = packet.overloads() if packet else ()
    return {tag for overload in overloads for tag in getattr(packet, overload).tags}
