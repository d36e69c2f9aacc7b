"""`voxkern bench` from end to end, with its processes. Nothing here asserts a speed."""

import functools
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from runs import layer, saved
from support import has_hopper, python_path
from typer.testing import CliRunner

from voxkern.bench.cases.contenders import PYTORCH, Contender
from voxkern.bench.cases.rows import written_cases
from voxkern.bench.files.reading import read_run
from voxkern.bench.measure.op_worker import OpWorker
from voxkern.bench.measure.runner import Rules, Runner
from voxkern.bench.measure.sampling import Budget
from voxkern.bench.measure.worker import WorkerProcess, timeout_paused
from voxkern.cli import app

GPU = torch.cuda.is_available()
TIMEOUT_S = 15 if GPU else 8
# How accurate PyTorch's bf16 convolutions are on a CPU depends on the CPU.
DTYPE = "bfloat16" if GPU else "float32"
# The planted failures are on three channels.
ROWS = [
    {"op": "conv3d", "input": [1, n, 3, 4, 5], "weight": [8, n, 1, 3, 3], "dtype": DTYPE}
    for n in (8, 3, 16)
]


@pytest.fixture
def cases(tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps(ROWS))
    return str(tmp_path / "cases.json")


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def test_a_run_and_its_file(tmp_path, cases):
    file, example = tmp_path / "run.json", "triton_contender:conv3d"
    saved(file, layer("of an earlier run", 1, 1.0))
    options = "--backend", "triton", "--backend", "hopper", "--rounds", 2, "--json", file
    outcome = bench("--cases", cases, "--contender", example, *options)
    assert outcome.exit_code == 0, outcome.output
    assert "implicit_gemm" in outcome.output
    assert ("TFLOP/s" in outcome.output) == GPU
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cases.json", "run.json"]

    document = json.loads(file.read_text())
    assert (document["version"], document["versions"]["torch"]) == (1, torch.__version__)
    assert [case["input"] for case in document["cases"]] == [row["input"] for row in ROWS]
    for case in document["cases"]:
        kernel, triton, hopper, *peers = case["results"]
        assert (kernel["contender"], hopper["status"]) == (
            example,
            "right" if has_hopper() else "refused",
        )
        for result in (kernel, triton, *peers):
            assert (result["status"], len(result["samples_ms"])) == ("right", 6 * GPU)
            assert (result["scratch_bytes"] is not None) == GPU


def test_the_run_goes_on_past_every_kind_of_failure(tmp_path, cases, capfd, monkeypatch):
    (tmp_path / "unimportable.py").write_text("import a_missing_library")
    monkeypatch.chdir(tmp_path)
    expected = {
        "cheats:chatty": ("right", ""),
        "cheats:raises": ("crashed", "ZeroDivisionError: division by zero"),
        "cheats:exits": ("crashed", "SystemExit: 3"),
        "cheats:dies": ("crashed", "its process ended: Killed"),
        "cheats:hangs": ("hung", f"it was stopped after {TIMEOUT_S} s"),
        **({"cheats:asserts_on_the_gpu": ("crashed", "device-side assert")} if GPU else {}),
    }
    names = [*expected, "unimportable:run"]
    options = "--backend", "torch", "--timeout", TIMEOUT_S, "--rounds", 1, "--json", "run.json"
    outcome = bench("--cases", cases, *(f"--contender={name}" for name in names), *options)
    assert outcome.exit_code == 1, outcome.output
    assert "1 hung" in outcome.output
    assert "own output" not in capfd.readouterr().out

    before, during, after = (
        {result.contender: result for result in found.results}
        for found in read_run(tmp_path / "run.json").measurements
    )
    for name, (status, reason) in expected.items():
        assert (before[name].status, during[name].status, after[name].status) == (
            "right",
            status,
            "right",
        )
        assert reason in during[name].reason
        assert bool(during[name].samples_ms) == (GPU and status == "right")
    assert during["pytorch default"].status == "right"
    assert after["unimportable:run"].status == "crashed"
    assert "a_missing_library" in after["unimportable:run"].reason


class Full(OpWorker):
    def __init__(self, _):
        raise torch.AcceleratorError("CUDA error: out of memory")


class Driverless(OpWorker):
    def __init__(self, _):
        raise RuntimeError("the driver is too old")


@pytest.mark.parametrize(
    ("worker", "message"),
    [(Full, "too little free memory"), (Driverless, "could not start: RuntimeError: the driver")],
)
def test_a_worker_that_cannot_start_is_explained(cases, monkeypatch, worker, message):
    monkeypatch.setattr("voxkern.bench.measure.runner.OpWorker", worker)
    outcome = bench("--cases", cases)
    assert (outcome.exit_code, message in outcome.output) == (2, True)


class Dawdler:
    def dawdle(self, seconds):
        with timeout_paused():
            time.sleep(seconds)
        return "done"


