"""Activations that lie channels-last in a model whose code expects them to be contiguous.

An accelerated layer marks its result as an `Activation`. Ops that are blind to layout take it
as it lies and pass the mark on. Any other use, from `view` to `stride`, first settles it: the same
tensor object gets the memory that the stock model would have given it, and loses the mark. No op
that makes a view is blind, so a marked tensor has no aliases that settling could leave behind.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._guards import CompileContext

from voxkern.permute.join import join_channels
from voxkern.permute.ops import contiguous
from voxkern.runtime import routing
from voxkern.runtime.backend import current_backend
from voxkern.runtime.layout import Fingerprint, Layout, fingerprint


def _functions(owner: Any, names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split()}


_PROPERTIES = "shape dtype device layout ndim is_cuda is_cpu is_nested requires_grad grad_fn"
_QUESTIONS = {prop.__get__ for prop in _functions(Tensor, _PROPERTIES)} | _functions(
    Tensor, "size dim numel is_floating_point __len__"
)
_ELEMENTWISE = "add sub mul div neg abs clamp relu relu_ sigmoid tanh"
_LONG_JOIN = 2**22  # elements
_DROPOUTS = _functions(F, "dropout dropout2d dropout3d")
_BLIND = (
    _functions(torch, f"{_ELEMENTWISE} cat")
    | _functions(Tensor, f"{_ELEMENTWISE} add_ sub_ mul_ div_ __rsub__ float half bfloat16")
    | _functions(F, "relu relu6 leaky_relu elu gelu silu mish hardswish hardtanh batch_norm")
    | _functions(F, "max_pool2d max_pool3d adaptive_avg_pool2d pad")
)


class Activation(Tensor):
    # Dynamo settles an input by reading its strides, so its guards would reject the next marked one
    # and it would compile again on every call. Once the two have met, layers stop marking.
    met_compiler: ClassVar[bool] = False

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func in _QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        operands = tensors_in([*args, *kwargs.values()])
        with torch._C.DisableTorchFunctionSubclass():
            if _is_blind(func, args, kwargs) and all(map(_can_travel_along, operands)):
                joins = func is torch.cat and _is_a_long_join(operands, args[1:], kwargs)
                result = join_channels(operands) if joins else func(*args, **kwargs)
                return result if id(result) in map(id, operands) else mark(result)
        settle(operands)
        return func(*args, **kwargs)


routing.PLAIN_TYPES.add(Activation)


def mark(result: Tensor) -> Tensor:
    """Mark a new tensor that the stock model would have made contiguous, unless it is."""
    if not result.is_contiguous() or (
        result.stride() != Layout.dense(result.shape, result.dtype, channels_last=False).strides
    ):  # the strides of unit axes count too: they sway the format of later results
        result.__class__ = Activation
    return result


def pass_on(result: Tensor, input: Tensor | None, weight: Tensor | None = None) -> Tensor:
    """Hand a new result to the model. `input` is None where stock would not follow its format."""
    if not stock_is_channels_last(input, weight):
        mark(result)
        if not travels(result.shape[1]):
            settle(result)
    return result


def stock_is_channels_last(input: Tensor | None, weight: Tensor | None) -> bool:
    """The result of the stock layer, which follows either operand."""
    for operand in (weight, None if type(input) is Activation else input):
        if operand is not None and _looks_channels_last(fingerprint(operand)):
            return True
    return False


def travels(channels: int) -> bool:
    """Whether a result should stay channels-last. A picture is about to leave the model."""
    return channels >= 4 and not Activation.met_compiler


@functools.lru_cache(maxsize=4096)
def _looks_channels_last(operand: Fingerprint) -> bool:
    return Layout(*operand).looks_channels_last()


def settle(value: Any) -> None:
    """Give every marked tensor in a nest of lists, tuples and dicts its stock layout, in place."""
    for tensor in tensors_in([value]):
        if type(tensor) is Activation:
            with (
                torch._C.DisableTorchFunctionSubclass(),
                torch.inference_mode(tensor.is_inference()),
            ):
                tensor.data = contiguous(tensor.data)
            tensor.__class__ = Tensor  # type: ignore[assignment]
            if CompileContext.try_get():
                Activation.met_compiler = True


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += tensors_in(value.values() if isinstance(value, dict) else value)
    return found


def _is_blind(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func in _DROPOUTS:  # a seed's mask follows the order in memory
        return not (kwargs["training"] and kwargs["p"])
    if func is Tensor.to:  # a copy between devices may still be in flight when it is settled
        return all(isinstance(value, torch.dtype) for value in (*args[1:], *kwargs.values()))
    if func is F.max_pool3d and args and args[0].dim() < 5:  # it takes the channels for planes
        return False
    return func in _BLIND and "out" not in kwargs and "memory_format" not in kwargs


def _is_a_long_join(parts: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A U-Net's skip connection. PyTorch copies it at half speed, but starts sooner."""
    first = parts[0]
    if [*args, *kwargs.values()] != [1] or first.numel() < _LONG_JOIN:
        return False
    kinds = {(type(part), part.dtype, part.device, part.shape[0], part.shape[2:]) for part in parts}
    if len(kinds) > 1 or not all(part.numel() for part in parts):
        return False
    return not (routing.obstacle(*parts) or routing.obstacle_on(first.device, current_backend()))


def _can_travel_along(operand: Tensor) -> bool:
    """Marked tensors and per-channel values. PyTorch is slow on two full tensors of two layouts."""
    if type(operand) is Activation:
        # Otherwise it is in an `autograd.Function`, whose backward expects the stock layout.
        return torch.is_grad_enabled() or not operand.requires_grad
    if type(operand) not in routing.PLAIN_TYPES or operand.layout != torch.strided:
        return False
    return operand.is_contiguous() and (operand.dim() <= 1 or operand.shape[-1] == 1)
