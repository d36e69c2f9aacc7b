"""Pairing the equal cases of several runs. The first run is the baseline."""

import collections
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from voxkern.bench import uncertainty
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.rows import AnyCase, count_of, identity
from voxkern.bench.files import ggml
from voxkern.bench.parsing import BadInput
from voxkern.bench.results import FAULTS, Measurement, Result, Run
from voxkern.bench.totals import Pair

METHODS = {
    "voxkern": "the median device time, with a cold L2",
    "ggml": "the mean wall time of repeats on warm caches, unchecked",
}
Entry = tuple[Measurement, Result]


class RunFile(NamedTuple):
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

    def has_name_of(self, other: "Series") -> bool:
        names = self.contender, other.contender
        return names[0] == names[1] or ggml.may_be_the_same(*names)


class Unpaired(NamedTuple):
    series: Series
    case: AnyCase
    result: Result
    reason: str


class Matchup(NamedTuple):
    """Two contenders from different files, compared case by case."""

    baseline: Series
    candidate: Series
    pairs: list[Pair]
    unpaired: list[Unpaired]
    is_judged: bool  # whether `Comparison.failures` looks at it

    def __str__(self) -> str:
        return f"{self.candidate} against {self.baseline}"

    def spare_ratios(self) -> Iterator[tuple[AnyCase, float]]:
        """For each repeat of a case left unpaired, its best ratio to the other file's times."""
        for series, case, result, _ in self.unpaired:
            other = self.baseline if series is self.candidate else self.candidate
            times = [theirs.median_ms for _, theirs in other.timed(identity(case))]
            if result.samples_ms and times:
                ms = result.median_ms
                yield case, max(times) / ms if series is self.candidate else ms / min(times)


class Comparison(NamedTuple):
    sources: Sequence[RunFile]
    matchups: list[Matchup]
    warnings: list[str]

    def failures(self, min_ratio: float) -> Iterator[str]:
        """Why candidates fail: too slow, wrong, refusing a case, or with nothing to compare."""
        for matchup in (matchup for matchup in self.matchups if matchup.is_judged):
            if not matchup.pairs:
                yield f"{matchup}: no case is timed in both"
            for pair in matchup.pairs:
                if pair.ratio.value < min_ratio:
                    yield f"{matchup}: {pair.case.name} is at {pair.ratio.value:.3f}x"
            for case, ratio in matchup.spare_ratios():
                if ratio < min_ratio:
                    yield f"{matchup}: a repeat of {case.name} is at {ratio:.3f}x"
            for series, case, result, _ in matchup.unpaired:
                if series is matchup.candidate and not result.samples_ms:
                    was_timed = bool(matchup.baseline.timed(identity(case)))
                    if result.status in FAULTS or was_timed:
                        yield f"{matchup}: {case.name} is {result.status}, and has no time"


def compare(sources: Sequence[RunFile], contenders: Collection[str] = ()) -> Comparison:
    """Compare each contender with the first file's one of that name, or else with all there."""
    present = dict.fromkeys(name for source in sources for name in _contenders(source.run))
    for name in contenders:
        if name not in present:
            raise BadInput(f"no contender is named {name!r}; there are {', '.join(present)}")
    baselines, *others = (_series(source, contenders) for source in sources)
    matchups = [matchup for candidates in others for matchup in _matchups(baselines, candidates)]
    return Comparison(sources, matchups, list(dict.fromkeys(_warnings(sources))))


def _contenders(run: Run) -> dict[str, Result]:
    return {result.contender: result for found in run.measurements for result in found.results}


def _series(source: RunFile, chosen: Collection[str]) -> list[Series]:
    """The chosen contenders' results or, if the file has none of them, all but PyTorch's."""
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


def _matchups(baselines: list[Series], candidates: list[Series]) -> list[Matchup]:
    """If two files share a contender's name, matchups of different names are not judged."""
    met = []
    for candidate in candidates:
        same_name = [series for series in baselines if series.has_name_of(candidate)]
        met += [(baseline, candidate) for baseline in same_name or baselines]
    idle = [series for series in baselines if all(series is not baseline for baseline, _ in met)]
    met += [(baseline, candidates[0]) for baseline in idle]  # so that no case goes unlisted
    alike = [baseline.has_name_of(candidate) for baseline, candidate in met]
    return [_matchup(*two, same or not any(alike)) for two, same in zip(met, alike, strict=True)]


def _matchup(baseline: Series, candidate: Series, is_judged: bool) -> Matchup:
    matchup = Matchup(baseline, candidate, [], [], is_judged)
    for key in baseline.entries | candidate.entries:
        matches = _matched(baseline.timed(key), candidate.timed(key))
        matchup.pairs.extend(_pair(*both) for both in matches)
        paired = {id(result) for both in matches for _, result in both}
        for series, other in ((baseline, candidate), (candidate, baseline)):
            for found, result in series.entries.get(key, []):
                if id(result) not in paired:
                    reason = _why_unpaired(result, key, other)
                    matchup.unpaired.append(Unpaired(series, found.case, result, reason))
    return matchup


def _matched(theirs: list[Entry], ours: list[Entry]) -> list[tuple[Entry, Entry]]:
    """Repeats of a case pair off in order, and first within suites of one name."""
    waiting = collections.defaultdict[str, collections.deque[Entry]](collections.deque)
    for entry in theirs:
        waiting[entry[0].suite].append(entry)
    matches, others = [], []
    for entry in ours:
        if queue := waiting[entry[0].suite]:
            matches.append((queue.popleft(), entry))
        else:
            others.append(entry)
    rest = (entry for queue in waiting.values() for entry in queue)
    return matches + list(zip(rest, others, strict=False))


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


def _warnings(sources: Sequence[RunFile]) -> Iterator[str]:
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
