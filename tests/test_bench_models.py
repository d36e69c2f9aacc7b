"""Measuring whole models. Nothing here asserts a speed."""

import json
from types import SimpleNamespace

import filelock
import pytest
import torch
from typer.testing import CliRunner

from voxkern.bench.cases.contenders import SHIPPED, Contender
from voxkern.bench.cases.suites import SUITES
from voxkern.bench.measure.turns import Turns
from voxkern.bench.measure.whole_models import ModelWorker, judge_errors
from voxkern.bench.results import Result
from voxkern.cli import app


def test_a_whole_model(tmp_path):
    file, gpu = tmp_path / "run.json", torch.cuda.is_available()
    arguments = ["bench", "sd-encode", "--mode", "shipped", "--rounds", "2", "--json", str(file)]
    outcome = CliRunner().invoke(app, arguments)
    assert outcome.exit_code == 0, outcome.output
    assert ("wall" in outcome.output) == gpu
    (case,) = json.loads(file.read_text())["cases"]
    assert (case["model"], case["op"]) == ("sd", "encode")
    assert case["results"][1]["contender"] == "shipped"
    for result in case["results"]:
        assert (result["status"], len(result["samples_ms"])) == ("right", 2 * gpu)
        assert result["rms_error"] > 0
        assert result["first_call_s"] is not None


def test_a_model_is_judged_by_the_shipped_ones_error():
    results = [Result("", "right", rms_error=error) for error in (0.02, 0.039, 0.041, None)]
    judge_errors(results, results[0], torch.bfloat16)
    assert [result.status for result in results] == ["right", "right", "wrong", "wrong"]
    judge_errors(results, Result("shipped", "crashed"), torch.bfloat16)
    assert results[0].status == "unchecked"


@torch._dynamo.config.patch(recompile_limit=8)
def test_a_compiled_baseline_never_gives_up_compiling(tmp_path):
    """Wan's blocks see more shapes than Dynamo's default limit of eight."""

    class Block(torch.nn.Module):
        def forward(self, input):
            return input + torch.compiler.is_compiling()

    model = torch.nn.ModuleDict({"decoder": Block()})
    case = SimpleNamespace(compiled_part=lambda _: model.decoder, build=lambda _: (model, None))
    ModelWorker(case, Contender("compiled", compiled=True), tmp_path / "turns")
    with torch.compiler.set_stance(force_backend="eager"):
        assert all(model.decoder(torch.zeros(size)).all() for size in range(1, 13))


def test_the_gpu_is_free_only_while_pytorch_compiles(tmp_path):
    free = []

    def look():
        try:
            with filelock.FileLock(tmp_path / "turns", blocking=False):
                free.append(True)
        except filelock.Timeout:
            free.append(False)

    def compiler(graph, inputs):
        look()
        return lambda *tensors: look() or graph(*tensors)

    with Turns(tmp_path / "turns").take():
        torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(2))
    look()
    assert free == [True, False, True]


@pytest.mark.parametrize("name", ["basicunet", "nnunet-anisotropic"])
def test_a_training_step_is_judged_by_its_gradients(name, tmp_path):
    worker = ModelWorker(SUITES[name][0].shrunk(), SHIPPED, tmp_path / "turns")
    worker.save_truth(tmp_path / "truth.pt")
    parameters = sum(map(torch.numel, worker.model.parameters()))
    assert len(torch.load(tmp_path / "truth.pt")) == parameters
    assert 0 < worker.first_call(tmp_path / "truth.pt").rms_error < 0.5
