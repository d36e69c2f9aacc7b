"""A run as tables, one to a suite, and a comparison as tables or as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from voxkern.bench.cases.case import Case
from voxkern.bench.cases.convolutions import Convolution
from voxkern.bench.cases.rows import AnyCase, Row, count_of, is_backward
from voxkern.bench.comparison import Comparison, Matchup, Series
from voxkern.bench.files.writing import json_kind
from voxkern.bench.reports import words
from voxkern.bench.reports.words import Table
from voxkern.bench.results import Limits, Measurement, Result, Run
from voxkern.bench.totals import Pair, Totals

_FORMAT = "voxkern-compare"
COMPARISON = json_kind("a comparison of `voxkern compare`", _FORMAT)
_NOT_GEOMETRY = "name", "dtype", "weight_dtype", "layout", "bias", "backward", "count"


def run_tables(run: Run) -> Iterator[Table]:
    for suite, measurements in run.suites.items():
        rows = [
            {"case": "" if index else words.title(found.case), "contender": result.contender}
            | (_timed(found, result, run.limits) if run.limits else _checked(result))
            | {"kernel, or why not": words.kernel(result)}
            for found in measurements
            for index, result in enumerate(found.results)
        ]
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        figures = range(2, len(headings) - ("kernel, or why not" in headings))
        cells = [[row[heading] for heading in headings] for row in rows]
        yield Table(suite, headings, cells, figures, [*words.summaries(measurements, run.limits)])


def _checked(result: Result) -> dict[str, str]:
    return {"check": result.status, "RMS error": _figure(result.rms_error, 1, ".1e")}


def _timed(found: Measurement, result: Result, limits: Limits) -> dict[str, str]:
    case, ms = found.case, result.median_ms if result.samples_ms else None
    measured, is_op = found.ratio(result), isinstance(case, Case)
    ratio, interval, _ = words.ratio_cells(measured) if measured else ("", "", "")
    flops = moved = 0.0
    if ms and isinstance(case, Case):
        flops, moved = case.flops_on(result.kernel) / ms, case.bytes / ms
    shares = words.rate_shares(case, result, limits)
    return {
        "device ms" if is_op else "wall ms": words.milliseconds(ms) if ms else "",
        "ratio": ratio,
        "99% interval": interval,
        "verdict": words.verdict(found, result),
        "TFLOP/s": f"{flops / 1e9:.0f}" if flops else "",
        "GB/s": f"{moved / 1e6:.0f}" if moved and not flops else "",
        **{rate: _figure(share, 1, ".0%") for rate, share in shares.items()},
        "host µs": _figure(result.host_us, 1, ".0f"),
        "first call s": _figure(result.first_call_s, 1, ".2f"),
        "scratch MB": _figure(result.scratch_bytes, 1e6, ".1f"),
        "peak GB": _figure(None if is_op else result.peak_bytes, 1e9, ".2f"),
        "RMS error": _figure(None if is_op else result.rms_error, 1, ".1e"),
    }


def _figure(value: float | None, unit: float, style: str) -> str:
    return "" if value is None else format(value / unit, style)


def comparison_tables(comparison: Comparison) -> Iterator[Table]:
    for matchup in comparison.matchups:
        if matchup.pairs:
            headings = "case", "count", "baseline ms", "ms", "ratio", "99% interval", "verdict"
            rows = [*map(_pair_cells, matchup.pairs)]
            totals = words.totals_lines(Totals(matchup.pairs))
            yield Table(str(matchup), headings, rows, range(1, 6), totals)
        else:
            advice = "No case is timed in both. Equal cases share dtypes, layout, bias and pass."
            yield Table(str(matchup), (), [], remarks=[advice])
        if matchup.unpaired:
            rows = [
                (words.title(case), series.file, _time_cell(result), reason)
                for series, case, result, reason in matchup.unpaired
            ]
            yield Table("Cases with no partner", ("case", "in", "ms", "why"), rows, range(2, 3))


def _pair_cells(pair: Pair) -> tuple[str, ...]:
    ratio, interval, verdict = words.ratio_cells(pair.ratio)
    verdict += ", left to PyTorch" * pair.candidate.is_left_to_pytorch
    times = map(_time_cell, (pair.baseline, pair.candidate))
    return words.title(pair.case), str(count_of(pair.case)), *times, ratio, interval, verdict


def _time_cell(result: Result) -> str:
    return words.milliseconds(result.median_ms) if result.samples_ms else ""


def comparison_document(comparison: Comparison) -> dict[str, Any]:
    matchups = comparison.matchups
    return {
        "format": _FORMAT,
        "version": 1,
        "files": [
            {"file": file, "method": run.method, "gpu": run.gpu, "versions": run.versions}
            for file, run in comparison.sources
        ],
        "warnings": comparison.warnings,
        "pairs": [_pair_row(matchup, pair) for matchup in matchups for pair in matchup.pairs],
        "unpaired": [
            _case_row(case) | _side(series, result) | {"reason": reason}
            for matchup in matchups
            for series, case, result, reason in matchup.unpaired
        ],
        "totals": [_totals_row(matchup) for matchup in matchups if matchup.pairs],
    }


def _case_row(case: AnyCase) -> Row:
    row = asdict(case)
    geometry = {k: v for k, v in row.items() if k not in _NOT_GEOMETRY and v is not None}
    details = {key: row[key] for key in _NOT_GEOMETRY if key in row}
    if isinstance(case, Convolution):
        details |= {"weight_dtype": case.weight_dtype or case.dtype, "output": case.output}
    return {"case": geometry, **details, "backward": is_backward(case)}


def _named(series: Series) -> Row:
    return {"file": series.file, "contender": series.contender}


def _side(series: Series, result: Result) -> Row:
    time_us = round(result.median_ms * 1e3, 6) if result.samples_ms else None
    return _named(series) | {"status": result.status, "time_us": time_us}


def _pair_row(matchup: Matchup, pair: Pair) -> Row:
    return _case_row(pair.case) | {
        "baseline": _side(matchup.baseline, pair.baseline),
        "candidate": _side(matchup.candidate, pair.candidate),
        "ratio": pair.ratio.value,
        "interval": pair.ratio.interval,
        "verdict": pair.ratio.verdict,
    }


def _totals_row(matchup: Matchup) -> Row:
    totals = Totals(matchup.pairs)
    return {
        "baseline": _named(matchup.baseline) | {"total_us": round(totals.baseline_ms * 1e3, 6)},
        "candidate": _named(matchup.candidate) | {"total_us": round(totals.candidate_ms * 1e3, 6)},
        "cases": len(matchup.pairs),
        "weighted_ratio": totals.weighted_ratio,
        "geometric_mean": totals.geometric_mean,
    }
