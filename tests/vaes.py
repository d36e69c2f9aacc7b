"""Tiny configs of diffusers' VAEs, with every parameter random."""

import diffusers
import torch
from support import DEVICE

WIDTHS = {"block_out_channels": (8, 8, 16, 16), "layers_per_block": 1, "latent_channels": 4}
WAN = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
LTX = {
    "latent_channels": 8,
    "block_out_channels": (8, 16),
    "decoder_block_out_channels": (8, 16),
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, False),
    "decoder_spatio_temporal_scaling": (True, False),
    "patch_size": 2,
}

# Class, config, a video's shape, a latent's shape.
FAMILIES = {
    "wan2.1": ("AutoencoderKLWan", WAN, (3, 9, 8, 16), (4, 3, 1, 2)),
    "wan2.2": (
        "AutoencoderKLWan",
        WAN
        | {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
        | {"scale_factor_spatial": 16},
        (3, 5, 16, 32),
        (4, 2, 1, 2),
    ),
    "hunyuan": (
        "AutoencoderKLHunyuanVideo",
        WIDTHS | {"norm_num_groups": 2},
        (3, 5, 8, 16),
        (4, 2, 1, 2),
    ),
    "cogvideox": (
        "AutoencoderKLCogVideoX",
        WIDTHS | {"norm_num_groups": 2},
        (3, 17, 8, 16),
        (4, 5, 1, 2),
    ),
    "ltx": ("AutoencoderKLLTXVideo", LTX, (3, 3, 8, 12), (8, 2, 2, 3)),
    "ltx0.9.5": (
        "AutoencoderKLLTXVideo",
        LTX
        | {
            "down_block_types": ("LTXVideo095DownBlock3D",) * 2,
            "downsample_type": ("spatiotemporal", "spatial"),
            "decoder_block_out_channels": (16, 32),
            "decoder_spatio_temporal_scaling": (True, True),
            "decoder_inject_noise": (True, False, True),
            "upsample_residual": (True, True),
            "upsample_factor": (2, 2),
            "timestep_conditioning": True,
        },
        (3, 3, 8, 12),
        (8, 2, 2, 1),
    ),
    "sd": (
        "AutoencoderKL",
        {
            "block_out_channels": (8, 16),
            "down_block_types": ("DownEncoderBlock2D",) * 2,
            "up_block_types": ("UpDecoderBlock2D",) * 2,
            "norm_num_groups": 2,
        },
        (3, 8, 12),
        (4, 4, 6),
    ),
}


def randomized(model):
    """Default scales of 1 and biases of 0 would hide mistakes."""
    for parameter in model.parameters():
        spread = parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.5
        parameter.data += spread * torch.randn_like(parameter) / 2
    return model.to(DEVICE).eval()


def tiny(family):
    name, config, *_ = FAMILIES[family]
    return randomized(getattr(diffusers, name)(**config))


def sample(family, direction, images=1):
    shape = FAMILIES[family][2 if direction == "encode" else 3]
    return torch.randn(images, *shape, device=DEVICE)


def run(model, direction, input):
    torch.manual_seed(1)  # some decoders inject noise
    if direction == "encode":
        return model.encode(input).latent_dist.parameters
    timed = model.config.get("timestep_conditioning")
    timesteps = [torch.linspace(0.01, 0.05, len(input)).to(input)] if timed else []
    return model.decode(input, *timesteps).sample
