"""diffusers' `AutoencoderKLHunyuanVideo`."""

from typing import Any

from torch import Tensor

from voxkern.models.activation import pass_on
from voxkern.models.recipes.block import (
    CONV3D,
    GROUP_NORM,
    IDLE_DROPOUT,
    SILU,
    Block,
    can_fold_upsampling,
)
from voxkern.models.recipes.forward import recipe
from voxkern.models.recipes.steps import conv, group_norm, pairs

CAUSAL = Block(
    "HunyuanVideoCausalConv3d",
    lambda layer: layer.pad_mode == "replicate" and not any(layer.conv.padding),
    conv=CONV3D,
)
RESNET = Block(
    "HunyuanVideoResnetBlockCausal3D",
    norm1=GROUP_NORM,
    conv1=CAUSAL,
    norm2=GROUP_NORM,
    conv2=CAUSAL,
    nonlinearity=SILU,
    dropout=IDLE_DROPOUT,
    conv_shortcut=(CAUSAL, None),
)
UPSAMPLE = Block(
    "HunyuanVideoUpsampleCausal3D",
    lambda block: set(block.upsample_factor) <= {1, 2} and can_fold_upsampling(block.conv.conv),
    conv=CAUSAL,
)


def _causal(layer: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
    return conv(layer.conv, input, pairs(layer.time_causal_padding), "replicate", residual=residual)


@recipe(CAUSAL)
def causal(layer: Any, input: Tensor) -> Tensor:
    return pass_on(_causal(layer, input), input, layer.conv.weight)


@recipe(RESNET)
def resnet(block: Any, input: Tensor) -> Tensor:
    hidden = _causal(block.conv1, group_norm(block.norm1, input))
    hidden = group_norm(block.norm2, hidden)
    skip = input if block.conv_shortcut is None else _causal(block.conv_shortcut, input)
    return pass_on(_causal(block.conv2, hidden, skip), None, block.conv2.conv.weight)


@recipe(UPSAMPLE)
def upsample(block: Any, input: Tensor) -> Tensor:
    """Upstream does not double the first frame. Here its double is one of the padding frames."""
    layer, factors = block.conv.conv, tuple(map(int, block.upsample_factor))
    (before, after), *plane = pairs(block.conv.time_causal_padding)
    padding = ((before + 1 - factors[0], after), *plane)
    return pass_on(conv(layer, input, padding, "replicate", upsample=factors), None, layer.weight)
