"""Running a recipe in place of a block's `forward`, or stepping aside to the layer level."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from voxkern.models.activation import tensors_in
from voxkern.models.recipes import upstream
from voxkern.models.recipes.block import Block
from voxkern.models.stand_in import StandIn
from voxkern.runtime import routing, trace
from voxkern.runtime.backend import LeftToTorch, current_backend

Function = TypeVar("Function", bound=Callable[..., Any])

_RECIPES: dict[object, tuple[Block, Callable[..., Any], bool]] = {}


def recipe(block: Block, *, trains: bool = False) -> Callable[[Function], Function]:
    """Register a function that takes the module, and then the arguments of its `forward`.

    It sees activations as they lie, and runs where gradients are needed only if it `trains`. Until
    it has changed anything, it may return NotImplemented for arguments that it does not cover.
    """

    def register(function: Function) -> Function:
        _RECIPES[block.kind] = block, function, trains
        return function

    return register


def take_over(module: nn.Module) -> None:
    if upstream.name_of(module) in _RECIPES:
        vars(module).setdefault("forward", RecipeForward(module))


class RecipeForward(StandIn):
    """It checks the block on every call: hooks and adapters come and go after `accelerate`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = "" if torch.compiler.is_compiling() else upstream.name_of(self.module)
        if name not in _RECIPES:
            return self.stock(*args, **kwargs)
        block, function, trains = _RECIPES[name]
        calls = trace.recording.calls
        with torch._C.DisableTorchFunctionSubclass():
            reason = _obstacle(block, trains, self.module, args, kwargs)
            if reason is None:
                first = len(calls or ())
                result = function(self.module, *args, **kwargs)
                if result is not NotImplemented:
                    if calls:
                        calls[first:] = [replace(c, recipe=c.recipe or name) for c in calls[first:]]
                    return result
                reason = "the call has arguments that the recipe does not cover"
            if calls is not None and args and isinstance(args[0], Tensor):
                trace.note(name, LeftToTorch(reason), args[0])
        return self.stock(*args, **kwargs)


def _obstacle(
    block: Block, trains: bool, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str | None:
    input = args[0] if args else None
    if not isinstance(input, Tensor) or input.dim() not in upstream.ranks_of(type(module)):
        return "the first argument is not a batch"
    device = input.device
    if (
        reason := routing.layer_obstacle(device)
        if trains
        else routing.obstacle_on(device, current_backend())
    ):
        return reason
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    parameters: list[Tensor | None] = []
    if reason := block.misfit(module, parameters, "") or routing.obstacle(*tensors, *parameters):
        return reason
    if input.numel() == 0:
        return "the input is empty"
    if _has_global_hooks():
        return "a global hook is registered"
    if torch.is_grad_enabled() and not trains:
        # A DataParallel replica holds its weights as plain attributes, out of sight.
        replica = getattr(module, "_is_replica", False)
        if replica or routing.needs_gradient(*parameters, *tensors_in([args, kwargs])):
            return "gradients may be needed"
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
