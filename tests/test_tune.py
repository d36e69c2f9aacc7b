"""`voxkern tune`: the file, what `auto` makes of it, and the command on a stand-in timer."""

import itertools
import json
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import BF16, DEVICE, F16, problem_of
from torch import nn
from typer.testing import CliRunner

import voxkern
from voxkern.bench import doctor, record_layers
from voxkern.bench.measure import candidates, timer
from voxkern.bench.tuning import layers, tuner
from voxkern.capture import stretch
from voxkern.cli import app
from voxkern.conv import backward, forward
from voxkern.conv.select import rank, select
from voxkern.conv.tuned import LayerKind, correction_for
from voxkern.fusion import convolution
from voxkern.runtime import device, tuned_file
from voxkern.runtime.activation import SILU
from voxkern.runtime.specs import SPECS, posing_as
from voxkern.runtime.tuned_file import WRONG

ADA = SPECS["sm_89"]
HERE = torch.empty(0, device=DEVICE).device
LAYER = {"op": "conv2d", "input": [1, 16, 8, 8], "weight": [16, 16, 3, 3], "dtype": "float16"}
OTHER_LAYER = LAYER | {"weight": [8, 16, 3, 3]}


def layer(channels=128, side=256, dtype=BF16, **options):
    shapes = (1, channels, side, side), (channels, channels, 3, 3)
    return problem_of(*shapes, dtype, bias=False, padding=1, **options)


def tuned_to(problem, **shares):
    """A spec on which each kernel has taken this share of the time that cuDNN should."""
    offers, _ = rank(problem._replace(algorithm="any"), ADA, "auto")
    cycles = {offer.cost.kernel: offer.cost.cycles(ADA) for offer in offers}
    factors = {kernel: share * cycles["cudnn"] / cycles[kernel] for kernel, share in shares.items()}
    return replace(ADA, tuned={str(LayerKind.of(problem)): factors})


def choice(problem, gpu, backend="auto"):
    offers, _ = rank(problem, gpu, backend)
    assert [each.cycles for each in offers] == sorted(each.cycles for each in offers)
    return offers[0].cost.kernel


def restart():
    """Forget what a new process would not know."""
    caches = device.describe, device._tuned, forward._cached_plan, backward._cached_plan
    for cache in (*caches, convolution._select, convolution._best_offer, stretch.plan):
        cache.cache_clear()


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The file of the device at hand, on which `auto` runs our kernels even if it is a CPU."""
    hardware = device._hardware
    monkeypatch.setattr(device, "_hardware", lambda at: replace(hardware(at), no_auto=None))
    monkeypatch.setattr(doctor, "timed_device", lambda: HERE)
    monkeypatch.setattr(tuned_file, "cache", SimpleNamespace(directory=lambda: tmp_path / "cache"))
    monkeypatch.delenv("VOXKERN_TUNED", raising=False)
    restart()
    yield device.tuned_path(HERE, device.describe(HERE))
    restart()


@pytest.fixture
def tune(path, tmp_path):
    def run(*rows, options=()):
        (tmp_path / "layers.json").write_text(json.dumps(rows))
        cases = ["--cases", str(tmp_path / "layers.json")] * bool(rows)
        result = CliRunner().invoke(app, ["tune", *cases, *options], catch_exceptions=False)
        restart()
        return result

    return run


@pytest.fixture
def rig(monkeypatch):
    """Only Triton's GEMMs and cuDNN can be fast. `rig.after` may change any result."""
    rig = SimpleNamespace(ours=lambda: 1.0, cudnn=lambda: 1.0, after=lambda _, result: result)
    runner = candidates.runner

    def rigged(problem, plan, tensors):
        def run():
            return rig.after(name, runner(problem, plan, tensors)())

        name = "cudnn" if "cuDNN" in getattr(plan, "reason", "") else getattr(plan, "family", "")
        is_gemm = name in ("implicit_gemm", "weight_gemm")
        run.ms = rig.cudnn if name == "cudnn" else rig.ours if is_gemm else lambda: 100.0
        return run

    def device_time(prepare):
        """Beside the copy that sets the unit, all take so long that host time is no matter."""
        return timer.Sample(getattr(prepare(), "ms", lambda: 0.001)(), False)

    monkeypatch.setattr(candidates, "runner", rigged)
    monkeypatch.setattr(timer, "device_time", device_time)
    monkeypatch.setattr(tuner, "_COPY_BYTES", 2**20)
    monkeypatch.setattr("voxkern.bench.tuning.trial._HOPELESS", math.inf)
    return rig


