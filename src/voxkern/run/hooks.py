"""Finding a program's models as it builds them, and becoming `torch.compile`'s default backend.

A hook on every module's call would slow a transformer, and would miss `decode`. So the classes of
the modules that hold a convolution are wrapped, as `accelerate` wraps them, and no others.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from voxkern.capture.accelerate import offer_class
from voxkern.run.adoption import Adoption, Note, is_sliding_layer
from voxkern.runtime.backend import set_default_backend


def install(backend: str, note: Note) -> None:
    set_default_backend(backend)
    adoption = Adoption(note)
    _Holders(functools.partial(offer_class, adopter=adoption)).watch()

    def voxkern(*graph: Any, **settings: Any) -> Any:
        from voxkern.run.compiling import compile_graph  # importing Inductor takes seconds

        return compile_graph(note, *graph, **settings)

    # A wrapper would miss those who already hold the function.
    torch.compile.__kwdefaults__["backend"] = voxkern  # type: ignore[index]


class _Holders:
    """Calls `found` with the class of each module that comes to hold a convolution."""

    def __init__(self, found: Callable[[type], None]) -> None:
        self._found = found
        self._holders = WeakIdKeyDictionary()  # as a set
        # Of the other modules: a model may register an empty list first, and fill it later.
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
        if is_sliding_layer(module):
            self._add(module)

    def _link(self, parent: nn.Module, child: nn.Module | None) -> None:
        if child is None:
            return
        if child in self._holders:
            self._add(parent)
        else:
            self._parents.setdefault(child, []).append(weakref.ref(parent))

    def _add(self, module: nn.Module) -> None:
        if module not in self._holders:
            self._holders[module] = True
            self._found(type(module))
            for reference in self._parents.pop(module, ()):
                if (parent := reference()) is not None:
                    self._add(parent)
