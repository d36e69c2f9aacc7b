"""Which of a program's modules are accelerated as they are called, and what then came of it."""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from voxkern.capture.attach import ANY_INSTANCE, MARK
from voxkern.capture.outermost import tensors_in, thread
from voxkern.runtime import routing, trace
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.backend import beside_cuda

Note = Callable[[str, str], None]  # takes a model's name, and "" or why it was not accelerated

_MAX_WATCHED_CALLS = 4  # for each class, as watching one takes longer
_2D, _3D = (nn.Conv2d, nn.ConvTranspose2d), (nn.Conv3d, nn.ConvTranspose3d)


def slides(filter: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether windows overlap. If not, as in a patch embedding, it is a matrix product."""
    return len(filter) in (2, 3) and any(map(int.__gt__, map(int, filter), map(int, stride)))


def is_sliding_layer(module: nn.Module) -> bool:
    if not isinstance(module, internals.ConvNd):
        return False
    settings = vars(module)  # a subclass may not have set them yet
    return slides(*(_per_axis(settings.get(name), module) for name in ("kernel_size", "stride")))


def _per_axis(setting: Any, layer: nn.Module) -> Sequence[int]:
    """Programs write `layer.stride = 1`, which PyTorch takes for every axis."""
    if isinstance(setting, Sequence):
        return setting
    rank = 3 if isinstance(layer, _3D) else 2 if isinstance(layer, _2D) else 0
    return () if setting is None else (setting,) * rank


def is_convolutional(model: nn.Module) -> bool:
    """Whether convolutions hold most of its weights. Recording costs host time for every op, which
    a transformer's few convolutions would not win back.
    """
    layers = [module for module in model.modules() if isinstance(module, internals.ConvNd)]
    theirs = sum(_weights(layer) for layer in layers if isinstance(layer, _2D + _3D))
    return any(map(is_sliding_layer, layers)) and 2 * theirs >= _weights(model)


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not is_lazy(weight))


class _Within(threading.local):
    """The calls that this thread is in. Only the outermost is worth a note, and not its parts."""

    adopted = on_another_device = False

    @contextmanager
    def entering(self, kind: str) -> Iterator[None]:
        outer = getattr(self, kind)
        setattr(self, kind, True)
        try:
            yield
        finally:
            setattr(self, kind, outer)


class Adoption:
    """It keeps nothing on a model, so what the program saves has no trace of voxkern."""

    def __init__(self, note: Note) -> None:
        self._note, self._within = note, _Within()
        self._verdicts = WeakIdKeyDictionary()
        self._watched: collections.Counter[str] = collections.Counter()
        self._noted: set[tuple[str, str]] = set()

    def __call__(
        self, accelerated: Any, stock: Any, model: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        is_offered = getattr(model, MARK) is ANY_INSTANCE  # or the program has accelerated it
        if is_offered and not self._is_wanted(model):
            return stock(model, *args, **kwargs)
        name, within = type(model).__name__, self._within
        if is_offered and (reason := unsupported_device((args, kwargs))):
            if not (within.adopted or within.on_another_device):
                self._note_once(name, reason)
            with within.entering("on_another_device"):  # its parts may still get other tensors
                return stock(model, *args, **kwargs)
        if within.adopted or trace.is_listening():
            return accelerated(stock, model, args, kwargs)
        with within.entering("adopted"):
            if self._watched[name] >= _MAX_WATCHED_CALLS:
                return accelerated(stock, model, args, kwargs)
            with trace.record() as calls:
                result = accelerated(stock, model, args, kwargs)
        self._note_once(name, why_not := _why_no_kernel(calls))
        self._watched[name] += 1 if why_not else _MAX_WATCHED_CALLS
        return result

    def _is_wanted(self, model: nn.Module) -> bool:
        verdict: bool | None = self._verdicts.get(model)
        if verdict is None:
            verdict = isinstance(model, Hashable) and is_convolutional(model)  # as `modules` needs
            self._verdicts[model] = verdict
        return verdict

    def _note_once(self, name: str, why_not: str) -> None:
        if (name, why_not) not in self._noted:
            self._noted.add((name, why_not))
            self._note(name, why_not)


def unsupported_device(values: Iterable[Any]) -> str:
    return routing.unsupported_devices(tensors_in(values), beside_cuda())


def _why_no_kernel(calls: Sequence[trace.Call]) -> str:
    if any(call.backend != "torch" for call in calls):
        return ""
    reasons = (call.reason for call in calls if call.op.startswith("conv"))
    return next(reasons, thread.reason or "none of its convolutions ran")
