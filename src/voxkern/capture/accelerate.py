"""Switching a model to our ops and back, in place."""

import copyreg
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import nn

from voxkern.capture import attach
from voxkern.capture.other_backends import OurConvolutions
from voxkern.capture.outermost import call_without_gradients, forget_calls, tensors_in, thread
from voxkern.capture.sharing import check_group
from voxkern.capture.training import call_with_gradients
from voxkern.runtime import torch_internals as internals

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Model = TypeVar("Model", bound=nn.Module)
# It takes the handler that accelerates a call, and that handler's arguments.
Adopter = Callable[[attach.Handler, Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_ENTRIES = "forward", "encode", "decode"
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d
_NORMS = nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm
# PyTorch's own modules that are worth wrapping, as a program may call them directly.
_LAYERS = *_CONVOLUTIONS, *_NORMS, nn.MaxPool3d, nn.Sequential

# Upgrades for modules from old pickles. Loading one imports `voxkern.models`, which adds to this.
MIGRATIONS: list[Callable[[nn.Module], None]] = []

_adopter: Adopter | None = None


def accelerate(model: Model, *, group: "ProcessGroup | None" = None) -> Model:
    """Run the model on voxkern's kernels, fused by what it does, and return it.

    Classes, parameters, `state_dict` keys and hooks stay. Results keep their strides.
    With a `group`, its ranks share each call that needs no gradients, which all must make alike.
    """
    check_group(group)
    shared = group if group is not None and group.size() > 1 else None
    for module in _modules_of(model):
        if shared:
            forget_calls(module)
        if methods := _methods_to_wrap(type(module)):
            for owner, name in methods:
                attach.wrap(owner, name, _call)
            vars(module)[attach.MARK] = _Mark(type(module), shared)
    return model


accelerate.__module__ = "voxkern"  # as pickles name it


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return the same model."""
    for module in _modules_of(model):
        vars(module).pop(attach.MARK, None)
    return model


def set_adopter(adopter: Adopter) -> None:
    """From now on, it gets every outermost call of an accelerated model or of an offered class."""
    global _adopter
    _adopter = adopter


def offer_class(kind: type) -> None:
    """Wrap a class, so that the adopter decides for each instance whether it is accelerated."""
    for owner, name in _methods_to_wrap(kind):
        attach.wrap(owner, name, _call)
        setattr(kind, attach.MARK, attach.ANY_INSTANCE)


def _modules_of(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    is_whole = internals.has_submodule_table(model)  # see `_Mark`
    modules = list(model.modules()) if is_whole else [model]
    for migrate in MIGRATIONS:
        for module in modules:
            migrate(module)
    return modules


def _methods_to_wrap(kind: type) -> list[tuple[type, str]]:
    return [
        (owner, name)
        for name in _ENTRIES
        if (owner := attach.owner_of(kind, name))
        and (issubclass(kind, _LAYERS) or not owner.__module__.startswith("torch."))
    ]


class _Mark(NamedTuple):
    kind: type
    group: Any = None  # a pickle leaves it out

    def __deepcopy__(self, _: Any) -> "_Mark":
        return self

    def __reduce__(self) -> Any:
        """The process that unpickles a model must wrap its class too. So it accelerates an empty
        instance and takes that one's mark. The pickle names nothing of ours but `accelerate`.
        """
        kind = next(base for base in self.kind.__mro__ if "<locals>" not in base.__qualname__)
        empty = _Pickled(copyreg._reconstructor, (kind, object, None))  # type: ignore[attr-defined]
        return getattr, (_Pickled(accelerate, (empty,)), attach.MARK, None)


class _Pickled:
    """An object that is unpickled as the result of `function(*arguments)`."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _call(stock: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        if _wants_stock_calls() or not isinstance(module, _CONVOLUTIONS):
            return stock(module, *args, **kwargs)
        with OurConvolutions():
            return stock(module, *args, **kwargs)
    if thread.stock or internals.is_jit_tracing() or internals.is_fx_tracing():
        return stock(module, *args, **kwargs)
    if _adopter:
        return _adopter(_call_accelerated, stock, module, args, kwargs)
    return _call_accelerated(stock, module, args, kwargs)


def _call_accelerated(stock: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _needs_gradients(module, args, kwargs):
        return call_with_gradients(stock, module, args, kwargs)
    group = getattr(getattr(module, attach.MARK), "group", None)
    return call_without_gradients(stock, module, args, kwargs, group)


@internals.constant_for_dynamo  # if Dynamo traced it, some versions would claim to be exporting
def _wants_stock_calls() -> bool:
    return thread.capturing is not None or torch.compiler.is_exporting()


def _needs_gradients(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    if not torch.is_grad_enabled():
        return False
    # A DataParallel replica holds its weights as plain attributes, which `parameters` misses.
    return (
        any(tensor.requires_grad for tensor in tensors_in([args, kwargs]))
        or any(parameter.requires_grad for parameter in module.parameters())
        or internals.is_replica(module)
    )
