"""A comparison as tables, and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from voxkern.bench.cases.convolutions import Convolution
from voxkern.bench.cases.rows import AnyCase, Row, count_of, is_backward
from voxkern.bench.comparison import Comparison, Duel, Series
from voxkern.bench.files.writing import json_kind
from voxkern.bench.reports import words
from voxkern.bench.reports.words import Table
from voxkern.bench.results import Result
from voxkern.bench.totals import Pair, Totals

_FORMAT = "voxkern-compare"
COMPARISON = json_kind("a comparison of `voxkern compare`", _FORMAT)
_NOT_GEOMETRY = "name", "dtype", "weight_dtype", "layout", "bias", "backward", "count"


def comparison_tables(comparison: Comparison) -> Iterator[Table]:
    for duel in comparison.duels:
        if duel.pairs:
            headings = "case", "count", "baseline ms", "ms", "ratio", "99% interval", "verdict"
            rows = [*map(_pair_cells, duel.pairs)]
            yield Table(
                str(duel), headings, rows, range(1, 6), words.totals_lines(Totals(duel.pairs))
            )
        else:
            advice = (
                "No case is timed in both. Equal cases share dtypes, layout, bias and pass too."
            )
            yield Table(str(duel), (), [], remarks=[advice])
        if duel.unpaired:
            rows = [
                (words.title(case), series.file, _time_cell(result), reason)
                for series, case, result, reason in duel.unpaired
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
    duels = comparison.duels
    return {
        "format": _FORMAT,
        "version": 1,
        "files": [
            {"file": file, "method": run.method, "gpu": run.gpu, "versions": run.versions}
            for file, run in comparison.sources
        ],
        "warnings": comparison.warnings,
        "pairs": [_pair_row(duel, pair) for duel in duels for pair in duel.pairs],
        "unpaired": [
            _case_row(case) | _side(series, result) | {"reason": reason}
            for duel in duels
            for series, case, result, reason in duel.unpaired
        ],
        "totals": [_totals_row(duel) for duel in duels if duel.pairs],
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


def _pair_row(duel: Duel, pair: Pair) -> Row:
    return _case_row(pair.case) | {
        "baseline": _side(duel.baseline, pair.baseline),
        "candidate": _side(duel.candidate, pair.candidate),
        "ratio": pair.ratio.value,
        "interval": pair.ratio.interval,
        "verdict": pair.ratio.verdict,
    }


def _totals_row(duel: Duel) -> Row:
    totals = Totals(duel.pairs)
    return {
        "baseline": _named(duel.baseline) | {"total_us": round(totals.baseline_ms * 1e3, 6)},
        "candidate": _named(duel.candidate) | {"total_us": round(totals.candidate_ms * 1e3, 6)},
        "cases": len(duel.pairs),
        "weighted_ratio": totals.weighted_ratio,
        "geometric_mean": totals.geometric_mean,
    }
