"""diffusers' `AutoencoderKLCogVideoX`. Its blocks return the frames that the next chunk needs."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxkern.models.activation import pass_on
from voxkern.models.recipes.block import (
    CONV2D,
    GROUP_NORM,
    IDLE_DROPOUT,
    SILU,
    Block,
    can_fold_upsampling,
    is_plain_conv,
)
from voxkern.models.recipes.forward import recipe
from voxkern.models.recipes.steps import REPEAT_FRAMES, conv, group_norm, last_frames, pairs
from voxkern.runtime import nonlinearity

Cache = dict[str, Any]

SAFE_CONV = Block("CogVideoXSafeConv3d", is_plain_conv)  # its chunking only saves cuDNN's memory
CAUSAL = Block("CogVideoXCausalConv3d", conv=SAFE_CONV)
SPATIAL_NORM = Block(
    "CogVideoXSpatialNorm3D",
    lambda norm: norm.conv_y.conv.kernel_size == norm.conv_b.conv.kernel_size == (1, 1, 1),
    norm_layer=GROUP_NORM,
    conv_y=CAUSAL,
    conv_b=CAUSAL,
)
RESNET = Block(
    "CogVideoXResnetBlock3D",
    norm1=(GROUP_NORM, SPATIAL_NORM),
    conv1=CAUSAL,
    norm2=(GROUP_NORM, SPATIAL_NORM),
    conv2=CAUSAL,
    nonlinearity=SILU,
    dropout=IDLE_DROPOUT,
    conv_shortcut=(SAFE_CONV, None),
)
UPSAMPLE = Block("CogVideoXUpsample3D", lambda block: can_fold_upsampling(block.conv), conv=CONV2D)
DOWNSAMPLE = Block("CogVideoXDownsample3D", conv=CONV2D)


def _causal(
    layer: Any, input: Tensor, earlier: Tensor | None, residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    if layer.pad_mode == "replicate":
        padding = pairs(layer.time_causal_padding)
        return conv(layer.conv, input, padding, "replicate", residual=residual), None
    count = layer.time_kernel_size - 1
    if count == 0:
        return conv(layer.conv, input, residual=residual), None
    if earlier is None:
        output = conv(layer.conv, input, ((count, 0),), REPEAT_FRAMES, residual=residual)
        earlier = input[:, :, :1].expand(-1, -1, count, -1, -1)
    else:
        output = conv(layer.conv, input, earlier=earlier.to(input.dtype), residual=residual)
    return output, last_frames(input, earlier, count, private=False)


def _norm(layer: Any, input: Tensor, latent: Any, **options: Any) -> Tensor:
    """Upstream upsamples the latent and then mixes its channels. The other order is far cheaper."""
    if type(layer) is nn.GroupNorm:
        return group_norm(layer, input, **options)
    frames, plane = input.shape[2], latent.shape[3:]
    if input.shape[3] % plane[0] or input.shape[4] % plane[1]:
        plane = input.shape[3:]
    if frames > 1 and frames % 2:  # the first frame stands alone
        parts = (latent[:, :, :1], 1), (latent[:, :, 1:], frames - 1)
        latent = torch.cat([F.interpolate(part, (count, *plane)) for part, count in parts], 2)
    elif frames % latent.shape[2] or plane != latent.shape[3:]:
        latent = F.interpolate(latent, (frames, *plane))
    scale, shift = conv(layer.conv_y.conv, latent), conv(layer.conv_b.conv, latent)
    return group_norm(layer.norm_layer, input, scale, shift, **options)


@recipe(CAUSAL)
def causal(layer: Any, input: Tensor, conv_cache: Tensor | None = None) -> tuple[Tensor, Any]:
    output, kept = _causal(layer, input, conv_cache)
    return pass_on(output, input, layer.conv.weight), kept


@recipe(SPATIAL_NORM)
def spatial_norm(
    layer: Any, input: Tensor, zq: Tensor, conv_cache: Cache | None = None
) -> tuple[Tensor, Cache]:
    output = _norm(layer, input, zq, activation=nonlinearity.IDENTITY)
    return pass_on(output, input), {}


@recipe(RESNET)
def resnet(
    block: Any, input: Tensor, temb: Any = None, zq: Any = None, conv_cache: Cache | None = None
) -> Any:
    if temb is not None:
        return NotImplemented
    earlier, kept = conv_cache or {}, {}
    hidden = _norm(block.norm1, input, zq)
    hidden, kept["conv1"] = _causal(block.conv1, hidden, earlier.get("conv1"))
    hidden = _norm(block.norm2, hidden, zq)
    skip = input if block.in_channels == block.out_channels else conv(block.conv_shortcut, input)
    output, kept["conv2"] = _causal(block.conv2, hidden, earlier.get("conv2"), skip)
    return pass_on(output, input, block.conv2.conv.weight), kept


@recipe(UPSAMPLE)
def upsample(block: Any, input: Tensor) -> Tensor:
    frames = input.shape[2]
    doubles = block.compress_time and frames > 1
    output = conv(block.conv, input, upsample=(1 + doubles, 2, 2))
    return pass_on(output[:, :, 1:] if doubles and frames % 2 else output, input, block.conv.weight)


@recipe(DOWNSAMPLE)
def downsample(block: Any, input: Tensor) -> Tensor:
    """The mean of two frames goes into the filter. An odd first frame pairs with itself."""
    layer, padding = block.conv, ((0, 0), (0, 1), (0, 1))
    if block.compress_time:
        padding = ((input.shape[2] % 2, 0), *padding[1:])
        layer = SimpleNamespace(
            weight=(layer.weight / 2).unsqueeze(2).expand(-1, -1, 2, -1, -1),
            bias=layer.bias,
            stride=(2, *layer.stride),
            padding=(0, *layer.padding),
            dilation=(1, *layer.dilation),
            groups=layer.groups,
        )
    output = conv(layer, input, padding, REPEAT_FRAMES)
    return pass_on(output, None if block.compress_time else input, block.conv.weight)
