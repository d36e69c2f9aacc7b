"""Result files as one web page that loads nothing else. The templates escape all text."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from voxkern.bench.cases.case import Case
from voxkern.bench.cases.rows import count_of
from voxkern.bench.comparison import METHODS, Duel, Source, compare
from voxkern.bench.files.writing import Kind
from voxkern.bench.reports import charts, words
from voxkern.bench.reports.charts import LogScale
from voxkern.bench.results import Measurement, Result, Run
from voxkern.bench.totals import Totals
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


class Row(NamedTuple):
    cells: dict[str, str | Figure | Ratio | None]  # by heading
    is_peer: bool = False


class Grid(NamedTuple):
    rows: Sequence[Row]

    @property
    def headings(self) -> list[str]:
        """Of the columns that say anything."""
        columns = {name: {row.cells[name] for row in self.rows} for name in self.rows[0].cells}
        return [
            name
            for name, cells in columns.items()
            if not all(map(_is_blank, cells))
            and not (name in ("suite", "count") and len(cells) == 1)
        ]

    @property
    def scale(self) -> LogScale:
        """PyTorch's slow modes may lie off it, at its end."""
        cells = (row.cells["ratio"] for row in self.rows if not row.is_peer)
        ratios = (cell for cell in cells if isinstance(cell, Ratio))
        ends = (
            end for ratio in ratios for end in ratio.interval or ratio.extremes or [ratio.value]
        )
        return LogScale.covering([1, *ends], base=2)


def render(sources: Sequence[Source]) -> str:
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
    duels = [duel for duel in comparison.duels if duel.pairs] if comparison else []
    return environment.get_template("page.html").render(
        runs=[_run_section(*source) for source in sources],
        duels=[*map(_duel_section, duels)],
        warnings=comparison.warnings if comparison and duels else [],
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
    share = run.limits.floor_ms(case) / ms if run.limits and ms and isinstance(case, Case) else None
    verdict = "baseline" if result is best else result.status
    cells: dict[str, str | Figure | Ratio | None] = {
        "suite": found.suite,
        "case": words.title(case),
        "count": Figure(count_of(case), "d"),
        "contender": result.contender,
        "ms": Figure(ms, ".4f"),
        "baseline ms": Figure(best.median_ms if best else None, ".4f"),
        "ratio": ratio,
        "verdict": words.ratio_cells(ratio)[2] if ratio else verdict,
        "of limit": Figure(share, ".0%"),
        "host µs": Figure(result.host_us, ".0f"),
        "first call s": Figure(result.first_call_s, ".2f"),
        "scratch MB": Figure(result.scratch_bytes and result.scratch_bytes / 1e6, ".1f"),
        "kernel, or why not": words.kernel(result),
    }
    return Row(cells, result.is_peer and result.status == "right")


def _duel_section(duel: Duel) -> dict[str, Any]:
    rows = [
        Row(
            {
                "case": words.title(case),
                "count": Figure(count_of(case), "d"),
                "ms": Figure(candidate.median_ms, ".4f"),
                "baseline ms": Figure(baseline.median_ms, ".4f"),
                "ratio": ratio,
                "verdict": words.ratio_cells(ratio)[2],
            }
        )
        for case, baseline, candidate, ratio in duel.pairs
    ]
    return {
        "title": str(duel),
        "totals": words.totals_lines(Totals(duel.pairs)),
        "grid": Grid(rows),
    }


def _is_blank(cell: object) -> bool:
    return cell.value is None if isinstance(cell, Figure) else not cell
