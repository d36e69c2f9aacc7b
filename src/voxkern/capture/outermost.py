"""The outermost call of an accelerated model, which decides how all within it run."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from voxkern.capture import patches
from voxkern.capture.recorder import Recorder
from voxkern.runtime.routing import is_transformed


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stock = False  # modules run their own code: a recorder sees it, or nobody may
        self.recorder: Recorder | None = None
        self.capturing: Any = None  # a call that needs gradients, until its graph begins
        self.reason = ""  # why the last call was not recorded or captured


_WAITS = (
    (torch.cuda.Stream, "synchronize"),
    (torch.cuda.Event, "record"),
    (torch._C, "_cuda_synchronize"),
    (torch._C, "_accelerator_synchronizeDevice"),
)

thread = _Thread()
_calling_compiled_code: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_searched: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def call_without_gradients(
    method: Callable[..., Any], model: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    if has_compiled_part(model):
        return method(model, *args, **kwargs)  # its other parts are outermost calls of their own
    thread.stock, thread.reason = True, unsupported()
    try:
        if thread.reason:
            return method(model, *args, **kwargs)
        with _recording(model):
            return method(model, *args, **kwargs)
    finally:
        thread.stock, thread.recorder = False, None


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from tensors_in(value.values() if isinstance(value, dict) else value)


def has_compiled_part(model: nn.Module) -> bool:
    """Dynamo cannot take a placeholder.

    Looking takes as long as several layers do, so a model with no such part is not searched again
    until `torch.compile` has been called. `_before_compiling` catches what that misses.
    """
    from torch._dynamo.eval_frame import cached_backends  # slow, so not with `import voxkern`

    if model in _calling_compiled_code:
        return True
    if _searched.get(model) == len(cached_backends):
        return False
    parts = itertools.islice(model.modules(), 1, None)  # the first is the model itself
    if any(part._compiled_call_impl or "_orig_mod" in part._modules for part in parts):
        return True
    _searched[model] = len(cached_backends)
    return False


@contextlib.contextmanager
def _recording(model: nn.Module) -> Iterator[None]:
    from torch._dynamo.callback import callback_handler

    _guard_unseen_calls()
    if _before_compiling not in callback_handler.start_callbacks:  # `reset` removes it
        callback_handler.register_start_callback(_before_compiling)
    thread.recorder = recorder = Recorder()
    try:
        with recorder:
            yield
    except BaseException:
        with contextlib.suppress(Exception):  # the model's own error says more
            recorder.record.finish()
        raise
    if type(recorder) is _Stopped:
        _calling_compiled_code.add(model)
    recorder.record.finish()


class _Stopped(Recorder):
    """Compiled code is guarded by the types of the modes, so none runs under a live recorder."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*args, **(kwargs or {}))


def _before_compiling(*_: Any) -> None:
    """A compiled function shows only when Dynamo is about to look at its arguments."""
    if recorder := thread.recorder:
        recorder.start_over()
        recorder.__class__ = _Stopped


def unsupported() -> str:
    if is_transformed():
        return "a tracer, a transform or a dispatch mode is active"
    if any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()):
        return "a torch function mode is active"
    return patches.unsupported()


@functools.cache
def _guard_unseen_calls() -> None:
    """No mode sees these. TorchScript's fused kernels take their operands' addresses. A CUDA graph
    must hold the kernels of just those calls that were made during its capture. And a model that
    has waited for its layers may free their weights, as offloading does.
    """
    for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        _precede(script, "__call__", lambda recorder, *call: recorder.prepare(*call, pure=False))
    for name in ("capture_begin", "capture_end"):
        _precede(torch.cuda.CUDAGraph, name, lambda recorder, *_: recorder.start_over())
    for owner, name in _WAITS:
        if hasattr(owner, name):  # a build for the CPU lacks some
            _precede(owner, name, lambda recorder, *_: recorder.record.run_all())


def _precede(owner: object, name: str, step: Callable[[Recorder, Any, Any], object]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def preceded(*args: Any, **kwargs: Any) -> Any:
        if recorder := thread.recorder:
            with recorder.record.lock:
                step(recorder, args, kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, preceded)
