"""The `voxkern` command."""

import os
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from voxkern.bench.cases import Case
from voxkern.bench.report import render
from voxkern.bench.results import ModelCase
from voxkern.bench.runner import open_runner
from voxkern.bench.suites import SUITES
from voxkern.bench.training import TRAINING_SUITES
from voxkern.bench.vaes import VAE_SUITES
from voxkern.bench.whole_models import PYTORCH_MODES, measure_model
from voxkern.bench.workloads import WORKLOADS
from voxkern.runtime.backend import BACKENDS

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_SUITES: dict[str, Sequence[Case | ModelCase]] = {
    **SUITES,
    **WORKLOADS,
    **VAE_SUITES,
    **TRAINING_SUITES,
}
_PIPE_WIDTH = 160  # a file or a pipe has no width, and the default would fold every row


@app.callback()
def main() -> None:
    """GPU kernels for 3D and video networks."""


@app.command()
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Any of {', '.join(_SUITES)}, or layers for each layers-*.",
            show_default="conv-dense",
        ),
    ] = None,
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backend",
            help=f"One of {', '.join(BACKENDS)}. Repeat it to compare several.",
            show_default="auto; with no GPU, triton",
        ),
    ] = None,
    modes: Annotated[
        list[str] | None,
        typer.Option(
            "--mode",
            help=f"How PyTorch runs whole models: {', '.join(PYTORCH_MODES)}. Repeatable.",
            show_default="all",
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")] = 10,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Save every sample here.")
    ] = None,
) -> None:
    """Check our results, then time them beside PyTorch at its best.

    With no GPU, small versions of the cases are checked and nothing is timed.
    The exit status is 1 if a result is wrong.
    """
    default_backend = "auto" if torch.cuda.is_available() else "triton"
    named = [WORKLOADS if name == "layers" else [name] for name in suites or ["conv-dense"]]
    suites = _choices("suite", [name for group in named for name in group], _SUITES)
    backends = _choices("backend", backends or [default_backend], BACKENDS)
    modes = _choices("mode", modes or list(PYTORCH_MODES), PYTORCH_MODES)
    cases = [(suite, case) for suite in suites for case in _SUITES[suite]]
    for package, extra in [case.needs for _, case in cases if isinstance(case, ModelCase)]:
        if find_spec(package) is None:
            raise typer.BadParameter(f"these models need {package}: pip install 'voxkern[{extra}]'")
    if json_file and not (json_file.parent.is_dir() and os.access(json_file.parent, os.W_OK)):
        raise typer.BadParameter(
            f"{json_file.parent} is not a writable folder", param_hint="--json"
        )

    with open_runner(backends) as runner:
        run = runner.begin()
        for suite, case in track(cases, "Measuring", console=Console(stderr=True), transient=True):
            if isinstance(case, ModelCase):
                run.measurements.append(measure_model(suite, case, backends, modes, rounds))
            else:
                run.measurements.append(runner.measure(suite, case, rounds))
            if json_file:
                run.save(json_file)  # after each case, so an interrupted run keeps its work

    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(*render(run), sep="\n")
    if any(result.status == "wrong" for found in run.measurements for result in found.results):
        raise typer.Exit(1)


def _choices(kind: str, given: Sequence[str], known: Collection[str]) -> list[str]:
    for name in given:
        if name not in known:
            raise typer.BadParameter(f"no {kind} is named {name!r}; there are {', '.join(known)}")
    return list(dict.fromkeys(given))
