"""The outermost call of an accelerated model, which decides how the calls within it run."""

import contextlib
import functools
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from voxkern.capture import patches, sharing
from voxkern.capture.recorder import Recorder
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.link import Link, is_exchanging
from voxkern.runtime.routing import is_transformed

# A process group's methods. The last two begin a batch of messages, which ours must not join.
_COMMUNICATES = re.compile(
    "barrier|broadcast|reduce|gather|scatter|all_?to_?all|send|recv|_get_backend$|_start_coalescing"
)


class _ModelCallState(threading.local):
    def __init__(self) -> None:
        self.stock = False  # within an outermost call, where inner modules run their own code
        self.recorder: Recorder | None = None
        self.capturing: Any = None  # a call that needs gradients, until its graph begins
        self.reason = ""  # why the last call was not recorded or captured


thread = _ModelCallState()
_calling_compiled_code: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_searched: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def call_without_gradients(
    method: Callable[..., Any], model: nn.Module, args: Any, kwargs: dict[str, Any], group: Any
) -> Any:
    if has_compiled_part(model):
        return method(model, *args, **kwargs)  # its other parts are outermost calls of their own
    thread.stock, thread.reason = True, unsupported()
    try:
        with (
            _shared(group, method, model, (args, kwargs)) as link,
            contextlib.nullcontext() if thread.reason else _recording(model, link),
        ):
            return method(model, *args, **kwargs)
    finally:
        thread.stock, thread.recorder = False, None


def _shared(
    group: Any, method: Any, model: nn.Module, arguments: Any
) -> contextlib.AbstractContextManager[Link | None]:
    if group is None:
        return contextlib.nullcontext()
    tensors = itertools.chain(tensors_in(arguments), model.parameters())
    device = next((each.device for each in tensors if not each.is_meta), torch.device("cpu"))
    return sharing.shared_call(group, method.__qualname__, arguments, device, thread.reason)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from tensors_in(value.values() if isinstance(value, dict) else value)


def forget_calls(model: nn.Module) -> None:
    """Ranks must agree on which calls they share, whatever each has seen the model do before."""
    _calling_compiled_code.discard(model)


def has_compiled_part(model: nn.Module) -> bool:
    """Whether a submodule is compiled, which rules out recording: Dynamo cannot take placeholders.

    The search takes as long as several layers do, so a model with no such part is not searched
    again until `torch.compile` has been called. `_before_compiling` catches what that misses.
    """
    if model in _calling_compiled_code:
        return True
    if _searched.get(model) == len(internals.dynamo_backends):
        return False
    parts = itertools.islice(model.modules(), 1, None)  # the first is the model itself
    if any(map(internals.is_compiled, parts)):
        return True
    _searched[model] = len(internals.dynamo_backends)
    return False


@contextlib.contextmanager
def _recording(model: nn.Module, link: Link | None) -> Iterator[None]:
    _guard_unseen_calls()
    if _before_compiling not in internals.dynamo_callbacks.start_callbacks:  # `reset` removes it
        internals.dynamo_callbacks.register_start_callback(_before_compiling)
    thread.recorder = recorder = Recorder(link)
    try:
        with recorder:
            yield
    except BaseException:
        with contextlib.suppress(Exception):  # the model's own error says more
            recorder.record.finish_after_an_error()
        raise
    if type(recorder) is _Stopped:
        _calling_compiled_code.add(model)
    recorder.record.finish()


class _Stopped(Recorder):
    """Records nothing. Dynamo guards on the modes' types, so no graph runs under a `Recorder`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*args, **(kwargs or {}))


def _before_compiling(*_: Any) -> None:
    """Stop recording when Dynamo starts to compile: nothing shows a compiled function earlier."""
    if recorder := thread.recorder:
        recorder.start_over()
        recorder.__class__ = _Stopped


def unsupported() -> str:
    if is_transformed():
        return "a tracer, a transform or a dispatch mode is active"
    if any(type(mode) is not internals.DeviceContext for mode in internals.function_modes()):
        return "a torch function mode is active"
    return patches.unsupported()


@functools.cache
def _guard_unseen_calls() -> None:
    """Run pending ops before the calls that no mode sees. TorchScript's fused kernels take their
    operands' addresses. A CUDA graph must hold just the kernels called during its capture. And a
    model that has synchronized may free its layers' weights, as offloading does. A process group
    may write to a weight, or wait for a rank that waits for the rows of our pending ops.
    """
    for script in (torch.ScriptFunction, torch.ScriptMethod):
        _precede(script, "__call__", lambda recorder, *call: recorder.prepare(*call, pure=False))
    for name in ("capture_begin", "capture_end"):
        _precede(torch.cuda.CUDAGraph, name, lambda recorder, *_: recorder.start_over())
    waits = (torch.cuda.Stream, "synchronize"), (torch.cuda.Event, "record")
    for owner, name in (*waits, *internals.synchronize_functions()):
        if hasattr(owner, name):  # a build for the CPU lacks some
            _precede(owner, name, lambda recorder, *_: recorder.record.run_all())
    if torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        for name, method in list(vars(group).items()):
            if _COMMUNICATES.search(name) and hasattr(method, "__get__"):  # a mock has none
                setattr(group, name, _GroupMethod(method))


class _GroupMethod:
    """Runs pending ops as it is looked up, and gives PyTorch's own method. pybind11 would take a
    wrapper for a subclass's override, and the two would call each other without end.
    """

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, group: object, kind: type | None = None) -> Any:
        if (recorder := thread.recorder) and not is_exchanging():
            with recorder.record.lock:
                recorder.record.run_all()
        return self._method.__get__(group, kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For code that takes a method from the class's `__dict__`, as `mock` does."""
        return self.__get__(None, torch.distributed.ProcessGroup)(*args, **kwargs)


def _precede(owner: object, name: str, step: Callable[[Recorder, Any, Any], object]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def preceded(*args: Any, **kwargs: Any) -> Any:
        if recorder := thread.recorder:
            with recorder.record.lock:
                step(recorder, args, kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, preceded)
