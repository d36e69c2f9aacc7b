"""The layer level: a module keeps its class and parameters, and only its inner op changes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxkern.conv.arguments import (
    Padding,
    Window,
    check_tensors,
    parse_transposed_window,
    parse_window,
)
from voxkern.conv.ops import convolve
from voxkern.models.activation import (
    Activation,
    mark,
    pass_on,
    settle,
    stock_is_channels_last,
    travels,
)
from voxkern.models.norm_layers import NORM_STAND_INS
from voxkern.models.stand_in import LayerStandIn, suits
from voxkern.pool.ops import max_pool3d
from voxkern.runtime import routing
from voxkern.runtime.arguments import Sizes
from voxkern.runtime.backend import beside_hopper


class ConvForward(LayerStandIn):
    """Subclasses and offload hooks all reach `_conv_forward`."""

    method, layers = "_conv_forward", (nn.Conv2d, nn.Conv3d)

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        module = self.module
        if not (isinstance(input, Tensor) and suits(ConvForward, type(module))):  # fx has proxies
            return self.stock(input, weight, bias)  # type: ignore[no-any-return]
        padding: Padding = module.padding
        mode = module.padding_mode
        if mode != "zeros":
            sides = module._reversed_padding_repeated_twice
            if mode == "replicate" and min(sides) >= 0:
                padding = [sides[i : i + 2] for i in range(len(sides) - 2, -1, -2)]
            else:
                input, padding, mode = F.pad(input, sides, mode), 0, "zeros"
        window = parse_window(
            weight.shape[2:], module.stride, padding, module.dilation, module.groups, mode
        )
        return _convolve(input, weight, bias, window)


class TransposedForward(LayerStandIn):
    layers = nn.ConvTranspose2d, nn.ConvTranspose3d

    def __call__(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        module = self.module
        known = suits(TransposedForward, type(module)) and module.padding_mode == "zeros"
        if not (isinstance(input, Tensor) and known):
            return self.stock(input, output_size)  # type: ignore[no-any-return]
        geometry = module.stride, module.padding, module.kernel_size, len(module.kernel_size)
        added = module._output_padding(input, output_size, *geometry, module.dilation)
        weight = module.weight  # once: a parametrization may take a step each time
        with beside_hopper():
            return _convolve(input, weight, module.bias, transposed_window(module, weight, added))


def transposed_window(layer: Any, weight: Tensor, output_padding: Sizes) -> Window:
    geometry = layer.stride, layer.padding, output_padding, layer.groups, layer.dilation
    return parse_transposed_window(weight.shape[2:], *geometry)


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    rank = len(window.stride)
    if not torch.compiler.is_compiling():  # the compiler chooses layouts itself
        with torch._C.DisableTorchFunctionSubclass():
            plain = not (Activation.met_compiler or routing.obstacle(input, weight, bias))
            if plain and input.dim() == weight.dim():
                check_tensors(rank, input, weight, bias)
                channels = weight.shape[1] * window.groups if window.transposed else weight.shape[0]
                last = travels(channels) or stock_is_channels_last(input, weight)
                return pass_on(
                    convolve(input, weight, bias, window, channels_last=last), input, weight
                )
        settle(input)
    check_tensors(rank, input, weight, bias)
    return convolve(input, weight, bias, window)


class PoolForward(LayerStandIn):
    layers = (nn.MaxPool3d,)

    def __call__(self, input: Tensor) -> Any:
        module = self.module
        if not (isinstance(input, Tensor) and suits(PoolForward, type(module))):
            return self.stock(input)
        window = module.kernel_size, module.stride, module.padding, module.dilation
        options = module.ceil_mode, module.return_indices
        if torch.compiler.is_compiling() or type(input) is not Activation:
            with beside_hopper():
                return max_pool3d(input, *window, *options)
        with torch._C.DisableTorchFunctionSubclass(), beside_hopper():
            result = max_pool3d(input, *window, *options)
            return tuple(map(mark, result)) if module.return_indices else mark(result)


STAND_INS = ConvForward, TransposedForward, PoolForward, *NORM_STAND_INS
