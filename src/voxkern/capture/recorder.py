"""The torch function mode that records a model's calls. A known, pure call is appended to the
record and returns a placeholder. Any other runs as in stock PyTorch, on ordinary tensors.

A value is *hidden* while the model holds only placeholders for it. These rules keep results right:

1. A hidden value is never seen, and a tensor that the model can see never moves.
2. Nothing deferred reads an activation that the model can reach. Only parameters are read late.
3. A write, a wait, or a call not known to be pure first runs what is pending. Nothing hidden goes
   from one stream to another.
4. Nothing deferred outlives the call.
5. A view and its base alias as stock's do, and a clone aliases nothing that the model can see.
6. Each call has the autocast, gradient mode and backend of its own line, and raises there.
7. Someone else's mode or transform sees the calls that it would have seen.
"""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from voxkern.capture import fallbacks, patches
from voxkern.capture.calls import KNOWN, attention, convolutions
from voxkern.capture.calls.translation import Known, Unknown
from voxkern.capture.meta import Meta, meta_of
from voxkern.capture.placeholder import (
    Memory,
    Placeholder,
    as_subclass_of,
    new_placeholder,
    new_view,
    placeholders_in,
    sweep,
)
from voxkern.capture.purity import QUESTIONS, is_pure
from voxkern.capture.record import Record
from voxkern.capture.signature import Signature, translate
from voxkern.conv.precision import CudnnSettings
from voxkern.runtime import torch_internals as internals
from voxkern.runtime import trace
from voxkern.runtime.backend import current_backend
from voxkern.runtime.link import Link
from voxkern.runtime.routing import is_transformed

