"""The halo kernel's compile-time shape. tile.cuh derives the same byte counts on the device."""

from typing import NamedTuple

from voxkern.runtime.hopper.limits import MOST_SHARED_BYTES
from voxkern.runtime.layout import ceil_div

CONSUMERS = 2  # warpgroups
PATCH = 8  # pixels along a patch's side

BARRIER_BYTES = 24  # per stage
_WEIGHT_STAGE_LIMIT = 28 * 1024  # larger stages leave too few of them to hide L2's latency
_MOST_HALO_STAGES = 6
_FLAG_BYTES = 8  # after the rings: whether folded filters were scaled


class Tile(NamedTuple):
    out_channels: int
    patches: int  # per consumer
    pixel_bytes: int  # of input channels, per stage
    marching: bool = False
    side: int = 3  # of the filter in a plane, once folded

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
        return next((n for n in choices if n * self.tap_bytes <= _WEIGHT_STAGE_LIMIT), 1)

    @property
    def stages(self) -> tuple[int, int]:
        """Of halos and of weights. One warp loads both in order, so the shorter lead counts."""
        halos = weights = 2
        while halos < _MOST_HALO_STAGES:
            halos_lead = (halos - 1) * self.plane_taps > (weights - 1) * self.stage_taps
            if not halos_lead and self._bytes(halos + 1, weights) <= MOST_SHARED_BYTES:
                halos += 1
            elif self._bytes(halos, weights + 1) <= MOST_SHARED_BYTES:
                weights += 1
            else:
                break
        return halos, weights

    @property
    def shared_bytes(self) -> int:
        return self._bytes(*self.stages)

    def _bytes(self, halos: int, weights: int) -> int:
        halo_stage = CONSUMERS * self.patches * self.halo_stride + BARRIER_BYTES
        weight_stage = self.stage_taps * self.tap_bytes + BARRIER_BYTES
        return halos * halo_stage + weights * weight_stage + _FLAG_BYTES
