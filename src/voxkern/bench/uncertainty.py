"""Confidence intervals that hold however sampling was stopped, whatever the noise's distribution.

Each round falls above or below the true median as a fair coin would. A bettor on the coin's bias,
with a Jeffreys prior, has wealth that is a martingale. By Ville's inequality it *ever* reaches
1 / risk with probability at most `risk`. The interval is the medians at which it is less.
"""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

RISK = 0.01
# A margin for what no number of rounds averages out, as each contender stays in its process.
MARGIN = 1.01
_TIGHT = (1.01 * MARGIN) ** 2  # the largest high / low at which sampling may stop

Bounds = tuple[float, float]


class Ratio(NamedTuple):
    """A baseline's time over a contender's."""

    value: float
    interval: Bounds | None = None  # None with too few rounds
    extremes: Bounds | None = None  # with no interval, the rounds' range, which gives no verdict

    @property
    def verdict(self) -> str | None:
        if self.interval is None:
            return None
        low, high = self.interval
        return "faster" if low > 1 else "slower" if high < 1 else "no difference"

    @property
    def is_tight(self) -> bool:
        return self.interval is not None and self.interval[1] <= _TIGHT * self.interval[0]


def median_bounds(values: Sequence[float], risk: float) -> Bounds | None:
    count = len(values)

    def is_plausible(below: int) -> bool:
        mixture = math.lgamma(below + 0.5) + math.lgamma(count - below + 0.5)
        log_wealth = count * math.log(2) + mixture - math.lgamma(count + 1) - math.log(math.pi)
        return log_wealth < -math.log(risk)

    fewest = bisect.bisect_left(range(count // 2 + 1), True, key=is_plausible)
    ordered = sorted(values)
    return (ordered[fewest - 1], ordered[-fewest]) if fewest else None


def paired(value: float, rounds: Sequence[float], rivals: Sequence[Sequence[float]]) -> Ratio:
    """The ratio to the fastest of several rivals that ran in the same rounds and share the risk.

    A rival that was dropped early, for being far slower, is not the fastest.
    """
    longest = max(map(len, rivals))
    each = [
        [theirs / ours for theirs, ours in zip(rival, rounds, strict=False)]
        for rival in rivals
        if len(rival) == longest
    ]
    if bounds := [found for ratios in each if (found := median_bounds(ratios, RISK / len(rivals)))]:
        return _widened(value, *map(min, zip(*bounds, strict=True)))
    if len(each[0]) == 1:
        return Ratio(value)
    return Ratio(value, extremes=(min(map(min, each)), min(map(max, each))))


def unpaired(value: float, rounds: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """The ratio to a baseline from another run, whose rounds do not match the contender's."""
    ours, theirs = (median_bounds(times, RISK / 2) for times in (rounds, baseline))
    if ours and theirs:
        return _widened(value, theirs[0] / ours[1], theirs[1] / ours[0])
    if min(len(rounds), len(baseline)) == 1:
        return Ratio(value)
    return Ratio(value, extremes=(min(baseline) / max(rounds), max(baseline) / min(rounds)))


def _widened(value: float, low: float, high: float) -> Ratio:
    return Ratio(value, (min(low, value) / MARGIN, max(high, value) * MARGIN))
