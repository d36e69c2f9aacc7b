"""Resamplings without their data. Each field has an entry for depth, height and width."""

from collections.abc import Sequence
from typing import NamedTuple, Self

MAX_TAPS = 128  # in an average's window, because the kernel's loops are unrolled


class Linear(NamedTuple):
    """Output `i` lies at `max(i * step + start, 0)` in the input."""

    steps: tuple[float, ...]
    starts: tuple[float, ...]

    @classmethod
    def of(
        cls,
        old: Sequence[int],
        new: Sequence[int],
        factors: Sequence[float] | None,
        align_corners: bool,
    ) -> Self:
        """The mapping of `F.interpolate`, for 1 to 3 axes. Without factors, the sizes decide."""
        if align_corners:
            steps = [(a - 1) / (b - 1) if b > 1 else 0.0 for a, b in zip(old, new, strict=True)]
        else:
            steps = [1 / f for f in factors or [b / a for a, b in zip(old, new, strict=True)]]
        starts = [0.0 if align_corners else (step - 1) / 2 for step in steps]
        missing = 3 - len(steps)
        return cls((*[1.0] * missing, *steps), (*[0.0] * missing, *starts))

    @property
    def taps(self) -> tuple[int, ...]:
        """Inputs read along each axis: 2, or 1 on an axis that is not resized."""
        return tuple([1 if axis == (1, 0) else 2 for axis in zip(*self, strict=True)])


class Average(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    counts_padding: bool
