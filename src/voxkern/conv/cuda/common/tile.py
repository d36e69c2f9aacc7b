"""The compile-time shape of a tile of 8x8 patches. tile.cuh derives the same sizes."""

from typing import NamedTuple

from voxkern.runtime.cuda.nvrtc import Setting
from voxkern.runtime.tensor_meta import ceil_div

CONSUMERS = 2  # warpgroups
PATCH = 8  # pixels along a patch's side

_WEIGHT_STAGE_LIMIT = 28 * 1024  # larger stages leave too few of them to hide L2's latency


class PatchTile(NamedTuple):
    out_channels: int
    patches: int  # per consumer
    pixel_bytes: int  # of input channels, per stage
    marching: bool = False
    side: int = 3  # of the filter in a plane, once folded
    stage_limit: int = _WEIGHT_STAGE_LIMIT

    def __str__(self) -> str:
        pixels = CONSUMERS * self.patches * PATCH**2
        kinds = {1: " pointwise", 2: " folded", 3: " marching" * self.marching}
        kind = kinds.get(self.side, f" under {self.side}x{self.side}")
        return f"{pixels}x{self.out_channels}x{self.pixel_bytes}B{kind}"

    @property
    def halo(self) -> int:
        return PATCH + self.side - 1

    @property
    def plane_taps(self) -> int:
        return self.side**2

    @property
    def stacked_planes(self) -> int:
        return 3 if self.marching else 1

    @property
    def columns(self) -> int:
        return self.out_channels * self.stacked_planes

    @property
    def tap_bytes(self) -> int:
        return self.columns * self.pixel_bytes

    @property
    def halo_stride(self) -> int:
        return ceil_div(self.halo**2 * self.pixel_bytes, 128) * 128

    @property
    def stage_taps(self) -> int:
        choices = self.plane_taps, self.side
        return next((n for n in choices if n * self.tap_bytes <= self.stage_limit), 1)

    @property
    def settings(self) -> dict[str, Setting]:
        sizes = {"OUT_CHANNELS": self.out_channels, "PIXEL_BYTES": self.pixel_bytes}
        taps = {"SIDE": self.side, "STAGE_TAPS": self.stage_taps}
        return {"PATCHES": self.patches, "MARCHING": self.marching, **sizes, **taps}
