"""`torch.compile`'s default backend: ours for a graph with convolutions, and otherwise Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from voxkern.capture import backend
from voxkern.capture.fx.calls import FxCall, example, present
from voxkern.capture.other_backends import restore_convolutions
from voxkern.run.adoption import Note, slides
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.builtin import ops

_CONVOLUTIONS = ops.conv2d, ops.conv3d, ops.conv_transpose2d, ops.conv_transpose3d


def compile_graph(
    note: Note,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    restore_convolutions(module)
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    if not any(_is_sliding(node) for graph in graphs for node in graph.nodes):
        return internals.inductor(mode, options, None)(module, inputs)  # type: ignore[no-any-return]
    compiled, why_not = backend.compile_and_explain(module, inputs, mode, options)
    note(f"{_traced_name()} under torch.compile", why_not)
    return compiled


def _is_sliding(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target not in _CONVOLUTIONS:
        return False
    _, args, kwargs = FxCall.of(node)
    named = dict(zip(("input", "weight", "bias", "stride"), args, strict=False)) | kwargs
    filter, stride = example(named["weight"]).shape[2:], named.get("stride", 1)
    steps = [
        present(example(step)) for step in (stride if isinstance(stride, Sequence) else [stride])
    ]
    return slides(list(map(present, filter)), steps * len(filter))


def _traced_name() -> str:
    """The class of the compiled method, or else of the outermost `forward` that was called."""
    first, *called = internals.tracing_context().traced_code  # those are listed as they return
    for code in (first, *(each for each in reversed(called) if each.co_name == "forward")):
        owner: str = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
        if owner.isidentifier():
            return owner
    return str(first.co_name)
