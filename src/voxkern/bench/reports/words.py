"""The words and tables that every kind of report shares."""

import collections
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from voxkern.bench.cases.case import Case, by
from voxkern.bench.cases.rows import AnyCase, count_of, is_backward
from voxkern.bench.results import Limits, Measurement, Result, Run
from voxkern.bench.totals import MIN_JUDGED_MS, Totals, pairs_of
from voxkern.bench.uncertainty import Ratio

_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_RATES = "of cuBLAS's rate", "of a copy's rate"


class Table(NamedTuple):
    """Plain text, which each kind of report escapes in its own way."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: range = range(0)  # the columns that are aligned right
    remarks: Sequence[str] = ()


def printable(text: str) -> str:
    """Blank out control characters, so that a name cannot move the cursor or end a table's row."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def title(case: AnyCase) -> str:
    """A case's name, with the shape, dtype, layout and pass that tell it from similar cases."""
    name = case.name.removesuffix(" backward")
    tags = [] if by(case.input) in name else [by(case.input)]
    tags.append(_SHORT_DTYPES.get(case.dtype, case.dtype))
    if weight_dtype := getattr(case, "weight_dtype", None):
        tags.append(f"{_SHORT_DTYPES[weight_dtype]} weights")
    if isinstance(case, Case):
        tags += ["channels-last"] * (case.layout == "channels_last")
        tags += ["backward"] if is_backward(case) else ["bias"] * getattr(case, "bias", False)
    return f"{name} ({', '.join(tags)})"


def milliseconds(ms: float) -> str:
    return f"{ms:.4f}" if ms < 0.1 else f"{ms:.3f}"


def ratio_cells(ratio: Ratio) -> tuple[str, str, str]:
    interval = "{:.3f} to {:.3f}".format(*ratio.interval) if ratio.interval else ""
    return f"{ratio.value:.2f}x", interval, ratio.verdict or "too few samples"


def verdict(found: Measurement, result: Result) -> str:
    if not ((ratio := found.ratio(result)) and (best := found.best)):
        return "baseline" if result is found.best else result.status
    was_dropped = result.is_peer and len(result.samples_ms) < len(best.samples_ms)
    return "dropped as slow" if was_dropped and not ratio.verdict else ratio_cells(ratio)[2]


def rate_shares(case: AnyCase, result: Result, limits: Limits | None) -> dict[str, float | None]:
    """By heading, an op's speed relative to cuBLAS if compute-bound, or to a copy if not."""
    shares: dict[str, float | None] = dict.fromkeys(_RATES)
    if limits and result.samples_ms and isinstance(case, Case):
        computing = case.flops_on(result.kernel) / limits.flops_per_s(case)
        memory_bound = case.bytes / limits.copy_bytes_per_s > computing
        shares[_RATES[memory_bound]] = limits.floor_ms(case, result.kernel) / result.median_ms
    return shares


def kernel(result: Result) -> str:
    if result.is_left_to_pytorch and result.status == "right":
        return f"left to PyTorch: {result.reason}" if result.reason else "left to PyTorch"
    return result.reason if result.status != "right" else result.kernel or result.reason


def hardware(run: Run) -> str:
    parts = [run.gpu or ("GPU not recorded" if run.method == "ggml" else "No GPU")]
    if run.limits:
        copy, matmul = run.limits.copy_bytes_per_s / 1e12, run.limits.matmul_flops_per_s / 1e12
        parts[0] += f": copy {copy:.2f} TB/s, cuBLAS {matmul:.0f} TFLOP/s"
    elif run.method == "voxkern":
        parts[0] += ": small cases were checked, and nothing was timed"
    parts.append(", ".join(f"{name} {version}" for name, version in run.versions.items()))
    return ". ".join(filter(None, parts))


def totals_lines(totals: Totals) -> list[str]:
    lines = []
    if mean := totals.geometric_mean:
        worst = min(pair.ratio.value for pair in totals.own)
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in totals.verdicts.items())
        cases = f"{len(totals.own)} case{'s' * (len(totals.own) > 1)}"
        at_worst = f"{worst:.2f}x at worst ({verdicts})"
        lines.append(f"{mean:.2f}x in geometric mean over {cases}, and {at_worst}")
    times = f"{milliseconds(totals.candidate_ms)} ms against {milliseconds(totals.baseline_ms)}"
    counted = any(count_of(pair.case) > 1 for pair in totals.pairs)
    weights = ", with each layer counted as often as it runs" * counted
    return [*lines, f"{totals.weighted_ratio:.2f}x by time{weights}: {times}"]


def summaries(measurements: Sequence[Measurement], limits: Limits | None) -> Iterator[str]:
    """One line of totals for each contender but PyTorch's."""
    baseline = measurements[0].baseline or "PyTorch's best"
    results: dict[str, list[Result]] = {}
    for result in (result for found in measurements for result in found.results):
        if not result.is_peer and result.contender != baseline:
            results.setdefault(result.contender, []).append(result)
    for name, own in results.items():
        parts, totals = [], Totals(pairs_of(measurements, name))
        if totals.pairs:
            parts += totals_lines(totals) + _workload_lines(totals, limits)
        counts = collections.Counter(
            "left to PyTorch" if result.status == "right" else result.status
            for result in own
            if result.is_left_to_pytorch or not (result.samples_ms or result.status == "right")
        )
        if parts := parts + [f"{count} {kind}" for kind, count in counts.items()]:
            against = f" against {baseline}" * bool(totals.pairs)
            yield f"{name}{against}: {'; '.join(parts)}"


def _workload_lines(totals: Totals, limits: Limits | None) -> list[str]:
    lines = []
    each = [rate_shares(pair.case, pair.candidate, limits) for pair in totals.own]
    for rate in _RATES:
        if shares := [share for found in each if (share := found[rate])]:
            mean = statistics.geometric_mean(shares)
            lines.append(f"{mean:.0%} {rate}, and {min(shares):.0%} at worst")
    if share := totals.pytorchs_share:
        lines.append(f"{share:.0%} of its time is wholly or partly PyTorch's")
    if any(count_of(pair.case) > 1 for pair in totals.pairs) and (worst := totals.worst):
        layer = f"{worst.case.name}, at {worst.ratio.value:.2f}x"
        lines.append(f"the worst layer over {MIN_JUDGED_MS * 1e3:.0f} µs is {layer}")
    return lines
