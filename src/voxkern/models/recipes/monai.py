"""MONAI's `Convolution` block, which most of its networks are built from, and `BasicUNet`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.models.recipes.block import IDLE_DROPOUTS, Block
from voxkern.models.recipes.forward import recipe
from voxkern.models.recipes.unet_steps import ACTIVATION, CONV, NORM, conv_norm

ADN = Block(
    "ADN",
    lambda adn: "".join(adn._modules).replace("D", "") in ("N", "NA"),
    N=NORM,
    D=(*IDLE_DROPOUTS, None),
    A=(*ACTIVATION, None),
)
CONVOLUTION = Block(
    "Convolution", lambda block: list(block._modules) == ["conv", "adn"], conv=CONV, adn=ADN
)


@recipe(CONVOLUTION)
def convolution(block: Any, input: Tensor) -> Any:
    conv, adn = block
    if input.dim() != conv.weight.dim():
        return NotImplemented
    return conv_norm(conv, adn.N, adn._modules.get("A"), input)


@recipe(Block("UpCat"))
def up_cat(block: Any, input: Tensor, x_e: Tensor | None) -> Any:
    """The stock block pads, and so copies, even where the sizes already match."""
    if not isinstance(x_e, Tensor) or x_e.dim() != input.dim():
        return NotImplemented
    with torch._C._EnableTorchFunction():
        upsampled = block.upsample(input)
        sizes = zip(x_e.shape[:1:-1], upsampled.shape[:1:-1], strict=True)
        sides = [side for wanted, size in sizes for side in (0, int(wanted != size))]
        if block.is_pad and any(sides):
            upsampled = F.pad(upsampled, sides, "replicate")
        return block.convs(torch.cat([x_e, upsampled], 1))
