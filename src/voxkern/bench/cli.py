"""The `voxkern` command."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from voxkern.bench import comparison, doctor
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.contenders import MODEL_PEERS, MODES, Contender
from voxkern.bench.cases.suites import SUITES
from voxkern.bench.decoding import BadInput
from voxkern.bench.files.reading import read_run
from voxkern.bench.files.result_file import ResultFile
from voxkern.bench.files.writing import check_output, write_output
from voxkern.bench.measure.runner import TIMEOUT_S, Rules, Runner
from voxkern.bench.measure.sampling import MODEL_SECONDS, OP_SECONDS, Budget
from voxkern.bench.reports import markdown, page, terminal, words
from voxkern.bench.reports.comparison_tables import (
    COMPARISON,
    comparison_document,
    comparison_tables,
)
from voxkern.bench.reports.run_tables import run_tables
from voxkern.bench.results import FAULTS, Run
from voxkern.bench.selection import (
    DTYPES,
    LAYOUTS,
    PASSES,
    Filters,
    Selection,
    choices,
    guests,
    select,
)
from voxkern.runtime.backend import BACKENDS

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
Names = list[str] | None


def _option(flag: str, panel: str, help: str, default: str | bool = False) -> object:
    return typer.Option(flag, help=help, rich_help_panel=panel, show_default=default)


@app.callback()
def main() -> None:
    """GPU kernels for 3D and video networks, and a referee for anyone's."""


@app.command()
def bench(
    suites: Annotated[
        Names,
        typer.Argument(
            help=f"Any of {', '.join(SUITES)}, or layers for each layers-*.",
            show_default="conv-dense",
        ),
    ] = None,
    case_files: Annotated[
        list[Path] | None,
        _option("--cases", "Cases", "A JSON file of cases, a result file, or ggml's output."),
    ] = None,
    ops: Annotated[Names, _option("--op", "Cases", "Only this op, as conv3d.")] = None,
    dtypes: Annotated[Names, _option("--dtype", "Cases", f"Only {' or '.join(DTYPES)}.")] = None,
    layouts: Annotated[Names, _option("--layout", "Cases", f"Only {' or '.join(LAYOUTS)}.")] = None,
    passes: Annotated[Names, _option("--pass", "Cases", f"Only {' or '.join(PASSES)}.")] = None,
    contenders: Annotated[
        Names, _option("--contender", "Contenders", "module:function, with the op's signature.")
    ] = None,
    backends: Annotated[
        Names,
        _option(
            "--backend", "Contenders", f"Ours: {', '.join(BACKENDS)}.", "auto; with no GPU, triton"
        ),
    ] = None,
    compiled: Annotated[
        bool | None,
        _option(
            "--compile/--no-compile",
            "Contenders",
            "torch.compile, for ops.",
            "all but convolutions",
        ),
    ] = None,
    modes: Annotated[
        Names, _option("--mode", "Contenders", f"For models: {', '.join(MODES)}.", "the first four")
    ] = None,
    baseline: Annotated[
        str | None,
        _option("--baseline", "Contenders", "The one that ratios are against.", "PyTorch's best"),
    ] = None,
    seconds: Annotated[
        float | None,
        _option(
            "--seconds",
            "Sampling",
            "Stop sampling a case after this long, even if its intervals are wide.",
            f"{OP_SECONDS:g}; for a model, {MODEL_SECONDS:g}",
        ),
    ] = None,
    rounds: Annotated[
        int | None, _option("--rounds", "Sampling", "Take exactly so many rounds instead.")
    ] = None,
    timeout: Annotated[
        float, _option("--timeout", "Sampling", "Seconds until a --contender has hung.", True)
    ] = TIMEOUT_S,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Save every sample here.")
    ] = None,
) -> None:
    """Check each contender's results, then time them beside PyTorch at its best.

    Options that name things may be repeated. With no GPU, small versions of the cases are checked
    and nothing is timed. The exit status is 1 if a contender is wrong, crashes or hangs.
    """
    with _explaining_bad_input():
        _check_positive(rounds=rounds, seconds=seconds, timeout=timeout)
        timed = torch.cuda.is_available()
        ours = choices("backend", backends, BACKENDS) or ["auto" if timed else "triton"]
        rules = Rules(
            [*guests(contenders), *map(Contender.ours, ours)],
            [MODES[name] for name in choices("mode", modes, MODES)] or MODEL_PEERS,
            compiled,
            baseline,
            Budget(rounds, seconds),
            timeout,
        )
        selection = select(suites, case_files or [], Filters.of(ops, dtypes, layouts, passes))
        lineups = (rules.lineup(case, timed=True) for _, case in selection.cases)
        present = dict.fromkeys(contender.name for lineup in lineups for contender in lineup)
        choices("contender", [baseline] if baseline else [], present)
        if contenders and not any(isinstance(case, Case) for _, case in selection.cases):
            raise BadInput("--contender takes the place of an op, and these cases are whole models")
        file = ResultFile(json_file, case_files or []) if json_file else None
        run = _run(selection, rules, file)
    if any(result.status in FAULTS for found in run.measurements for result in found.results):
        raise typer.Exit(_FAILED)


