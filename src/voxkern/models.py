"""Opens the models that commit 9d9e7a3 pickled, whose pickles name submodules of this module.

Their layers hold an object in place of a method, and the model has a hook and two helpers. Pickle
sets those attributes after our code has run, so they are removed at the model's first use.
"""

import sys
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from voxkern.capture.accelerate import MIGRATIONS, accelerate
from voxkern.runtime import torch_internals as internals


class _OldMethod:
    name = "forward"
    module: nn.Module

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module = accelerate(state["module"])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            accelerate(self.module)
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)


class _OldConvolution(_OldMethod):
    name = "_conv_forward"


class _OldInstanceNorm(_OldMethod):
    name = "_apply_instance_norm"


def _old_hook(model: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        accelerate(model)


def _old_scriptable(model: nn.Module) -> nn.Module:
    return accelerate(model)


def _old_replica(module: nn.Module) -> Any:
    return internals.replica_of(accelerate(module))


def _remove_old_parts(module: nn.Module) -> None:
    state = vars(module)
    hooks = state.get("_forward_hooks", {})
    for key in [key for key, hook in hooks.items() if hook is _old_hook]:
        del hooks[key]
    for name, value in list(state.items()):
        if isinstance(value, _OldMethod) and name != value.name:  # a library has wrapped it
            state[name] = MethodType(getattr(type(module), value.name), module)
        elif isinstance(value, _OldMethod) or (
            isinstance(value, partial) and value.func in (_old_scriptable, _old_replica)
        ):
            del state[name]


_OLD_NAMES: dict[str, dict[str, Any]] = {
    "accelerate": {
        "_settle_outputs": _old_hook,
        "_scriptable": _old_scriptable,
        "_replica": _old_replica,
    },
    "layers": {
        "ConvForward": _OldConvolution,
        "PoolForward": _OldMethod,
        "TransposedForward": _OldMethod,
    },
    "norm_layers": {
        "BatchNormForward": _OldMethod,
        "GroupNormForward": _OldMethod,
        "InstanceNormForward": _OldInstanceNorm,
    },
    "recipes": {},
    "recipes.forward": {"RecipeForward": _OldMethod},
}
for _module, _names in _OLD_NAMES.items():
    sys.modules[f"{__name__}.{_module}"] = _old = ModuleType(f"{__name__}.{_module}")
    vars(_old).update(_names)
MIGRATIONS.append(_remove_old_parts)
