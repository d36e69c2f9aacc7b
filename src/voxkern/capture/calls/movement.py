"""Translations of views, copies, casts, pads and cats."""

import functools
from collections.abc import Sequence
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
    Viewed,
    axis_of,
    like_sample,
    require,
    translates,
)
from voxkern.capture.meta import Meta, dense_strides, meta_of, preserved_strides
from voxkern.fusion import graph
from voxkern.fusion.graph import Padding, cast, reshaped

_VIEWS = (
    "permute movedim moveaxis transpose swapaxes unsqueeze squeeze view view_as unflatten expand "
    "expand_as narrow select split split_with_sizes chunk unbind detach __getitem__"
)
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


def _on_meta_device(operand: TensorArg) -> Tensor:
    meta = operand.meta
    storage = torch.empty(meta.offset + max(meta.layout.span, 0), dtype=meta.dtype, device="meta")
    return storage.as_strided(meta.shape, meta.strides, meta.offset)


def _meta_like(tensor: Tensor, device: torch.device) -> Meta:
    return meta_of(tensor.shape, tensor.stride(), tensor.dtype, device, tensor.storage_offset())


@translates(_VIEWS, torch, Tensor)
def _view(call: OpCall, input: TensorArg, *args: Any, **kwargs: Any) -> Viewed:
    if call.name == "__getitem__":
        indices = args[0] if isinstance(args[0], tuple) else args
        basic = (int, slice, type(None), type(...))
        require(all(type(index) in basic for index in indices), "it gathers by index")
    elif not call.name.endswith("_as"):
        unusual = any(isinstance(v, (TensorArg, torch.dtype)) for v in (*args, *kwargs.values()))
        require(not unusual, "its arguments are no sizes")
    result = call.run(_on_meta_device)
    if isinstance(result, Tensor):
        return Viewed(_meta_like(result, call.device))
    return Viewed(tuple([_meta_like(part, call.device) for part in result]))


@translates("reshape reshape_as flatten", torch, Tensor)
def _reshape(call: OpCall, input: TensorArg, *_: Any, **__: Any) -> Computed | Viewed | Unchanged:
    anything = torch.empty((), device="meta")
    stand_ins: list[Tensor] = []

    def expanded(operand: TensorArg) -> Tensor:  # an expanded scalar takes any shape with no copy
        stand_ins.append(anything.expand(operand.shape))
        return stand_ins[-1]

    result = call.run(expanded)
    if result is stand_ins[0]:
        return Unchanged()
    try:
        return Viewed(_meta_like(_on_meta_device(input).view(result.shape), call.device))
    except RuntimeError:
        return Computed(reshaped(input.node, tuple(result.shape)), dense_strides(result.shape))


def _copy(input: TensorArg, dtype: torch.dtype, memory_format: Any) -> Computed:
    node, rank = cast(input.node, dtype), len(input.shape)
    if memory_format in (None, torch.preserve_format):
        return Computed(node, preserved_strides(input.meta))
    return Computed(node, dense_strides(input.shape, _is_channels_last(memory_format, rank)))


def _is_channels_last(memory_format: Any, rank: int) -> bool:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(rank)
    require(memory_format in (torch.contiguous_format, last), "its format does not suit its input")
    return bool(memory_format == last)


@translates("clone", torch, Tensor)
def _clone(call: OpCall, input: TensorArg, *, memory_format: Any = None) -> Computed:
    return _copy(input, input.meta.dtype, memory_format)


@translates("contiguous", Tensor)
def _contiguous(
    call: OpCall, input: TensorArg, *, memory_format: Any = torch.contiguous_format
) -> Computed | Unchanged:
    last = _is_channels_last(memory_format, len(input.shape))
    if input.meta.layout.is_dense(channels_last=last) or not input.meta.numel:
        return Unchanged()
    return _copy(input, input.meta.dtype, memory_format)


@translates("to type_as type float half bfloat16", Tensor)
def _to(
    call: OpCall,
    input: TensorArg,
    *args: Any,
    copy: bool = False,
    memory_format: Any = None,
    **kwargs: Any,
) -> Computed | Unchanged:
    dtype = _CASTS.get(call.name, input.meta.dtype)
    kwargs.pop("non_blocking", None)
    targets = [value for value in (*args, *kwargs.values()) if value is not None]
    require(call.name != "type" or list(map(type, targets)) == [torch.dtype], "it is no cast")
    for target in targets:
        if isinstance(target, (TensorArg, torch.dtype)):
            dtype = target.meta.dtype if isinstance(target, TensorArg) else target
        else:  # a device with no index is the current one, which may change
            same = isinstance(target, (str, torch.device)) and torch.device(target) == call.device
            require(same, "it may move the tensor to another device")
    suits = memory_format in (None, torch.preserve_format) or (
        _is_channels_last(memory_format, len(input.shape)) == input.meta.looks_channels_last
    )
    if dtype == input.meta.dtype and suits and not copy:
        return Unchanged()
    return _copy(input, dtype, memory_format)


@translates("as_tensor", torch)
def _as_tensor(call: OpCall, data: TensorArg, dtype: Any = None, device: Any = None) -> Any:
    require(isinstance(data, TensorArg), "it makes a new tensor")
    return _to(call, data, dtype=dtype, device=device)


@translates("cat concat concatenate", torch)
def _cat(call: OpCall, tensors: Sequence[TensorArg], dim: int = 0) -> Computed:
    axis = axis_of(dim, len(tensors[0].shape))
    others = {graph.resized(tensor.shape, axis, 0) for tensor in tensors}
    require(len(others) == len({len(t.shape) for t in tensors}) == 1, "its shapes differ")
    dtype = _joined_type(call, tensors)
    parts = [cast(tensor.node, dtype) for tensor in tensors if tensor.meta.numel]
    require(parts, "it is empty")
    node = graph.cat(parts, axis)
    last = all(tensor.meta.looks_channels_last for tensor in tensors)
    return Computed(node, dense_strides(node.shape, last))


