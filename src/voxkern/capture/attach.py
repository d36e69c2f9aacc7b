"""Intercepting the calls of a module's methods.

Hooks would miss `encode` and `decode`. A method set on the instance would make a cycle, which keeps
the weights alive after `del`, and would follow the original through `copy.copy`. So a method is
wrapped once, on the class that defines it, and only acts for instances that carry a mark.
Under `voxkern run` the class has a mark too, for all of its instances that are not being compiled.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

MARK = "_voxkern"
ANY_INSTANCE = True  # the mark of a class

# A handler takes the original method, the module, and the call's arguments and keywords.
Handler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_wrappers: weakref.WeakSet[FunctionType] = weakref.WeakSet()


def owner_of(kind: type, name: str) -> type | None:
    """The class that defines the method, if it is a plain Python function."""
    owner = next((base for base in kind.__mro__ if name in vars(base)), None)
    return owner if owner and isinstance(vars(owner)[name], FunctionType) else None


def wrap(owner: type, name: str, handler: Handler) -> None:
    stock = vars(owner)[name]
    if stock in _wrappers:
        return
    scope: dict[str, Any] = {}
    exec(compile(_source(stock), f"<voxkern {stock.__qualname__}>", "exec"), scope)
    method = scope["define"](stock, handler, torch.compiler.is_compiling)
    # TorchScript compiles the stock source, but looks its names up in the wrapper's globals.
    code = method.__code__.replace(co_name=name, co_qualname=stock.__qualname__)
    wrapper: Any = FunctionType(
        code, stock.__globals__, None, stock.__defaults__, method.__closure__
    )
    wrapper.__kwdefaults__ = stock.__kwdefaults__
    _wrappers.add(functools.update_wrapper(wrapper, stock))  # type: ignore[arg-type]
    if not hasattr(owner, MARK):
        setattr(owner, MARK, None)  # so that asking an unmarked instance is quick
    setattr(owner, name, wrapper)


def _source(stock: FunctionType) -> str:
    """The source of a wrapper with the same parameters as `stock`. `torch.fx` edits the code object
    to take each by position, and passes a proxy for `*args` or `**kwargs`, which means empty.
    """
    signature = inspect.signature(FunctionType(stock.__code__, {}, closure=stock.__closure__))
    positional, named = "", ""
    for name, parameter in signature.parameters.items():
        if parameter.kind == parameter.VAR_POSITIONAL:
            positional += f"*({name} if _isinstance({name}, _tuple) else ()), "
        elif parameter.kind == parameter.VAR_KEYWORD:
            named += f"**({name} if _isinstance({name}, _dict) else {{}})"
        elif parameter.kind == parameter.KEYWORD_ONLY:
            named += f"{name!r}: {name}, "
        else:
            positional += f"{name}, "
    return f"""
def define(_stock, _handle, _is_compiling):
    _getattr, _isinstance, _tuple, _dict = getattr, isinstance, tuple, dict

    def method{signature}:
        _args, _kwargs = ({positional}), {{{named}}}
        _mark = _getattr(_args[0], {MARK!r}, None) if _args else None
        if _mark is None or (_mark is {ANY_INSTANCE} and _is_compiling()):
            return _stock(*_args, **_kwargs)
        return _handle(_stock, _args[0], _args[1:], _kwargs)
    return method
"""
