"""A graph on its way to Inductor. If it has convolutions, our backend's rules come first."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from voxkern.capture.backend import rewrite_and_compile
from voxkern.capture.fx.calls import FxCall, example, present
from voxkern.capture.other_backends import restore_convolutions
from voxkern.run.adoption import Note, slides, unsupported_device
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.builtin import ops

_CONVOLUTIONS = ops.conv2d, ops.conv3d, ops.conv_transpose2d, ops.conv_transpose3d


def compile_graph(
    note: Note, inductor: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any]
) -> Any:
    restore_convolutions(module)
    if _has_our_convolution(module):  # the program has named our backend, which has been here
        compiled = inductor(module, inputs)
    elif any(map(_is_sliding, _nodes(module))):
        compiled = rewrite_and_compile(inductor, module, inputs)
    else:
        return inductor(module, inputs)
    why_not = unsupported_device(inputs) or "voxkern takes none of its convolutions"
    note(f"{_traced_name()} under torch.compile", "" if _has_our_convolution(module) else why_not)
    return compiled


def _nodes(module: fx.GraphModule) -> list[fx.Node]:
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def _has_our_convolution(module: fx.GraphModule) -> bool:
    return any(getattr(node.target, "__name__", "") == "convolve" for node in _nodes(module))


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
    if first.co_name == "__torch_function__":  # Dynamo takes a tensor subclass's ops one by one
        return "a model"
    for code in (first, *(each for each in reversed(called) if each.co_name == "forward")):
        owner: str = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
        if owner.isidentifier():
            return owner
    return str(first.co_name)
