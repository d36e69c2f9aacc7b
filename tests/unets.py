"""Tiny configs of the real U-Net classes, with every parameter random."""

import torch
from support import DEVICE
from torch import nn

NNUNET = {
    "input_channels": 1,
    "n_stages": 2,
    "features_per_stage": (8, 16),
    "conv_op": nn.Conv3d,
    "kernel_sizes": ((1, 3, 3), (3, 3, 3)),
    "strides": (1, 2),
    "num_classes": 3,
    "n_conv_per_stage_decoder": 1,
    "conv_bias": True,
    "norm_op": nn.InstanceNorm3d,
    "norm_op_kwargs": {"affine": True},
    "nonlin": nn.LeakyReLU,
    "nonlin_kwargs": {"inplace": True},
    "deep_supervision": True,
}


def plain(**changes):
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    return PlainConvUNet(**NNUNET | {"n_conv_per_stage": 1} | changes)


def residual(**changes):
    from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet

    return ResidualEncoderUNet(**NNUNET | {"n_blocks_per_stage": 1} | changes)


def basic():
    """One level of BasicUNet, whose five would need a large input. An odd size makes it pad."""
    from monai.networks.nets.basic_unet import Down, UpCat

    class Level(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = (
                ("LeakyReLU", {"negative_slope": 0.1, "inplace": True}),
                ("instance", {"affine": True}),
                True,
            )
            self.stem, self.down = nn.Conv3d(1, 8, 1), Down(3, 8, 8, *blocks)
            self.up = UpCat(3, 8, 8, 8, *blocks)

        def forward(self, input):
            skip = self.stem(input[..., 1:])
            return self.up(self.down(skip), skip)

    return Level()


def mednext(**changes):
    from monai.networks.nets import MedNeXt

    stages = {"blocks_down": (1,), "blocks_bottleneck": 1, "blocks_up": (1,), "init_filters": 8}
    return MedNeXt(**stages | {"kernel_size": 3, "use_residual_connection": True} | changes)


def segresnet():
    from monai.networks.nets import SegResNet

    return SegResNet(3, 8, blocks_down=(1, 1), blocks_up=(1,), norm=("group", {"num_groups": 2}))


def tutorial():
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (8, 16), (2,), num_res_units=2, norm="batch")


def monai_blocks():
    from monai.networks.blocks import Convolution

    return nn.Sequential(
        Convolution(3, 1, 8, strides=2, norm="batch", act="relu"),
        Convolution(
            3, 8, 8, strides=2, norm=("group", {"num_groups": 2}), act="gelu", is_transposed=True
        ),
    )


def build(family, **changes):
    model = family(**changes).to(DEVICE)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, parameter[0].numel() ** -0.5)
    return model


def loss_of(output):
    outputs = output if isinstance(output, list) else [output]
    return sum(part.float().sin().mean() for part in outputs)