def _run(selection: Selection, rules: Rules, file: ResultFile | None) -> Run:
    """Whatever ends it, the cases that it finished are shown and saved."""
    console, run = Console(stderr=True), None
    try:
        with Runner(rules) as runner:
            run = runner.begin()
            run.notes.extend(selection.notes)
            for suite, case in track(selection.cases, "Measuring", console=console, transient=True):
                run.measurements.append(runner.measure(suite, case))
                if file:
                    file.save(run)
            if file:
                file.finish(run)
        return run
    except KeyboardInterrupt:
        finished = len(run.measurements) if run else 0
        message = f"Interrupted after {finished} of {len(selection.cases)} cases"
        if run and finished and file:
            file.save(run)
            message += f", which are in {file.path}"
        typer.echo(message, err=True)
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        if run and run.measurements:
            terminal.show([words.hardware(run)], run_tables(run), run.warnings)


@app.command()
def compare(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Two or more: ours, or ggml's console or SQL output. The first is the baseline."
        ),
    ],
    contenders: Annotated[
        Names,
        typer.Option(
            "--contender",
            help="Take this one, from each file that has it. Repeatable.",
            show_default="all but PyTorch's",
        ),
    ] = None,
    as_markdown: Annotated[
        bool, typer.Option("--markdown", help="Print tables to paste into a pull request.")
    ] = False,
    fail_below: Annotated[
        float | None,
        typer.Option(
            metavar="RATIO",
            help="Exit with status 1 if a case's ratio is lower, a candidate is wrong "
            "or loses a case, or nothing pairs.",
        ),
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Save the comparison.")] = None,
) -> None:
    """Pair the equal cases of result files. A ratio over 1 is faster than the first file."""
    with _explaining_bad_input():
        _check_positive(fail_below=fail_below)
        if len(files) < 2:
            raise BadInput("compare takes two or more files")
        if json_file:
            check_output(json_file, COMPARISON, files)
        compared = comparison.compare(_sources(files), contenders or ())
        if json_file:
            write_output(json_file, json.dumps(comparison_document(compared), indent=1) + "\n")

    lines = [f"{file}: {words.hardware(run)}" for file, run in compared.sources]
    if as_markdown:
        typer.echo(markdown.document(lines, comparison_tables(compared), compared.warnings))
    else:
        terminal.show(lines, comparison_tables(compared), compared.warnings)
    if fail_below and (failures := list(compared.failures(fail_below))):
        for failure in failures:
            typer.echo(words.printable(f"Fails --fail-below {fail_below:g}: {failure}"), err=True)
        raise typer.Exit(_FAILED)


@app.command()
def report(
    files: Annotated[list[Path], typer.Argument(help="Result files: ours, or ggml's output.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page.")] = Path("report.html"),
) -> None:
    """Write one self-contained web page: a roofline, ratios with error bars, and a table."""
    with _explaining_bad_input():
        check_output(output, page.PAGE, files)
        write_output(output, page.render(_sources(files)))
    typer.echo(f"Wrote {output}")


@app.command("doctor")
def examine() -> None:
    """Show the versions, the device and the backends, and check one small case of each op.

    With no GPU, the kernels run in Triton's interpreter. The exit status is 1 unless all are right.
    """
    device = doctor.choose_device()
    terminal.show(doctor.facts(device), [], [])
    checks = list(doctor.checks(device))
    terminal.show([], [doctor.table(checks)], [])
    if any(check.status != "right" for check in checks):
        raise typer.Exit(_FAILED)


def _sources(files: Sequence[Path]) -> list[comparison.Source]:
    return [comparison.Source(str(path), read_run(path)) for path in files]


def _check_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise BadInput(f"--{name.replace('_', '-')} must be a positive number, not {value}")


@contextmanager
def _explaining_bad_input() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        typer.echo(words.printable(f"Error: {error}"), err=True)
        raise typer.Exit(_BAD_INPUT) from None
