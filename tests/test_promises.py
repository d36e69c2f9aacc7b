"""What every kernel owes its caller, in both passes. Only a GPU can show these."""

import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import samples
import torch
from functorch.compile import make_boxed_func
from samples import EVERY_SAMPLE, SAMPLES
from support import CUDA, PACKAGE, assert_identical, triton_kernels
from torch._dynamo.backends.common import aot_autograd

from voxkern.bench import accuracy
from voxkern.runtime.launch_plan import LaunchPlan

every_sample = pytest.mark.parametrize("sample", EVERY_SAMPLE)
pytestmark = pytest.mark.gpu


@pytest.fixture
def plans(monkeypatch):
    """Those that the test runs."""
    ran, run = [], LaunchPlan.__call__
    monkeypatch.setattr(LaunchPlan, "__call__", lambda *call: ran.append(call[0]) or run(*call))
    return ran


@pytest.mark.cuda
def test_the_samples_launch_every_kernel(plans):
    samples.main([])
    launches = [launch for plan in plans for launch, _ in plan.steps]
    names = {
        launch.source.path.stem if hasattr(launch, "source") else launch.kernel.__name__
        for launch in launches
    }
    ours = {path.stem for path in PACKAGE.rglob("*.cu") if path.parent.name in ("common", CUDA)}
    only_beside_hopper = {"transform_taps"} if CUDA == "ampere" else set()
    assert names == (triton_kernels() | ours) - only_beside_hopper


@every_sample
def test_twenty_repeats_give_the_same_bits(sample):
    operands = sample.operands(images=5, size=(12, 44, 50))
    first = sample.run(operands)
    sample.check(first, operands)
    for _ in range(20):
        assert all(map(torch.equal, sample.run(operands), first))


@every_sample
def test_a_side_stream(sample):
    operands, late = sample.operands(), sample.operands(seed=1)
    expected = sample.run(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on another stream would read the old data
        torch._foreach_copy_(operands, late)
        assert_identical(sample.run(operands), expected)


@every_sample
def test_a_graph_replays_on_new_data(sample):
    operands, new, graph = sample.operands(), sample.operands(seed=1), torch.cuda.CUDAGraph()
    expected = sample.run(new)
    with torch.cuda.graph(graph):
        results = sample.run(operands)
    torch._foreach_copy_(operands, new)
    graph.replay()
    assert_identical(results, expected)


@every_sample
def test_inductor_compiles_one_graph_for_every_size(sample, plans):
    torch.compiler.reset()
    compiled = torch.compile(sample.op, fullgraph=True, dynamic=True)
    for stance, size in (("default", (9, 12, 14)), ("fail_on_recompile", (11, 18, 22))):
        operands = sample.operands(images=7, size=size)
        plans.clear()
        with torch.compiler.set_stance(stance):
            results = sample.run(operands, compiled)
        assert plans[0].backend == sample.backend
        sample.check(results, operands)


@every_sample
def test_opcheck_on_each_op_that_the_compiler_sees(sample):
    checked = []

    class Checker(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "voxkern":
                checked.append((target, args))
            return super().call_function(target, args, kwargs)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Checker(graph).run))
    sample.run(sample.operands(), torch.compile(sample.op, backend=backend, fullgraph=True))
    assert checked
    for op, arguments in checked:  # autograd sits above these ops, so they never meet a gradient
        plain = [value.detach() if torch.is_tensor(value) else value for value in arguments]
        assert set(torch.library.opcheck(op, tuple(plain)).values()) == {"SUCCESS"}


def repeated(batch, copies):
    layout = torch.contiguous_format if batch.is_contiguous() else torch.channels_last_3d
    shape = (copies * len(batch), *batch.shape[1:])
    whole = torch.empty(shape, dtype=batch.dtype, device=batch.device, memory_format=layout)
    whole.unflatten(0, (copies, -1)).copy_(batch)
    return whole


@pytest.mark.huge
@every_sample
def test_a_batch_past_65535_images_and_two_to_the_31_elements(sample, plans):
    """Copies of two images, so each copy's results are known, and the parameters' add up."""
    input, *parameters = sample.operands()
    expected = sample.run([input, *parameters])
    copies = 2**31 // max(input.numel(), expected[0].numel()) + 1
    assert copies > 65_535
    operands = [repeated(input, copies), *parameters]
    results = sample.run(operands)

    for result, truth in zip(results[:2], expected, strict=False):
        for extreme in result.unflatten(0, (copies, -1)).aminmax(dim=0):
            assert accuracy.measure(extreme, truth).is_within(accuracy.Error(2**-7, 2**-6))
    for result, truth in zip(results[2:], expected[2:], strict=True):
        error = accuracy.measure(result, copies * truth.double())
        assert error.is_within(accuracy.Error(2**-6, 2**-5))
    promised = sum(tensor.nbytes for tensor in (*operands, *results)) + 256 * 2**20
    assert max(plan.scratch_bytes for plan in plans) <= promised


def peak_bytes(sample, images):
    """With the operands."""
    operands = sample.operands(images=images, size=(8, 32, 32))
    gc.collect()  # or an earlier test's garbage could count in the peak, and not in `before`
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"] - operands[0].nbytes
    sample.run(operands)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@every_sample
def test_ten_times_the_size_takes_about_ten_times_the_memory(sample):
    assert peak_bytes(sample, 160) <= 12 * peak_bytes(sample, 16)


@every_sample
def test_the_call_after_running_out_of_memory_works(sample):
    operands = sample.operands(images=64, size=(8, 32, 32))
    expected, hoard = sample.run(operands), []
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            hoard.extend(sample.run(operands) for _ in range(100_000))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_identical(sample.run(operands), expected)


def program(*names, launcher=(), **environment):
    command = [*launcher, sys.executable, Path(samples.__file__), *names]
    done = subprocess.run(
        command,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        timeout=samples.TIMEOUT_S + 60,  # the program prints its stacks first, if it is what hangs
    )
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


@pytest.mark.cuda
def test_the_kernel_caches_when_empty_damaged_and_unwritable(tmp_path):
    names = f"dense on {CUDA}", "group_norm"
    expected = {samples.digest(SAMPLES[name].run(SAMPLES[name].operands())) for name in names}

    def check(folder):
        caches = {"VOXKERN_CACHE_DIR": f"{folder}/ours", "TRITON_CACHE_DIR": f"{folder}/triton"}
        assert set(program(*names, **caches).split()) == expected

    with ThreadPoolExecutor(5) as processes:
        (unwritable := tmp_path / "a file").touch()
        list(processes.map(check, [tmp_path / "cache"] * 4 + [unwritable]))
    for path in filter(Path.is_file, (tmp_path / "cache").rglob("*")):
        if path.suffix not in (".sha256", ".members"):
            os.truncate(path, path.stat().st_size // 2)
    check(tmp_path / "cache")


@pytest.mark.cuda
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer(tool):
    ours = triton_kernels() | {path.stem for path in PACKAGE.rglob("*.cu")}
    launcher = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    launcher += ["--kernel-name", f"regex=^({'|'.join(ours)})$", "--report-api-errors", "no"]
    # The sanitizer (2025.3) crashes or hangs if it follows the compilers that threads start.
    launcher += ["--target-processes", "application-only"]
    report = program(launcher=launcher, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "SUMMARY: 0 " in report