def test_the_referees_own_time_is_not_the_contenders():
    with WorkerProcess(Dawdler) as worker:
        worker.ask(Dawdler.dawdle, 0)(None)
        assert worker.ask(Dawdler.dawdle, 2)(1.5) == "done"


def test_a_user_kernel_is_checked_again_after_it_was_timed():
    user_kernels = [
        Contender(f"cheats:{name}", is_user_kernel=True)
        for name in ("is_honest_only_at_first", "honest")
    ]
    with Runner(
        Rules(user_kernels, baseline="cheats:honest", budget=Budget(seconds=0.5))
    ) as runner:
        runner.begin()
        found = runner.measure("", *written_cases(ROWS[0] | {"padding": [0, 1, 1]}))
    cheat, honest, *_ = found.results
    assert (cheat.status, cheat.samples_ms, honest.status) == ("wrong", [], "right")
    assert found.best is (honest if GPU else None)


def test_a_built_in_contender_that_ends_its_process_costs_the_others_nothing(monkeypatch):
    doomed, ask = Contender.ours("triton"), Runner._ask

    def ending_the_process(self, who, method, *arguments):
        if who == doomed and method is OpWorker.check:
            self._worker(who)._process.kill()
        return ask(self, who, method, *arguments)

    monkeypatch.setattr(Runner, "_ask", ending_the_process)
    with Runner(Rules([doomed], budget=Budget(rounds=1))) as runner:
        runner.begin()
        ours, stock, *_ = runner.measure("", *written_cases(ROWS[0])).results
    assert (ours.status, stock.contender, stock.status) == ("crashed", PYTORCH.name, "right")
    assert len(stock.samples_ms) == 3 * GPU


@pytest.mark.parametrize(
    ("existing", "interruption"), [(True, signal.SIGINT), (False, signal.SIGKILL)], ids=str
)
def test_an_interrupted_run_keeps_its_cases_and_an_existing_file(
    tmp_path, cases, existing, interruption
):
    file = tmp_path / "run.json"
    earlier = saved(file, layer("of an earlier run", 1, 1.0)).read_text() if existing else None
    command = [sys.executable, "-m", "voxkern", "bench", "--cases", cases, "--json", file]
    command += ["--contender", "cheats:signals_and_hangs", "--backend", "torch", "--rounds", "1"]
    environment = os.environ | {"PYTHONPATH": python_path()}
    # A background job inherits an ignored SIGINT.
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, preexec_fn=interruptible
    ) as process:
        while process.poll() is None and not (tmp_path / "reached").exists():
            time.sleep(0.05)
        process.send_signal(interruption)
        message = process.communicate(timeout=120)[1].decode()  # until its workers have ended too

    kept = tmp_path / "run.partial.json" if existing else file
    assert [list(found.case.input) for found in read_run(kept).measurements] == [ROWS[0]["input"]]
    if existing:
        assert (process.returncode, file.read_text()) == (130, earlier)
        assert f"after 1 of 3 cases, which are in {kept}" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "conv-dense"),
        (["--backend", "cudnn"], "hopper"),
        (["vae", "--mode", "fast"], "compiled-plain"),
        (["--rounds", "0"], "--rounds"),
        (["--seconds", "nan"], "--seconds"),
        (["--json", "missing/run.json"], "missing"),
        (["--json", "."], "not a regular file"),
        (["--cases", "missing.json"], "missing.json: it cannot be read"),
        (["--dtype", "int8"], "bfloat16"),
        (["--op", "permute"], "none of the 13 cases"),
        (["--baseline", "cudnn"], "pytorch benchmark"),
        (["--contender", "kernel.py"], "module:function"),
        (["--contender", "no_such.kernels:run"], "no module is named no_such.kernels"),
        (["--contender", "cheats:absent"], "has no attribute 'absent'"),
        (["nnunet", "--contender", "cheats:honest"], "whole models"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_arguments(arguments, message):
    outcome = bench(*arguments)
    assert outcome.exit_code == 2
    assert message in outcome.output


def test_winograd_is_one_more_contender_on_forward_convolutions(tmp_path):
    row = {"op": "conv2d", "input": [1, 8, 6, 9], "weight": [16, 8, 3, 3]}
    rows = [row, row | {"stride": 2}, row | {"backward": True}]
    (tmp_path / "cases.json").write_text(json.dumps(rows))
    path = tmp_path / "run.json"
    options = "--backend", "triton", "--winograd", "--rounds", 1, "--json", path
    assert bench("--cases", tmp_path / "cases.json", *options).exit_code == 0
    plain, strided, backward = read_run(path).measurements
    direct, winograd = plain.results[:2]
    assert (winograd.contender, winograd.status) == ("voxkern triton winograd", "right")
    assert plain.case.flops_on(direct.kernel) == 2 * 4 * 7 * 9 * 16 * 8
    assert plain.case.flops_on(winograd.kernel) == 2 * 2 * 36 * 16 * 8  # two windows
    assert strided.results[1].status == "refused"
    assert "winograd" not in " ".join(result.contender for result in backward.results)
