"""Resamplings without their data. Each field has an entry for depth, height and width."""

from typing import NamedTuple

MOST_TAPS = 128  # of an average: the kernel's loops are unrolled


class Linear(NamedTuple):
    """Output `i` lies at `max(i * step + start, 0)` in the input."""

    steps: tuple[float, ...]
    starts: tuple[float, ...]


class Average(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    counts_padding: bool
