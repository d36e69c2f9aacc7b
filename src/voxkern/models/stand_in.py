"""What takes a method's place on one module."""

import inspect
from types import CodeType, MethodType
from typing import Any, ClassVar

from torch import nn


class StandIn:
    """Unlike a bound method, it follows its module through pickling and deep copies."""

    method: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    @property
    def stock_method(self) -> MethodType:
        return MethodType(getattr(type(self.module), self.method), self.module)

    # `torch.export`, and libraries that match arguments by name, ask a `forward` for these.
    @property
    def __code__(self) -> CodeType:
        return self.stock_method.__func__.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.stock_method)


class LayerStandIn(StandIn):
    """It does the arithmetic of one of PyTorch's layers."""

    layers: ClassVar[tuple[type[nn.Module], ...]]


def suits(stand_in: type[LayerStandIn], kind: type) -> bool:
    """Whether the class runs that arithmetic. Programs patch and swap classes at any time."""
    for layer in stand_in.layers:
        if issubclass(kind, layer):
            method = getattr(kind, stand_in.method)
            return method is getattr(layer, stand_in.method) and is_pytorchs(method)
    return False


suits._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_pytorchs(function: Any) -> bool:
    """By its globals, which `functools.wraps` does not copy."""
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.nn."))


def stand_ins(module: nn.Module) -> list[StandIn]:
    """Those in their method's place. A library that wraps one may keep it under another name."""
    found = vars(module).items()
    return [value for name, value in found if isinstance(value, StandIn) and name == value.method]
