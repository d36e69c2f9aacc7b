"""What one contender's cases add up to."""

import collections
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from voxkern.bench.cases.rows import AnyCase, count_of
from voxkern.bench.results import Measurement, Result
from voxkern.bench.uncertainty import Ratio

MIN_JUDGED_MS = 0.05  # a shorter layer is mostly its launch


class Pair(NamedTuple):
    """Two timed results on one case."""

    case: AnyCase
    baseline: Result
    candidate: Result
    ratio: Ratio


class Totals(NamedTuple):
    """Sums over pairs. Each case is counted as often as its network runs it."""

    pairs: Sequence[Pair]

    @property
    def baseline_ms(self) -> float:
        return sum(count_of(pair.case) * pair.baseline.median_ms for pair in self.pairs)

    @property
    def candidate_ms(self) -> float:
        return sum(count_of(pair.case) * pair.candidate.median_ms for pair in self.pairs)

    @property
    def weighted_ratio(self) -> float:
        return self.baseline_ms / self.candidate_ms

    @property
    def own(self) -> list[Pair]:
        """The pairs that ran the candidate's own kernels. A fallback is never a win."""
        return [pair for pair in self.pairs if not pair.candidate.is_left_to_pytorch]

    @property
    def geometric_mean(self) -> float | None:
        ratios = [pair.ratio.value for pair in self.own]
        return statistics.geometric_mean(ratios) if ratios else None

    @property
    def verdicts(self) -> dict[str, int]:
        return dict(collections.Counter(pair.ratio.verdict or "undecided" for pair in self.own))

    @property
    def pytorchs_share(self) -> float:
        """The share of the candidate's time in cases that wholly or partly fall back to PyTorch."""
        left = [pair for pair in self.pairs if "torch" in pair.candidate.backend]
        return Totals(left).candidate_ms / self.candidate_ms

    @property
    def worst(self) -> Pair | None:
        judged = [pair for pair in self.pairs if pair.baseline.median_ms > MIN_JUDGED_MS]
        return min(judged, key=lambda pair: pair.ratio.value, default=None)


def pairs_of(measurements: Sequence[Measurement], contender: str) -> list[Pair]:
    """Pair each of a contender's timed results with its case's baseline."""
    return [
        Pair(found.case, best, result, ratio)
        for found in measurements
        for result in found.results
        if result.contender == contender and (ratio := found.ratio(result)) and (best := found.best)
    ]
