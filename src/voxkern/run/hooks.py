"""Finding a program's models as it builds them, and becoming `torch.compile`'s default backend.

A hook on every module's call would slow a transformer, and would miss `decode`. So the classes of
the modules that hold a convolution are wrapped, as `accelerate` wraps them, and no others.
"""

import functools
import weakref
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from voxkern.capture.accelerate import offer_class, set_adopter
from voxkern.run.adoption import Adoption, Note, is_sliding_layer
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.backend import set_default_backend

_CONTAINERS = nn.Module, nn.ModuleList, nn.ModuleDict, nn.Sequential


def install(backend: str, note: Note) -> None:
    set_default_backend(backend)
    set_adopter(Adoption(note))
    _Holders().watch()
    _precede_inductor(note)


def _precede_inductor(note: Note) -> None:
    """The backend stays Inductor's own object, with its settings, its reset and its pickle."""
    stock = internals.inductor.__call__

    @functools.wraps(stock)
    def call(backend: Any, module: Any, inputs: Any, **settings: Any) -> Any:
        from voxkern.run.compiling import compile_graph  # importing Inductor takes seconds

        inductor = functools.partial(stock, backend, **settings)
        if type(backend) is not internals.inductor:  # AOTInductor's library must stand alone
            return inductor(module, inputs)
        return compile_graph(note, inductor, module, inputs)

    internals.inductor.__call__ = call


class _Holders:
    """Offers the class of each module that comes to hold a convolution."""

    def __init__(self) -> None:
        self._holders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # Of the other containers: a model may register an empty list first, and fill it later.
        self._parents = WeakIdKeyDictionary()

    def watch(self) -> None:
        register_module_parameter_registration_hook(lambda module, *_: self._look_at(module))
        register_module_module_registration_hook(lambda parent, _, child: self._link(parent, child))
        set_state = nn.Module.__setstate__

        @functools.wraps(set_state)
        def unpickled(module: nn.Module, state: dict[str, Any]) -> None:
            set_state(module, state)  # which registers nothing
            self._look_at(module)
            for child in state.get("_modules", {}).values():
                self._link(module, child)

        nn.Module.__setstate__ = unpickled  # type: ignore[method-assign]

    def _look_at(self, module: nn.Module) -> None:
        if not is_compiling() and is_sliding_layer(module):
            self._add(module)

    def _link(self, parent: nn.Module, child: nn.Module | None) -> None:
        """A forward that slices its list of layers comes here for each, on every call."""
        if is_compiling():
            return
        if id(child) in self._holders:
            self._add(parent)
        elif type(child) in _CONTAINERS:
            parents = self._parents.setdefault(child, [])
            parents[:] = *(each for each in parents if each() is not None), weakref.ref(parent)

    def _add(self, module: nn.Module) -> None:
        if id(module) not in self._holders:
            self._holders[id(module)] = module
            offer_class(type(module))
            for reference in self._parents.pop(module, ()):
                if (parent := reference()) is not None:
                    self._add(parent)