def backend_of_the_layer():
    input, weight = (
        torch.ones(LAYER[name], dtype=F16, device=HERE) for name in ("input", "weight")
    )
    input = input.contiguous(memory_format=torch.channels_last)
    return voxkern.explain(voxkern.conv2d, input, weight)[0].backend


def test_a_measured_win_needs_no_margin_but_a_borrowed_one_does():
    gpu = tuned_to(layer(), cudnn=1, implicit_gemm=0.9, mma_conv=2)
    assert choice(layer(), ADA) == "cudnn"
    assert choice(layer(), gpu) == choice(layer(side=512), gpu) == "implicit_gemm"
    assert choice(layer(dtype=F16), gpu) == "cudnn"


def test_a_clear_win_serves_similar_layers_and_no_others():
    gpu = tuned_to(layer(), cudnn=1, implicit_gemm=0.3, mma_conv=2)
    for similar in layer(256), layer(dtype=F16), layer()._replace(activation=SILU):
        assert choice(similar, gpu) == "implicit_gemm"
    others = layer(512), layer(side=64), layer(stride=2), layer(dtype=torch.float32), layer(127)
    for other in (*others, *candidates.gradients_of(layer())):
        assert not correction_for(other, gpu).factors


def test_forced_backends_and_algorithms_keep_their_meaning():
    gpu = tuned_to(layer(), cudnn=1, implicit_gemm=2, mma_conv=3, winograd_gemm=0.1)
    assert choice(layer()._replace(algorithm="any"), gpu) == "winograd_gemm"
    assert "voxkern tune" in select(layer(), gpu, "auto").reason
    for backend in ("ampere", "triton"):
        forced, untuned = (rank(layer(), each, backend)[0][0].cycles for each in (gpu, ADA))
        assert forced == untuned


def test_a_kernel_that_was_not_timed_gains_nothing_from_a_slow_gpu():
    assert choice(layer(), tuned_to(layer(), cudnn=10, implicit_gemm=20)) == "cudnn"


def test_a_wrong_kernel_loses_and_harms_no_other():
    thin = layer(32)
    assert choice(thin, ADA) == "mma_conv"
    gpu = replace(ADA, tuned={str(LayerKind.of(thin)): {"mma_conv": WRONG}})
    (best, *_), (_, second, *_) = (rank(thin, each, "auto")[0] for each in (gpu, ADA))
    assert best[:2] == second[:2]


def test_float16_says_nothing_of_winograd():
    gpu = tuned_to(layer(dtype=F16), cudnn=0.1, implicit_gemm=1)
    assert correction_for(layer(), gpu).factors
    assert not correction_for(layer()._replace(algorithm="any"), gpu).factors


def test_each_gpu_and_each_pose_has_a_file():
    gpus = SPECS["sm_90"], ADA, posing_as("sm_89", SPECS["sm_90"])
    paths = {tuned_file.path_for(name, gpu) for name in ("H100", "../L4 / 2") for gpu in gpus}
    assert (len(paths), len({path.parent for path in paths})) == (6, 1)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        *(
            ("1234.5", bad, "damaged")
            for bad in ("NaN", "-1", "0", "1e999", "true", '"1"', "{}", "}")
        ),
        ('"layers": {', '"layers": [], "rest": {', "damaged"),
        ('"kind": {', '"kind": 1, "rest": {', "damaged"),
        *((f'"{name}": "', f'"{name}": "0', f"stale.*{name}") for name in ("voxkern", "cuDNN")),
    ],
)
def test_a_bad_file_is_ignored_with_one_warning_and_then_replaced(path, old, new, why):
    tuned_file.add(path, {"kind": {"cudnn": 1234.5}})
    path.write_text(path.read_text().replace(old, new))
    restart()
    with pytest.warns(RuntimeWarning, match=f"is {why}.*Run `voxkern tune`") as caught:
        assert not any(device.describe(at).tuned for at in (HERE, torch.device(DEVICE, 0)))
    assert len(caught) == 1
    tuned_file.add(path, {"other": {"cudnn": 2}})
    assert list(tuned_file.read(path)) == ["other"]


