"""Pairing the equal cases of several runs. The first run is the baseline."""

import collections
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from voxkern.bench import uncertainty
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.rows import AnyCase, count_of, identity
from voxkern.bench.decoding import BadInput
from voxkern.bench.files import ggml
from voxkern.bench.results import FAULTS, Measurement, Result, Run
from voxkern.bench.totals import Pair

METHODS = {
    "voxkern": "the median device time, with a cold L2",
    "ggml": "the mean wall time of repeats on warm caches, unchecked",
}


Entry = tuple[Measurement, Result]


class Source(NamedTuple):
    file: str
    run: Run


@dataclass(frozen=True, eq=False)
class Series:
    """One contender's results in one file."""

    file: str
    contender: str
    entries: dict[str, list[Entry]]  # by the case's identity

    def __str__(self) -> str:
        return f"{self.contender} ({self.file})"

    def timed(self, key: str) -> list[Entry]:
        return [entry for entry in self.entries.get(key, []) if entry[1].samples_ms]

    def is_namesake_of(self, other: "Series") -> bool:
        names = self.contender, other.contender
        return names[0] == names[1] or ggml.may_be_the_same(*names)


class Unpaired(NamedTuple):
    series: Series
    case: AnyCase
    result: Result
    reason: str


class Duel(NamedTuple):
    baseline: Series
    candidate: Series
    pairs: list[Pair]
    unpaired: list[Unpaired]
    is_judged: bool  # by `Comparison.failures`

    def __str__(self) -> str:
        return f"{self.candidate} against {self.baseline}"

    def spare_ratios(self) -> Iterator[tuple[AnyCase, float]]:
        """Of the repeats that found no partner, each at its best against the other file's times."""
        for series, case, result, _ in self.unpaired:
            other = self.baseline if series is self.candidate else self.candidate
            times = [theirs.median_ms for _, theirs in other.timed(identity(case))]
            if result.samples_ms and times:
                ms = result.median_ms
                yield case, max(times) / ms if series is self.candidate else ms / min(times)


class Comparison(NamedTuple):
    sources: Sequence[Source]
    duels: list[Duel]
    warnings: list[str]

    def failures(self, min_ratio: float) -> Iterator[str]:
        """A candidate also fails if it is wrong, declines a case, or has nothing to compare."""
        for duel in (duel for duel in self.duels if duel.is_judged):
            if not duel.pairs:
                yield f"{duel}: no case is timed in both"
            for pair in duel.pairs:
                if pair.ratio.value < min_ratio:
                    yield f"{duel}: {pair.case.name} is at {pair.ratio.value:.3f}x"
            for case, ratio in duel.spare_ratios():
                if ratio < min_ratio:
                    yield f"{duel}: a repeat of {case.name} is at {ratio:.3f}x"
            for series, case, result, _ in duel.unpaired:
                if series is duel.candidate and not result.samples_ms:
                    was_timed = bool(duel.baseline.timed(identity(case)))
                    if result.status in FAULTS or was_timed:
                        yield f"{duel}: {case.name} is {result.status}, and has no time"


def compare(sources: Sequence[Source], contenders: Collection[str] = ()) -> Comparison:
    """A contender meets its namesake in the first file or, with none, each contender there."""
    present = dict.fromkeys(name for source in sources for name in _contenders(source.run))
    for name in contenders:
        if name not in present:
            raise BadInput(f"no contender is named {name!r}; there are {', '.join(present)}")
    baselines, *others = (_series(source, contenders) for source in sources)
    duels = [duel for candidates in others for duel in _duels(baselines, candidates)]
    return Comparison(sources, duels, list(dict.fromkeys(_warnings(sources))))


def _contenders(run: Run) -> dict[str, Result]:
    return {result.contender: result for found in run.measurements for result in found.results}


