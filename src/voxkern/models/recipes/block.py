"""What a recipe expects of a module. A recipe skips its children's calls, so it checks them all."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from voxkern.models.layers import ConvForward
from voxkern.models.recipes import upstream
from voxkern.models.stand_in import serves


class Block:
    """A class, a test of its settings, and what each child that the recipe runs itself must be.

    `kind` is a class of PyTorch's, or the name of one in upstream.py.
    """

    def __init__(
        self,
        kind: type | str,
        when: Callable[[Any], object] = lambda module: True,
        **children: "Choice",
    ) -> None:
        self.kind, self._when, self._children = kind, when, children

    def is_kind_of(self, module: object) -> bool:
        if isinstance(self.kind, str):
            return upstream.name_of(module) == self.kind
        return type(module) is self.kind

    def misfit(self, module: nn.Module, parameters: list[Tensor | None], path: str) -> str | None:
        """Why the module, of this kind, is not the known block. Its parameters are collected."""
        if not upstream.has_known_code(module):
            return f"the code of {type(module).__name__} is not a version that voxkern knows"
        for name, expected in self._children.items():
            child = module._modules.get(name)
            if reason := _child_misfit(child, expected, parameters, f"{path}{name}"):
                return reason
        if not self._when(module):
            return f"{path.rstrip('.') or 'the block'} has settings that the recipe does not cover"
        parameters += module._parameters.values()
        return None


# One block, or a choice of them where None means no child.
Choice = Block | tuple[Block | None, ...]


def _child_misfit(
    child: nn.Module | None, expected: Choice, parameters: list[Tensor | None], path: str
) -> str | None:
    for block in expected if isinstance(expected, tuple) else (expected,):
        if block is None and child is None:
            return None
        if block is not None and child is not None and block.is_kind_of(child):
            if _is_hooked(child):
                return f"{path} has a hook"
            return block.misfit(child, parameters, f"{path}.")
    return f"{path} is a {type(child).__name__}"


def _is_hooked(module: nn.Module) -> bool:
    """Offloading libraries replace `forward` on the instance, and `compile` the whole call."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in vars(module)
    )


def sequential(*members: Choice) -> Block:
    children = {str(index): member for index, member in enumerate(members)}
    return Block(
        nn.Sequential, lambda layers: layers._modules.keys() <= children.keys(), **children
    )


def is_plain_conv(conv: Any) -> bool:
    """It pads with zeros, if at all, and nobody has taken its arithmetic from us."""
    ours = serves(ConvForward, conv)
    return ours and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


CONV2D, CONV3D = Block(nn.Conv2d, is_plain_conv), Block(nn.Conv3d, is_plain_conv)
IDLE_DROPOUTS = tuple(
    Block(kind, lambda dropout: not (dropout.training and dropout.p))
    for kind in (nn.Dropout, nn.Dropout2d, nn.Dropout3d)
)
