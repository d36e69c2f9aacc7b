"""Running one method under Dynamo: it is captured whole and runs on our ops, or it does not run."""

import builtins
import gc
import itertools
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution

import voxkern.capture.polyfills  # noqa: F401
from voxkern.capture import outermost
from voxkern.capture.calls.translation import require
from voxkern.capture.fx.calls import present
from voxkern.capture.fx.refusals import check_it_runs_as_it_is
from voxkern.capture.fx.rewrite import rewrite
from voxkern.capture.placeholder import as_subclass_of
from voxkern.capture.recomputation import Recomputations
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.precompile import precompiling

_SCOPE = {"__name__": "voxkern_capture", "__builtins__": builtins, "torch": torch}
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would be ignored
    "trace_numpy": False,  # tracing NumPy would change its random numbers
    "rewrite_assert_with_torch_assert": False,  # that would change the error's type
    "optimize_ddp": False,  # our graph has no single backward node to split
    "invalidate_compile_context_weakrefs": True,  # or `swap_tensors` would refuse the parameters
    "suppress_errors": False,
    "recompile_limit": 256,  # `training` has a lower limit of its own
}

_OF_METADATA = "meta", "affine", "applied_operations"  # MONAI's, which `hasattr` may test

_settings_lock = threading.RLock()  # some versions keep Dynamo's settings for the whole process
_numbers = itertools.count()


class _CallState(NamedTuple):
    """The state of a call while Dynamo looks up its graph, or compiles one."""

    traced: "Traced"
    before_the_graph: ExitStack
    subclassed: Tensor | None
    plain: Tensor | None  # `subclassed` as a plain tensor, which the model gets
    recomputations: Recomputations | None


class Traced:
    def __init__(self, method: Callable[..., Any], dynamic: bool | None) -> None:
        # Dynamo keeps its graphs and the sizes that it has seen for each code object.
        code = _call_method.__code__.replace(co_name=f"{method.__name__}_{next(_numbers)}")
        validates = internals.default_validate_args(Distribution)  # `compile` turns it off for good
        self._compiled = torch.compile(
            FunctionType(code, dict(_SCOPE)), backend=_compile, fullgraph=True, dynamic=dynamic
        )
        Distribution.set_default_validate_args(validates)
        self._method, self.graphs = method, 0

    def __call__(
        self,
        model: nn.Module,
        args: Any,
        kwargs: dict[str, Any],
        subclassed: Tensor | None,
        recomputations: Recomputations | None,
    ) -> tuple[str, Any]:
        """Returns "" and the result, or why nothing ran. `subclassed` goes in as a plain tensor."""
        plain = None if subclassed is None else subclassed.as_subclass(Tensor)
        if plain is not None:
            args = tuple([plain if value is subclassed else value for value in args])
            kwargs = {name: plain if v is subclassed else v for name, v in kwargs.items()}
        with ExitStack() as before:
            before.enter_context(_settings_lock)
            before.enter_context(internals.dynamo_config.patch(_SETTINGS))
            before.callback(setattr, outermost.thread, "capturing", None)
            outermost.thread.capturing = _CallState(self, before, subclassed, plain, recomputations)
            try:
                result = self._compiled(self._method, model, args, kwargs)
            except Exception as error:
                if outermost.thread.capturing is None:  # the graph has begun
                    raise
                cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            else:
                return "", subclassed if plain is not None and result is plain else result
        gc.collect()  # the error's cycles hold the arguments
        return f"Dynamo cannot capture it whole: {cause}", None


def _call_method(method: Any, model: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError("Dynamo is turned off")
    return method(model, *args, **kwargs)


def _compile(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    check_it_runs_as_it_is(module)
    graph = _CapturedGraph(module)
    graph.precompile(inputs)
    outermost.thread.capturing.traced.graphs += 1
    return graph.run


class _CapturedGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        codes = internals.tracing_context().traced_code
        self._names = {name for code in codes for name in code.co_names}
        self._strings = {each for code in codes for each in code.co_consts if isinstance(each, str)}
        self._sources = _inputs_behind_each_output(module.graph)
        self._module = module
        rewrite(module)
        for node in module.graph.nodes:
            node.target = _UNWINDING.get(node.target, node.target)
        module.recompile()
        _ = module.code  # forces the lazy recompile, or global hooks would see the first call
        names = [getattr(node.target, "__name__", "") for node in module.graph.nodes]
        steps = [name for name in names if name in ("convolve", "normalize", "max_pool")]
        self._form = zlib.crc32(" ".join(steps).encode())

    def _forward(self, *inputs: Any) -> Any:
        blocks = len(_autocasts.open)
        try:
            return self._module.forward(*inputs)
        except BaseException:
            torch.set_grad_enabled(True)
            while len(_autocasts.open) > blocks:
                _exit_autocast()
            raise

    def precompile(self, inputs: Sequence[Any]) -> None:
        """Compile both passes' kernels by running on fake tensors. A failure only costs time."""
        with (
            suppress(Exception),
            precompiling(),
            internals.FakeTensorMode(allow_non_fake_inputs=True) as fakes,
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            torch.autograd.set_multithreading_enabled(False),
        ):
            given = [
                fakes.from_tensor(each) if isinstance(each, Tensor) else present(each)
                for each in inputs
            ]
            leaves, outputs = (
                [each for each in values if isinstance(each, Tensor) and each.requires_grad]
                for values in (given, self._forward(*given))
            )
            gradients = list(map(torch.empty_like, outputs))
            torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)

    def run(self, *inputs: Any) -> Sequence[Any]:
        _, before_the_graph, subclassed, plain, recomputations = outermost.thread.capturing
        if subclassed is not None:
            kind = type(subclassed)
            asks = kind.__name__ in self._names or not self._strings.isdisjoint(_OF_METADATA)
            require(not asks, f"its code may look for a {kind.__name__}")
        before_the_graph.close()
        if recomputations:
            outputs: Sequence[Any] = recomputations.run(self._forward, self._form, *inputs)
        else:
            outputs = self._forward(*inputs)
        if subclassed is None:
            return outputs
        given = {position for position, value in enumerate(inputs) if value is plain}
        return tuple(
            as_subclass_of(subclassed, each)
            if given & sources and isinstance(each, Tensor)
            else each
            for each, sources in zip(outputs, self._sources, strict=True)
        )


class _Autocasts(threading.local):
    """Open autocast blocks. A graph enters and exits them by calls, and an error skips the exit."""

    def __init__(self) -> None:
        self.open: list[torch.autocast] = []


_autocasts = _Autocasts()


def _enter_autocast(*arguments: Any) -> None:
    _autocasts.open.append(torch.autocast(*arguments).__enter__())


def _exit_autocast(_: None = None) -> None:
    _autocasts.open.pop().__exit__(None, None, None)


_UNWINDING: dict[Any, Any] = {
    internals.enter_autocast: _enter_autocast,
    internals.exit_autocast: _exit_autocast,
}


def _inputs_behind_each_output(graph: fx.Graph) -> list[set[int]]:
    sources: dict[fx.Node, set[int]] = {}
    positions = itertools.count()
    for node in graph.nodes:
        own = {next(positions)} if node.op == "placeholder" else set()
        sources[node] = own.union(*(sources[each] for each in node.all_input_nodes))
    return [sources.get(each, set()) for each in graph.output_node().args[0]]  # type: ignore[arg-type, union-attr]
