"""What a recorded call returns: a tensor with the stock shape and strides, and no memory."""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from voxkern.capture.calls.translation import replaced
from voxkern.capture.meta import Meta
from voxkern.runtime import routing
from voxkern.runtime import torch_internals as internals

if TYPE_CHECKING:
    from voxkern.capture.record import Record
    from voxkern.capture.stretch import Input


class Box:
    """Holds a tensor, once the program that computes it has run."""

    __slots__ = "address", "tensor", "version"
    tensor: Tensor
    address: int  # set with `version`, for a tensor that the model could change meanwhile
    version: int | None


class Memory:
    """What would be one allocation in the stock model. A tensor and its views share it."""

    __slots__ = (
        "__weakref__",
        "base",
        "box",
        "entry",
        "handles",
        "inference",
        "record",
        "slot",
        "wrapper",
    )

    def __init__(self, record: "Record", base: Meta, wrapper: Tensor | None) -> None:
        self.record, self.base, self.inference = record, base, record.inference
        self.wrapper = wrapper  # the operand whose subclass stock would have passed on
        self.slot = -1  # where the open record has its value
        self.box: Box | None = None  # set with `entry`, once a planned program computes it
        self.entry: Input | None = None
        self.handles: list[weakref.ref[Placeholder]] = []  # placeholders still held at a `sweep`

    def is_held(self) -> bool:
        """Whether the model still holds a placeholder of this memory, as of the last `sweep`."""
        return any(reference() is not None for reference in self.handles)

    def placeholders(self) -> list["Placeholder"]:
        return [handle for reference in self.handles if (handle := reference()) is not None]


