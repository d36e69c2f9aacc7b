"""Switching a model to our ops and back, in place."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from voxkern.capture import attach
from voxkern.capture.outermost import call_without_gradients, thread
from voxkern.models import layers, recipes, unpickling
from voxkern.models.activation import settle, tensors_in
from voxkern.models.stand_in import StandIn

Model = TypeVar("Model", bound=nn.Module)

_ENTRIES = "forward", "encode", "decode"


def accelerate(model: Model) -> Model:
    """Run the model on voxkern's kernels, fused by what it does, and return it.

    Classes, parameters, `state_dict` keys and hooks stay. Results keep their strides.
    """
    _check(model)
    outermost: set[nn.Module] = {model}
    for module in model.modules():
        unpickling.strip(module)
        if not mark(module, module in outermost) and module in outermost:
            outermost.update(module.children())
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return the same model."""
    _check(model)
    for module in model.modules():
        unpickling.strip(module)
        vars(module).pop(attach.MARK, None)
    return model


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


class _Mark(NamedTuple):
    methods: tuple[tuple[type, str], ...]  # that are wrapped for it
    is_whole: bool  # the model, and not a part of it

    def __reduce__(self) -> Any:
        """Another process must wrap them too."""
        named = [method for method in self.methods if "<locals>" not in method[0].__qualname__]
        return _wrapped, (tuple(named), self.is_whole)


def mark(module: nn.Module, is_whole: bool = False) -> bool:
    """Returns whether it has a method to wrap. Most of PyTorch's own modules have none."""
    kind = type(module)
    inner = [each.method for each in layers.STAND_INS if issubclass(kind, each.layers)]
    methods = [
        (owner, name)
        for name in dict.fromkeys([*_ENTRIES, *inner])
        if (owner := attach.owner_of(kind, name))
        and (inner or owner is nn.Sequential or not owner.__module__.startswith("torch."))
    ]
    if methods:
        is_whole |= getattr(vars(module).get(attach.MARK), "is_whole", False)
        vars(module)[attach.MARK] = _wrapped(tuple(methods), is_whole)
    return bool(methods)


def _wrapped(methods: tuple[tuple[type, str], ...], is_whole: bool) -> _Mark:
    for owner, name in methods:
        if attach.owner_of(owner, name) is owner:  # a pickle may outlive a library's version
            attach.wrap(owner, name, _call)
    return _Mark(methods, is_whole)


def _call(wrapper: Any, stock: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or thread.trains:
        return _by_stand_in(wrapper, stock, module, args, kwargs)
    if thread.stock or torch._C._is_tracing():
        return stock(module, *args, **kwargs)
    if not _needs_gradients(module, args, kwargs):
        settle([args, kwargs])
        return call_without_gradients(stock, module, args, kwargs)
    thread.trains = True
    try:
        result = _by_stand_in(wrapper, stock, module, args, kwargs)
    finally:
        thread.trains = False
    if module._voxkern.is_whole:
        settle(result)
    return result


def _needs_gradients(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    if not torch.is_grad_enabled():
        return False
    # A DataParallel replica holds its weights as plain attributes, out of sight.
    return (
        any(tensor.requires_grad for tensor in tensors_in([args, kwargs]))
        or any(parameter.requires_grad for parameter in module.parameters())
        or getattr(module, "_is_replica", False)
    )


def _by_stand_in(wrapper: Any, stock: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    stand_in = _stand_in_for(type(module), wrapper)
    if stand_in is None:
        return stock(module, *args, **kwargs)
    return stand_in(module, stock)(*args, **kwargs)


def _stand_in_for(kind: type, wrapper: Any) -> type[StandIn] | None:
    """None for a call through `super()`, too."""
    for stand_in in layers.STAND_INS:
        if issubclass(kind, stand_in.layers) and getattr(kind, stand_in.method) is wrapper:
            return stand_in
    if not torch.compiler.is_compiling() and getattr(kind, "forward", None) is wrapper:
        return recipes.RecipeForward if recipes.has_recipe(kind) else None
    return None


def __getattr__(name: str) -> Any:
    """Pickles of the first release name these here."""
    if name in ("_settle_outputs", "_scriptable", "_replica"):
        return getattr(unpickling, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
