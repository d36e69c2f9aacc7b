"""`voxkern doctor --speed`, and the doctor's cases for the ampere backend."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE
from typer.testing import CliRunner

from voxkern.bench import doctor, speed
from voxkern.bench.cases.contenders import PYTORCH, PYTORCH_BENCHMARK, SHIPPED, Contender
from voxkern.bench.measure.candidates import gradients_of, problem_of
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.measure.sampling import Budget
from voxkern.bench.measure.whole_models import measure_model
from voxkern.bench.measure.worker import Failure, InProcess
from voxkern.bench.results import Measurement, Result, Run
from voxkern.cli import app
from voxkern.conv.select import select
from voxkern.runtime.device import describe
from voxkern.runtime.specs import SPECS


@pytest.fixture(autouse=True)
def cudnn_mode_restored(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


def measured(ms, status="right", backend="ampere", kernel="ours", reason=""):
    """Beside PyTorch's 2 ms by default, and 1 ms in benchmark mode."""
    ours = Result(speed.OURS.name, status, backend, kernel, reason, samples_ms=[ms] * 36 * bool(ms))
    peers = (PYTORCH.name, 2.0), (PYTORCH_BENCHMARK.name, 1.0)
    theirs = [Result(name, "right", "torch", samples_ms=[time] * 36) for name, time in peers]
    return Measurement("layers", speed.LAYERS[0], [ours, *theirs])


def test_losses_and_fallbacks_are_shown_and_are_no_wins(monkeypatch):
    measurements = [
        measured(2.0),
        measured(0.5),
        measured(0.25, backend="ampere+torch", reason="why"),
        measured(1.0),
        measured(0.5, backend="torch", kernel="", reason="why"),
        measured(0, "wrong", reason="how"),
    ]
    monkeypatch.setattr(doctor, "timed_device", lambda: torch.device(DEVICE))
    monkeypatch.setattr(speed, "measure", lambda *_: Run("", "", {}, None, measurements))
    result = CliRunner().invoke(app, ["doctor", "--speed"])
    lines = result.output.splitlines()
    assert [line.split(" | ", 1)[1] for line in lines if line.startswith("| video")] == [
        "2.000 | 1.000 | 0.50x | slower | ours |",
        "0.500 | 1.000 | 2.00x | faster | ours |",
        "0.250 | 1.000 | 4.00x | faster | ours, and PyTorch's |",
        "1.000 | 1.000 | 1.00x | no difference | ours |",
        "0.500 | 1.000 | | left to PyTorch | why |",
        "| 1.000 | | wrong | how |",
    ]
    assert lines[-1] == (
        "Of 6 cases on this GPU: 2 faster (2.00x to 4.00x), 1 slower (0.50x), 1 no difference, "
        "1 left to PyTorch, 1 wrong."
    )
    assert any(line.startswith("Tuned results: ") for line in lines)
    assert result.exit_code == 1


@pytest.mark.parametrize("case", speed.MODELS, ids=lambda case: case.op)
def test_the_models_are_checked_in_this_process(case):
    channels, size = min(case.input[1], 8), [4 if DEVICE == "cpu" else 32] * 3
    small = replace(case, input=(1, channels, *size), config=dict.fromkeys(case.config, 8))
    lineup = [Contender.ours("triton"), SHIPPED]
    found = measure_model(Measurement("", small, []), lineup, Budget(1), Clocks(None), InProcess)
    assert [(result.status, result.reason) for result in found.results] == [("right", "")] * 2


def test_a_gpu_that_is_full_is_explained(monkeypatch):
    def run_out(*_):
        raise Failure("crashed", "AcceleratorError: CUDA error: out of memory")

    monkeypatch.setattr(doctor, "timed_device", lambda: torch.device(DEVICE))
    monkeypatch.setattr(speed, "measure", run_out)
    result = CliRunner().invoke(app, ["doctor", "--speed"], catch_exceptions=False)
    assert (result.exit_code, "too little free memory" in result.output) == (2, True)


@pytest.mark.parametrize("command", [["doctor", "--speed"], ["tune"]])
def test_timing_needs_a_gpu(command, monkeypatch):
    with monkeypatch.context() as patch:  # a real GPU must be back before the fixtures end
        patch.setattr(torch.cuda, "is_available", lambda: False)
        result = CliRunner().invoke(app, command)
    assert (result.exit_code, "GPU, and PyTorch sees none" in result.output) == (2, True)


@pytest.mark.parametrize("command", [["doctor"], ["doctor", "--speed"], ["tune"]])
@pytest.mark.parametrize("architecture", ["89", "sm_89"])
def test_a_pose_that_the_gpu_cannot_take_is_explained(command, architecture, monkeypatch):
    monkeypatch.setenv("VOXKERN_ARCH", architecture)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    monkeypatch.setattr(doctor, "describe", lambda _: describe.__wrapped__(torch.device("mps")))
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert (result.exit_code, "Error: VOXKERN_ARCH" in result.output) == (2, True)


@pytest.mark.parametrize("op", ["conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"])
def test_the_ampere_backend_takes_every_pass_of_the_doctors_cases(op):
    layer = problem_of(doctor.cases_for(op, "ampere")[0], tf32=False)
    for problem in (layer, *gradients_of(layer)):
        assert select(problem, SPECS["sm_90"], "ampere").backend == "ampere"


@pytest.mark.gpu
def test_the_speed_table_on_the_gpu(monkeypatch):
    monkeypatch.setattr(speed, "LAYERS", speed.LAYERS[3:5])
    monkeypatch.setattr(speed, "MODELS", [replace(speed.MODELS[0], input=(1, 128, 4, 32, 32))])
    result = CliRunner().invoke(app, ["doctor", "--speed"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    rows = [line.split(" | ") for line in result.output.splitlines() if line.startswith("| ")][1:]
    assert [min(float(row[1]), float(row[2])) > 0 for row in rows] == [True] * 3
