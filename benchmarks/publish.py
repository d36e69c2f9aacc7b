"""Rewrite the manual's tables and the README's chart from benchmarks/results/.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. NAME is a key of `TABLES` or
`PITFALL_TABLES`, or a CSV file's name.
"""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from chart import chart
from pitfall_tables import PITFALL_TABLES
from tables import RESULTS, TABLES

from voxkern.bench.reports.markdown import grid

ROOT = Path(__file__).parents[1]
_SLOT = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_FIGURE = re.compile(r"|[*\d][*\d.%†() –]*( of \d+)?")  # noqa: RUF001


def table(name: str) -> str:
    if name.endswith(".csv"):
        headings, *rows = csv.reader((RESULTS / name).read_text("utf-8").splitlines())
    else:
        headings, *rows = (TABLES | PITFALL_TABLES)[name]()
    columns = enumerate(zip(*rows, strict=True))
    return grid(headings, rows, [at for at, cells in columns if all(map(_FIGURE.fullmatch, cells))])


def generated() -> Iterator[tuple[Path, str]]:
    yield ROOT / "docs/speed.svg", chart()
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        text = page.read_text("utf-8")
        yield page, _SLOT.sub(lambda slot: f"{slot[1]}{table(slot[2])}\n{slot[3]}", text)


if __name__ == "__main__":
    for path, content in generated():
        path.write_text(content, "utf-8")
