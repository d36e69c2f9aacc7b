"""The `voxkern` command."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress, track

from voxkern.bench import comparison, doctor, selection, speed
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.contenders import MODEL_PEERS, MODES, Contender
from voxkern.bench.cases.suites import SUITES
from voxkern.bench.files.reading import read_run
from voxkern.bench.files.result_file import ResultFile
from voxkern.bench.files.writing import check_output, write_output
from voxkern.bench.measure.runner import TIMEOUT_S, Rules, Runner
from voxkern.bench.measure.sampling import MIN_ROUNDS, MODEL_SECONDS, OP_SECONDS, Budget
from voxkern.bench.measure.worker import explaining_a_full_gpu
from voxkern.bench.parsing import BadInput
from voxkern.bench.reports import markdown, page, tables, terminal, words
from voxkern.bench.results import FAULTS, Run
from voxkern.bench.selection import DTYPES, LAYOUTS, PASSES, Filters, Selection, choices
from voxkern.bench.tuning import layers, summary
from voxkern.bench.tuning.tuner import Tuner
from voxkern.run.command import become, resolved
from voxkern.runtime.backend import BACKENDS

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_FAILED, _BAD_INPUT, _NOT_FOUND, _INTERRUPTED = 1, 2, 127, 130
Names = list[str] | None
File = Path | None


def _option(flag: str, help: str, default: str | bool = False, panel: str | None = None) -> object:
    return typer.Option(flag, help=help, rich_help_panel=panel, show_default=default)


_cases = partial(_option, panel="Cases")
_who = partial(_option, panel="Contenders")
_sampling = partial(_option, panel="Sampling")
_COMMAND_HELP = "A script, -m and a module, or an installed command, and then its arguments."
_SUITES_HELP = f"Any of {', '.join(SUITES)}, or layers for each layers-*."
_CASES_HELP = "A JSON file of cases, results, or ggml's output."
_MODELS_HELP = "Models or suites of `voxkern bench`, as wan2.1-decode or nnunet."
_SECONDS_HELP = "Stop sampling a case after this long, even if its intervals are wide."
_SECONDS = f"{OP_SECONDS:g}, or {MODEL_SECONDS:g} for a model, but at least {MIN_ROUNDS} rounds"
_ROUNDS_HELP = f"Take exactly so many rounds instead. {MIN_ROUNDS} are enough for an interval."
_FAIL_HELP = "Exit with 1 if a ratio is lower, a candidate is wrong or loses a case, or none pair."


@app.callback()
def main() -> None:
    """GPU kernels for 3D and video networks, and a referee for anyone's."""


@app.command(
    "run", context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True}
)
def run_program(
    command: Annotated[list[str], typer.Argument(help=_COMMAND_HELP)],
    backend: Annotated[str, _option("--backend", f"One of {', '.join(BACKENDS)}.", True)] = "auto",
) -> None:
    """Run a Python program, unedited, with its convolutional models accelerated.

    At exit it says what was accelerated. The exit status is the program's.
    """
    with _explaining_bad_input():
        choices("backend", [backend], BACKENDS)
    if not (arguments := resolved(command)):
        typer.echo(words.printable(f"Error: there is no script or command {command[0]}"), err=True)
        raise typer.Exit(_NOT_FOUND)
    with _explaining_bad_input():
        try:
            become(arguments, backend)
        except OSError as error:
            raise BadInput(f"{arguments[0]} cannot be run: {error.strerror}") from None


