"""Rewrite the manual's tables and figures, and the README's chart, from benchmarks/results/.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. NAME is a key of `TABLES` or
`PITFALL_TABLES`, or a CSV file's name. A figure within a sentence stands between
`<!-- figure: NAME ARGUMENT... -->` and `<!-- end -->`, where NAME is a key of `FIGURES`. It must
not start a line, which Markdown would then take for HTML.
"""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from chart import chart
from pitfall_tables import PITFALL_TABLES
from tables import FIGURES, RESULTS, TABLES

from voxkern.bench.reports.markdown import grid

ROOT = Path(__file__).parents[1]
_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_FIGURE = re.compile(r"(<!-- figure: (.+?) -->).*?(<!-- end -->)")
_NUMBER = re.compile(r"|[*\d][*\d.%†() –]*( of \d+)?")  # noqa: RUF001


def table(name: str) -> str:
    if name.endswith(".csv"):
        headings, *rows = csv.reader((RESULTS / name).read_text("utf-8").splitlines())
    else:
        headings, *rows = (TABLES | PITFALL_TABLES)[name]()
    columns = enumerate(zip(*rows, strict=True))
    return grid(headings, rows, [at for at, cells in columns if all(map(_NUMBER.fullmatch, cells))])


def figure(name: str, *arguments: str) -> str:
    return FIGURES[name](*arguments)


def generated() -> Iterator[tuple[Path, str]]:
    yield ROOT / "docs/speed.svg", chart()
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        text = page.read_text("utf-8")
        text = _TABLE.sub(lambda slot: f"{slot[1]}{table(slot[2])}\n{slot[3]}", text)
        yield page, _FIGURE.sub(lambda slot: slot[1] + figure(*slot[2].split()) + slot[3], text)


if __name__ == "__main__":
    for path, content in list(generated()):
        path.write_text(content, "utf-8")
