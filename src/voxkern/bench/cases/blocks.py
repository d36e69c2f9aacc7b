"""Two small models that need no other package: a VAE's residual blocks, and a U-Net."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from voxkern.bench.cases.training import InferenceCase, TrainingCase


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(2):
            convolution = nn.Conv3d(channels, channels, 3, padding=1)
            self.layers.extend([nn.GroupNorm(channels // 4, channels), nn.SiLU(), convolution])

    def forward(self, input: Tensor) -> Any:
        return input + self.layers(input)


class SmallUnet(nn.Module):
    """The top two levels of an nnU-Net."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.top = _stage(1, channels)
        self.bottom = _stage(channels, 2 * channels, stride=2)
        self.up = nn.ConvTranspose3d(2 * channels, channels, 2, stride=2)
        self.decoder = _stage(2 * channels, channels)
        self.head = nn.Conv3d(channels, 3, 1)

    def forward(self, input: Tensor) -> Any:
        skip = self.top(input)
        return self.head(self.decoder(torch.cat([self.up(self.bottom(skip)), skip], 1)))


def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layers = nn.Sequential()
    for channels, step in (inputs, stride), (outputs, 1):
        layers.append(nn.Conv3d(channels, outputs, 3, step, padding=1))
        layers.extend([nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)])
    return layers


class BlocksCase(InferenceCase):
    """Two residual blocks with 16-bit weights, as a VAE runs them."""

    def build(self, device: torch.device) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        model = nn.Sequential(*(ResidualBlock(self.input[1]) for _ in range(2))).eval()
        dtype = getattr(torch, self.dtype)
        return model.to(device, dtype), torch.randn(self.input, device=device).to(dtype)

    @torch.no_grad()
    def run(self, model: nn.Module, input: Tensor, exact: bool = False) -> Iterable[Any]:
        return [model.float()(input.float()) if exact else model(input)]


class SmallUnetCase(TrainingCase):
    def build(self, device: torch.device) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        return SmallUnet(**self.config).to(device), torch.randn(self.input, device=device)