def _series(source: Source, chosen: Collection[str]) -> list[Series]:
    """Those that are chosen or, in a file with none of them, all but PyTorch's."""
    every = _contenders(source.run)
    if not every:
        raise BadInput(f"{source.file}: it has no cases")
    names = [name for name in every if name in chosen]
    names = names or [name for name, result in every.items() if not result.is_peer] or list(every)
    series = {name: Series(source.file, name, {}) for name in names}
    for found in source.run.measurements:
        key = identity(found.case)
        for result in found.results:
            if result.contender in series:
                series[result.contender].entries.setdefault(key, []).append((found, result))
    return list(series.values())


def _duels(baselines: list[Series], candidates: list[Series]) -> list[Duel]:
    """Where two files have namesakes, the other meetings are only for information."""
    met = []
    for candidate in candidates:
        namesakes = [series for series in baselines if series.is_namesake_of(candidate)]
        met += [(baseline, candidate) for baseline in namesakes or baselines]
    idle = [series for series in baselines if all(series is not baseline for baseline, _ in met)]
    met += [(baseline, candidates[0]) for baseline in idle]  # so that no case goes unlisted
    alike = [baseline.is_namesake_of(candidate) for baseline, candidate in met]
    return [_duel(*both, same or not any(alike)) for both, same in zip(met, alike, strict=True)]


def _duel(baseline: Series, candidate: Series, is_judged: bool) -> Duel:
    duel = Duel(baseline, candidate, [], [], is_judged)
    for key in baseline.entries | candidate.entries:
        matches = _matched(baseline.timed(key), candidate.timed(key))
        duel.pairs.extend(_pair(*both) for both in matches)
        paired = {id(result) for both in matches for _, result in both}
        for series, other in ((baseline, candidate), (candidate, baseline)):
            for found, result in series.entries.get(key, []):
                if id(result) not in paired:
                    reason = _why_unpaired(result, key, other)
                    duel.unpaired.append(Unpaired(series, found.case, result, reason))
    return duel


def _matched(theirs: list[Entry], ours: list[Entry]) -> list[tuple[Entry, Entry]]:
    """Repeats of a case pair off in order, and first within suites of one name."""
    waiting = collections.defaultdict[str, collections.deque[Entry]](collections.deque)
    for entry in theirs:
        waiting[entry[0].suite].append(entry)
    matches, strangers = [], []
    for entry in ours:
        if queue := waiting[entry[0].suite]:
            matches.append((queue.popleft(), entry))
        else:
            strangers.append(entry)
    rest = (entry for queue in waiting.values() for entry in queue)
    return matches + list(zip(rest, strangers, strict=False))


def _why_unpaired(result: Result, key: str, other: Series) -> str:
    if not result.samples_ms:
        status = "not timed" if result.status == "right" else result.status
        return f"{status}: {result.reason}" if result.reason and status != "not timed" else status
    if other.timed(key):
        return f"repeated more often than in {other.file}"
    return f"{'not timed in' if key in other.entries else 'not in'} {other.file}"


def _pair(theirs: Entry, ours: Entry) -> Pair:
    (before, baseline), (after, candidate) = theirs, ours
    value = baseline.median_ms / candidate.median_ms
    ratio = uncertainty.unpaired(value, after.rounds(candidate), before.rounds(baseline))
    case = before.case
    if isinstance(case, Case) and case.count == 1:  # ggml's files have no counts
        case = replace(case, count=count_of(after.case))
    return Pair(case, baseline, candidate, ratio)


def _warnings(sources: Sequence[Source]) -> Iterator[str]:
    first_file, first = sources[0]
    for file, run in sources:
        yield from (f"{file}: {warning}" for warning in run.warnings)
        if run.gpu is None:
            yield f"{file} names no GPU, so the hardware may differ"
        elif first.gpu not in (None, run.gpu):
            yield f"the GPUs differ: {first.gpu} in {first_file}, and {run.gpu} in {file}"
        if run.method != first.method:
            yield (
                f"the methods differ: {first_file} has {METHODS[first.method]}, "
                f"and {file} has {METHODS[run.method]}"
            )
        for name in ("torch", "cuda", "cudnn", "triton"):
            old, new = first.versions.get(name), run.versions.get(name)
            if old and new and old != new:
                yield f"{name} differs: {old} in {first_file}, and {new} in {file}"
