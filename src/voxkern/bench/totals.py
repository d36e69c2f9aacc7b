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
    """Of at least one pair. A case weighs as much as it takes in one call of its network."""

    pairs: Sequence[Pair]

    @property
    def baseline_ms(self) -> float:
        return sum(count_of(pair.case) * pair.baseline.median_ms for pair in self.pairs)

    @property
    def candidate_ms(self) -> float:
        return _candidate_ms(self.pairs)

    @property
    def weighted_ratio(self) -> float:
        return self.baseline_ms / self.candidate_ms

    @property
    def own(self) -> list[Pair]:
        """A case that is left to PyTorch is never a win."""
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
        """Of the candidate's time: that of cases which are wholly or partly left to PyTorch."""
        left = [pair for pair in self.pairs if "torch" in pair.candidate.backend]
        return _candidate_ms(left) / self.candidate_ms

    @property
    def worst(self) -> Pair | None:
        judged = [pair for pair in self.pairs if pair.baseline.median_ms > MIN_JUDGED_MS]
        return min(judged, key=lambda pair: pair.ratio.value, default=None)


def _candidate_ms(pairs: Sequence[Pair]) -> float:
    return sum(count_of(pair.case) * pair.candidate.median_ms for pair in pairs)


def pairs_of(measurements: Sequence[Measurement], contender: str) -> list[Pair]:
    """Its results that have a ratio to their case's baseline."""
    return [
        Pair(found.case, best, result, ratio)
        for found in measurements
        for result in found.results
        if result.contender == contender and (ratio := found.ratio(result)) and (best := found.best)
    ]