class Placeholder(Tensor):
    _memory: Memory
    _meta: Meta = None  # type: ignore[assignment]  # None once another tensor has taken its place

    _is_a_view: bool
    _successor: Tensor  # the tensor that took its place, if C++ code still holds this one
    _detached = _with_gradients = False  # how a view was made, which autograd may ask later

    # The recorder sees the Python calls of its own thread. Any others reach this method, whose
    # presence also turns `__torch_function__` off.
    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = replaced((args, kwargs or {}), Placeholder, _as_tensor)
        with torch.DisableTorchFunction():
            return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Compute the tensor for an attribute that only its subclass has, like MONAI's `meta`."""
        memory = vars(self).get("_memory")
        if memory is None or memory.wrapper is None or not hasattr(memory.wrapper, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(_as_tensor(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Compute the tensor first if `Tensor`, or the subclass, may have such a property."""
        memory = vars(self).get("_memory")
        if memory is None or (memory.wrapper is None and not hasattr(Tensor, name)):
            super().__setattr__(name, value)
        else:
            setattr(_as_tensor(self), name, value)


def _revealing(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(_as_tensor(self), name)(*args, **kwargs)


# These methods use a tensor's memory, its type or its flags, and bypass the dispatcher.
_EXPORTS = "data_ptr untyped_storage numpy tolist as_subclass record_stream requires_grad_"
for _name in f"{_EXPORTS} __array__ __dlpack__ __deepcopy__ __reduce_ex__ __repr__".split():
    setattr(Placeholder, _name, _revealing(_name))

# Our ops may take a placeholder as it is: asking for its address makes it an ordinary tensor.
routing.PLAIN_TYPES.add(Placeholder)

_make, _use_count = internals.make_wrapper_subclass, internals.use_count


def new_placeholder(memory: Memory, meta: Meta, is_view: bool = False) -> Placeholder:
    """Reuse a spare if there is one: making and freeing one is a fifth of a recorded call."""
    try:
        handle: Placeholder = meta.spares[memory.inference].pop()
    except IndexError:
        shape, strides, offset = meta.shape, meta.strides, meta.offset
        handle = _make(Placeholder, shape, strides, offset, dtype=meta.dtype, device=meta.device)
        internals.forbid_data_ptr(handle)  # C code would otherwise read address zero
    state = handle.__dict__
    state["_memory"], state["_meta"], state["_is_a_view"] = memory, meta, is_view
    memory.record.young.append(handle)
    return handle


def new_view(memory: Memory, meta: Meta, detached: bool) -> Placeholder:
    handle = new_placeholder(memory, meta, True)
    if detached or torch.is_grad_enabled():
        vars(handle).update(_detached=detached, _with_gradients=torch.is_grad_enabled())
    return handle


def sweep(young: list[Any]) -> None:
    """Empty a list of new placeholders. Each that nothing else refers to becomes a spare."""
    for handle, references in zip(young, _reference_counts(young), strict=True):
        state = handle.__dict__
        memory = state["_memory"]
        if (
            references == _UNHELD
            and len(state) == 3  # it has only the attributes that `new_placeholder` sets
            and not weakref.getweakrefcount(handle)
            and _use_count(handle) == 1
        ):
            state["_memory"] = None
            state["_meta"].spares[memory.inference].append(handle)
        else:
            memory.handles.append(weakref.ref(handle))
    young.clear()


def _reference_counts(objects: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, objects))


(_UNHELD,) = _reference_counts([object()])  # of an object that only its list refers to


def _as_tensor(handle: Placeholder) -> Tensor:
    if memory := vars(handle).get("_memory"):
        memory.record.reveal([memory])
    return vars(handle).get("_successor", handle)  # type: ignore[no-any-return]


def fill(memory: Memory, data: Tensor) -> list[Placeholder]:
    """Make each placeholder of `memory` an ordinary tensor on `data`, in the same Python object.

    C++ code may still hold their old `TensorImpl`s. Those are returned, and forward their calls.
    """
    shape, strides, dtype, device = memory.base.shape, memory.base.strides, data.dtype, data.device
    usual = (data.shape, data.stride(), data.is_inference()) == (shape, strides, memory.inference)
    with torch.inference_mode(memory.inference), torch.no_grad():
        if not usual or internals.base_of(data) is not None:
            empty = torch.empty(0, dtype=dtype, device=device)
            data = empty.set_(data.untyped_storage(), 0, shape, strides)
        handles, wrapper = memory.placeholders(), memory.wrapper
        tensors = [as_subclass_of(wrapper, _as_seen_by(handle, data)) for handle in handles]
        memory.handles.clear()
        memory.box = memory.entry = memory.wrapper = None
        return [former for former in map(_become, handles, tensors) if former is not None]


def retire(former: Placeholder) -> None:
    """Make a leftover of `fill` an ordinary tensor too: C++ code may have given it to the model."""
    _become(former, vars(former)["_successor"].detach())


def _as_seen_by(handle: Placeholder, data: Tensor) -> Tensor:
    if not handle._is_a_view:
        return data
    meta = handle._meta
    with torch.set_grad_enabled(handle._with_gradients):
        view = data.as_strided(meta.shape, meta.strides, meta.offset)
    return view.detach() if handle._detached else view


def as_subclass_of(operand: Tensor | None, result: Tensor) -> Tensor:
    """Wrap `result` as the subclass of `operand` would wrap the result of an op."""
    if operand is None:
        return result
    kind = type(operand)
    return kind.__torch_function__(lambda _: result, (kind,), (operand,))  # type: ignore[no-any-return]


def _become(handle: Any, tensor: Any) -> Any:
    for name in ("_memory", "_meta", "_is_a_view", "_detached", "_with_gradients", "_successor"):
        vars(handle).pop(name, None)
    vars(handle).update(vars(tensor) | vars(handle))
    held_elsewhere = _use_count(handle) > 1
    handle.__class__, tensor.__class__ = type(tensor), Placeholder
    internals.swap_tensor_impl(handle, tensor)
    if not held_elsewhere:
        return None
    tensor._successor = handle
    return tensor


def placeholders_in(values: Iterable[Any]) -> list[Placeholder]:
    found = []
    for value in values:
        if type(value) is Placeholder:
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += placeholders_in(value.values() if isinstance(value, dict) else value)
    return found
