"""Getting between a module and its callers.

Hooks would miss `encode` and `decode`. A method set on the instance would make a cycle, which keeps
the weights alive after `del`, and would follow the original through `copy.copy`. So a method is
wrapped once, on the class that defines it, and only acts for instances that carry a mark.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

MARK = "_voxkern"

# It takes the wrapper, the stock function, the module, and the call's arguments and keywords.
Handler = Callable[[Any, Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_wrappers: weakref.WeakSet[FunctionType] = weakref.WeakSet()


def owner_of(kind: type, name: str) -> type | None:
    """The class that defines the method, if it is a plain Python function."""
    owner = next((base for base in kind.__mro__ if name in vars(base)), None)
    return owner if owner and isinstance(vars(owner)[name], FunctionType) else None


def wrap(owner: type, name: str, handler: Handler) -> None:
    stock = vars(owner)[name]
    if stock in _wrappers:
        return

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._voxkern is None:
            return stock(self, *args, **kwargs)
        return handler(wrapper, stock, self, args, kwargs)

    # TorchScript compiles the stock source, but looks its names up in the wrapper's globals.
    # Dynamo limits the recompiles of a code object, so each wrapper has its own.
    code = method.__code__.replace(co_name=name, co_qualname=stock.__qualname__)
    wrapper: Any = FunctionType(code, stock.__globals__, closure=method.__closure__)
    functools.update_wrapper(wrapper, stock)
    wrapper.__signature__ = inspect.signature(stock)  # `getfullargspec` does not unwrap
    _wrappers.add(wrapper)
    setattr(owner, MARK, None)
    setattr(owner, name, wrapper)


def unwrapped(function: Any) -> Any:
    ours = isinstance(function, FunctionType) and function in _wrappers
    return function.__wrapped__ if ours else function
