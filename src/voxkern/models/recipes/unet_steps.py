"""The block that U-Nets are made of: a convolution, a norm and an activation. It trains too."""

from typing import Any

from torch import Tensor, nn

from voxkern.models.activation import pass_on
from voxkern.models.conv_norm import conv_norm_at_once
from voxkern.models.layers import TransposedForward
from voxkern.models.norm_layers import NORM_STAND_INS, NormForward
from voxkern.models.recipes import steps
from voxkern.models.recipes.block import CONV2D, CONV3D, Block
from voxkern.models.stand_in import serves
from voxkern.runtime.nonlinearity import IDENTITY, SILU, Nonlinearity


def _stand_in(norm: nn.Module) -> Any:
    """None if someone has taken the layer's arithmetic from us."""
    return next((stand_in(norm) for stand_in in NORM_STAND_INS if serves(stand_in, norm)), None)


def _is_ours(conv: nn.Module) -> bool:
    return serves(TransposedForward, conv)


CONV = CONV2D, CONV3D, *(Block(kind, _is_ours) for kind in TransposedForward.layers)
NORM = tuple(Block(kind, _stand_in) for stand_in in NORM_STAND_INS for kind in stand_in.layers)
RELU, LEAKY_RELU = Block(nn.ReLU), Block(nn.LeakyReLU)
GELU = Block(nn.GELU, lambda gelu: gelu.approximate == "none")
ACTIVATION = (LEAKY_RELU, RELU, Block(nn.SiLU), GELU)


def conv_norm(
    conv: Any, norm: Any, activation: Any, input: Tensor, residual: Tensor | None = None
) -> Tensor:
    """For the backward pass it saves the input, the convolution's result and the statistics."""
    stand_in = _stand_in(norm)
    nonlinearity, output = _nonlinearity(activation), None
    if residual is None and not conv.transposed and _is_untracked_instance_norm(stand_in):
        output = conv_norm_at_once(conv, norm, nonlinearity, input)
    if output is None:
        convolve: Any = steps.conv_transpose if conv.transposed else steps.conv
        hidden = convolve(conv, input, bias_cancels=stand_in.subtracts_channel_means())
        output = stand_in.normalize(hidden, nonlinearity, residual)
    if stand_in.stock_keeps_format(input):
        return pass_on(output, input, conv.weight)
    return pass_on(output, None)


def _is_untracked_instance_norm(stand_in: NormForward) -> bool:
    norm = stand_in.module
    return (
        stand_in.op == "instance_norm"
        and not norm.track_running_stats
        and norm.running_mean is None
    )


def _nonlinearity(activation: nn.Module | None) -> Nonlinearity:
    if isinstance(activation, nn.LeakyReLU):
        return Nonlinearity("leaky_relu", float(activation.negative_slope))
    return _SLOPELESS[type(activation)]


_SLOPELESS = {
    type(None): IDENTITY,
    nn.ReLU: Nonlinearity("relu"),
    nn.SiLU: SILU,
    nn.GELU: Nonlinearity("gelu"),
}
