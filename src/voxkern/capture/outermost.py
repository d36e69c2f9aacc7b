"""The outermost call of an accelerated model, which decides how all within it run."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from voxkern.capture.record import is_transformed
from voxkern.capture.recorder import Recorder


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stock = False  # modules run their own code: a recorder sees it, or nobody may
        self.trains = False
        self.recorder: Recorder | None = None
        self.reason = ""  # why a call that needs no gradients is not recorded


thread = _Thread()
_calling_compiled_code: weakref.WeakSet[nn.Module] = weakref.WeakSet()

# Their replacements are called once, as they would be without a mode.
_BUILTINS = {name for name, value in vars(F).items() if isinstance(value, BuiltinFunctionType)}


def call_without_gradients(
    method: Callable[..., Any], model: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    if _has_compiled_part(model):
        return method(model, *args, **kwargs)  # its other parts are outermost calls of their own
    thread.stock, thread.reason = True, _obstacle()
    try:
        if thread.reason:
            return method(model, *args, **kwargs)
        with _recording(model):
            return method(model, *args, **kwargs)
    finally:
        thread.stock, thread.recorder = False, None


def _has_compiled_part(model: nn.Module) -> bool:
    """Dynamo cannot take a placeholder."""
    waiting = list(model._modules.values())
    for module in waiting:
        if module is not None:
            state = vars(module)
            if state.get("_compiled_call_impl") or "_orig_mod" in state["_modules"]:
                return True
            waiting += state["_modules"].values()
    return model in _calling_compiled_code


@contextlib.contextmanager
def _recording(model: nn.Module) -> Iterator[None]:
    _guard_scripts()
    if dynamo := sys.modules.get("torch._dynamo"):
        callbacks = dynamo.callback_handler
        if _before_compiling not in callbacks.start_callbacks:  # `reset` removes it
            callbacks.register_start_callback(_before_compiling)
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
        recorder.record.finish()
        recorder.__class__ = _Stopped


def _obstacle() -> str:
    if is_transformed() or torch.autograd.forward_ad._current_level >= 0:
        return "a tracer, a transform or a dispatch mode is active"
    if any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()):
        return "a torch function mode is active"
    return _patch_among(tuple(map(id, vars(F).values())))


@functools.lru_cache(maxsize=1)
def _patch_among(_: tuple[int, ...]) -> str:
    """PyTorch's Python functions hand themselves to a mode by name, so a patch would run twice."""
    for name, value in vars(F).items():
        home = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
        overridable = callable(value) and name[0].islower() and name not in _BUILTINS
        if overridable and home.partition(".")[0] not in ("torch", "builtins", "typing"):
            return f"torch.nn.functional.{name} is patched"
    return ""


@functools.cache
def _guard_scripts() -> None:
    """No mode sees a call of TorchScript, whose fused kernels take their operands' addresses."""

    def guarded(call: Callable[..., Any]) -> Callable[..., Any]:
        def prepared(script: Any, *args: Any, **kwargs: Any) -> Any:
            if recorder := thread.recorder:
                with recorder.record.lock:
                    recorder.prepare(args, kwargs, pure=False)
            return call(script, *args, **kwargs)

        return prepared

    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        kind.__call__ = guarded(kind.__call__)  # type: ignore[method-assign]
