"""The halo kernel's compile-time shape. tile.cuh derives the same byte counts on the device."""

from typing import NamedTuple

CONSUMERS = 2  # warpgroups
PATCH = 8  # pixels along a patch's side
HALO = PATCH + 2
PLANE_TAPS = 9
ELEMENT_BYTES = 2

_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES = 16  # per stage
_WEIGHT_STAGE_LIMIT = 28 * 1024  # larger stages leave too few of them to hide L2's latency
_MOST_HALO_STAGES = 6


class Tile(NamedTuple):
    out_channels: int
    patches: int  # per consumer
    in_channels: int  # per stage
    marching: bool = False

    def __str__(self) -> str:
        pixels = CONSUMERS * self.patches * PATCH**2
        return f"{pixels}x{self.out_channels}x{self.in_channels}" + " marching" * self.marching

    @property
    def stacked_planes(self) -> int:
        return 3 if self.marching else 1

    @property
    def columns(self) -> int:
        return self.out_channels * self.stacked_planes

    @property
    def tap_bytes(self) -> int:
        return self.columns * self.in_channels * ELEMENT_BYTES

    @property
    def halo_bytes(self) -> int:
        return HALO**2 * self.in_channels * ELEMENT_BYTES

    @property
    def stage_taps(self) -> int:
        return next(n for n in (9, 3, 1) if n * self.tap_bytes <= _WEIGHT_STAGE_LIMIT)

    @property
    def stages(self) -> tuple[int, int]:
        """Of halos and of weights. One warp loads both in order, so the shorter lead counts."""
        halos = weights = 2
        while halos < _MOST_HALO_STAGES:
            halos_lead = (halos - 1) * PLANE_TAPS > (weights - 1) * self.stage_taps
            if not halos_lead and self._bytes(halos + 1, weights) <= _SHARED_BYTES:
                halos += 1
            elif self._bytes(halos, weights + 1) <= _SHARED_BYTES:
                weights += 1
            else:
                break
        return halos, weights

    @property
    def shared_bytes(self) -> int:
        return self._bytes(*self.stages)

    def _bytes(self, halos: int, weights: int) -> int:
        halo_stage = CONSUMERS * self.patches * self.halo_bytes + _BARRIER_BYTES
        return halos * halo_stage + weights * (self.stage_taps * self.tap_bytes + _BARRIER_BYTES)