def test_a_good_file_is_read_in_silence_unless_it_is_switched_off(path, monkeypatch):
    tuned_file.add(path, {"kind": {"cudnn": 1.5}})
    restart()
    with warnings.catch_warnings(action="error"):
        assert device.describe(HERE).tuned == {"kind": {"cudnn": 1.5}}
    monkeypatch.setenv("VOXKERN_TUNED", "0")
    restart()
    assert not device.describe(HERE).tuned


def test_writers_at_once_lose_nothing(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: tuned_file.add(path, {f"{number}": {"cudnn": 1}}), range(12)))
    assert len(tuned_file.read(path)) == 12


@pytest.mark.parametrize(("ms", "backend"), [(0.5, "triton"), (2.0, "torch")])
@pytest.mark.parametrize("trains", [False, True])
def test_an_accelerated_model_gets_the_winners(tune, rig, trains, ms, backend):
    stages = (nn.ZeroPad2d(1), nn.Conv2d(16, 8, 3)), (nn.ReLU(), nn.Conv2d(8, 24, 3, padding=1))
    model = nn.Sequential(*itertools.chain(*stages)).to(HERE).requires_grad_(trains)

    def step(width):
        with torch.autocast(DEVICE, F16):
            output = model(torch.randn(1, 16, 8, width, device=HERE, requires_grad=trains))
        if trains:
            output.sum().backward()

    rig.ours = lambda: ms
    assert tune(*record_layers(step, 8)).exit_code == 0
    voxkern.accelerate(model)
    calls = [call for call in voxkern.explain(step, 12) if call.op.startswith("conv2d")]
    assert [call.backend for call in calls if "bias" not in call.op] == [backend] * (2 + 4 * trains)


def test_only_a_gain_beyond_the_noise_displaces_the_default(tune, rig, path):
    default = backend_of_the_layer()
    if default not in ("torch", "triton"):
        pytest.skip("the stand-in timer makes only Triton and cuDNN fast")
    rival = "ours" if default == "torch" else "cudnn"
    for times, changes in ([0.98], False), ([0.9, 0.9, 1.1], False), ([0.9], True):
        setattr(rig, rival, itertools.cycle(times).__next__)
        output = tune(LAYER).output
        assert f"{changes:d} of 1 timed layers get another kernel" in output
        assert f"with no tuning: {'1.11' if changes else '1.00'}x" in output
        assert (backend_of_the_layer() != default) == changes


@pytest.mark.parametrize("fault", ["is wrong", "crashed"])
def test_a_bad_kernel_is_reported_and_never_wins(tune, rig, fault):
    def spoil(name, result):
        if name == "implicit_gemm":
            result[0, 0, 0, 0 if fault == "is wrong" else 99] += 1
        return result

    rig.ours, rig.after = lambda: 0.01, spoil
    result = tune(LAYER)
    assert result.exit_code == 1
    assert f"implicit_gemm {fault}" in result.output
    assert backend_of_the_layer() == "torch"


def test_a_kernel_that_crashes_while_it_is_timed_is_named_and_not_run_again(tune, rig, path):
    def crash():
        raise RuntimeError("CUDA error: an illegal memory access")

    rig.ours = crash
    assert "implicit_gemm crashed" in tune(LAYER).output
    assert [factors["implicit_gemm"] for factors in tuned_file.read(path).values()] == [WRONG]
    rig.after = lambda name, result: pytest.fail("it ran") if name == "implicit_gemm" else result
    assert "implicit_gemm failed before" in tune(LAYER).output
    assert backend_of_the_layer() == "torch"


