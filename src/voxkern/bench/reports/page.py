"""Result files as one web page that loads nothing else. The templates escape all text."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from voxkern.bench.cases.rows import count_of
from voxkern.bench.comparison import METHODS, RunFile, compare
from voxkern.bench.files.writing import Kind
from voxkern.bench.reports import charts, words
from voxkern.bench.reports.charts import LogScale
from voxkern.bench.results import Measurement, Result, Run
from voxkern.bench.totals import Pair, Totals
from voxkern.bench.uncertainty import Ratio

# How the template begins. Pages of earlier releases must match too, to be replaced.
_HEAD = re.compile(
    r'\s*<!doctype html>\s*<html lang="en">\s*<head>\s*(<meta [^>]*>\s*)+<title>Kernel benchmark: '
)
PAGE = Kind("a page of `voxkern report`", lambda text: bool(_HEAD.match(text)))


class Figure(NamedTuple):
    """A cell that sorts by its value."""

    value: float | None
    style: str


Cell = str | Figure | Ratio | None


class Row(NamedTuple):
    cells: dict[str, Cell]  # by heading
    is_peer: bool = False


class Grid(NamedTuple):
    rows: Sequence[Row]

    @property
    def headings(self) -> list[str]:
        """The headings of the columns that are neither blank nor one repeated suite or count."""
        columns = {name: {row.cells[name] for row in self.rows} for name in self.rows[0].cells}
        return [
            name
            for name, cells in columns.items()
            if not all(map(_is_blank, cells))
            and not (name in ("suite", "count") and len(cells) == 1)
        ]

    @property
    def scale(self) -> LogScale:
        """The scale of the error bars. PyTorch's slow modes are clamped to its end."""
        cells = (row.cells["ratio"] for row in self.rows if not row.is_peer)
        ratios = (cell for cell in cells if isinstance(cell, Ratio))
        ends = (end for r in ratios for end in r.interval or r.extremes or [r.value])
        return LogScale.covering([1, *ends], base=2)


def render(sources: Sequence[RunFile]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["ratio"] = lambda cell: isinstance(cell, Ratio)
    environment.tests["figure"] = lambda cell: isinstance(cell, Figure)
    filled = [source for source in sources if source.run.measurements]
    comparison = compare(filled) if filled[1:] else None
    matchups = [m for m in comparison.matchups if m.pairs] if comparison else []
    return environment.get_template("page.html").render(
        runs=[_run_section(*source) for source in sources],
        matchups=[(m, words.totals_lines(Totals(m.pairs)), _pair_grid(m.pairs)) for m in matchups],
        warnings=comparison.warnings if comparison and matchups else [],
        width=charts.PLOT_WIDTH,
        height=charts.PLOT_HEIGHT,
    )


def _run_section(file: str, run: Run) -> dict[str, Any]:
    results = [(found, result) for found in run.measurements for result in found.results]
    return {
        "file": file,
        "hardware": words.hardware(run),
        "started": run.started,
        "method": METHODS[run.method],
        "warnings": run.warnings,
        "summaries": [
            (suite, line)
            for suite, measurements in run.suites.items()
            for line in words.summaries(measurements, run.limits)
        ],
        "charts": list(charts.rooflines(run)),
        "contenders": list(dict.fromkeys(r.contender for _, r in results if not r.is_peer)),
        "grid": Grid([_result_row(run, *pair) for pair in results]),
    }


def _result_row(run: Run, found: Measurement, result: Result) -> Row:
    case, ratio, best = found.case, found.ratio(result), found.best
    ms = result.median_ms if result.samples_ms else None
    shares = words.rate_shares(case, result, run.limits)
    cells: dict[str, Cell] = {
        "suite": found.suite,
        "case": words.title(case),
        "count": Figure(count_of(case), "d"),
        "contender": result.contender,
        "ms": Figure(ms, ".4f"),
        "baseline ms": Figure(best.median_ms if best else None, ".4f"),
        "ratio": ratio,
        "verdict": words.verdict(found, result),
        **{rate: Figure(share, ".0%") for rate, share in shares.items()},
        "host µs": Figure(result.host_us, ".0f"),
        "first call s": Figure(result.first_call_s, ".2f"),
        "scratch MB": Figure(result.scratch_bytes and result.scratch_bytes / 1e6, ".1f"),
        "kernel, or why not": words.kernel(result),
    }
    return Row(cells, result.is_peer and result.status == "right")


def _pair_grid(pairs: Sequence[Pair]) -> Grid:
    rows: list[dict[str, Cell]] = [
        {
            "case": words.title(case),
            "count": Figure(count_of(case), "d"),
            "ms": Figure(candidate.median_ms, ".4f"),
            "baseline ms": Figure(baseline.median_ms, ".4f"),
            "ratio": ratio,
            "verdict": words.ratio_cells(ratio)[2],
        }
        for case, baseline, candidate, ratio in pairs
    ]
    return Grid([*map(Row, rows)])


def _is_blank(cell: object) -> bool:
    return cell.value is None if isinstance(cell, Figure) else not cell
