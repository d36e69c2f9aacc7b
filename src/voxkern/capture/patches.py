"""Detecting PyTorch functions that a program has monkey-patched.

PyTorch's Python functions, and a tensor's methods, look themselves up by name to call a mode. The
mode is then given the patch that has just called them, and would run it a second time. A builtin
function passes itself, so its patch runs once, unless a translation skips the code that calls it.
"""

import functools
from collections.abc import Iterator
from inspect import isclass
from itertools import repeat
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.runtime import torch_internals as internals

_BUILTINS = {name for name, value in vars(F).items() if isinstance(value, BuiltinFunctionType)}
# Tensor methods that exist only in Python. Methods that libraries add never reach a mode.
_PYTHON_METHODS = (
    "backward dim_order is_shared lu module_load register_hook resize resize_as share_memory_ "
    "storage unique unique_consecutive"
)
_ONLY_FOR_SHOW = "__repr__", "__str__", "__format__"
_NATIVE = BuiltinFunctionType, MethodDescriptorType, GetSetDescriptorType, type(object.__init__)
_OWNERS_OF_OPS = torch, internals.nn_functions, torch.linalg, F, Tensor

_unpatched: dict[Any, dict[str, Any]] = {}  # the attributes of F and Tensor, before any patch


class Snapshot(NamedTuple):
    """The values of some attributes at one time, to detect a later patch."""

    owners: tuple[Any, ...]
    names: tuple[str, ...]
    values: list[Any]

    @classmethod
    def of(cls, values: dict[tuple[Any, str], Any]) -> "Snapshot":
        owners, names = zip(*values, strict=True)
        return cls(owners, names, list(values.values()))

    def has_changed(self) -> bool:
        return list(map(getattr, self.owners, self.names, repeat(None))) != self.values


def callees_of(function: Any) -> Snapshot | None:
    """The ops that a Python function of PyTorch's calls. One already patched counts as changed."""
    found: dict[tuple[Any, str], Any] = {}
    waiting = [function]
    while waiting:
        for owner, name in _named_in(waiting.pop()):
            if (owner, name) not in found:
                value = getattr(owner, name)
                found[owner, name] = None if is_foreign(value) else value
                waiting.append(found[owner, name])
    return Snapshot.of(found) if found else None


def _named_in(function: Any) -> Iterator[tuple[Any, str]]:
    """Each op that the function may name. Bytecode does not say on which owner, so all count."""
    if type(function) is FunctionType:
        for name in function.__code__.co_names:
            for owner in _OWNERS_OF_OPS:
                # Only ops: asking `torch` for another name could import Dynamo, and Triton with it.
                value = hasattr(torch.ops.aten, name) and getattr(owner, name, None)
                if callable(value) and not isclass(value):
                    yield owner, name


def unsupported() -> str:
    return _unsupported_among(tuple(map(id, (*vars(F).values(), *vars(Tensor).values()))))


def stock_of(function: Any) -> Any:
    """The function that a patch has replaced since the recording began."""
    if type(function) in _NATIVE or not is_foreign(function):
        return function
    replaced = {
        name: before.get(name) or getattr(Tensor.__base__, name, function)
        for owner, before in _unpatched.items()
        for name, value in vars(owner).items()
        if value is not before.get(name) and _is_handed_over_as(function, value)
    }
    if len(set(replaced.values())) > 1:
        raise RuntimeError(
            f"one patch has replaced {' and '.join(replaced)} during an accelerated call, so "
            f"voxkern cannot tell which of them it called. Give each its own function."
        )
    return next(iter(replaced.values()), function)


def _is_handed_over_as(function: Any, value: Any) -> bool:
    """Whether a mode gets `function` for attribute `value`. A `partialmethod` makes new ones."""
    if isinstance(value, functools.partialmethod):
        return value in getattr(function, "__dict__", {}).values()
    return value is function


@functools.lru_cache(maxsize=1)
def _unsupported_among(_: tuple[int, ...]) -> str:
    for name, value in _overridable():
        if is_foreign(value):
            return f"{name} is patched"
    _unpatched.update({owner: dict(vars(owner)) for owner in (F, Tensor)})
    return ""


def _overridable() -> Iterator[tuple[str, Any]]:
    for name, value in vars(F).items():
        if name[0].islower() and name not in _BUILTINS:
            yield f"torch.nn.functional.{name}", value
    for name, value in vars(Tensor).items():
        is_operator = name.startswith("__") and name not in _ONLY_FOR_SHOW
        is_stocks = hasattr(Tensor.__base__, name) or name in _PYTHON_METHODS.split()
        if is_operator or (name[0] != "_" and is_stocks):
            yield f"torch.Tensor.{name}", value


def is_foreign(value: Any) -> bool:
    """Whether calling `value` runs code from outside PyTorch. `functools.wraps` copies a function's
    module, so this goes by its globals, and PyTorch's own decorators may wrap a patch.
    """
    if type(value) is FunctionType:
        package = value.__globals__.get("__name__", "").partition(".")[0]
        return package != "torch" or is_foreign(getattr(value, "__wrapped__", None))
    if isinstance(value, property):
        return is_foreign(value.fget)
    if isinstance(value, (classmethod, staticmethod)):
        return is_foreign(value.__func__)
    return not isinstance(value, _NATIVE) and (callable(value) or hasattr(value, "__get__"))