@app.command()
def bench(
    suites: Annotated[Names, typer.Argument(help=_SUITES_HELP, show_default="conv-dense")] = None,
    case_files: Annotated[list[Path] | None, _cases("--cases", _CASES_HELP)] = None,
    ops: Annotated[Names, _cases("--op", "Only this op, as conv3d.")] = None,
    dtypes: Annotated[Names, _cases("--dtype", f"Only {' or '.join(DTYPES)}.")] = None,
    layouts: Annotated[Names, _cases("--layout", f"Only {' or '.join(LAYOUTS)}.")] = None,
    passes: Annotated[Names, _cases("--pass", f"Only {' or '.join(PASSES)}.")] = None,
    contenders: Annotated[
        Names, _who("--contender", "module:function, with the op's signature.")
    ] = None,
    backends: Annotated[
        Names, _who("--backend", f"Ours: {', '.join(BACKENDS)}.", "auto; with no GPU, triton")
    ] = None,
    winograd: Annotated[
        bool, _who("--winograd", 'Also ours with algorithm="winograd", on forward convolutions.')
    ] = False,
    compiled: Annotated[
        bool | None, _who("--compile/--no-compile", "torch.compile, for ops.", "all but convs")
    ] = None,
    modes: Annotated[
        Names, _who("--mode", f"For models: {', '.join(MODES)}.", "the first four")
    ] = None,
    baseline: Annotated[
        str | None, _who("--baseline", "The contender that ratios are against.", "PyTorch's best")
    ] = None,
    seconds: Annotated[float | None, _sampling("--seconds", _SECONDS_HELP, _SECONDS)] = None,
    rounds: Annotated[int | None, _sampling("--rounds", _ROUNDS_HELP)] = None,
    timeout: Annotated[
        float, _sampling("--timeout", "Seconds until a --contender has hung.", True)
    ] = TIMEOUT_S,
    json_file: Annotated[File, _option("--json", "Save every sample here.")] = None,
) -> None:
    """Check each contender's results, then time them beside PyTorch at its best.

    Options that name things may be repeated. With no GPU, small versions of the cases are checked
    and nothing is timed. The exit status is 1 if a contender is wrong, crashes or hangs.
    """
    with _explaining_bad_input():
        _check_positive(rounds=rounds, seconds=seconds, timeout=timeout)
        timed = torch.cuda.is_available()
        ours = choices("backend", backends, BACKENDS) or ["auto" if timed else "triton"]
        built_in = [Contender.ours(name) for name in ours]
        if winograd:
            built_in += [Contender.ours(name, "winograd") for name in ours if name != "torch"]
        rules = Rules(
            [*selection.user_kernels(contenders), *built_in],
            [MODES[name] for name in choices("mode", modes, MODES)] or MODEL_PEERS,
            compiled,
            baseline,
            Budget(rounds, seconds),
            timeout,
        )
        filters = Filters.of(ops, dtypes, layouts, passes)
        chosen = selection.select(suites, case_files or [], filters)
        lineups = (rules.lineup(case, timed=True) for _, case in chosen.cases)
        present = dict.fromkeys(contender.name for lineup in lineups for contender in lineup)
        choices("contender", [baseline] if baseline else [], present)
        if contenders and not any(isinstance(case, Case) for _, case in chosen.cases):
            raise BadInput("--contender takes the place of an op, and these cases are whole models")
        file = ResultFile(json_file, case_files or []) if json_file else None
        run = _run(chosen, rules, file)
    _fail_on_faults(run)


def _run(chosen: Selection, rules: Rules, file: ResultFile | None) -> Run:
    """Measure the cases. However the run ends, the finished cases are shown and saved."""
    console, run = Console(stderr=True), None
    try:
        with Runner(rules) as runner:
            run = runner.begin()
            run.notes.extend(chosen.notes)
            for suite, case in track(chosen.cases, "Measuring", console=console, transient=True):
                run.measurements.append(runner.measure(suite, case))
                if file:
                    file.save(run)
            if file:
                file.finish(run)
        return run
    except KeyboardInterrupt:
        finished = len(run.measurements) if run else 0
        message = f"Interrupted after {finished} of {len(chosen.cases)} cases"
        if run and finished and file:
            file.save(run)
            message += f", which are in {file.path}"
        typer.echo(message, err=True)
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        if run and run.measurements:
            terminal.show([words.hardware(run)], tables.run_tables(run), run.warnings)


