"""The layer level: a module keeps its class and parameters, and only its inner op changes."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxkern.conv.arguments import Padding, Window, check_tensors, parse_window
from voxkern.conv.ops import convolve
from voxkern.models.activation import Activation, mark, settle
from voxkern.pool.ops import max_pool3d
from voxkern.runtime import routing
from voxkern.runtime.layout import Fingerprint, Layout, fingerprint


class ConvForward:
    """Stands in for one module's `_conv_forward`, which subclasses and offload hooks all reach.

    Unlike a bound method, it follows its module through pickling and deep copies. Weights arrive
    as arguments, so a DataParallel replica, which shares this object, still uses its own.
    """

    def __init__(self, module: nn.Conv2d | nn.Conv3d) -> None:
        self.module = module

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        module = self.module
        if not isinstance(input, Tensor):  # torch.fx's proxies
            return type(module)._conv_forward(module, input, weight, bias)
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
        rank = len(module.kernel_size)

        if not torch.compiler.is_compiling():  # the compiler chooses layouts itself
            with torch._C.DisableTorchFunctionSubclass():
                plain = not (Activation.met_compiler or routing.obstacle(input, weight, bias))
                if plain and input.dim() == weight.dim():
                    check_tensors(rank, input, weight, bias)
                    return _convolve_channels_last(input, weight, bias, window)
            settle(input)
        check_tensors(rank, input, weight, bias)
        return convolve(input, weight, bias, window)


def _convolve_channels_last(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    output = convolve(input, weight, bias, window, prefer_channels_last=True)
    plain_input = type(input) is not Activation
    if _looks_channels_last(fingerprint(weight)) or (
        plain_input and _looks_channels_last(fingerprint(input))
    ):
        return output  # the stock layer's is channels-last too
    return mark(output)


@functools.lru_cache(maxsize=4096)
def _looks_channels_last(operand: Fingerprint) -> bool:
    return Layout(*operand).looks_channels_last()


class PoolForward:
    """Stands in for one `MaxPool3d`'s `forward`."""

    def __init__(self, module: nn.MaxPool3d) -> None:
        self.module = module

    def __call__(self, input: Tensor) -> Any:
        module = self.module
        if not isinstance(input, Tensor):
            return nn.MaxPool3d.forward(module, input)
        window = module.kernel_size, module.stride, module.padding, module.dilation
        options = module.ceil_mode, module.return_indices
        if torch.compiler.is_compiling() or type(input) is not Activation:
            return max_pool3d(input, *window, *options)
        with torch._C.DisableTorchFunctionSubclass():
            result = max_pool3d(input, *window, *options)
            return tuple(map(mark, result)) if module.return_indices else mark(result)


# For each stock class: the method that is replaced on its instances, and what replaces it.
_STAND_INS: dict[type, tuple[str, type]] = {
    nn.Conv2d: ("_conv_forward", ConvForward),
    nn.Conv3d: ("_conv_forward", ConvForward),
    nn.MaxPool3d: ("forward", PoolForward),
}


def take_over(module: nn.Module) -> None:
    """Leaves alone a module whose class, or whose owner, has already replaced the method."""
    for stock, (name, stand_in) in _STAND_INS.items():
        if isinstance(module, stock) and getattr(type(module), name) is getattr(stock, name):
            vars(module).setdefault(name, stand_in(module))


def hand_back(module: nn.Module) -> None:
    for name, stand_in in _STAND_INS.values():
        if isinstance(vars(module).get(name), stand_in):
            del vars(module)[name]
