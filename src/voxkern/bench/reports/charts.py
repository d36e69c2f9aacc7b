"""The geometry of the page's charts. The templates draw it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from voxkern.bench.cases.case import Case
from voxkern.bench.reports import words
from voxkern.bench.results import Run

PLOT_WIDTH, PLOT_HEIGHT = 560, 300
_MAX_TICKS = 8


class LogScale(NamedTuple):
    """Maps the range from `base ** low` to `base ** high` onto 0 to 1."""

    base: int
    low: int
    high: int

    @classmethod
    def covering(cls, values: Iterable[float], base: int = 10) -> "LogScale":
        powers = [math.log(value, base) for value in values]
        return cls(base, math.floor(min(powers) - 0.01), math.ceil(max(powers) + 0.01))

    def at(self, value: float) -> float:
        share = (math.log(value, self.base) - self.low) / (self.high - self.low)
        return round(min(max(share, 0), 1), 4)

    @property
    def ticks(self) -> list[float]:
        if self.base == 10 and self.high - self.low <= 2:
            within = [n * 10.0**power for power in range(self.low, self.high) for n in (1, 2, 5)]
            return [*within, 10.0**self.high]
        step = math.ceil((self.high - self.low) / _MAX_TICKS)
        return [float(self.base) ** n for n in range(self.low, self.high + 1) if n % step == 0]


class Point(NamedTuple):
    x: float
    y: float
    series: str
    is_baseline: bool
    label: str


class Scatter(NamedTuple):
    title: str
    x_label: str
    y_label: str
    points: Sequence[Point]
    x: LogScale
    y: LogScale
    roofs: dict[str, list[tuple[float, float]]]  # lines, by what they stand for


def rooflines(run: Run) -> Iterator[Scatter]:
    """A roofline for the convolutions, and a chart of the other ops against a copy's rate."""
    computing, moving = [], []
    peaks: dict[str, float] = {}  # cuBLAS's TFLOP/s, by precision
    for found in run.measurements:
        case, best = found.case, found.best
        for result in found.results:
            is_shown = result.samples_ms and (result is best or not result.is_peer)
            if not (is_shown and isinstance(case, Case)):
                continue
            ms, name = result.median_ms, "baseline" if result is best else result.contender
            label = f"{words.title(case)}: {result.contender}, {words.milliseconds(ms)} ms"
            if flops := case.flops_on(result.kernel):
                place = flops / case.bytes, flops / ms / 1e9
                computing.append(Point(*place, name, result is best, label))
                if run.limits:
                    precision = "TF32" if case.dtype == "float32" else "16-bit"
                    peaks[precision] = run.limits.flops_per_s(case) / 1e12
            else:
                place = case.bytes / 1e6, case.bytes / ms / 1e9
                moving.append(Point(*place, name, result is best, label))

    copy = run.limits.copy_bytes_per_s / 1e12 if run.limits else None
    if computing:
        ridges = {name: (peak / copy, peak) for name, peak in peaks.items() if copy}
        x, y = _scales([*computing, *ridges.values()])
        roofs = {}
        for name, (ridge, peak) in ridges.items():
            start = max(10.0**x.low, 10.0**y.low * ridge / peak)
            line = [(start, start * peak / ridge), (ridge, peak), (10.0**x.high, peak)]
            roofs[f"cuBLAS's {name} rate, {peak:.0f} TFLOP/s"] = line
        yield Scatter("Roofline", "FLOPs per byte", "TFLOP/s", computing, x, y, roofs)
    if moving:
        x, y = _scales([*moving, *([(moving[0].x, copy)] if copy else [])])
        flat = [(10.0**power, copy) for power in (x.low, x.high) if copy]
        roofs = {f"a copy's rate, {copy:.2f} TB/s": flat} if copy else {}
        yield Scatter("Roofline of memory-bound ops", "MB moved", "TB/s", moving, x, y, roofs)


def _scales(points: Sequence[Point | tuple[float, float]]) -> tuple[LogScale, LogScale]:
    return LogScale.covering(p[0] for p in points), LogScale.covering(p[1] for p in points)