@app.command()
def compare(
    files: Annotated[
        list[Path], typer.Argument(help="Two or more, ours or ggml's. The first is the baseline.")
    ],
    contenders: Annotated[
        Names, _option("--contender", "Take this one from each file. Repeatable.", "not PyTorch's")
    ] = None,
    as_markdown: Annotated[bool, _option("--markdown", "Print tables for a pull request.")] = False,
    fail_below: Annotated[float | None, typer.Option(metavar="RATIO", help=_FAIL_HELP)] = None,
    json_file: Annotated[File, _option("--json", "Save the comparison.")] = None,
) -> None:
    """Pair the equal cases of result files. A ratio over 1 is faster than the first file."""
    with _explaining_bad_input():
        _check_positive(fail_below=fail_below)
        if len(files) < 2:
            raise BadInput("compare takes two or more files")
        if json_file:
            check_output(json_file, tables.COMPARISON, files)
        compared = comparison.compare(_sources(files), contenders or ())
        if json_file:
            document = tables.comparison_document(compared)
            write_output(json_file, json.dumps(document, indent=1) + "\n")

    lines = [f"{file}: {words.hardware(run)}" for file, run in compared.sources]
    if as_markdown:
        typer.echo(markdown.document(lines, tables.comparison_tables(compared), compared.warnings))
    else:
        terminal.show(lines, tables.comparison_tables(compared), compared.warnings)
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


@app.command()
def tune(
    models: Annotated[
        Names, typer.Argument(help=_MODELS_HELP, show_default="a standard set")
    ] = None,
    case_files: Annotated[list[Path] | None, _option("--cases", _CASES_HELP)] = None,
    dtypes: Annotated[
        Names, _option("--dtype", "Time the layers in this type.", "their own")
    ] = None,
    forget: Annotated[bool, _option("--forget", "Delete this GPU's results, and stop.")] = False,
) -> None:
    """Check and time each convolution's kernels on this GPU, and keep the results for `auto`.

    Tuning again adds to them. The exit status is 1 if a kernel is wrong or crashes.
    """
    with _explaining_bad_input():
        if forget and (models or case_files or dtypes):
            raise BadInput("--forget deletes all of this GPU's results, so it takes no layers")
        tuner = Tuner(doctor.timed_device())
        if forget:
            typer.echo(f"{'Deleted' if tuner.forget() else 'There is no'} {tuner.path}")
            return
        chosen = layers.chosen(models, case_files or [], choices("dtype", dtypes, DTYPES))
        outcomes = []
        try:
            with Progress(console=Console(stderr=True), transient=True) as progress:
                task = progress.add_task("Tuning", total=len(chosen))
                for outcome in tuner.run(chosen):
                    outcomes.append(outcome)
                    line = summary.line(outcome, len(outcomes), len(chosen))
                    progress.console.out(line, highlight=False)
                    progress.advance(task)
        except KeyboardInterrupt:
            typer.echo(f"Interrupted after {len(outcomes)} of {len(chosen)} layers", err=True)
            raise typer.Exit(_INTERRUPTED) from None
        finally:
            if outcomes:
                table = summary.table(outcomes, tuner.path)
                terminal.show([], [table], summary.warnings(outcomes))
    if any(outcome.faults or outcome.error for outcome in outcomes):
        raise typer.Exit(_FAILED)


@app.command("doctor")
def examine(
    timed: Annotated[bool, _option("--speed", "Time typical cases beside PyTorch.")] = False,
) -> None:
    """Show the versions, the device and the backends, and check one small case of each op.

    With no GPU, the kernels run in Triton's interpreter. The exit status is 1 unless all are right.
    """
    if timed:
        return _examine_speed()
    with _explaining_bad_input():
        device = doctor.choose_device()
    terminal.show(doctor.facts(device), [], [])
    checks = list(doctor.checks(device))
    terminal.show([], [words.Table("One small case of each op", doctor.Check._fields, checks)], [])
    if any(check.result != "right" for check in checks):
        raise typer.Exit(_FAILED)


def _examine_speed() -> None:
    with _explaining_bad_input():
        device = doctor.timed_device()
    terminal.show([*doctor.facts(device), speed.tuning(device), ""], [], [])
    with _explaining_bad_input(), explaining_a_full_gpu():
        run = speed.measure(device, partial(track, console=Console(stderr=True), transient=True))
    typer.echo(markdown.document([], [speed.table(run)], run.warnings))
    typer.echo(f"\n{speed.verdict(run)}")
    _fail_on_faults(run)


def _fail_on_faults(run: Run) -> None:
    if any(result.status in FAULTS for found in run.measurements for result in found.results):
        raise typer.Exit(_FAILED)


def _sources(files: Sequence[Path]) -> list[comparison.RunFile]:
    return [comparison.RunFile(str(path), read_run(path)) for path in files]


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
