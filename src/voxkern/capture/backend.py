"""`torch.compile(model, backend="voxkern")`: our fusion rules, and then Inductor for the rest."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

import voxkern.capture.polyfills  # noqa: F401
from voxkern.capture.calls.translation import Unknown
from voxkern.capture.fx.rewrite import rewrite
from voxkern.capture.other_backends import restore_convolutions
from voxkern.capture.recorder import only_passes_metadata
from voxkern.runtime import library
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.backend import beside_cuda
from voxkern.runtime.notice import notice
from voxkern.runtime.precompile import precompiling
from voxkern.runtime.routing import unsupported_on

# Inductor would register each of our ops as it first meets it. But it then logs the op's operands
# with all that led to them, which takes exponential time behind a few residual blocks.
for _op in library.OPS:
    internals.make_fallback(_op, internals.constrain_to_fake_tensors, warn=False)


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend's entry point. `mode` and `options` are passed on to Inductor."""
    return rewrite_and_compile(internals.inductor(mode, options, None), module, inputs)


def rewrite_and_compile(
    inductor: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    restore_convolutions(module)
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    if any(not unsupported_on(each.device, beside_cuda()) for each in tensors):
        with suppress(Unknown):  # Inductor then compiles the unchanged graph
            rewrite(module)
    with notice.compiling(), precompiling():
        compiled: Callable[..., Any] = inductor(module, inputs)
    if not any(map(only_passes_metadata, tensors)):
        return compiled
    # Dynamo has traced what the subclass does, so the compiled graph must get plain tensors.
    return lambda *values: compiled(*map(_plain, values))


def _plain(value: Any) -> Any:
    is_subclassed = isinstance(value, torch.Tensor) and only_passes_metadata(value)
    return value.as_subclass(torch.Tensor) if is_subclassed else value
