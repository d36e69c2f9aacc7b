"""diffusers' `AutoencoderKL`, the image VAE of Stable Diffusion and its successors."""

from typing import Any

from torch import Tensor

from voxkern.models.activation import pass_on
from voxkern.models.recipes.block import (
    CONV2D,
    GROUP_NORM,
    IDLE_DROPOUT,
    SILU,
    Block,
    can_fold_upsampling,
)
from voxkern.models.recipes.forward import recipe
from voxkern.models.recipes.steps import conv, group_norm

RESNET = Block(
    "ResnetBlock2D",
    lambda block: (
        block.upsample is None
        and block.downsample is None
        and block.time_emb_proj is None
        and block.time_embedding_norm != "scale_shift"
        and block.output_scale_factor == 1
    ),
    norm1=GROUP_NORM,
    conv1=CONV2D,
    norm2=GROUP_NORM,
    conv2=CONV2D,
    nonlinearity=SILU,
    dropout=IDLE_DROPOUT,
    conv_shortcut=(CONV2D, None),
)
UPSAMPLE = Block(
    "Upsample2D",
    lambda block: block.interpolate and block.use_conv and can_fold_upsampling(block.conv),
    norm=(None,),
    conv=CONV2D,
)
DOWNSAMPLE = Block("Downsample2D", lambda block: block.use_conv, norm=(None,), conv=CONV2D)


@recipe(RESNET)
def resnet(block: Any, input: Tensor, temb: Any, *args: Any, **kwargs: Any) -> Any:
    if temb is not None:
        return NotImplemented
    hidden = conv(block.conv1, group_norm(block.norm1, input))
    hidden = group_norm(block.norm2, hidden)
    skip = input if block.conv_shortcut is None else conv(block.conv_shortcut, input)
    return pass_on(conv(block.conv2, hidden, residual=skip), input, block.conv2.weight)


@recipe(UPSAMPLE)
def upsample(block: Any, input: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Any:
    if output_size is not None:
        return NotImplemented
    return pass_on(conv(block.conv, input, upsample=2), input, block.conv.weight)


@recipe(DOWNSAMPLE)
def downsample(block: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    padding = ((0, 1), (0, 1)) if block.padding == 0 else ()
    return pass_on(conv(block.conv, input, padding), input, block.conv.weight)
