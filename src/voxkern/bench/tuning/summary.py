"""What a tuning run gained, in words."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from voxkern.bench.reports.words import Table, milliseconds
from voxkern.bench.tuning.trial import Outcome

_HEADINGS = "layer", "default", "winner", "default ms", "winner ms", "gain"


def line(outcome: Outcome, number: int, total: int) -> str:
    fastest_first = sorted(outcome.ms, key=outcome.ms.__getitem__)
    times = [f"{kernel} {milliseconds(outcome.ms[kernel])} ms" for kernel in fastest_first]
    times += [f"{kernel} failed" for kernel in outcome.faults]
    return f"{number}/{total} {outcome.kind}: {', '.join(times) or 'skipped'}"


def table(outcomes: Sequence[Outcome], path: Path) -> Table:
    """A row for each layer whose kernel changes."""
    timed = [outcome for outcome in outcomes if outcome.winner]
    changed = [outcome for outcome in timed if outcome.winner != outcome.default]
    remarks = []
    compared = [outcome for outcome in timed if outcome.default in outcome.ms]
    if before := sum(each.calls * each.ms[each.default] for each in compared):
        after = sum(each.calls * each.ms[each.winner] for each in compared)
        remarks.append(
            f"Counted as often as they run, these convolutions take {milliseconds(after)} ms, "
            f"against {milliseconds(before)} with no tuning: {before / after:.2f}x."
        )
    if any(outcome.factors for outcome in outcomes):
        remarks.append(f"Saved in {path}, which programs read as they start.")
    title = f"{len(changed)} of {len(timed)} timed layers get another kernel"
    return Table(title, _HEADINGS, list(map(_row, changed)), range(3, 6), remarks)


def _row(outcome: Outcome) -> list[str]:
    names, after = [outcome.kind, outcome.default, outcome.winner], outcome.ms[outcome.winner]
    if (before := outcome.ms.get(outcome.default)) is None:
        return [*names, "wrong", milliseconds(after), ""]
    return [*names, milliseconds(before), milliseconds(after), f"{before / after:.2f}x"]


def warnings(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        if not outcome.factors:
            why = outcome.error or "it does not fit in the GPU's free memory"
            yield f"{outcome.kind} was skipped: {why}"
        for kernel, fault in outcome.faults.items():
            yield f"on {outcome.kind}, {kernel} {fault}. `auto` will avoid it. Please report this."
