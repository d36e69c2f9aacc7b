"""The benchmark's checks, order, report and file. Nothing here asserts a speed."""

import io
import json
import math
from concurrent.futures import Future
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console
from support import has_hopper
from typer.testing import CliRunner

import voxkern
from voxkern.bench.cli import app
from voxkern.bench.contenders import PYTORCH, PYTORCH_BENCHMARK, Contender
from voxkern.bench.limits import Limits
from voxkern.bench.report import render
from voxkern.bench.results import Measurement, ModelCase, ModelResult, Result, Run
from voxkern.bench.runner import Runner
from voxkern.bench.suites import SUITES
from voxkern.bench.training import TRAINING_SUITES
from voxkern.bench.turns import Turns
from voxkern.bench.vaes import VAE_SUITES
from voxkern.bench.whole_models import Mode, ModelStation, judge_errors
from voxkern.bench.worker import Station
from voxkern.bench.workloads import WORKLOADS

CASE = SUITES["conv-dense"][6]
STORED = sorted((Path(__file__).parents[1] / "benchmarks/results").glob("*.json"))


def test_a_run_and_its_file(tmp_path):
    file = tmp_path / "run.json"
    arguments = [
        "bench",
        "conv-ends",
        "--backend",
        "triton",
        "--backend",
        "hopper",
        "--rounds",
        "1",
    ]
    outcome = CliRunner().invoke(app, [*arguments, "--json", str(file)])
    assert outcome.exit_code == 0, outcome.output
    assert "implicit_gemm" in outcome.output
    assert ("TFLOP/s" in outcome.output) == torch.cuda.is_available()

    document = json.loads(file.read_text())
    assert (document["version"], document["versions"]["torch"]) == (1, torch.__version__)
    assert len(document["cases"]) == len(SUITES["conv-ends"])
    for case in document["cases"]:
        triton, hopper, *peers = case["results"]
        assert hopper["status"] == ("right" if has_hopper() else "refused")
        for result in (triton, *peers):
            assert result["status"] == "right"
            assert len(result["samples_ms"]) == 3 * torch.cuda.is_available()


def test_a_whole_model(tmp_path):
    file, gpu = tmp_path / "run.json", torch.cuda.is_available()
    arguments = ["bench", "sd-encode", "--mode", "shipped", "--rounds", "2", "--json", str(file)]
    outcome = CliRunner().invoke(app, arguments)
    assert outcome.exit_code == 0, outcome.output
    assert ("peak GB" in outcome.output) == gpu
    (case,) = json.loads(file.read_text())["cases"]
    assert (case["model"], case["op"], case["results"][1]["contender"]) == (
        "sd",
        "encode",
        "shipped",
    )
    for result in case["results"]:
        assert (result["status"], len(result["samples_ms"])) == ("right", 2 * gpu)
        assert result["rms_error"] > 0
        assert result["first_call_s"] is not None


def test_a_model_is_judged_by_the_shipped_ones_error():
    results = [Result("", "right", rms_error=error) for error in (0.02, 0.039, 0.041, None)]
    judge_errors(results, results[0], torch.bfloat16)
    assert [result.status for result in results] == ["right", "right", "wrong", "wrong"]


@torch._dynamo.config.patch(recompile_limit=8)
def test_a_compiled_baseline_never_gives_up_compiling():
    """Wan's blocks see more shapes than Dynamo's default limit of eight."""

    class Block(torch.nn.Module):
        def forward(self, input):
            return input + torch.compiler.is_compiling()

    model = torch.nn.ModuleDict({"decoder": Block()})
    case = SimpleNamespace(compiled_part=lambda _: model.decoder, build=lambda _: (model, None))
    ModelStation(case, Mode("compiled", compiled=True), Turns())
    with torch.compiler.set_stance(force_backend="eager"):
        assert all(model.decoder(torch.zeros(size)).all() for size in range(1, 13))


def test_the_gpu_is_free_only_while_pytorch_compiles():
    turns, free = Turns(), []

    def look(*_):
        free.append(turns._lock.acquire(block=False))
        if free[-1]:
            turns._lock.release()

    def compiler(graph, inputs):
        look()
        return lambda *tensors: look() or graph(*tensors)

    with turns.take():
        torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(2))
    look()
    assert free == [True, False, True]


