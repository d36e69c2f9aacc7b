"""Made-up runs of the benchmark, and its command line."""

from dataclasses import replace
from pathlib import Path

from typer.testing import CliRunner

from voxkern.bench.cases.suites import SUITES
from voxkern.bench.files.result_file import ResultFile
from voxkern.bench.results import Limits, Measurement, Result, Run
from voxkern.cli import app

ROOT = Path(__file__).parents[1]
GGML = ROOT / "tests/data/ggml"
CASE = SUITES["conv-dense"][6]
HOSTILE = "<img src=x onerror=alert(1)></script></title> | *a* [b](http://c.d) `e` @f #1"
HOSTILE += " $g$ \\\n# \x1b[2J[/red]"


def voxkern(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def timed(contender, ms, backend="hopper", rounds=12):
    return Result(contender, "right", backend, samples_ms=[0.99 * ms, ms, 1.01 * ms] * rounds)


def layer(name, batch, ours_ms, their_ms=1.0, count=1, backend="hopper"):
    case = replace(CASE, name=name, input=(batch, *CASE.input[1:]), count=count)
    results = [timed("voxkern auto", ours_ms, backend), timed("pytorch default", their_ms, "torch")]
    return Measurement("suite", case, results)


def run_of(*measurements, gpu="GPU"):
    return Run("", gpu, {"torch": "2.11"}, Limits(3e12, 8e14), list(measurements))


def saved(path, *measurements, **options):
    ResultFile(path).finish(run_of(*measurements, **options))
    return path


def hostile_file(path):
    found = layer(HOSTILE, 1, 0.5)
    found.results[0].contender = found.results[0].kernel = HOSTILE
    wrong = Result(f"{HOSTILE} too", "wrong", reason=HOSTILE)
    found = replace(found, suite=HOSTILE, results=[*found.results, wrong], throttled=[HOSTILE])
    ResultFile(path).finish(
        replace(run_of(found, gpu=HOSTILE), versions={HOSTILE: "\ud800"}, notes=[HOSTILE])
    )
    return path
