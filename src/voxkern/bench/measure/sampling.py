"""Taking turns, in shuffled rounds, until every ratio is known well enough."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

from voxkern.bench.cases.case import Case
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.results import Measurement, Result

OP_SECONDS, MODEL_SECONDS = 5.0, 60.0
LONG_MS = 20  # some of PyTorch's depthwise kernels take over a second


class Budget(NamedTuple):
    """For one case."""

    rounds: int | None = None  # exactly so many, in place of the stopping rule
    seconds: float | None = None


def sample(
    found: Measurement, turn: Callable[[Result, int], None], budget: Budget, clocks: Clocks
) -> None:
    """`turn` takes the round's number too. It adds to a result's samples, or disqualifies it."""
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
        order = [r for r in order if r.status == "right" and not (is_op and _is_hopeless(r, found))]
        if budget.rounds:
            if rounds == budget.rounds:
                return
        elif time.monotonic() > deadline or _is_settled(found, rounds):
            return


def _is_hopeless(result: Result, found: Measurement) -> bool:
    """A slow mode of PyTorch's, which no noise could make the baseline."""
    best = found.best
    if best is None or not result.is_peer:
        return False
    return result.median_ms > max(LONG_MS, 2 * best.median_ms)


def _is_settled(found: Measurement, rounds: int) -> bool:
    ratios = (found.ratio(result) for result in found.results if not result.is_peer)
    return rounds >= 10 and all(ratio.is_tight for ratio in ratios if ratio)