def test_float32_gets_the_allowance_that_the_benchmark_gives_it(tune, rig, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    rig.after = lambda name, result: result if name == "cudnn" else result * (1 + 2e-6)
    depthwise = LAYER | {"weight": [16, 1, 3, 3], "groups": 16, "dtype": "float32"}
    assert tune(depthwise).exit_code == 0


def test_an_interrupt_loses_nothing_tuning_again_adds_and_forgetting_deletes(tune, rig, path):
    def interrupt(_, result):
        if result.shape[1] == 8:
            raise KeyboardInterrupt
        return result

    harmless, rig.after = rig.after, interrupt
    assert (tune(LAYER, OTHER_LAYER).exit_code, len(tuned_file.read(path))) == (130, 1)
    rig.after = harmless
    assert (tune(OTHER_LAYER).exit_code, len(tuned_file.read(path))) == (0, 2)
    assert "Deleted" in tune(options=["--forget"]).output
    assert "There is no" in tune(options=["--forget"]).output


def test_a_layer_that_does_not_fit_is_halved_or_skipped(tune, rig, path):
    def run_out(_, result):
        if result.shape[1] == 8 or result.shape[2] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    rig.after = run_out
    result = tune(OTHER_LAYER, LAYER)
    assert result.exit_code == 0
    assert "16>8 at 36 pixels was skipped" in result.output
    assert list(tuned_file.read(path)) == ["forward 3x3: float16 16>16 at 12 pixels"]


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, torch.AcceleratorError])
def test_a_gpu_that_is_full_is_explained(tune, rig, monkeypatch, kind):
    def run_out(_):
        raise kind("CUDA error: out of memory")

    monkeypatch.setattr(timer, "device_time", run_out)
    result = tune(LAYER)
    assert (result.exit_code, "too little free memory" in result.output) == (2, True)


def test_a_layer_on_which_pytorch_fails_costs_no_other_its_turn(tune, rig, path):
    def refuse(name, result):
        if name == "cudnn" and result.shape[1] == 8:
            raise RuntimeError("GET was unable to find an engine")
        return result

    rig.after = refuse
    result = tune(OTHER_LAYER, LAYER)
    assert (result.exit_code, len(tuned_file.read(path))) == (1, 1)
    assert "was skipped: RuntimeError: GET was unable" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["wan"], "no suite is named 'wan'"),
        (["pool"], "only convolutions"),
        (["nnunet", "--forget"], "takes no layers"),
        (["--dtype", "int8"], "no dtype is named"),
    ],
)
def test_bad_input_is_explained(tune, options, message):
    result = tune(options=options)
    assert (result.exit_code, message in result.output) == (2, True)


def test_a_folder_that_cannot_be_written_is_reported_before_any_timing(tune, path):
    path.parent.write_text("a file")
    result = tune(LAYER)
    assert (result.exit_code, "VOXKERN_CACHE_DIR" in result.output) == (2, True)


def test_the_standard_set_serves_most_of_a_model_that_is_not_in_it():
    def problems(*names):
        return [(each.problem(True), each.calls) for each in layers.chosen(names, [], [])]

    gpu = replace(ADA, tuned={str(LayerKind.of(each)): {"cudnn": 1} for each, _ in problems()})
    for name in ("sd-decode", "basicunet"):
        flops = [(correction_for(p, gpu).factors, p.flops * calls) for p, calls in problems(name)]
        assert sum(n for factors, n in flops if factors) > 0.9 * sum(n for _, n in flops)


@pytest.mark.gpu
def test_tuning_on_the_gpu(tune, path):
    row = {"op": "conv3d", "input": [1, 64, 8, 32, 32], "weight": [64, 64, 3, 3, 3], "padding": 1}
    result = tune(row, row | {"backward": True})
    assert result.exit_code == 0, result.output
    tuned = device.describe(HERE).tuned
    assert sorted(kind.split()[0] for kind in tuned) == ["dgrad", "forward", "wgrad"]
    assert all("cudnn" in factors and len(factors) > 1 for factors in tuned.values())
