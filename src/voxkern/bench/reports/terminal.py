"""Tables in a terminal. No text is read as markup."""

import sys
from collections.abc import Iterable

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from voxkern.bench.reports.words import Table, printable
from voxkern.bench.results import FAULTS

_PIPE_WIDTH = 400  # a file or a pipe has no width, and the default would fold every row
_MIN_TEXT_WIDTH = 16


def show(lines: Iterable[str], tables: Iterable[Table], warnings: Iterable[str]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH

    def say(line: str, style: str = "") -> None:
        console.print(Text(printable(line), style), soft_wrap=True)

    for line in lines:
        say(line)
    for table in tables:
        say("")
        say(table.title, "bold")
        for part in _parts(table, console.width) if table.rows else ():
            console.print(part)
        for remark in table.remarks:
            say(remark)
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    sys.stdout.flush()


def _parts(table: Table, width: int) -> Iterable[rich.table.Table]:
    """Split a table that is too wide, repeating its name columns, so that no figure is cut."""
    names = list(range(table.figures.start))
    room = width - (_MIN_TEXT_WIDTH + 2) * len(names)
    columns, used = list(names), 0
    for column in range(len(names), len(table.headings)):
        longest = max(len(row[column]) for row in table.rows)
        longest = longest if column in table.figures else min(longest, 2 * _MIN_TEXT_WIDTH)
        needed = max(longest, *map(len, table.headings[column].split())) + 2
        if used and used + needed > room:
            yield _rich(table, columns)
            columns, used = list(names), 0
        columns.append(column)
        used += needed
    yield _rich(table, columns)


def _rich(table: Table, columns: list[int]) -> rich.table.Table:
    shown = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        heading = table.headings[column]
        if column in table.figures:
            longest = max(len(row[column]) for row in table.rows)
            width = max(longest, *map(len, heading.split()))
            heading = heading.replace(" ", "\n") if len(heading) > width else heading
            shown.add_column(heading, justify="right", no_wrap=True)
        else:
            shown.add_column(heading, overflow="fold")
    for row in table.rows:
        style = "bold red" if set(row[1:]) & set(FAULTS) else None
        shown.add_row(*(Text(printable(row[column])) for column in columns), style=style)
    return shown