_MAX_SIGNATURES = 2**16
_SMALL, _MIN_GROWTH = 2**18, 4  # copy an operand this small, or this much smaller than its result
_AS_THEY_ARE = {int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_END = object()  # marks the end of a sequence in a key
_COMPARISONS = {Tensor.__eq__, Tensor.__ne__}
_PASSIVE_MODULES = internals.TENSOR_MODULE, "monai.data.meta_tensor"
_INDEXING = "getitem", "unbind"  # MONAI picks a batch's metadata to match

_is_inference_mode = torch.is_inference_mode_enabled
_has_forward_gradients = internals.is_forward_ad_enabled
_is_any_autocast_enabled = internals.is_any_autocast_enabled
_has_cuda = torch.backends.cuda.is_built()
_current_raw_stream = internals.current_stream if _has_cuda else torch.accelerator.current_stream

_signatures: dict[Any, Signature | str] = {}


class Recorder(TorchFunctionMode):
    def __init__(self, link: Link | None = None) -> None:
        super().__init__()
        self.record = Record(link)
        self._raw_stream: Any = None  # the record's stream, in a form that is quick to compare
        self._device_index = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        known = KNOWN.get(function)
        if known is None:
            if function in QUESTIONS:
                return function(*args, **kwargs) if kwargs else function(*args)
            if function in _COMPARISONS and (args[1] is None or type(args[1]) is str):
                return NotImplemented  # as PyTorch does, with no look at the data
            if function is attention.FUNCTION:
                known = attention.known_for(args, kwargs, self.record.link is not None)
            function = patches.stock_of(function)
        with self.record.lock:
            stream = self._raw_stream
            if stream is not None and stream != _current_raw_stream(self._device_index):
                self.record.finish()  # the allocator reuses memory in the order of one stream
                self._switch(self.record.device)
            reason = "voxkern has no kernel for it"
            if known is not None:
                try:
                    return self._defer(function, known, args, kwargs)
                except Unknown as why:
                    reason = str(why)
            kwargs = kwargs or {}
            revealed = self.prepare(args, kwargs, is_pure(function, kwargs))
        result = function(*args, **kwargs)
        if trace.recording.calls is not None:
            fallbacks.note(function, args, result, reason, revealed)
        return result

    def prepare(self, args: Any, kwargs: Any, pure: bool) -> bool:
        """Run the pending ops that a stock call needs. Returns whether it takes a placeholder."""
        sweep(self.record.young)  # so that what the model has dropped is freed first
        handles = placeholders_in((*args, *kwargs.values()))
        memories = [memory for each in handles if (memory := vars(each).get("_memory"))]
        for record in {memory.record for memory in memories}:
            record.reveal(memory for memory in memories if memory.record is record)
        if not pure:
            self.record.run_all()
        return bool(handles)

    def start_over(self) -> None:
        """Finish the record, and begin a new one that no later stream has to wait for."""
        self.record.finish()
        if self._raw_stream is not None:
            self._switch(self.record.device)
        self.record, self._raw_stream = Record(self.record.link), None

    def _defer(self, function: Any, known: Known, args: Any, kwargs: Any) -> Any:
        """Every op of a model comes through here, on every call, so each line counts."""
        record, backend, inference = self.record, current_backend(), _is_inference_mode()
        # Forward-mode gradients are off within an `autograd.Function`, whose results get a history.
        if is_transformed() or not (inference or _has_forward_gradients()):
            raise Unknown(
                "a tracer, a transform, a dispatch mode or an autograd function is active"
            )
        if known.callees and known.callees.has_changed():
            raise Unknown("an op that it calls is patched")
        key: list[Any] = [function, backend]
        tensors: list[Any] = []
        _add_to_key(key, args, tensors)
        if kwargs:
            key += dict, *kwargs
            _add_to_key(key, kwargs.values(), tensors)

        wrapper, deferrable = None, known.starts  # the first subclass, and whether any is hidden
        for tensor in tensors:
            kind = type(tensor)
            if kind is Placeholder:
                memory, deferrable = tensor._memory, True
                if memory.record is not record:
                    raise Unknown("an operand belongs to another thread's call")
                if wrapper is None:
                    wrapper = memory.wrapper
            elif tensor.requires_grad and torch.is_grad_enabled():
                raise Unknown("it needs gradients")
            elif kind is not Parameter and kind is not Tensor and wrapper is None:
                wrapper = tensor
        if not deferrable:
            raise Unknown("its operands are the model's own tensors")

        if _is_any_autocast_enabled():
            key += _autocast_state()
        if function in convolutions.FUNCTIONS:
            key.append(CudnnSettings.now())
        elif function is attention.FUNCTION:
            key.append(attention.settings_now(tensors[0].device))
        signature: Any = _signatures.get(frozen := tuple(key))
        if signature is None:
            signature = _translated(frozen, known, args, kwargs or {})
        if type(signature) is str:
            raise Unknown(signature)
        if signature.node is None:
            return _viewed(signature, tensors[0], wrapper, inference)
        if signature.in_place:
            _check_write(tensors, wrapper)
        if (signature.device, backend, inference) != record.settings:
            self._switch(signature.device)
        return self._compute(signature, tensors, wrapper)

    def _compute(self, signature: Any, tensors: list[Any], wrapper: Tensor | None) -> Any:
        record, result, entry, at_once = self.record, signature.result, [signature], False
        for position in signature.reads:
            tensor = tensors[position]
            if type(tensor) is Placeholder:
                slot = tensor._memory.slot
                entry.append(slot if slot >= 0 else record.slot_of(tensor._memory))
                continue
            meta = signature.operands[position]
            if type(tensor) is not Parameter:
                with torch.DisableTorchFunction():
                    tensor = tensor.detach() if type(tensor) is not Tensor else tensor
                    if type(internals.base_of(tensor)) is not Parameter:
                        if _is_worth_copying(signature, position, result):
                            tensor = tensor.clone()
                            meta = _meta_of(tensor)
                        else:
                            at_once = True
            entry.append(record.borrow(tensor, meta))

        if signature.in_place:
            handle = tensors[0]
            memory = handle._memory
        else:
            if wrapper is not None and any(wrapper is tensor for tensor in tensors):
                wrapper = as_subclass_of(wrapper, torch.empty(0))  # its metadata as it is now
            memory = Memory(record, result, wrapper)
            handle = new_placeholder(memory, result)
        record.add(signature, tuple(entry), memory)
        if at_once:
            record.run_all()
        return handle

    def _switch(self, device: torch.device) -> None:
        self.record.switch(device, current_backend(), _is_inference_mode())
        self._raw_stream = None
        if device.index is not None:
            self._raw_stream, self._device_index = _current_raw_stream(device.index), device.index


def _translated(key: tuple[Any, ...], known: Known, args: Any, kwargs: Any) -> Signature | str:
    if len(_signatures) >= _MAX_SIGNATURES:
        _signatures.clear()
    function, backend, *rest = key
    metas = [part for part in rest if type(part) is Meta]
    with torch.DisableTorchFunction():
        _signatures[key] = found = translate(function, known, args, kwargs, metas, backend)
    return found


def _is_worth_copying(signature: Signature, position: int, result: Meta) -> bool:
    """Whether to copy an operand so that the call can be fused. Pads and weights copy anyway."""
    if signature.name == "pad" or (signature.convolves and position > 0):
        return True
    return signature.operands[position].numel <= max(_SMALL, result.numel // _MIN_GROWTH)


def _viewed(signature: Signature, tensor: Any, wrapper: Tensor | None, inference: bool) -> Any:
    views = signature.views
    if views is None and wrapper is None:  # also `own.to(hidden)`, which needs only its type
        return tensor
    if type(tensor) is not Placeholder:
        raise Unknown("it is a view of the model's own tensor")
    memory = tensor._memory
    if wrapper is not memory.wrapper or (wrapper is not None and signature.name in _INDEXING):
        raise Unknown("it changes a tensor subclass's metadata")
    if views is None:
        return tensor
    if memory.inference != inference:
        raise Unknown("it views a tensor of another inference mode")
    detached = tensor._detached or signature.name == "detach"
    if isinstance(views, Meta):
        return new_view(memory, views, detached)
    return tuple([new_view(memory, meta, detached) for meta in views])


def _check_write(tensors: list[Any], wrapper: Tensor | None) -> None:
    """Raise `Unknown` unless the op overwrites a whole hidden tensor, which makes a new value."""
    target = tensors[0]
    if type(target) is not Placeholder:
        raise Unknown("it writes to the model's own tensor")
    meta, memory = target._meta, target._memory
    if meta.numel != memory.base.numel or not meta.is_dense or wrapper is not memory.wrapper:
        raise Unknown("it writes to a part of a tensor")
    if memory.inference and not torch.is_inference_mode_enabled():
        raise Unknown("it writes to an inference tensor")
    for other in tensors[1:]:
        if type(other) is Placeholder and other._memory is memory and other._meta is not meta:
            raise Unknown("it reads another view of what it writes")


def _add_to_key(key: list[Any], values: Iterable[Any], tensors: list[Any]) -> None:
    """Append a call's arguments to its cache key, and the tensors among them to `tensors`."""
    for value in values:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            key.append(value)
        elif kind is Placeholder and (meta := value._meta):
            tensors.append(value)
            key.append(meta)
        elif kind is tuple or kind is list or kind is torch.Size:
            key.append(list if kind is list else tuple)
            _add_to_key(key, value, tensors)
            key.append(_END)
        elif kind is float or kind is bool:  # 1 equals 1.0 and True, and 0.0 equals -0.0
            key += kind, value or str(value)
        elif kind is slice:
            bounds = value.start, value.stop, value.step
            if value.stop is value.start is value.step is None:
                key.append(bounds)
                continue
            count = len(tensors)
            key.append(kind)
            _add_to_key(key, bounds, tensors)
            if len(tensors) > count:
                raise Unknown("a slice ends at a tensor")
        elif kind is Parameter or isinstance(value, Tensor):
            tensors.append(value)
            key.append(_meta_of(value))
        elif isinstance(value, numbers.Real):  # NumPy's scalars
            key += kind, str(value)
        else:
            raise Unknown(f"an argument is a {kind.__name__}")


def only_passes_metadata(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass that only hands its type and metadata on to results."""
    kind = type(tensor)
    passive = kind.__torch_function__.__module__ in _PASSIVE_MODULES
    return passive and kind is not Tensor and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _meta_of(tensor: Tensor) -> Meta:
    kind = type(tensor)
    if kind is not Parameter and kind is not Tensor and not only_passes_metadata(tensor):
        raise Unknown(f"{kind.__name__} is a tensor subclass")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unknown("an operand is not plain strided memory")
    return meta_of(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _autocast_state() -> list[torch.dtype | None]:
    kinds = "cuda", "cpu", "xpu"
    return [torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in kinds]
