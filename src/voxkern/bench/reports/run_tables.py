"""A run as tables, one to a suite."""

from collections.abc import Iterator

from voxkern.bench.cases.case import Case
from voxkern.bench.reports import words
from voxkern.bench.reports.words import Table
from voxkern.bench.results import Limits, Measurement, Result, Run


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
    ratio = interval = ""
    verdict: str = "baseline" if result is found.best else result.status
    if measured := found.ratio(result):
        ratio, interval, verdict = words.ratio_cells(measured)
    is_op = isinstance(case, Case)
    rates = dict.fromkeys(("TFLOP/s", "GB/s", "of limit"), "")
    if ms and isinstance(case, Case):
        rates["TFLOP/s" if case.flops else "GB/s"] = (
            f"{(case.flops / 1e3 or case.bytes) / ms / 1e6:.0f}"
        )
        rates["of limit"] = f"{limits.floor_ms(case) / ms:.0%}"
    return {
        "device ms" if is_op else "wall ms": words.milliseconds(ms) if ms else "",
        "ratio": ratio,
        "99% interval": interval,
        "verdict": verdict,
        **rates,
        "host µs": _figure(result.host_us, 1, ".0f"),
        "first call s": _figure(result.first_call_s, 1, ".2f"),
        "scratch MB": _figure(result.scratch_bytes, 1e6, ".1f"),
        "peak GB": _figure(None if is_op else result.peak_bytes, 1e9, ".2f"),
        "RMS error": _figure(None if is_op else result.rms_error, 1, ".1e"),
    }


def _figure(value: float | None, unit: float, style: str) -> str:
    return "" if value is None else format(value / unit, style)
