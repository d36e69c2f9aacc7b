"""Models that the first release pickled hold its stand-ins, a hook and two helpers on each module.

Pickle sets those after our code has last seen the module, so they go on first use.
"""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn


class Unpickled:
    """What such a stand-in becomes. It calls the class's method, which is ours by then."""

    module: nn.Module
    method: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        strip(self.module)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from voxkern.models.accelerate import mark

        vars(self).update(state)
        mark(self.module)


def strip(module: nn.Module) -> None:
    for key, hook in list(module._forward_hooks.items()):
        if hook is _settle_outputs:
            del module._forward_hooks[key]
    for name, value in list(vars(module).items()):
        if isinstance(value, Unpickled) and name != value.method:  # a library has wrapped it
            vars(module)[name] = MethodType(getattr(type(module), value.method), module)
        elif isinstance(value, Unpickled) or (
            isinstance(value, partial) and value.func in (_scriptable, _replica)
        ):
            del vars(module)[name]


def _scriptable(model: nn.Module) -> nn.Module:
    from voxkern.models.accelerate import accelerate

    return accelerate(model)


def _replica(module: nn.Module) -> Any:
    return _scriptable(module)._replicate_for_data_parallel()


def _settle_outputs(model: nn.Module, inputs: Any, outputs: Any) -> None:
    from voxkern.models.activation import settle

    settle(outputs)
    _scriptable(model)
