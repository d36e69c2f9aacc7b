"""Taking turns, in shuffled rounds, until every ratio is known well enough."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

from voxkern.bench.cases.case import Case
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.results import Measurement, Result

OP_SECONDS, MODEL_SECONDS = 5.0, 60.0
MIN_ROUNDS = 12  # enough for an interval against up to six baselines, and between two runs
LONG_MS = 20  # some of PyTorch's depthwise kernels take over a second


class Budget(NamedTuple):
    """How long to sample one case. The default time limit waits for `MIN_ROUNDS` rounds."""

    rounds: int | None = None  # exactly so many, in place of the stopping rule
    seconds: float | None = None


def sample(
    found: Measurement, turn: Callable[[Result, int], None], budget: Budget, clocks: Clocks
) -> None:
    """Call `turn(result, round)` in rounds. It adds to a result's samples, or disqualifies it."""
    is_op = isinstance(found.case, Case)
    deadline = time.monotonic() + (budget.seconds or (OP_SECONDS if is_op else MODEL_SECONDS))
    order = [result for result in found.results if result.status == "right"]
    shuffler, rounds = random.Random(), 0
    while order:
        shuffler.shuffle(order)  # the GPU warms up, and a turn leaves its traces on the next
        for result in order:
            turn(result, rounds)
        rounds += 1
        found.throttled.extend(sorted(set(clocks.throttling()) - set(found.throttled)))
        order = [r for r in order if r.status == "right" and not _is_far_slower(r, found)]
        if budget.rounds:
            is_done = rounds == budget.rounds
        elif rounds < MIN_ROUNDS:  # only a time limit that the user gave ends it so early
            is_done = bool(budget.seconds) and time.monotonic() > deadline
        else:
            is_done = time.monotonic() > deadline or _is_settled(found, order)
        if is_done:
            return


def _is_far_slower(result: Result, found: Measurement) -> bool:
    """Whether this is a PyTorch mode of an op so slow that no noise could make it the baseline."""
    best = found.best
    if best is None or not (result.is_peer and isinstance(found.case, Case)):
        return False
    return result.median_ms > max(LONG_MS, 2 * best.median_ms)


def _is_settled(found: Measurement, running: list[Result]) -> bool:
    """Whether the intervals are tight. PyTorch's count only if no other contender has a ratio."""
    ratios = [(result.is_peer, ratio) for result in running if (ratio := found.ratio(result))]
    watched = [ratio for is_peer, ratio in ratios if not is_peer] or [ratio for _, ratio in ratios]
    return all(ratio.is_tight for ratio in watched)
