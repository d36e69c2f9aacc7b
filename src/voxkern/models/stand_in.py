"""What takes a method's place on one module."""

from typing import Any, ClassVar

from torch import nn


class StandIn:
    """Unlike a bound method, it follows its module through pickling and deep copies."""

    method: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)


def stand_ins(module: nn.Module) -> list[StandIn]:
    """Those in their method's place. A library that wraps one may keep it under another name."""
    found = vars(module).items()
    return [value for name, value in found if isinstance(value, StandIn) and name == value.method]
