"""Running a recipe in place of a block's `forward`, or stepping aside to the layer level."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from voxkern.models.recipes import upstream
from voxkern.models.recipes.block import Block
from voxkern.models.stand_in import StandIn
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch

Function = TypeVar("Function", bound=Callable[..., Any])

_RECIPES: dict[object, tuple[Block, Callable[..., Any]]] = {}


def recipe(block: Block) -> Callable[[Function], Function]:
    """Register a function that takes the module, and then the arguments of its `forward`.

    It sees activations as they lie. Until it has changed anything, it may return NotImplemented for
    arguments that it does not cover.
    """

    def register(function: Function) -> Function:
        _RECIPES[block.kind] = block, function
        return function

    return register


def has_recipe(kind: type) -> bool:
    return kind.__name__ in _RECIPES and upstream.is_listed(kind)


class RecipeForward(StandIn):
    """It checks the block on every call: hooks and adapters come and go after `accelerate`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = type(self.module).__name__
        block, function = _RECIPES[name]
        calls = trace.recording.calls
        with torch._C.DisableTorchFunctionSubclass():
            reason = _obstacle(block, self.module, args, kwargs)
            if reason is None:
                first = len(calls or ())
                result = function(self.module, *args, **kwargs)
                if result is not NotImplemented:
                    if calls:
                        calls[first:] = [replace(c, fused=c.fused or name) for c in calls[first:]]
                    return result
                reason = "the call has arguments that the recipe does not cover"
            if calls is not None and args and isinstance(args[0], Tensor):
                trace.note(name, LeftToTorch(reason), args[0])
        return self.stock(*args, **kwargs)


def _obstacle(
    block: Block, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str | None:
    input = args[0] if args else None
    if not isinstance(input, Tensor) or input.dim() not in (4, 5):
        return "the first argument is not a batch"
    if reason := routing.layer_obstacle(input.device):
        return reason
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    parameters: list[Tensor | None] = []
    if reason := block.misfit(module, parameters, "") or routing.obstacle(*tensors, *parameters):
        return reason
    if input.numel() == 0:
        return "the input is empty"
    if _has_global_hooks():
        return "a global hook is registered"
    return None


def _has_global_hooks() -> bool:
    """Other than those of `explain`."""
    hooks = (
        global_hooks._global_forward_hooks,
        global_hooks._global_forward_pre_hooks,
        global_hooks._global_backward_hooks,
        global_hooks._global_backward_pre_hooks,
    )
    modules = [getattr(hook, "__module__", "") for kind in hooks for hook in kind.values()]
    return any(name != "voxkern.models.explain" for name in modules)
