"""The training steps and predictions that are measured, at real sizes, with random weights."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from voxkern.bench.cases.case import Sizes

_LOSS_SCALE = 1024  # as GradScaler would apply, so that fp16 gradients do not vanish


@dataclass(frozen=True)
class TrainingCase:
    """A forward and a backward pass under autocast. The optimiser's step is left out."""

    name: str
    op: str = field(default="train", init=False)
    model: str  # a key of `_NETWORKS`, or the name of one of timm's
    input: Sizes
    dtype: str = "float16"  # the dtype that autocast uses
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def needs(self) -> tuple[str, str]:
        """The package that holds the model, and our extra that installs it."""
        if self.model not in _NETWORKS:
            return "timm", "images"
        return "dynamic_network_architectures" if self.model == "nnunet" else "monai", "medical"

    def shrunk(self) -> Self:
        if self.model != "nnunet":
            input, small = _SMALL[self.model]
            return replace(self, input=input, config=self.config | small)
        config = {k: v if isinstance(v, bool) else v[:2] for k, v in self.config.items()}
        return replace(self, input=(1, 1, 4, 4, 8), config=config | {"features_per_stage": (8, 8)})

    def build(self, device: torch.device) -> tuple[nn.Module, Tensor]:
        """The model and its input, the same in every process."""
        torch.manual_seed(0)
        model = _NETWORKS.get(self.model, partial(_timm, self.model))(**self.config)
        return model.to(device), torch.randn(self.input).to(device)

    def compiled_part(self, model: nn.Module) -> nn.Module:
        return model

    def run(self, model: nn.Module, input: Tensor, exact: bool = False) -> Iterable[Any]:
        """Return the parameters' gradients lazily, so that gathering them is not timed."""
        model.zero_grad()
        with torch.autocast(input.device.type, getattr(torch, self.dtype), enabled=not exact):
            output = model(input)
        outputs = output if isinstance(output, list) else [output]
        loss: Any = sum(part.float().square().mean() for part in outputs)
        (loss * _LOSS_SCALE).backward()
        return (parameter.grad for parameter in model.parameters())


@dataclass(frozen=True)
class InferenceCase(TrainingCase):
    """A forward pass under autocast, with no gradients."""

    op: str = field(default="infer", init=False)

    def build(self, device: torch.device) -> tuple[nn.Module, Tensor]:
        model, input = super().build(device)
        return model.eval(), input

    @torch.no_grad()
    def run(self, model: nn.Module, input: Tensor, exact: bool = False) -> Iterable[Any]:
        with torch.autocast(input.device.type, getattr(torch, self.dtype), enabled=not exact):
            return [model(input)]


def _nnunet(deep_supervision: bool = True, **config: Any) -> Any:
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    return PlainConvUNet(
        input_channels=1,
        n_stages=len(config["strides"]),
        conv_op=nn.Conv3d,
        n_conv_per_stage=2,
        num_classes=3,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"eps": 1e-5, "affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=deep_supervision,
        **config,
    )


def _monai(name: str, **config: Any) -> Any:
    from monai.networks import nets

    return getattr(nets, name)(**config)


def _timm(name: str, **config: Any) -> Any:
    import timm

    return timm.create_model(name, **config)


_MONAI = {
    "basicunet": "BasicUNet",
    "mednext": "MedNeXt",
    "segresnet": "SegResNet",
    "dynunet": "DynUNet",
    "monai-unet": "UNet",
}
_NETWORKS = {"nnunet": _nnunet} | {key: partial(_monai, name) for key, name in _MONAI.items()}
_SMALL_MEDNEXT = {"blocks_down": (1,), "blocks_bottleneck": 1, "blocks_up": (1,), "init_filters": 4}
_SMALL_DYNUNET = {"kernel_size": (3,) * 3, "strides": (1, 2, 1), "upsample_kernel_size": (2, 1)}
_SMALL: dict[str, tuple[Sizes, dict[str, Any]]] = {  # an input and a config for the interpreter
    "basicunet": ((1, 1, 16, 16, 32), {"features": (2,) * 6}),
    "mednext": ((1, 1, 4, 4, 8), _SMALL_MEDNEXT),
    "segresnet": ((2, 4, 4, 4, 8), {"init_filters": 8, "blocks_down": (1, 1), "blocks_up": (1,)}),
    "dynunet": ((2, 4, 4, 4, 8), _SMALL_DYNUNET | {"filters": (16,) * 3}),
    "monai-unet": ((2, 1, 4, 4, 8), {"channels": (4, 8), "strides": (2,)}),
    "resnet50": ((2, 3, 32, 32), {"layers": (1,) * 4, "channels": (8,) * 4, "base_width": 64}),
    "convnext_tiny": ((2, 3, 32, 32), {"depths": (1,) * 4, "dims": (8,) * 4}),
}
_MEDNEXT_S = {"kernel_size": 3, "use_residual_connection": True}
_SEGRESNET = {"init_filters": 16, "in_channels": 4, "out_channels": 3}
_DYNUNET = {
    "spatial_dims": 3,
    "in_channels": 4,
    "out_channels": 3,
    "kernel_size": (3,) * 6,
    "strides": (1, 2, 2, 2, 2, 2),
    "upsample_kernel_size": (2,) * 5,
    "res_block": True,
}
_TUTORIAL_UNET = {
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 2,
    "channels": (16, 32, 64, 128, 256),
    "strides": (2,) * 4,
    "num_res_units": 2,
    "norm": "batch",
}
_ISOTROPIC = {
    "features_per_stage": (32, 64, 128, 256, 320, 320),
    "kernel_sizes": (3,) * 6,
    "strides": (1, 2, 2, 2, 2, 2),
}
_ANISOTROPIC = {
    "features_per_stage": (32, 64, 128, 256, 320, 320, 320),
    "kernel_sizes": ((1, 3, 3), (1, 3, 3), 3, 3, 3, 3, 3),
    "strides": (1, (1, 2, 2), (1, 2, 2), 2, 2, (1, 2, 2), (1, 2, 2)),
}
_CASES = [
    TrainingCase("nnunet", "nnunet", (2, 1, 128, 128, 128), config=_ISOTROPIC),
    TrainingCase("basicunet", "basicunet", (2, 1, 128, 128, 128)),
    TrainingCase("nnunet-anisotropic", "nnunet", (2, 1, 20, 320, 256), config=_ANISOTROPIC),
]
_PREDICTING = _ISOTROPIC | {"deep_supervision": False}
_OTHERS = [
    InferenceCase("nnunet-infer", "nnunet", (1, 1, 128, 128, 128), config=_PREDICTING),
    TrainingCase("mednext", "mednext", (2, 1, 96, 96, 96), config=_MEDNEXT_S),
    TrainingCase("segresnet", "segresnet", (1, 4, 224, 224, 144), config=_SEGRESNET),
    TrainingCase("dynunet", "dynunet", (2, 4, 128, 128, 128), config=_DYNUNET),
    TrainingCase("monai-unet", "monai-unet", (8, 1, 96, 96, 96), config=_TUTORIAL_UNET),
    TrainingCase("resnet50", "resnet50", (128, 3, 224, 224)),
    TrainingCase("convnext-t", "convnext_tiny", (128, 3, 224, 224)),
]
TRAINING_SUITES = {"unet": _CASES} | {case.name: [case] for case in _CASES + _OTHERS}
