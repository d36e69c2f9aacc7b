"""MONAI's MedNeXt blocks: depthwise convolution, norm, two 1x1 layers and a residual."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from voxkern.models.activation import pass_on, stock_is_channels_last
from voxkern.models.conv_norm import conv_norm_at_once
from voxkern.models.recipes import steps
from voxkern.models.recipes.block import Block
from voxkern.models.recipes.forward import recipe
from voxkern.models.recipes.unet_steps import CONV, GELU
from voxkern.norm.ops import normalize
from voxkern.norm.problem import Norm
from voxkern.runtime.backend import beside_hopper
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity

_GELU = Nonlinearity("gelu")


def _block(kind: str) -> Block:
    return Block(
        kind,
        lambda block: not block.global_resp_norm and all(n % 2 for n in block.conv1.kernel_size),
        conv1=CONV,
        norm=Block(nn.GroupNorm, lambda norm: norm.num_groups == norm.num_channels),
        conv2=CONV[:2],
        act=GELU,
        conv3=CONV[:2],
        res_conv=(*CONV, None),
    )


@recipe(_block("MedNeXtBlock"))
def plain_block(block: Any, input: Tensor) -> Any:
    if not _is_usual(block, input):
        return NotImplemented
    return pass_on(_body(block, input, input if block.do_res else None), None)


@recipe(_block("MedNeXtDownBlock"))
@recipe(_block("MedNeXtUpBlock"))
def resampling_block(block: Any, input: Tensor) -> Any:
    """The stock block that upsamples pads both terms of its sum. Here the sum is padded."""
    if block.do_res or not _is_usual(block, input):
        return NotImplemented
    output = _body(block, input, _conv(block.res_conv, input) if block.resample_do_res else None)
    if type(block).__name__ == "MedNeXtUpBlock":
        output = F.pad(output, (1, 0) * (input.dim() - 2))
    return pass_on(output, None)


def _is_usual(block: Any, input: Tensor) -> bool:
    """The stock result is contiguous, and every norm has more than one value to measure."""
    weights = block.conv1.weight, block.conv2.weight, block.conv3.weight
    plain = not any(stock_is_channels_last(input, weight) for weight in weights)
    return plain and input.dim() == weights[0].dim() and max(input.shape[2:]) > 2


def _body(block: Any, input: Tensor, residual: Tensor | None) -> Tensor:
    """With a group for each channel, the norm is an instance norm, and stays in 16 bits."""
    conv, norm, hidden = block.conv1, block.norm, None
    if not conv.transposed:
        hidden = conv_norm_at_once(conv, norm, IDENTITY, input)
    if hidden is None:
        operands = _conv(conv, input, bias_cancels=True), norm.weight, norm.bias
        with beside_hopper():
            hidden = normalize(Norm("instance_norm", float(norm.eps), IDENTITY), *operands)
    return steps.conv(
        block.conv3, steps.conv(block.conv2, hidden, activation=_GELU), residual=residual
    )


def _conv(layer: Any, input: Tensor, bias_cancels: bool = False) -> Tensor:
    convolve: Any = steps.conv_transpose if layer.transposed else steps.conv
    return convolve(layer, input, bias_cancels=bias_cancels)  # type: ignore[no-any-return]
