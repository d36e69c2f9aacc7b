"""Switching a model to our ops and back, in place."""

import copy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from voxkern.models import layers, recipes
from voxkern.models.activation import settle
from voxkern.models.stand_in import StandIn, stand_ins

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Run the model's convolutions, norms and `MaxPool3d` layers on voxkern, and return it.

    Blocks that voxkern has a recipe for are fused. Classes, parameters, `state_dict` keys and hooks
    stay. Outputs keep their memory format.
    """
    _check(model)
    if _settle_outputs not in model._forward_hooks.values():
        model.register_forward_hook(_settle_outputs)
    for module in model.modules():
        layers.take_over(module)
        recipes.take_over(module)
        uses_module = any(type(found) is not layers.ConvForward for found in stand_ins(module))
        needs_twin = uses_module or module is model or module._modules
        if needs_twin and not hasattr(module, "__prepare_scriptable__"):
            vars(module)["__prepare_scriptable__"] = partial(_scriptable, module)
        if uses_module:
            vars(module).setdefault("_replicate_for_data_parallel", partial(_replica, module))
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
    twin._modules = model._modules.copy()  # TorchScript puts the children's twins there
    _restore_one(twin)
    return twin


def _replica(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, and so its stand-ins, which need new weights."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    for stand_in in stand_ins(replica):
        vars(replica)[stand_in.method] = type(stand_in)(replica)
    return replica


def _restore_one(module: nn.Module) -> None:
    # By value: a hook's handle would not survive copying the model.
    for key, hook in list(module._forward_hooks.items()):
        if hook is _settle_outputs:
            del module._forward_hooks[key]
    for stand_in in stand_ins(module):
        del vars(module)[stand_in.method]
    for name, value in list(vars(module).items()):
        if isinstance(value, partial) and value.func in (_scriptable, _replica):
            del vars(module)[name]
        elif isinstance(value, StandIn):  # a library has wrapped it, and keeps it under this name
            vars(module)[name] = value.stock_method
