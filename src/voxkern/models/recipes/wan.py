"""diffusers' `AutoencoderKLWan`, 2.1 and 2.2.

The model runs chunk by chunk. Each causal layer has a slot in `feat_cache` for the frames that its
next chunk needs, and `feat_idx` counts the slots. Recipes fill them as upstream does, so a stock
block may take over at any time.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxkern.models.activation import pass_on
from voxkern.models.recipes.block import (
    CONV2D,
    IDENTITY,
    IDLE_DROPOUT,
    SILU,
    Block,
    can_fold_upsampling,
    is_plain_conv,
    sequential,
)
from voxkern.models.recipes.forward import recipe
from voxkern.models.recipes.steps import Rms, call, conv, depth_to_space, last_frames, pairs

_KEPT_FRAMES = 2
_SKIPPED = "Rep"  # upstream's entry after the first chunk, which is not upsampled in time

CAUSAL = Block("WanCausalConv3d", is_plain_conv)
NORM = Block(
    "WanRMS_norm",
    lambda norm: (
        norm.gamma.dim() == 4
        and norm.scale == len(norm.gamma) ** 0.5
        and isinstance(norm.bias, float)
        and norm.bias == 0
    ),
)
RESIDUAL = Block(
    "WanResidualBlock",
    norm1=NORM,
    conv1=CAUSAL,
    norm2=NORM,
    conv2=CAUSAL,
    nonlinearity=SILU,
    dropout=IDLE_DROPOUT,
    conv_shortcut=(CAUSAL, IDENTITY),
)
DOUBLING = Block(
    "WanUpsample", lambda layer: layer.scale_factor == (2, 2) and layer.mode.startswith("nearest")
)
RESAMPLE = Block(
    "WanResample",
    lambda block: block.mode.startswith("down") or can_fold_upsampling(block.resample[1]),
    resample=sequential((DOUBLING, Block(nn.ZeroPad2d)), CONV2D),
    time_conv=(CAUSAL, None),
)
UP = Block("WanUpBlock", resnets=[RESIDUAL], upsamplers=[RESAMPLE])
RESIDUAL_UP = Block(
    "WanResidualUpBlock",
    lambda block: (block.upsampler is None) == (block.avg_shortcut is None),
    resnets=[RESIDUAL],
    upsampler=(RESAMPLE, None),
    avg_shortcut=(Block("DupUp3D"), None),
)
RESIDUAL_DOWN = Block(
    "WanResidualDownBlock",
    resnets=[RESIDUAL],
    downsampler=(RESAMPLE, None),
    avg_shortcut=Block("AvgDown3D"),
)
DECODER = Block(
    "WanDecoder3d",
    conv_in=CAUSAL,
    up_blocks=[(UP, RESIDUAL_UP)],
    norm_out=NORM,
    nonlinearity=SILU,
    conv_out=CAUSAL,
)


class _Cache:
    def __init__(self, feat_cache: list[Any] | None = None, feat_idx: Sequence[int] = (0,)) -> None:
        self.slots: Any = feat_cache
        self.cursor: Any = feat_idx if isinstance(feat_idx, list) else list(feat_idx)

    def peek(self) -> Any:
        return None if self.slots is None else self.slots[self.cursor[0]]

    def replace(self, entry: Any) -> None:
        self.slots[self.cursor[0]] = entry
        self.cursor[0] += 1

    def conv(self, layer: Any, input: Tensor, *, private: bool = True, **fused: Any) -> Tensor:
        earlier = self.peek() if isinstance(self.peek(), Tensor) else None
        earlier = None if earlier is None else earlier.to(input)
        if self.slots is not None:
            self.replace(last_frames(input, earlier, _KEPT_FRAMES, private=private))
        return _causal(layer, input, earlier, **fused)


def _causal(layer: Any, input: Tensor, earlier: Tensor | None = None, **fused: Any) -> Tensor:
    (before, after), *plane = pairs(layer._padding)
    if earlier is None or before == 0:
        return conv(layer, input, ((before, after), *plane), **fused)
    earlier = earlier[:, :, -before:] if earlier.shape[2] > before else earlier
    padding = ((before - earlier.shape[2], after), *plane)
    return conv(layer, input, padding, earlier=earlier, **fused)


def _norm(layer: Any) -> Rms:
    """Upstream clamps a pixel's length at 1e-12. An eps differs only for lengths near that."""
    return Rms((1e-12 / layer.scale) ** 2, layer.gamma.flatten())


def _residual(block: Any, input: Tensor, cache: _Cache) -> Tensor:
    hidden = cache.conv(block.conv1, _norm(block.norm1)(input), then=_norm(block.norm2))
    shortcut = block.conv_shortcut
    skip = input if type(shortcut) is nn.Identity else _causal(shortcut, input)
    return cache.conv(block.conv2, hidden, residual=skip)


def _downsample(block: Any, input: Tensor, cache: _Cache) -> Tensor:
    pad, layer = block.resample
    output = conv(layer, input, ((0, 0), *pairs(pad.padding)))
    if block.mode != "downsample3d" or cache.slots is None:
        return output
    earlier = cache.peek()
    cache.replace(output[:, :, -1:].clone())
    return output if earlier is None else conv(block.time_conv, output, earlier=earlier[:, :, -1:])