def _joined_type(call: OpCall, tensors: Sequence[TensorArg]) -> torch.dtype:
    types = {tensor.meta.dtype for tensor in tensors}
    if torch.is_autocast_enabled(kind := call.device.type):
        require(types <= {torch.float32, torch.get_autocast_dtype(kind)}, "autocast may refuse it")
    return functools.reduce(torch.promote_types, types)


@translates("stack", torch)
def _stack(call: OpCall, tensors: Sequence[TensorArg], dim: int = 0) -> Computed:
    first = tensors[0]
    axis = axis_of(dim, len(first.shape) + 1)
    require(len({(each.shape, each.meta.dtype) for each in tensors}) == 1, "its operands differ")
    # PyTorch joins the operands, or else their unsqueezed views, and may keep their format.
    last = _meta_like(_on_meta_device(first).unsqueeze(axis), call.device).looks_channels_last
    require(not (last or first.meta.looks_channels_last), "its input looks channels-last")
    _joined_type(call, tensors)
    shape = (*first.shape[:axis], 1, *first.shape[axis:])
    node = graph.cat([reshaped(tensor.node, shape) for tensor in tensors], axis)
    return Computed(node, dense_strides(node.shape))


@translates("repeat", Tensor)
def _repeat(call: OpCall, input: TensorArg, *repeats: Any) -> Computed | Viewed:
    counts = repeats[0] if len(repeats) == 1 and isinstance(repeats[0], (list, tuple)) else repeats
    if len(counts) == len(input.shape) and 0 in counts and _are_counts([n or 1 for n in counts]):
        # Some causal layers pad with no frames. An empty tensor is a view of any other.
        shape = tuple([size * count for size, count in zip(input.shape, counts, strict=True)])
        return Viewed(meta_of(shape, dense_strides(shape), input.meta.dtype, call.device))
    require(len(counts) >= len(input.shape) and _are_counts(counts), "its counts are unusual")
    node = reshaped(input.node, (1,) * (len(counts) - len(input.shape)) + input.shape)
    node = graph.repeated(node, [1] * len(counts), counts)
    return Computed(node, dense_strides(node.shape))


@translates("repeat_interleave", torch, Tensor)
def _repeat_interleave(
    call: OpCall, input: TensorArg, repeats: Any, dim: Any = None, *, output_size: Any = None
) -> Computed:
    axis = axis_of(dim, len(input.shape))
    require(_are_counts([repeats]), "its counts are unusual")
    require(output_size in (None, input.shape[axis] * repeats), "its output size is wrong")
    node = graph.repeated(input.node, graph.resized([1] * len(input.shape), axis, repeats))
    return Computed(node, dense_strides(node.shape))


def _are_counts(values: Sequence[Any]) -> bool:
    return all(type(value) is int and value > 0 for value in values)


@translates("pixel_shuffle pixel_unshuffle", torch)
def _pixel_shuffle(call: OpCall, input: TensorArg, factor: int) -> Computed:
    require(len(input.shape) == 4 and _are_counts([factor]), "its input is no batch of images")
    images, channels, height, width = input.shape
    if call.name == "pixel_shuffle":
        sample = call.sample(input, [2, None, 2, 2])
        blocks = images, channels // factor**2, factor, factor, height, width
        order = 0, 1, 4, 2, 5, 3
        shape = images, blocks[1], height * factor, width * factor
    else:
        require(height % factor == width % factor == 0, "its input is no whole blocks")
        sample = call.sample(input, [2, 2, 2 * factor, 2 * factor])
        blocks = images, channels, height // factor, factor, width // factor, factor
        order = 0, 1, 3, 5, 2, 4
        shape = images, channels * factor**2, blocks[2], blocks[4]
    return like_sample(reshaped(graph.permuted(reshaped(input.node, blocks), order), shape), sample)


@translates("pad", F, starts=True)
def _pad(
    call: OpCall, input: TensorArg, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Computed:
    rank, axes = len(input.shape), len(pad) // 2
    require(all(type(side) is int and side >= 0 for side in pad), "it crops")
    require(axes <= rank if mode == "constant" else axes == rank - 2, "its input is not a batch")
    require(not isinstance(value, TensorArg), "its value is a tensor")
    sides = [(0, 0)] * (rank - axes) + [(pad[2 * i], pad[2 * i + 1]) for i in range(axes)][::-1]
    sample = call.sample(input, [max(pair) + 2 for pair in sides])
    return like_sample(graph.padded(input.node, Padding(tuple(sides), mode, value or 0.0)), sample)


@translates("zeros_like", torch)
def _zeros_like(call: OpCall, input: TensorArg) -> Computed:
    return Computed(graph.constant(0, input.shape, input.meta.dtype), preserved_strides(input.meta))


@translates("new_zeros", Tensor)
def _new_zeros(call: OpCall, input: TensorArg, *size: Any) -> Computed:
    return _zeros(call, *size, dtype=input.meta.dtype, device=call.device)


@translates("zeros", torch, starts=True)
def _zeros(call: OpCall, *size: Any, dtype: torch.dtype, device: Any) -> Computed:
    """Record 5D zeros, as some causal layers pad their input by a cat with them."""
    shape = tuple(size[0] if len(size) == 1 and isinstance(size[0], (list, tuple)) else size)
    if len(shape) != 5 or not _are_counts(shape):
        raise Unknown("it is no batch of volumes")
    return Computed(graph.constant(0, shape, dtype), dense_strides(shape))
