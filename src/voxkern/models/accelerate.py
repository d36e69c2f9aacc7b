"""Switching a model to our ops and back, in place."""

import copy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from voxkern.models import layers
from voxkern.models.activation import settle

Model = TypeVar("Model", bound=nn.Module)

_SCRIPT_HOOK = "__prepare_scriptable__"


def accelerate(model: Model) -> Model:
    """Run the model's convolutions and `MaxPool3d` layers on voxkern, and return the same model.

    Classes, parameters, `state_dict` keys and hooks stay. Outputs keep their memory format.
    """
    _check(model)
    if _settle_outputs not in model._forward_hooks.values():
        model.register_forward_hook(_settle_outputs)
    for module in model.modules():
        layers.take_over(module)
        hinders_script = module is model or isinstance(
            vars(module).get("forward"), layers.PoolForward
        )
        if hinders_script and not hasattr(module, _SCRIPT_HOOK):
            vars(module)[_SCRIPT_HOOK] = partial(_scriptable, module)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return the same model."""
    _check(model)
    for module in model.modules():
        _restore_one(module)
    return model


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def _settle_outputs(model: nn.Module, inputs: Any, outputs: Any) -> None:
    if not torch.compiler.is_compiling():
        settle(outputs)


def _scriptable(model: Model) -> Model:
    """TorchScript would try to compile our hook, or our `forward`, so it gets a stock twin."""
    twin = copy.copy(model)
    twin._forward_hooks = model._forward_hooks.copy()
    _restore_one(twin)
    return twin


def _restore_one(module: nn.Module) -> None:
    layers.hand_back(module)
    # By value: a hook's handle would not survive copying the model.
    for key, hook in list(module._forward_hooks.items()):
        if hook is _settle_outputs:
            del module._forward_hooks[key]
    if getattr(vars(module).get(_SCRIPT_HOOK), "func", None) is _scriptable:
        del vars(module)[_SCRIPT_HOOK]
