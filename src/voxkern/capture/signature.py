"""A call without its data: its operands' metadata, and the graph nodes that it translates to."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxkern.capture.calls.translation import (
    Computed,
    Known,
    OpCall,
    TensorArg,
    Unknown,
    Viewed,
    replaced,
    require,
)
from voxkern.capture.meta import Meta, meta_of
from voxkern.fusion.graph import Node, Origin, ancestors, stamped
from voxkern.runtime import routing
from voxkern.runtime.backend import beside_cuda


@dataclass(frozen=True, eq=False, slots=True)
class Signature:
    """A translated call, hashed by identity. With no `node` or `views`, it returns operand 0."""

    name: str
    device: torch.device
    operands: tuple[Meta, ...]  # the tensors among its arguments, in order
    node: Node | None = None  # its leaves are "operand" nodes, with their positions
    reads: tuple[int, ...] = ()  # the positions of the operands that `node` reads
    result: Meta | None = None
    in_place: bool = False
    convolves: bool = False
    flops: int = 0  # of the convolution, if it is one
    views: Meta | tuple[Meta, ...] | None = None

    def applied_to(self, operands: Mapping[int, Node], position: int) -> Node:
        """A copy of `node` that reads these nodes, for the call at `position` in the record."""
        built: dict[Any, Any] = {None: None}
        for node in ancestors([self.node] if self.node else []):
            if node.op == "operand":
                built[node] = operands[node.settings]
            else:
                built[node] = node.over(*map(built.get, node.inputs))
        return stamped(built[self.node], Origin(position, self.name))


def translate(
    function: Any,
    known: Known,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    metas: Sequence[Meta],
    backend: str,
    differentiable: bool = False,
) -> Signature | str:
    """The call's signature, or a string that says why PyTorch must run it."""
    positions = iter(range(len(metas)))

    def operand(_: Tensor) -> TensorArg:
        meta = metas[position := next(positions)]
        return TensorArg(meta, Node("operand", (), meta.shape, meta.dtype, position))

    def plain(value: Any) -> Any:
        value = tuple(value) if isinstance(value, torch.Size) else value
        return replaced(replaced(value, Tensor, operand), numbers.Real, _as_python)

    args, kwargs = list(map(plain, args)), {name: plain(value) for name, value in kwargs.items()}
    try:
        device = _device_of(metas, kwargs, backend)
        call = OpCall(function, known.name, args, kwargs, device, differentiable)
        return _signature(call, known.translate(call, *args, **kwargs), tuple(metas))
    except Unknown as reason:
        return str(reason)
    except (AttributeError, TypeError, IndexError):  # unknown keywords, or a number for a tensor
        return "it has arguments that voxkern does not know"


def _as_python(number: Any) -> Any:
    """Convert NumPy's numbers, which some libraries pass as sizes."""
    return number.item() if hasattr(number, "item") else number


def _device_of(metas: Sequence[Meta], kwargs: Mapping[str, Any], backend: str) -> torch.device:
    devices: set[Any] = {meta.device for meta in metas} or {kwargs.get("device")}
    device: torch.device = devices.pop()
    require(not devices, "its operands are on several devices")
    named = isinstance(device, torch.device) and (device.index is not None or device.type == "cpu")
    require(named, "it names no one device")
    for meta in metas:
        _require_known_type(meta.dtype)
    if reason := routing.unsupported_on(device, beside_cuda(backend)):
        raise Unknown(reason)
    return device


def _require_known_type(dtype: torch.dtype) -> None:
    require(dtype in routing.DTYPES, f"voxkern takes float32, float16 and bfloat16, not {dtype}")


def _signature(call: OpCall, found: Any, metas: tuple[Meta, ...]) -> Signature:
    name = call.name.strip("_")
    if not isinstance(found, Computed):
        views = found.views if type(found) is Viewed else None
        return Signature(name, call.device, metas, views=views)
    node, strides, in_place = found
    nodes = ancestors([node])
    reads = tuple(sorted(each.settings for each in nodes if each.op == "operand"))
    _require_known_type(node.dtype)
    require(node.shape, "its result is a scalar")
    require(all(0 not in each.shape for each in nodes), "it is empty")
    require(call.name.endswith(("cat", "catenate")) or all(m.numel for m in metas), "it is empty")
    result = meta_of(node.shape, strides, node.dtype, call.device)
    convs = [each for each in nodes if each.op == "conv"]
    flops = sum(2 * math.prod(conv.shape + conv.inputs[1].shape[1:]) for conv in convs)
    return Signature(name, call.device, metas, node, reads, result, in_place, bool(convs), flops)
