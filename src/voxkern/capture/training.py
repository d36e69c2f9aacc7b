"""A call that needs gradients: Dynamo captures it whole, and its graph runs eagerly on our ops.

Autograd sees each op, so hooks, second derivatives and DDP's buckets work as they always do. A call
that cannot be captured whole runs its own code, and each module that this calls is tried in turn.
"""

import itertools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from voxkern.capture import outermost
from voxkern.capture.calls import KNOWN
from voxkern.capture.patches import Snapshot
from voxkern.capture.recomputation import Recomputations
from voxkern.capture.recorder import only_passes_metadata
from voxkern.runtime import routing, trace
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.backend import beside_cuda
from voxkern.runtime.notice import notice

_MAX_GRAPHS = 16  # for one method of one module

_captures: weakref.WeakKeyDictionary[nn.Module, dict[Any, "_Capture"]] = weakref.WeakKeyDictionary()


def call_with_gradients(
    method: Callable[..., Any], model: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    in_checkpoint = routing.may_be_in_a_checkpoint()
    captures = _captures.setdefault(model, {})
    capture = captures.get((method, in_checkpoint))
    # A recomputation cannot see the backend of its first pass, yet must save the same tensors.
    backend = "triton" if in_checkpoint else beside_cuda()
    given = list(outermost.tensors_in((args, kwargs)))
    if reason := routing.unsupported_devices(itertools.chain(given, model.parameters()), backend):
        outermost.thread.reason = reason
        return method(model, *args, **kwargs)
    reason = _unsupported(model, args, kwargs, given)
    if not reason and (capture is None or capture.is_stale()):
        if any(map(is_lazy, itertools.chain(model.parameters(), model.buffers()))):
            reason = "a lazy layer has yet to draw its weights"  # Dynamo would rewind the seed
        else:
            capture = captures[method, in_checkpoint] = _Capture(method, in_checkpoint)
    if reason or capture is None:
        _note(model, reason)
        return method(model, *args, **kwargs)
    return capture(model, args, kwargs)


def _note(model: nn.Module, reason: str) -> None:
    """Tell `explain` why a module was not captured. A convolution layer has a row of its own."""
    outermost.thread.reason = reason
    if trace.is_listening() and not isinstance(model, internals.ConvNd):
        trace.add(trace.Call(type(model).__name__, "", "torch", reason=reason))


def _unsupported(model: nn.Module, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> str:
    subclassed = list(filter(only_passes_metadata, given))
    if subclassed and (len(subclassed) > 1 or _subclassed(args, kwargs) is None):
        return "several of its tensors have metadata, or one within a list"
    if outermost.has_compiled_part(model):
        return "a part of it is compiled"
    if internals.is_replica(model):
        return "it is a replica of DataParallel's, which lives for one call"
    if internals.has_global_module_hooks() and list(model.children()):
        with trace.recording.unhooked():
            if internals.has_global_module_hooks():  # Dynamo would not notice them come and go
                return "a global hook is registered"
    return outermost.unsupported()


def _subclassed(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return next(filter(only_passes_metadata, tensors), None)


class _Capture:
    def __init__(self, method: Callable[..., Any], in_checkpoint: bool) -> None:
        from voxkern.capture.dynamo import Traced  # importing Dynamo takes a second

        # One graph for all sizes: a later one must not stand in for the first in a recomputation.
        self._traced = Traced(method, dynamic=True if in_checkpoint else None)
        self._recomputations = Recomputations() if in_checkpoint else None
        self._method, self._failure = method, ""
        self._unguarded: Snapshot | None = None

    def is_stale(self) -> bool:
        return self._unguarded is not None and self._unguarded.has_changed()

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        graphs, recomputations = self._traced.graphs, self._recomputations
        may_give_up = recomputations is None or not recomputations.are_due()
        if graphs >= _MAX_GRAPHS and may_give_up:
            self._failure = f"it has needed {graphs} graphs"
        failure = self._failure
        if not failure:
            with trace.recording.unhooked(), nullcontext() if graphs else notice.compiling():
                subclassed = _subclassed(args, kwargs)
                failure, result = self._traced(model, args, kwargs, subclassed, recomputations)
            if self._traced.graphs > graphs:
                self._unguarded = _unguarded_code(model)
            if not failure:
                return result
        _note(model, failure)
        result = self._method(model, *args, **kwargs)
        if may_give_up:  # only after the call, as a bad argument is no reason to give up
            self._failure = failure
        return result


def _unguarded_code(model: nn.Module) -> Snapshot:
    """The code that Dynamo does not guard: modules' methods, and the ops that `F` calls."""
    places = {
        (kind, name)
        for kind in {type(module) for module in model.modules()}
        for base in kind.__mro__
        for name, value in vars(base).items()
        if isinstance(value, FunctionType) and (base is not nn.Module or "call" in name)
    }
    for known in KNOWN.values():
        places.update(zip(*known.callees[:2], strict=True) if known.callees else ())
    return Snapshot.of({place: getattr(*place) for place in places})
