"""Our result file. docs/result-files.md describes it. Every version must stay readable."""

import itertools
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from voxkern.bench.cases.rows import Row, stored_case
from voxkern.bench.files.writing import check_output, destination, json_kind, write_output
from voxkern.bench.parsing import BadInput, decode, within
from voxkern.bench.results import Limits, Measurement, Result, Run

FORMAT, VERSION = "voxkern-bench", 1
_KIND = json_kind("a result file of `voxkern bench`", FORMAT)


class _StoredRun(msgspec.Struct):
    started: str
    gpu: str | None
    versions: dict[str, str]
    limits: Limits | None
    cases: list[Row]
    method: Literal["voxkern", "ggml"] = "voxkern"
    notes: list[str] = []


class _StoredMeasurement(msgspec.Struct):
    """The keys that a row has besides its case's."""

    suite: str
    results: list[Row]
    baseline: str | None = None
    throttled: list[str] = []


def is_result_file(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def run_of(document: Any) -> Run:
    if not is_result_file(document):
        raise BadInput("it is JSON, but not a result file of `voxkern bench --json`")
    version = decode(int, document.get("version"), "version")
    if version != VERSION:
        raise BadInput(f"it has format version {version}, and this voxkern reads {VERSION}")
    run, measurements = decode(_StoredRun, document), []
    for number, row in enumerate(run.cases, 1):
        with within(f"case {number}"):
            measurements.append(_measurement(row))
    return Run(run.started, run.gpu, run.versions, run.limits, measurements, run.method, run.notes)


def _measurement(row: Row) -> Measurement:
    found, results = decode(_StoredMeasurement, row), []
    for number, stored in enumerate(found.results, 1):
        with within(f"result {number}"):
            results.append(result := decode(Result, stored))
            if result.samples_ms and result.status not in ("right", "unchecked"):
                raise BadInput(f"a result that is {result.status} cannot have samples_ms")
    return Measurement(found.suite, stored_case(row), results, found.baseline, found.throttled)


def _row(found: Measurement) -> Row:
    def with_ratio(result: Result) -> Row:
        ratio = found.ratio(result)
        derived = (ratio.value, ratio.interval, ratio.verdict) if ratio else (None,) * 3
        return asdict(result) | dict(zip(("ratio", "interval", "verdict"), derived, strict=True))

    row = {"suite": found.suite, **asdict(found.case), "baseline": found.baseline}
    return row | {"throttled": found.throttled, "results": [*map(with_ratio, found.results)]}


class ResultFile:
    """A run, saved as it grows. A file that is already there stays until the run is finished.

    Create it before measuring: it refuses a path that the run could not be saved to.
    """

    def __init__(self, path: Path, inputs: Sequence[Path] = ()) -> None:
        check_output(path, _KIND, inputs)
        self.path = self._final = path
        if destination(path).exists():
            drafts = (path.with_stem(f"{path.stem}.partial{n or ''}") for n in itertools.count())
            self.path = next(draft for draft in drafts if not os.path.lexists(draft))
            check_output(self.path, _KIND)
        self._rows: list[str] = []
        self._saved = 0  # how many rows are in `self.path`

    def save(self, run: Run) -> None:
        self._write(self.path, run)

    def finish(self, run: Run) -> None:
        draft = self.path
        self._write(self._final, run)
        if draft != self._final:
            with suppress(OSError):  # the run is safe, so a draft that stays does no harm
                draft.unlink()

    def _write(self, path: Path, run: Run) -> None:
        new = run.measurements[len(self._rows) :]
        self._rows += [json.dumps(_row(found), allow_nan=False) for found in new]
        header = {"format": FORMAT, "version": VERSION} | asdict(replace(run, measurements=[]))
        del header["measurements"]
        cases = ",\n".join(self._rows)  # one to a line, for diffs
        text = f'{json.dumps(header)[:-1]}, "cases": [\n{cases}\n]}}\n'
        try:
            if path != self.path or not self._saved:  # it may have been taken since the run began
                check_output(path, _KIND)
            write_output(path, text)
        except BadInput as error:
            raise BadInput(f"{error}. {self._rescue(text)}") from None
        self.path, self._saved = path, len(self._rows)

    def _rescue(self, text: str) -> str:
        """Keep what was measured somewhere else, and say where."""
        total = len(self._rows)
        if self._saved < total or not os.path.isfile(self.path):
            with suppress(OSError, BadInput):
                spare = Path(tempfile.mkdtemp(prefix="voxkern-"), "run.json")
                write_output(spare, text)
                self.path, self._saved = spare, total
        if not (self._saved and os.path.isfile(self.path)):
            return "No other place could be written either"
        return f"{self._saved} of {total} finished cases are in {self.path}"
