"""Tables in GitHub's Markdown. No text is read as markup, a link or a mention."""

import html
import re
from collections.abc import Iterable, Sequence

from voxkern.bench.reports.words import Table, printable

_MARKUP = re.compile(r"[\\`*_\[\]|~$!]|(?<=\w):(?=\S)|(?<!\w):(?=\w)|(?<=www)\.", re.IGNORECASE)
_OPENING = re.compile(r"^(\d*)([-+.)])(?= )")  # what would begin a list
# GitHub finds mentions after unescaping, so a word joiner must break them up.
_MENTION = re.compile(r"[@#](?=\w)|^#")


def escaped(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", printable(text).strip())
    text = html.escape(_OPENING.sub(r"\1\\\2", text), quote=False)
    return _MENTION.sub(r"\g<0>&NoBreak;", text)


def grid(headings: Sequence[str], rows: Iterable[Sequence[str]], figures: Sequence[int]) -> str:
    """Lay out a table whose cells are already Markdown."""
    rule = "|".join("--:" if column in figures else "---" for column in range(len(headings)))
    lines = ["|" + "".join(f" {c} |" if c else " |" for c in row) for row in (headings, *rows)]
    return "\n".join([lines[0], f"|{rule}|", *lines[1:]])


def document(lines: Iterable[str], tables: Iterable[Table], warnings: Iterable[str]) -> str:
    blocks = [*map(escaped, lines), *(f"> **Warning:** {escaped(text)}" for text in warnings)]
    for table in tables:
        blocks.append(f"### {escaped(table.title)}")
        if table.rows:
            rows = ([*map(escaped, row)] for row in table.rows)
            blocks.append(grid(table.headings, rows, table.figures))
        if table.remarks:
            blocks.append("\n".join(f"- {escaped(remark)}" for remark in table.remarks))
    return "\n\n".join(blocks)