def test_the_report_of_a_model():
    results = [
        ModelResult(name, "right", "", "", "", 0.02, [ms], first_call_s=8.0, peak_bytes=3 * 10**9)
        for name, ms in (("voxkern auto", 200.0), ("shipped", 800.0), ("compiled", 400.0))
    ]
    run = Run("", "GPU", {}, Limits(1, 1), [Measurement("vae", VAE_SUITES["vae"][0], results)])
    console = Console(file=io.StringIO(), width=200)
    console.print(*render(run), sep="\n")
    text = " ".join(console.file.getvalue().split())
    assert "voxkern auto right 2.0e-02 200.000 0.0% 2.00x 8.0 3.00" in text


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_stored_files_open_whole(stored, tmp_path):
    """A key may be added, with a default. Any other change needs a version, and a migration."""
    for case in json.loads(stored.read_text())["cases"]:
        suite = (SUITES | WORKLOADS | VAE_SUITES | TRAINING_SUITES)[case["suite"]]
        kind = type(next(today for today in suite if today.name == case["name"]))
        given = {f.name: case[f.name] for f in fields(kind) if f.init and f.name in case}
        result_kind = ModelResult if issubclass(kind, ModelCase) else Result
        results = [result_kind(**result) for result in case["results"]]
        measurement = Measurement(case["suite"], kind(**given), results)
        Run("", None, {}, None, [measurement]).save(tmp_path / "run.json")
        (again,) = json.loads((tmp_path / "run.json").read_text())["cases"]
        for old, new in zip(case.pop("results"), again["results"], strict=True):
            assert old.items() <= new.items()
        assert case.items() <= again.items()


@pytest.mark.parametrize(
    "suite", ["conv-cliffs", "conv-varied", "conv-patches", "conv-ggml", "layers-mednext-s"]
)
def test_small_cases_of_other_convolutions(suite):
    cases = (SUITES | WORKLOADS)[suite]
    transposed = [case for case in cases if "transpose" in case.op]
    for case in (cases[0], cases[len(cases) // 2], *transposed[:2]):
        results = Station(False).check(case.shrunk(), [Contender("auto"), *case.peers])
        assert {result.status for result in results} == {"right"}


def test_a_workloads_layers_weigh_as_much_as_they_take():
    def layer(name, count, ours_ms, their_ms, backend):
        results = [
            Result(contender, "right", backend, samples_ms=[ms], host_us=20)
            for contender, ms in (("voxkern auto", ours_ms), ("pytorch default", their_ms))
        ]
        return Measurement("layers-ggml", replace(CASE, name=name, count=count), results)

    layers = [
        layer("frequent", 6, 0.5, 2.0, "hopper"),
        layer("left", 1, 0.96, 0.9, "torch"),
        layer("too short to judge", 1, 0.04, 0.02, "triton"),
    ]
    console = Console(file=io.StringIO(), width=200)
    console.print(*render(Run("", "GPU", {}, Limits(1, 1), layers)), sep="\n")
    text = console.file.getvalue()
    assert "3.23x by time; 24% of ours" in text
    assert "the worst layer over 50 µs is left, at 0.94x" in text


@pytest.mark.parametrize("suite", ["pool", "pool-backward", "reduce", "reduce-others", "permute"])
def test_small_cases_of_a_memory_suite(suite):
    for case in SUITES[suite][::3]:
        ours, stock = Station(False).check(case.shrunk(), [Contender("triton"), PYTORCH])
        assert (ours.backend, ours.status, stock.status) == ("triton", "right", "right")


def test_a_backward_case_runs_only_the_gradients():
    case = SUITES["conv-backward-others"][1].shrunk()
    ours, stock = Station(False).check(case, [Contender("triton"), PYTORCH])
    assert (ours.backend, ours.status, stock.status) == ("triton", "right", "right")
    assert [name.split()[0] for name in ours.kernel.split(", ")] == ["implicit_gemm", "weight_gemm"]


@pytest.mark.parametrize("name", ["basicunet", "nnunet-anisotropic"])
def test_a_training_step_is_judged_by_its_gradients(name, tmp_path):
    station = ModelStation(TRAINING_SUITES[name][0].shrunk(), Mode("shipped"), Turns())
    station.save_truth(tmp_path / "truth.pt")
    assert len(torch.load(tmp_path / "truth.pt")) == sum(
        map(torch.numel, station.model.parameters())
    )
    assert 0 < station.first_call(tmp_path / "truth.pt").rms_error < 0.5


@pytest.mark.parametrize("case", SUITES["norm"], ids=lambda case: case.name)
def test_a_small_norm(case):
    ours, stock = Station(False).check(case.shrunk(), [Contender("triton"), PYTORCH])
    assert (ours.backend, ours.status, stock.status) == ("triton", "right", "right")


def test_a_copy_must_be_exact(monkeypatch):
    monkeypatch.setattr(voxkern, "permute", lambda input, dims: input.permute(dims) * (1 + 2**-23))
    (result,) = Station(False).check(SUITES["permute"][1].shrunk(), [Contender("auto")])
    assert result.status == "wrong"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "conv-dense"),
        (["--backend", "cudnn"], "hopper"),
        (["vae", "--mode", "fast"], "compiled-plain"),
        (["--rounds", "0"], "rounds"),
        (["--json", "missing/run.json"], "missing"),
    ],
)
def test_bad_arguments(arguments, message):
    outcome = CliRunner().invoke(app, ["bench", *arguments])
    assert outcome.exit_code == 2
    assert message in outcome.output