def _upsample(block: Any, input: Tensor, cache: _Cache, skip: Tensor | None = None) -> Tensor:
    layer, in_time = block.resample[1], block.mode == "upsample3d" and cache.slots is not None
    if not in_time or cache.peek() is None:
        if in_time:
            cache.replace(_SKIPPED)
        return conv(layer, input, upsample=(1, 2, 2), residual=skip)
    # The two halves of the channels are two frames. A view says so, with the pairs as a batch.
    doubled = cache.conv(block.time_conv, input, private=False)
    doubled = doubled.unflatten(1, (2, -1)).permute(0, 3, 2, 1, 4, 5).flatten(0, 1)
    skip = None if skip is None else skip.unflatten(2, (-1, 2)).transpose(1, 2).flatten(0, 1)
    output: Tensor = conv(layer, doubled, upsample=(1, 2, 2), residual=skip)
    output = output.unflatten(0, (len(input), -1))
    return output.transpose(1, 2).flatten(2, 3)


def _up(block: Any, input: Tensor, cache: _Cache, first_chunk: bool) -> Tensor:
    hidden = input
    for resnet in block.resnets:
        hidden = _residual(resnet, hidden, cache)
    if UP.is_kind_of(block):
        return hidden if block.upsamplers is None else _upsample(block.upsamplers[0], hidden, cache)
    if block.upsampler is None:
        return hidden
    # The shortcut repeats each channel, and deals the copies out to a block of pixels.
    shortcut = block.avg_shortcut
    factors = shortcut.factor_t, shortcut.factor_s, shortcut.factor_s
    repeated = input.unsqueeze(2).expand(-1, -1, shortcut.repeats, -1, -1, -1)
    skip = depth_to_space(repeated.reshape(len(input), -1, *factors, *input.shape[2:]))
    skip = skip[:, :, factors[0] - 1 :] if first_chunk else skip
    return _upsample(block.upsampler, hidden, cache, skip)


def _average_down(shortcut: Any, input: Tensor) -> Tensor:
    """A block of pixels joins the channels, and groups of those are averaged."""
    factors = shortcut.factor_t, shortcut.factor_s, shortcut.factor_s
    missing = -input.shape[2] % factors[0]
    blocks = F.pad(input, (0, 0, 0, 0, missing, 0)) if missing else input
    for axis in (4, 3, 2):
        blocks = blocks.unflatten(axis, (-1, factors[axis - 2]))
    blocks = blocks.permute(0, 2, 4, 6, 1, 3, 5, 7)
    if factors[1] > 1 and shortcut.group_size % factors[1] ** 2 == 0:
        blocks = blocks.mean((6, 7))  # read in place, which leaves far less to reorder
    groups = blocks.reshape(*blocks.shape[:4], shortcut.out_channels, -1)
    return (groups.mean(-1) if groups.shape[-1] > 1 else groups.squeeze(-1)).movedim(-1, 1)


def _decode_from(stage: int, block: Any, input: Tensor, cache: _Cache, first: bool) -> Tensor:
    """Once frames have doubled twice, two at a time: a layer's input is then its next cache."""
    if input.shape[2] > _KEPT_FRAMES and cache.peek() is not None and not first:
        slot, pieces = cache.cursor[0], []
        for piece in input.split(_KEPT_FRAMES, 2):
            cache.cursor[0] = slot
            pieces.append(_decode_from(stage, block, piece, cache, first))
        return torch.cat(pieces, 2)
    if stage == len(block.up_blocks):
        return cache.conv(block.conv_out, _norm(block.norm_out)(input))
    hidden = _up(block.up_blocks[stage], input, cache, first)
    return _decode_from(stage + 1, block, hidden, cache, first)


@recipe(CAUSAL)
def causal(layer: Any, input: Tensor, cache_x: Tensor | None = None) -> Tensor:
    earlier = None if cache_x is None else cache_x.to(input)
    return pass_on(_causal(layer, input, earlier), input, layer.weight)


@recipe(RESIDUAL)
def residual(block: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return pass_on(_residual(block, input, _Cache(*args, **kwargs)), input, block.conv2.weight)


@recipe(RESAMPLE)
def resample(block: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    step = _downsample if block.mode.startswith("down") else _upsample
    output = step(block, input, _Cache(*args, **kwargs))
    return pass_on(output, input, block.resample[1].weight)


@recipe(RESIDUAL_DOWN)
def residual_down(block: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    hidden, cache = input, _Cache(*args, **kwargs)
    for resnet in block.resnets:
        hidden = _residual(resnet, hidden, cache)
    if block.downsampler is not None:
        hidden = _downsample(block.downsampler, hidden, cache)
    return pass_on(hidden + _average_down(block.avg_shortcut, input), input)


@recipe(DECODER)
def decoder(
    block: Any,
    input: Tensor,
    feat_cache: list[Any] | None = None,
    feat_idx: Sequence[int] = (0,),
    first_chunk: bool = False,
) -> Any:
    if torch.is_grad_enabled():  # the middle block is only called, and may need gradients
        return NotImplemented
    cache, weight = _Cache(feat_cache, feat_idx), block.conv_out.weight
    hidden = pass_on(cache.conv(block.conv_in, input, private=False), input, weight)
    hidden = call(block.mid_block, hidden, feat_cache=feat_cache, feat_idx=cache.cursor)
    return pass_on(_decode_from(0, block, hidden, cache, first_chunk), hidden, weight)
