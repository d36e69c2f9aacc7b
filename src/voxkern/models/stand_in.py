"""What takes a method's place in a call that needs gradients, or that is being compiled."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from voxkern.models.unpickling import Unpickled


class StandIn:
    method: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module, stock: Callable[..., Any] | None = None) -> None:
        self.module: Any = module
        self._stock: Any = stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock(self.module, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the first release kept stand-ins on modules, and so pickled them."""
        state = state | {"method": self.method}
        self.__class__ = Unpickled  # type: ignore[assignment]
        self.__setstate__(state)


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


def serves(stand_in: type[LayerStandIn], module: nn.Module) -> bool:
    """Whether it would run for this module: nobody has replaced the method on the instance."""
    state = vars(module)
    return "_voxkern" in state and stand_in.method not in state and suits(stand_in, type(module))


def is_pytorchs(function: Any) -> bool:
    """By its globals, which `functools.wraps` does not copy."""
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.nn."))
