"""Opening a user's file, as results or as cases, whichever format it has."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxkern.bench.cases.case import Case
from voxkern.bench.cases.rows import OPS, Row, identity, written_cases
from voxkern.bench.files import ggml, result_file
from voxkern.bench.parsing import BadInput, decode, parse_json, read_text, within
from voxkern.bench.results import Run

# Detects JSON by its start (but not a log's "[12:00]"), or by a key if the start is damaged.
_JSON = re.compile(r'\A\s*(\{|\[\s*[\[{"\]])|"op":')


class Cases(NamedTuple):
    suites: dict[str, list[Case]]
    notes: list[str]  # what was left out


def read_run(path: Path) -> Run:
    with within(str(path)):
        text = read_text(path)
        return result_file.run_of(parse_json(text)) if _JSON.search(text) else ggml.run_of(text)


def read_cases(path: Path, choices: Mapping[str, Sequence[Any]]) -> Cases:
    """A row that leaves out a key of `choices` is taken with each of its values."""
    with within(str(path)):
        text = read_text(path)
        if not _JSON.search(text):
            cases = _cases_of_run(ggml.run_of(text, several_runs=True), path.stem)
        elif result_file.is_result_file(document := parse_json(text)):
            cases = _cases_of_run(result_file.run_of(document))
        else:
            cases = _written(document, path.stem, choices)
        if not any(cases.suites.values()):
            raise BadInput("; ".join(["it has no case that can be measured", *cases.notes]))
    return cases._replace(notes=[f"{path}: {note}" for note in cases.notes])


def _cases_of_run(run: Run, suite: str | None = None) -> Cases:
    suites = {}
    for name, measurements in run.suites.items():
        cases = [found.case for found in measurements if isinstance(found.case, Case)]
        if run.method == "ggml":  # it has a row for each backend
            cases = list({identity(case): case for case in cases}.values())
        suites[suite or name] = cases
    models = sum(not isinstance(found.case, Case) for found in run.measurements)
    notes = [f"whole models left out: {models}"] if models else []
    return Cases(suites, run.notes if suite else notes)


def _written(document: Any, name: str, choices: Mapping[str, Sequence[Any]]) -> Cases:
    skipped = collections.Counter[str]()
    suites: dict[str, list[Case]] = {}
    for suite, rows, trains in _networks(document, name):
        cases = suites[suite] = []
        for number, row in enumerate(rows, 1):
            with within(f"case {number}" if suite == name else f"{suite}, case {number}"):
                op = decode(str, row.get("op"), "op")
                row = row | {"op": "sum"} if op == "reduce" else row
                if row["op"] not in OPS:
                    skipped[f"of {op}, which is no op of voxkern's"] += 1
                elif 0 in decode(list[int], row.get("input", []), "input"):
                    skipped["with an empty input"] += 1
                else:
                    for variant in _chosen(row, choices):
                        cases += written_cases(variant, trains)
    return Cases(suites, [f"cases left out, {cause}: {count}" for cause, count in skipped.items()])


def _networks(document: Any, name: str) -> Iterator[tuple[str, list[Row], bool]]:
    """A file holds a list of rows, or {"cases": rows, "train": bool}, or a dict of those."""
    several = isinstance(document, dict) and not document.keys() & {"cases", "op"}
    for suite, network in document.items() if several else [(name, document)]:
        if not (isinstance(network, dict) and "cases" in network):
            network = {"cases": [network] if isinstance(network, dict) else network}
        rows = decode(list[Row], network["cases"], suite if several else "cases")
        yield suite, rows, decode(bool, network.get("train", False), "train")


def _chosen(row: Row, choices: Mapping[str, Sequence[Any]]) -> list[Row]:
    defaults = {key: values for key, values in choices.items() if values and key not in row}
    if "dims" in row:  # reductions and permutations have no backward case
        defaults.pop("backward", None)
    each = itertools.product(*defaults.values())
    return [row | dict(zip(defaults, values, strict=True)) for values in each]
