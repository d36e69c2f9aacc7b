"""A call that needs gradients: Dynamo captures it whole, and its graph runs on our ops, as it is.

Autograd sees each op, so hooks, second derivatives and DDP's buckets work as they always do. A call
that cannot be captured whole runs its own code, and each module that this calls is tried in turn.
"""

import builtins
import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from voxkern.capture import outermost
from voxkern.capture.calls import KNOWN
from voxkern.capture.patches import Snapshot
from voxkern.capture.placeholder import as_subclass_of
from voxkern.capture.recorder import only_passes_metadata
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import beside_hopper

_SCOPE = {"__name__": "voxkern_capture", "__builtins__": builtins, "torch": torch}
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would be ignored
    "trace_numpy": False,  # which would draw other random numbers
    "optimize_ddp": False,  # our graph has no single backward node to split
    "suppress_errors": False,
}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.before_the_graph: ExitStack | None = None  # open while Dynamo looks up or compiles
        self.has_compiled = False


_thread = _Thread()
_settings_lock = threading.RLock()  # some versions keep Dynamo's settings for the whole process
_captures: weakref.WeakKeyDictionary[nn.Module, dict[Any, "_Capture"]] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def is_capturing() -> bool:
    """Whether Dynamo is tracing for us, and not for `torch.compile`."""
    return _thread.before_the_graph is not None


def call_with_gradients(
    method: Callable[..., Any], model: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    in_checkpoint = routing.may_be_in_a_checkpoint()
    # A recomputation cannot see the backend of its first pass, yet must save the same tensors.
    reason = _obstacle(model, (args, kwargs), "triton" if in_checkpoint else beside_hopper())
    if reason:
        outermost.thread.reason = reason
        return method(model, *args, **kwargs)
    captures = _captures.setdefault(model, {})
    capture = captures.get((method, in_checkpoint))
    if capture is None or capture.is_stale():
        capture = captures[method, in_checkpoint] = _Capture(method, in_checkpoint)
    return capture(model, args, kwargs)


def _obstacle(model: nn.Module, arguments: Any, backend: str) -> str | None:
    tensors = itertools.chain(outermost.tensors_in(arguments), model.parameters())
    if (first := next(tensors, None)) is not None and first.device.type != "meta":
        reason = routing.obstacle_on(first.device, backend)
        if reason and all(routing.obstacle_on(each.device, backend) for each in tensors):
            return reason
    if outermost.has_compiled_part(model):
        return "a part of it is compiled"
    if getattr(model, "_is_replica", False):
        return "it is a replica of DataParallel's, which lives for one call"
    return outermost.obstacle()


class _Capture:
    def __init__(self, method: Callable[..., Any], in_checkpoint: bool) -> None:
        import voxkern.capture.dynamo  # noqa: F401

        # Dynamo keeps its graphs, its limit on them and the sizes that it has seen for each code
        # object, so each capture has its own.
        code = _call_method.__code__.replace(co_name=f"{method.__name__}_{next(_numbers)}")
        function = FunctionType(code, dict(_SCOPE))
        # One graph for all sizes: a later one must not stand in for the first in a recomputation.
        dynamic = True if in_checkpoint else None
        self._compiled = torch.compile(function, backend=_compile, fullgraph=True, dynamic=dynamic)
        self._method, self._failure = method, ""
        self._unguarded: Snapshot | None = None

    def is_stale(self) -> bool:
        return self._unguarded is not None and self._unguarded.has_changed()

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        failure = self._failure
        if not failure:
            succeeded, result = self._try(model, args, kwargs)
            if succeeded:
                return result
            failure = f"Dynamo cannot capture it whole: {result}"
        if trace.is_listening():
            record = trace.Call(type(model).__name__, "", "torch", reason=failure)
            trace.add(record)
        outermost.thread.reason = failure
        result = self._method(model, *args, **kwargs)
        self._failure = failure  # not before: a bad argument is no reason to give up
        return result

    def _try(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[bool, Any]:
        """The result, or else why nothing has run."""
        subclassed = [t for t in outermost.tensors_in((args, kwargs)) if only_passes_metadata(t)]
        if subclassed:
            plain = {id(tensor): tensor.as_subclass(Tensor) for tensor in subclassed}
            args, kwargs = pytree.tree_map(lambda v: plain.get(id(v), v), (args, kwargs))
        with trace.recording.unhooked(), ExitStack() as before:
            before.enter_context(_settings_lock)
            before.enter_context(torch._dynamo.config.patch(_SETTINGS))
            before.callback(setattr, _thread, "before_the_graph", None)
            _thread.before_the_graph, _thread.has_compiled = before, False
            try:
                result = self._compiled(self._method, model, args, kwargs)
            except Exception as error:
                if not is_capturing():
                    raise
                return False, str(error).strip().partition("\n")[0]
        if _thread.has_compiled:
            self._unguarded = _unguarded_code(model)
        if subclassed:
            given = {id(plain[id(tensor)]): tensor for tensor in subclassed}
            result = pytree.tree_map_only(
                Tensor,
                lambda t: given[id(t)] if id(t) in given else as_subclass_of(subclassed[0], t),
                result,
            )
        return True, result


def _unguarded_code(model: nn.Module) -> Snapshot:
    """Dynamo would not notice a later patch of a module's class, or of an op behind one of F's."""
    kinds = {type(module) for module in model.modules()}
    places = {
        (kind, name)
        for kind in kinds
        for base in kind.__mro__
        for name, value in vars(base).items()
        if isinstance(value, FunctionType) and (base is not nn.Module or "call" in name)
    }
    for known in KNOWN.values():
        places.update(zip(*known.callees[:2], strict=True) if known.callees else ())
    return Snapshot.of({place: getattr(*place) for place in places})


def _call_method(method: Any, model: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError("Dynamo is turned off")
    return method(model, *args, **kwargs)


def _compile(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
    from voxkern.capture.fx.rewrite import rewrite  # imports much of PyTorch

    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            # With no AOTAutograd these are silently wrong: a checkpoint draws other random numbers,
            # and a custom function loses its second derivative.
            raise NotImplementedError(f"it calls {node.target.name()}")
    rewrite(module)
    _thread.has_compiled = True

    def run(*inputs: Any) -> Any:
        if _thread.before_the_graph:
            _thread.before_the_graph.close()
        return module.forward(*inputs)

    return run