@pytest.mark.parametrize(
    "spoil",
    [
        lambda result: result.mul_(1.03),
        lambda result: result[0, 0, 0, 0, :1].add_(0.5),
        lambda result: result[0, 0, 0, 0, :1].fill_(math.nan),
    ],
    ids=["scaled", "one element", "unwritten"],
)
def test_a_wrong_result_is_caught(spoil, monkeypatch):
    def wrong(*arguments, **options):
        result = torch.conv3d(*arguments, **options)
        spoil(result)
        return result

    monkeypatch.setattr(voxkern, "conv3d", wrong)
    results = Station(False).check(CASE.shrunk(), [Contender("auto"), PYTORCH])
    assert [result.status for result in results] == ["wrong", "right"]


class ScriptedWorker:
    def __init__(self, mode, log):
        self.mode, self.log = mode, log

    def ask(self, method, *arguments):
        future = Future()
        if method is Station.check:
            statuses = {"hopper": "wrong"}
            future.set_result(
                [Result(c.name, statuses.get(c.backend, "right")) for c in arguments[1]]
            )
        elif method is Station.device_ms:
            self.log.append((self.mode, arguments[0]))
            future.set_result([1.0])
        else:
            future.set_result(10.0)
        return future


def test_rounds_rotate_across_workers_and_skip_the_wrong():
    log, auto = [], Contender("auto")
    workers = {mode: ScriptedWorker(mode, log) for mode in (False, True)}
    contenders = [auto, Contender("hopper")]
    Runner(workers, contenders, timed=True).measure("suite", CASE, rounds=2)
    turns = [(False, auto), (False, PYTORCH), (True, PYTORCH_BENCHMARK)]
    assert log == turns + turns[1:] + turns[:1]


def test_the_report_compares_with_pytorchs_faster_mode_and_counts_fallbacks_apart():
    def measurement(ours_ms, backend):
        times = {"voxkern auto": ours_ms, "pytorch default": 9.0, "pytorch benchmark": 4.0}
        results = [
            Result(name, "right", backend, samples_ms=[0.9 * ms, ms, 1.1 * ms], host_us=20)
            for name, ms in times.items()
        ]
        return Measurement("suite", CASE, results)

    measurements = [measurement(0.5, "hopper"), measurement(8, "triton"), measurement(1, "torch")]
    run = Run("", "GPU", {}, Limits(3e12, CASE.flops / 0.32e-3), measurements)
    console = Console(file=io.StringIO(), width=200)
    console.print(*render(run), sep="\n")
    text = " ".join(console.file.getvalue().split())
    assert "voxkern auto 0.500 10.0% 8.00x 464 64% 20" in text
    assert "2.00x PyTorch's best in geometric mean over 2 cases, and 0.50x at worst" in text
    assert "16% of the limit, and 4% at worst; 1 left to PyTorch" in text
