"""An accelerated model inside `torch.compile`, with a backend that knows nothing of our rules.

Its convolutions are still ours. They read and write channels-last, between copies from and to the
stock layout, which the compiler fuses into the ops around them.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from voxkern.conv import forward
from voxkern.conv.arguments import parse_params, parse_transposed_params, working_dtype
from voxkern.permute.reorder import reordered
from voxkern.runtime import routing
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.backend import current_backend
from voxkern.runtime.builtin import ops
from voxkern.runtime.tensor_meta import TensorMeta

_CONVOLUTIONS = "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"
_NAMES = {getattr(ops, name): name for name in _CONVOLUTIONS}


class OurConvolutions(TorchFunctionMode):
    """Sends convolutions to `_convolve`. Dynamo traces the mode, but keeps `_convolve` one node."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _NAMES and not kwargs and len(args) >= 7 and _register():
            name, backend = _NAMES[function], current_backend()
            reason = routing.unsupported(*args[:3])
            if not (reason or routing.unsupported_on(args[0].device, backend)):
                return _convolve(name, backend, *args)
        return function(*args, **(kwargs or {}))


@internals.constant_for_dynamo
def _register() -> bool:
    """Runs when Dynamo meets the first layer, since importing Dynamo any earlier costs a second."""
    torch.compiler.allow_in_graph(_convolve)
    return True


def _convolve(name: str, backend: str, input: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    stock = getattr(ops, name)
    if input.dim() != weight.dim():
        return stock(input, weight, bias, *rest)
    if "transpose" in name:
        params = parse_transposed_params(weight.shape[2:], *rest)
    else:
        stride, padding, dilation, groups = rest
        params = parse_params(weight.shape[2:], stride, padding, dilation, groups, "zeros")
    dtype = working_dtype(input, weight, bias, cast_weight=False)
    needs_gradient = routing.needs_gradient(input, weight, bias)
    backend = params.backend_in_a_model(backend, weight.shape)
    request = forward.Request(params, IDENTITY, dtype, backend, needs_gradient, channels_last=True)

    axes = range(input.dim())
    stays_last = any(TensorMeta.of_fake(each).looks_channels_last() for each in (input, weight))
    if input.shape[1] > 4:  # stems are read in place
        input = reordered(input.to(dtype), (1, *reversed(axes[2:]), 0))
    output = forward.convolve(forward.Operands(input, weight, bias), request)[0]
    return output if stays_last else reordered(output, tuple(reversed(axes)))


def restore_convolutions(module: fx.GraphModule) -> None:
    """Turn `_convolve` nodes back into PyTorch's functions, which our own backend translates."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=_convolve):
                node.target, node.args = getattr(ops, node.args[0]), node.args[2:]
            part.recompile()
