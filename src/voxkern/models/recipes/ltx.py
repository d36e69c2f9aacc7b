"""diffusers' `AutoencoderKLLTXVideo`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from voxkern.models.activation import pass_on
from voxkern.models.recipes.block import CONV3D, IDLE_DROPOUT, SILU, Block
from voxkern.models.recipes.forward import recipe
from voxkern.models.recipes.steps import REPEAT_FRAMES, Rms, call, conv, depth_to_space
from voxkern.permute.ops import contiguous

CAUSAL = Block("LTXVideoCausalConv3d", lambda layer: layer.conv.padding[0] == 0, conv=CONV3D)
RMS_NORM = Block("RMSNorm")
RESNET = Block(
    "LTXVideoResnetBlock3d",
    norm1=RMS_NORM,
    conv1=CAUSAL,
    norm2=RMS_NORM,
    conv2=CAUSAL,
    nonlinearity=SILU,
    dropout=IDLE_DROPOUT,
    norm3=(Block(nn.LayerNorm), None),
    conv_shortcut=(CAUSAL, None),
)
UPSAMPLER = Block("LTXVideoUpsampler3d", conv=CAUSAL)
DECODER = Block("LTXVideoDecoder3d", norm_out=RMS_NORM, conv_act=SILU, conv_out=CAUSAL)


def _causal(layer: Any, input: Tensor, **fused: Any) -> Tensor:
    reach = layer.kernel_size[0] - 1
    sides = (reach, 0) if layer.is_causal else (reach // 2, reach // 2)
    return conv(layer.conv, input, (sides,), REPEAT_FRAMES, **fused)


def _norm(layer: Any, shift: Any = None, scale: Any = None) -> Rms:
    modulation = () if scale is None else (1 + scale, shift)
    return Rms(layer.eps, layer.weight, layer.bias, modulation)


def _shifts_and_scales(block: Any, temb: Any) -> tuple[Tensor, ...]:
    table = block.scale_shift_table
    if table is None:
        return ()
    return tuple((temb.unflatten(1, (len(table), -1)) + table[..., None, None, None]).unbind(1))


def _add_noise(hidden: Tensor, strength: Tensor | None, generator: Any) -> Tensor:
    if strength is None:
        return hidden
    like = {"device": hidden.device, "dtype": hidden.dtype}
    noise = torch.randn(hidden.shape[-2:], generator=generator, **like)  # type: ignore[call-overload]
    return hidden.addcmul_(noise, strength[:, None])


@recipe(CAUSAL)
def causal(layer: Any, input: Tensor) -> Tensor:
    return pass_on(_causal(layer, input), None, layer.conv.weight)


@recipe(RESNET)
def resnet(block: Any, input: Tensor, temb: Any = None, generator: Any = None) -> Tensor:
    timing = _shifts_and_scales(block, temb)
    hidden, norm2 = _norm(block.norm1, *timing[:2])(input), _norm(block.norm2, *timing[2:])
    if block.per_channel_scale1 is None:
        hidden = _causal(block.conv1, hidden, then=norm2)
    else:
        hidden = norm2(
            _add_noise(_causal(block.conv1, hidden), block.per_channel_scale1, generator)
        )
    skip = input if block.norm3 is None else block.norm3(input.movedim(1, -1)).movedim(-1, 1)
    skip = skip if block.conv_shortcut is None else _causal(block.conv_shortcut, skip)
    output = _causal(block.conv2, hidden, residual=skip)
    output = _add_noise(output, block.per_channel_scale2, generator)
    return pass_on(output, None, block.conv2.conv.weight)


@recipe(UPSAMPLER)
def upsampler(block: Any, input: Tensor) -> Tensor:
    """The residual is shuffled like the result, so it is added first, and both move at once."""
    repeats = math.prod(block.stride) // block.upscale_factor
    skip = torch.cat([input] * repeats, 1) if block.residual else None
    blocks = _causal(block.conv, input, residual=skip).unflatten(1, (-1, *block.stride))
    output = depth_to_space(blocks)
    return pass_on(output[:, :, block.stride[0] - 1 :], None)


@recipe(DECODER)
def decoder(block: Any, input: Tensor, temb: Any = None) -> Any:
    if torch.is_grad_enabled():  # the children that are only called may need gradients
        return NotImplemented
    hidden = call(block.conv_in, input)
    if block.timestep_scale_multiplier is not None:
        temb = temb * block.timestep_scale_multiplier
    for stage in (block.mid_block, *block.up_blocks):
        hidden = call(stage, hidden, temb)
    timing: tuple[Tensor, ...] = ()
    if block.time_embedder is not None:
        sizes = {"resolution": None, "aspect_ratio": None, "batch_size": len(hidden)}
        temb = call(block.time_embedder, temb.flatten(), hidden_dtype=hidden.dtype, **sizes)
        timing = _shifts_and_scales(block, temb.view(len(hidden), -1, 1, 1, 1))
    patches = _causal(block.conv_out, _norm(block.norm_out, *timing)(hidden))
    patches = patches.unflatten(1, (-1, block.patch_size_t, block.patch_size, block.patch_size))
    video = contiguous(patches.permute(0, 1, 5, 2, 6, 4, 7, 3))  # columns come before rows
    return video.flatten(6, 7).flatten(4, 5).flatten(2, 3)
