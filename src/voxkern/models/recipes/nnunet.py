"""nnU-Net's plain and residual-encoder U-Nets, from dynamic-network-architectures."""

from typing import Any

from torch import Tensor, nn

from voxkern.models.activation import pass_on
from voxkern.models.recipes.block import Block, sequential
from voxkern.models.recipes.forward import recipe
from voxkern.models.recipes.steps import call
from voxkern.models.recipes.unet_steps import ACTIVATION, CONV, NORM, RELU, conv_norm


def _takes_whole_blocks(pool: Any) -> bool:
    plain = pool.padding == 0 and not pool.ceil_mode and pool.divisor_override is None
    return plain and pool.kernel_size == pool.stride and not isinstance(pool.stride, int)


CONV_BLOCK = Block("ConvDropoutNormReLU", all_modules=sequential(CONV, NORM, (*ACTIVATION, None)))
CONV_NORM = Block("ConvDropoutNormReLU", all_modules=sequential(CONV, NORM))
POOL = Block(nn.AvgPool2d, _takes_whole_blocks), Block(nn.AvgPool3d, _takes_whole_blocks)
RESIDUAL = Block(
    "BasicBlockD",
    lambda block: not (block.apply_stochastic_depth or block.apply_se),
    conv2=CONV_NORM,
    # Like ours, these two take their gradient from their result.
    nonlin2=(Block(nn.LeakyReLU, lambda leaky: leaky.inplace and leaky.negative_slope > 0), RELU),
    skip=(sequential((*POOL, CONV_NORM), (CONV_NORM, None)), None),
)


@recipe(CONV_BLOCK)
def conv_block(block: Any, input: Tensor) -> Any:
    conv, norm, *activation = block.all_modules
    if input.dim() != conv.weight.dim():
        return NotImplemented
    return conv_norm(conv, norm, activation[0] if activation else None, input)


@recipe(RESIDUAL)
def residual_block(block: Any, input: Tensor) -> Any:
    conv, norm = block.conv2.all_modules
    if input.dim() != conv.weight.dim():
        return NotImplemented
    skip = input
    layer: Any
    for layer in block.skip if isinstance(block.skip, nn.Sequential) else [block.skip]:
        pools = isinstance(layer, (nn.AvgPool2d, nn.AvgPool3d))
        skip = _average(skip, layer.stride) if pools else call(layer, skip)
    return conv_norm(conv, norm, block.nonlin2, call(block.conv1, input), skip)


def _average(input: Tensor, block: list[int]) -> Tensor:
    """As a mean over a view, which keeps channels-last, and has a deterministic gradient."""
    whole = [slice(size - size % side) for size, side in zip(input.shape[2:], block, strict=True)]
    blocks = input[:, :, *whole].movedim(1, -1)
    for axis in reversed(range(len(block))):
        blocks = blocks.unflatten(1 + axis, (-1, block[axis]))
    return pass_on(blocks.mean(tuple(range(2, blocks.dim() - 1, 2))).movedim(-1, 1), None)
