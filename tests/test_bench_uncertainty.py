"""Intervals and the stopping rule, on simulated times."""

import random
from types import SimpleNamespace

import numpy
import pytest

from voxkern.bench import uncertainty
from voxkern.bench.cases.contenders import MODES
from voxkern.bench.cases.suites import SUITES
from voxkern.bench.measure import clocks, sampling
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.measure.sampling import Budget, sample
from voxkern.bench.reports import words
from voxkern.bench.results import Measurement, Result, Run

CASE = SUITES["conv-dense"][6]


def sampled(times, budget=None, watched=None):
    """`times` gives each contender's time from the round's number."""
    found, log = Measurement("", CASE, [Result(name, "right") for name in times]), []

    def turn(result, number):
        log.append(result.contender)
        result.samples_ms += [times[result.contender](number) for _ in range(3)]

    sample(found, turn, budget or Budget(), watched or Clocks(None))
    return found, log


def test_the_bounds_are_the_order_statistics_that_the_bettor_allows():
    assert uncertainty.median_bounds(range(9), 0.01) is None  # nine heads win 95 for one
    assert uncertainty.median_bounds(range(10), 0.01) == (0, 9)
    assert uncertainty.median_bounds(range(100), 0.01) == (31, 68)
    assert uncertainty.median_bounds([], 0.01) is None


def test_the_interval_holds_however_often_it_is_looked_at():
    """Exactly: only the number of rounds below the median counts, whatever the noise is like."""
    covered = numpy.ones(1)  # the chance of each such number, with no miss so far
    for count in range(1, 1001):
        covered = numpy.convolve(covered, [0.5, 0.5])
        if bounds := uncertainty.median_bounds(range(count), 0.01):
            covered[: bounds[0] + 1] = covered[bounds[1] + 1 :] = 0
    assert 0.99 < covered.sum() < 0.998


@pytest.mark.parametrize(("slowdown", "verdict"), [(1, "no difference"), (1.05, "slower")])
def test_verdicts_under_noise_and_drift(slowdown, verdict):
    draw = random.Random(0)

    def times(scale):
        return lambda number: scale * (1 + number / 50) * draw.lognormvariate(0, 0.02)

    for _ in range(100):
        found, _ = sampled({"a:b": times(slowdown), "pytorch default": times(1)})
        assert found.ratio(found.results[0]).verdict == verdict


def test_noise_gets_more_rounds_and_the_time_limit_ends_them(monkeypatch):
    draw = random.Random(0)

    def rounds(noise):
        times = {"a:b": lambda _: draw.lognormvariate(0, noise), "pytorch default": lambda _: 1}
        found, log = sampled(times, Budget(seconds=200))
        return len(log) // 2, found.ratio(found.results[0]).is_tight

    monkeypatch.setattr(sampling, "time", SimpleNamespace(monotonic=iter(range(999)).__next__))
    assert rounds(0.001) == (12, True)
    assert 12 < rounds(0.02)[0] < 200
    assert rounds(0.5) == (201, False)


def test_the_default_time_limit_waits_for_an_interval(monkeypatch):
    clock = iter(range(0, 10**6, 1000))
    monkeypatch.setattr(sampling, "time", SimpleNamespace(monotonic=clock.__next__))
    times = dict.fromkeys(("a:b", *list(MODES)[:6]), lambda _: 1)
    found, _ = sampled(times)
    assert len(found.rivals) == 6
    assert found.ratio(found.results[0]).interval
    assert len(sampled(times, Budget(seconds=1))[1]) == len(times)


def test_a_ratio_is_against_the_fastest_peer_and_shares_the_risk_among_them():
    times = {"a:b": 2, "pytorch default": 9, "pytorch benchmark": 4, "pytorch contiguous": 50}
    found, log = sampled({name: lambda _, ms=ms: ms for name, ms in times.items()})
    assert found.ratio(found.results[0]) == (2, (2 / 1.01, 2 * 1.01), None)
    assert (log.count("a:b"), log.count("pytorch contiguous")) == (12, 1)
    assert words.verdict(found, found.results[-1]) == "dropped as slow"


def test_too_few_rounds_give_their_extremes_and_no_verdict():
    ratio = uncertainty.paired(2, [1, 1, 1], [[1.5, 2, 3], [9, 9, 9]])
    assert (ratio.verdict, ratio.extremes) == (None, (1.5, 3))


def test_rounds_are_shuffled():
    _, log = sampled(dict.fromkeys(("a:b", "pytorch default"), lambda _: 1), Budget(rounds=60))
    assert len(log) == 120
    assert len(set(log[::2])) == 2


def test_runs_apart_have_a_wider_interval_than_paired_rounds():
    drifting = [1 + number / 100 for number in range(30)]
    slower = [1.05 * ms for ms in drifting]
    assert uncertainty.paired(1 / 1.05, slower, [drifting]).verdict == "slower"
    assert uncertainty.unpaired(1 / 1.05, slower, drifting).verdict == "no difference"
    assert uncertainty.unpaired(2, [1], [2]).verdict is None


def test_throttling_is_a_warning_and_idling_is_none(monkeypatch):
    reasons = iter([0, 0x1, 0x4, 0x40 | 0x4])
    monkeypatch.setattr(clocks.pynvml, "nvmlInit", int)
    monkeypatch.setattr(clocks.pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(
        clocks.pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: next(reasons)
    )
    watched = Clocks("0")
    cases = [sampled({"a:b": lambda _: 1}, Budget(rounds=n), watched)[0] for n in (1, 2)]
    assert Run("", "GPU", {}, None, cases).warnings == [
        "the GPU's clocks were throttled during 1 of 2 cases, by heat, the power limit"
    ]
