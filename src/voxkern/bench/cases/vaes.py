"""The whole models that are measured: diffusers' VAEs, with seeded random weights."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from voxkern.bench.cases.case import Sizes


class Family(NamedTuple):
    """A VAE's class and sizes, without the batch. The small ones are for Triton's interpreter."""

    class_name: str
    config: dict[str, Any]
    video: Sizes
    latent: Sizes
    small_config: dict[str, Any]
    small_video: Sizes
    small_latent: Sizes


_SMALL_WAN = {
    "base_dim": 8,
    "decoder_base_dim": 8,
    "z_dim": 4,
    "num_res_blocks": 1,
    "dim_mult": [1, 2, 2],
    "temperal_downsample": [True, True],
}
_SMALL = {"layers_per_block": 1, "latent_channels": 4, "norm_num_groups": 2}


def _stages(widths: Sizes, down: str, up: str) -> dict[str, Any]:
    kinds = {"down_block_types": (down,) * len(widths), "up_block_types": (up,) * len(widths)}
    return {"block_out_channels": widths, **kinds}


FAMILIES = {
    "wan2.1": Family(
        "AutoencoderKLWan",
        {},
        (3, 33, 480, 832),
        (16, 9, 60, 104),
        _SMALL_WAN | {"scale_factor_spatial": 4},
        (3, 9, 4, 8),
        (4, 3, 1, 2),
    ),
    "wan2.2": Family(
        "AutoencoderKLWan",
        {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
        | {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
        (3, 17, 480, 832),
        (48, 5, 30, 52),
        _SMALL_WAN | {"scale_factor_spatial": 8},
        (3, 5, 8, 16),
        (4, 2, 1, 2),
    ),
    "hunyuan": Family(  # one tile
        "AutoencoderKLHunyuanVideo",
        {},
        (3, 13, 256, 256),
        (16, 4, 32, 32),
        _SMALL | {"block_out_channels": (8, 8, 16, 16)},
        (3, 5, 8, 16),
        (4, 2, 1, 2),
    ),
    "cogvideox": Family(
        "AutoencoderKLCogVideoX",
        {},
        (3, 17, 480, 720),
        (16, 5, 60, 90),
        _SMALL
        | _stages((8, 16), "CogVideoXDownBlock3D", "CogVideoXUpBlock3D")
        | {"temporal_compression_ratio": 2},
        (3, 17, 4, 6),
        (4, 5, 2, 3),
    ),
    "ltx": Family(
        "AutoencoderKLLTXVideo",
        {},
        (3, 17, 480, 832),
        (128, 3, 15, 26),
        {"latent_channels": 8, "patch_size": 2}
        | dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (8, 16))
        | dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1, 1, 1))
        | {f"{part}spatio_temporal_scaling": (True, False) for part in ("", "decoder_")},
        (3, 3, 8, 12),
        (8, 2, 2, 3),
    ),
    "sd": Family(
        "AutoencoderKL",
        _stages((128, 256, 512, 512), "DownEncoderBlock2D", "UpDecoderBlock2D")
        | {"layers_per_block": 2},
        (3, 1024, 1024),
        (4, 128, 128),
        _SMALL | _stages((8, 16), "DownEncoderBlock2D", "UpDecoderBlock2D"),
        (3, 8, 12),
        (4, 4, 6),
    ),
    "qwen-image": Family(
        "AutoencoderKLQwenImage",
        {},
        (3, 1, 1328, 1328),
        (16, 1, 166, 166),
        {key: value for key, value in _SMALL_WAN.items() if key != "decoder_base_dim"},
        (3, 1, 8, 12),
        (4, 1, 2, 3),
    ),
    "ltx2": Family(
        "AutoencoderKLLTX2Video",
        {"decoder_causal": False},
        (3, 121, 512, 768),
        (128, 16, 16, 24),
        {
            "latent_channels": 8,
            "patch_size": 2,
            "block_out_channels": (16,),
            "down_block_types": ("LTX2VideoDownBlock3D",),
            "downsample_type": ("spatiotemporal",),
            "decoder_block_out_channels": (16,),
            "decoder_inject_noise": (False, False),
            "upsample_type": ("spatiotemporal",),
            "upsample_residual": (True,),
            "upsample_factor": (2,),
        }
        | dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1, 1))
        | dict.fromkeys(("spatio_temporal_scaling", "decoder_spatio_temporal_scaling"), (True,)),
        (3, 3, 8, 12),
        (8, 2, 2, 3),
    ),
    "hunyuan15": Family(
        "AutoencoderKLHunyuanVideo15",
        {},
        (3, 9, 480, 848),
        (32, 3, 30, 53),
        {"latent_channels": 4, "block_out_channels": (8, 16, 16), "layers_per_block": 1}
        | {"spatial_compression_ratio": 4, "temporal_compression_ratio": 2},
        (3, 3, 8, 12),
        (4, 2, 2, 3),
    ),
}


@dataclass(frozen=True)
class VaeCase:
    name: str
    op: str  # "encode" or "decode"
    model: str  # the family
    input: Sizes
    dtype: str = "bfloat16"
    config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, family: str, op: str, dtype: str = "bfloat16") -> Self:
        found = FAMILIES[family]
        name = f"{family}-{op}" + "-fp32" * (dtype == "float32")
        size = found.video if op == "encode" else found.latent
        return cls(name, op, family, (1, *size), dtype, found.config)

    @property
    def needs(self) -> tuple[str, str]:
        """The package that holds the model, and our extra that installs it."""
        return "diffusers", "video"

    def shrunk(self) -> Self:
        found = FAMILIES[self.model]
        size = found.small_video if self.op == "encode" else found.small_latent
        return replace(self, input=(1, *size), config=self.config | found.small_config)

    def build(self, device: torch.device) -> tuple[Any, Tensor]:
        """The model and its input, the same in every process."""
        import diffusers

        torch.manual_seed(0)
        with device:
            model = getattr(diffusers, FAMILIES[self.model].class_name)(**self.config)
            input = torch.randn(self.input)
        dtype = getattr(torch, self.dtype)
        return torch.nn.Module.to(model.eval(), dtype), input.to(dtype)

    def compiled_part(self, model: Any) -> Any:
        """The encoder or decoder: compiling `encode` or `decode` would unroll a loop on chunks."""
        return getattr(model, f"{self.op}r")

    @torch.no_grad()
    def run(self, model: Any, input: Tensor, exact: bool = False) -> list[Any]:
        if exact:
            model, input = model.float(), input.float()
        if self.op == "encode":
            return [model.encode(input).latent_dist.parameters]
        return [model.decode(input).sample]


_CASES = [VaeCase.of(family, op) for family in FAMILIES for op in ("decode", "encode")]
_CASES.insert(1, VaeCase.of("wan2.1", "decode", "float32"))
VAE_SUITES = {"vae": _CASES} | {case.name: [case] for case in _CASES}
