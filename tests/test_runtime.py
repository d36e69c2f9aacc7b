"""The kernel cache, replays, and the arithmetic that plans rest on."""

import os
import random
import re
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from support import F16, PACKAGE, assert_exact, integers
from triton import knobs
from triton.runtime.cache import FileCacheManager, get_cache_manager, triton_key

import voxkern
from voxkern.runtime import cache, indexing, triton_launch
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.tensor_meta import TensorMeta
from voxkern.runtime.triton_cache import checked_cache
from voxkern.runtime.triton_miscompile import avoiding_miscompiles
from voxkern.runtime.triton_release import triton_distribution

BUILD = """
import hashlib
from support import problem_of
from voxkern.conv.cuda.hopper import halo_conv, halo_launch
from voxkern.runtime.cuda import nvrtc
source = halo_launch.tile_source(halo_conv.TILES[0], problem_of((1, 64, 8, 8), (16, 64, 3, 3)))
print(hashlib.sha256(nvrtc.cubin(source)).hexdigest())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def python(code, **environment):
    return subprocess.check_output(
        [sys.executable, "-c", code],
        text=True,
        env=os.environ | environment,
        cwd=os.path.dirname(__file__),
    )


def test_an_entry_is_built_once(folder):
    assert cache.cached("key", lambda: b"first") == b"first"
    assert cache.cached("key", lambda: b"second") == b"first"
    assert cache.cached("other", lambda: b"third") == b"third"


@pytest.mark.parametrize("keep", [0, 20, -1])
def test_a_damaged_entry_is_rebuilt(folder, keep):
    cache.cached("key", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:keep])
    assert cache.cached("key", lambda: b"second") == b"second"


def test_an_unusable_folder_costs_only_a_build(folder):
    folder.touch()
    assert cache.cached("key", lambda: b"built") == b"built"


@pytest.mark.parametrize("damaged", ["a.cubin", "a.cubin.sha256", "a.json", "a.json.members"])
def test_a_damaged_file_of_tritons_is_a_miss(tmp_path, monkeypatch, damaged):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with checked_cache():
        files = get_cache_manager("00")
    group = {name: files.put(b"content", name) for name in ("a.cubin", "a.json")}
    files.put_group("a.json", group)
    assert files.get_group("a.json") == group
    os.truncate(next(tmp_path.rglob(damaged)), 3)
    assert files.get_group("a.json") is None
    assert type(get_cache_manager("00")) is FileCacheManager


def test_threads_that_compile_at_once_hash_tritons_files_once():
    def compile(_):
        with checked_cache():
            return triton_key()

    triton_key.cache_clear()
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(compile, range(4)))) == 1
    assert triton_key.cache_info().misses == 1


def test_triton_builds_elsewhere_if_its_folder_is_unusable(folder, monkeypatch):
    folder.touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    with checked_cache():
        path = get_cache_manager("00").put(b"built", "a.so")
        assert get_cache_manager("00").get_file("a.so") == path


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("sabotage", "backend", "cause"),
    [
        ("sys.modules['cuda.bindings.nvrtc'] = None", "triton", "NVRTC could not be loaded"),
        ("os.environ['CC'] = 'no-such-compiler'", "torch", "Triton could not start"),
    ],
)
def test_auto_says_once_what_a_missing_compiler_costs(sabotage, backend, cause, tmp_path):
    code = f"""
import os, sys, warnings
{sabotage}
import voxkern
from support import BF16, assert_accurate, integers
input, weight = integers(2, 32, 9, 9, dtype=BF16), integers(32, 32, 3, 3, dtype=BF16)
with warnings.catch_warnings(record=True, action="always") as said:
    for padding in (0, 1):
        result = voxkern.conv2d(input, weight, padding=padding)
        assert_accurate(result, input, weight, padding=padding)
print(voxkern.explain(voxkern.conv2d, input, weight)[0].backend, *(w.message for w in said))
"""
    output = python(code, TRITON_CACHE_DIR=str(tmp_path))
    assert output.startswith(f"{backend} voxkern: {cause}")
    assert output.count("voxkern:") == 1


def test_racing_processes_leave_one_whole_kernel(folder):
    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(python, [BUILD] * 3))) == 1
    (entry,) = folder.iterdir()
    assert b"\x7fELF" in entry.read_bytes()


def test_a_kernel_compiles_once_while_its_caller_goes_on(monkeypatch):
    from voxkern.runtime.cuda import nvrtc

    gone_on, source = threading.Event(), object()
    monkeypatch.setattr(nvrtc, "cubin", lambda _: gone_on.wait(60) and b"built")
    coming = nvrtc.cubin_future(source)
    assert not coming.done()
    gone_on.set()
    assert nvrtc.cubin_future(source) is coming
    assert coming.result() == b"built"


@pytest.mark.parametrize(
    "when", ["threading.Thread(target=serve).start()", "atexit.register(serve)"]
)
def test_kernels_build_and_run_after_the_main_thread_has_ended(when, folder):
    code = f"""
import atexit, threading, voxkern
from support import F16, assert_exact, has_hopper, integers, problem_of, run_on
def serve():
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
    from voxkern.conv.cuda.hopper import halo_conv, halo_launch
    from voxkern.runtime.cuda import nvrtc
    source = halo_launch.tile_source(halo_conv.TILES[0], problem_of((1, 64, 8, 8), (16, 64, 3, 3)))
    input, weight = integers(1, 16, 5, 5, dtype=F16), integers(16, 16, 3, 3, dtype=F16)
    assert_exact(run_on("hopper" if has_hopper() else "triton", input, weight), input, weight)
    print(nvrtc.cubin_future(source).result()[1:4].decode())
{when}
"""
    assert python(code) == "ELF\n"


def test_a_failed_build_raises_in_the_thread_that_waits_for_it(monkeypatch):
    from voxkern.runtime.cuda import nvrtc

    monkeypatch.setattr(nvrtc, "cubin", mock.Mock(side_effect=RuntimeError("no such header")))
    with pytest.raises(RuntimeError, match="no such header"):
        nvrtc.cubin_future(object()).result(60)


def install_tritons(names, monkeypatch, folder):
    of_empty_file = "sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU"
    records = dict.fromkeys(names, f"triton/__init__.py,{of_empty_file},0\n")
    records["tritonclient-2.0"] = "tritonclient/triton/__init__.py,,\n"
    for name, record in records.items():
        (folder / f"{name}.dist-info").mkdir()
        (folder / f"{name}.dist-info/RECORD").write_text(record)
    (folder / "triton-3.5.0.dist-info").mkdir()  # left by an interrupted upgrade
    (folder / "triton").mkdir()
    (folder / "triton/__init__.py").touch()
    monkeypatch.setattr("triton.__file__", str(folder / "triton/__init__.py"))


@pytest.mark.parametrize(
    ("installed", "shortcut", "hinted"),
    [
        (["triton-3.6.0"], True, True),
        (["triton-3.8.0"], False, True),
        (["triton-3.9.0"], False, False),
        (["triton-3.7.1.post1"], False, True),
        (["triton-3.6.0+git1234567"], False, False),
        (["triton_windows-3.6.0.post27"], False, True),
        (["triton_windows-3.6.0.post27+git1"], False, False),
        (["triton_xpu-3.6.0"], False, False),
        (["triton-3.6.0", "triton_rocm-3.6.0"], False, False),  # one written over the other
        (["triton-3.6.0", "pytorch_triton-3.6.0+git1234567"], False, False),
        ([], False, False),  # a checkout on the path, ahead of the installed release
    ],
)
def test_which_tritons_are_trusted(installed, shortcut, hinted, monkeypatch, tmp_path):
    install_tritons(installed, monkeypatch, tmp_path)
    assert runpy.run_path(indexing.__file__)["STEERS_BY_FALSE_CONTIGUITY"].value == hinted
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert triton_launch.is_tested_build.__wrapped__() == shortcut
    monkeypatch.setattr("torch.version.cuda", None)
    assert not triton_launch.is_tested_build.__wrapped__()


def test_a_triton_written_over_a_release_is_not_trusted(monkeypatch, tmp_path):
    install_tritons(["triton-3.6.0"], monkeypatch, tmp_path)
    (tmp_path / "triton/__init__.py").write_text("__version__ = '3.9.0'")
    assert triton_distribution() == ""


def test_an_unreadable_record_only_costs_the_trust(monkeypatch, tmp_path):
    install_tritons(["triton-3.6.0"], monkeypatch, tmp_path)
    (tmp_path / "tritonserver-1.0.dist-info/RECORD").mkdir(parents=True)
    assert triton_distribution() == ""


def test_the_installed_triton_is_recognised():
    assert triton_distribution().partition("-")[2].startswith(triton.__version__)


def test_a_hook_set_during_our_compile_is_kept(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    with knobs.runtime.scope():
        with avoiding_miscompiles():
            knobs.runtime.add_stages_inspection_hook = print
        assert knobs.runtime.add_stages_inspection_hook is print


def test_the_hook_for_triton_3_6_gives_its_nightly_builds_a_key(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    with avoiding_miscompiles():
        assert knobs.runtime.add_stages_inspection_hook() == ("", "")
    assert knobs.runtime.add_stages_inspection_hook is None


@pytest.mark.gpu
def test_an_untested_triton_is_launched_through_its_public_interface(monkeypatch):
    from voxkern.permute.plan import plan

    monkeypatch.setattr(triton_launch, "is_tested_build", lambda: False)
    monkeypatch.setattr("triton.knobs.runtime.launch_enter_hook", hook := mock.Mock())
    input = integers(33, 65).T
    copy = plan(TensorMeta.of(input))
    assert torch.equal(copy(input)[0], input)
    assert hook.call_count == 1  # which our shortcut skips
    assert copy.steps[0][0].for_driver(0, 512, 512) is None


def test_importing_and_cpu_calls_need_no_triton_and_no_gpu():
    code = """
import sys, torch
sys.modules["triton"] = sys.modules["cuda"] = None
import voxkern
model = voxkern.accelerate(torch.nn.Conv3d(1, 1, 3))
print(tuple(model(torch.ones(1, 1, 3, 3, 4)).shape), torch.cuda.is_initialized())
"""
    assert python(code) == "(1, 1, 1, 1, 2) False\n"


def test_importing_leaves_the_slow_libraries_for_later():
    """Triton also reads TRITON_INTERPRET as it is imported."""
    code = "import sys, voxkern.cli; print({'triton', 'torch._dynamo'} & set(sys.modules))"
    assert python(code) == "set()\n"


def test_the_ops_of_programs_that_the_first_release_exported():
    path = Path(__file__).with_name("data") / "exported-ops-9d9e7a3.txt"
    for old in map(torch._C.parse_schema, path.read_text("utf-8").splitlines()):
        op = getattr(torch.ops.voxkern, old.name.removeprefix("voxkern::"))
        assert op.default._schema.is_backward_compatible_with(old), old.name


def test_imports_point_one_way():
    families = ["permute", "reduce", "pool", "resample", "norm", "pointwise", "conv"]
    order = ["runtime", *families, "fusion", "capture", "models", "bench"]
    for level, part in enumerate(order):
        code = "".join(path.read_text("utf-8") for path in (PACKAGE / part).rglob("*.py"))
        assert set(re.findall(r"from voxkern\.(\w+)", code)) <= set(order[: level + 1])


def test_division_by_multiplying():
    draw = random.Random(0)
    for value in [1, 2, 3, 7, 2**16, 2**31 - 1, *(draw.randint(1, 10**5) for _ in range(200))]:
        divisor = Divisor.of(value)
        for number in (0, value - 1, value, 2**31 - 1, draw.randrange(2**31)):
            assert (
                (number * divisor.multiplier >> 32) + number
            ) >> divisor.shift == number // value


def test_the_format_rule_is_pytorchs():
    from torch._prims_common import suggest_memory_format

    draw = random.Random(0)
    for _ in range(500):
        rank = draw.choice([4, 5])
        order = draw.choice([(0, rank - 1, *range(1, rank - 1)), draw.sample(range(rank), rank)])
        tensor = torch.empty([draw.randint(1, 3) for _ in range(rank)]).permute(order)
        tensor = tensor[..., :: draw.randint(1, 2)]
        expected = suggest_memory_format(tensor) != torch.contiguous_format
        assert TensorMeta.of(tensor).looks_channels_last() == expected


@pytest.fixture
def graph_cache(monkeypatch):
    from voxkern.runtime import launch_plan
    from voxkern.runtime.cuda import graph_cache

    fresh = graph_cache.GraphCache()
    monkeypatch.setattr(launch_plan, "_graph_cache_on", lambda device: fresh)
    monkeypatch.setattr(graph_cache, "_MAX_GRAPHS", 2)
    return fresh


def convolve_new_data(input, weight):
    """Contiguous operands take four launches. The result is freed, so its address comes again."""
    input.copy_(integers(*input.shape))
    weight.data += 1
    assert_exact(voxkern.conv2d(input, weight), input, weight)


@pytest.mark.cuda
def test_a_replay_reads_new_data_on_the_current_stream(graph_cache):
    input, weight = integers(2, 16, 40, 40, dtype=F16), integers(16, 16, 3, 3, dtype=F16)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(5):
                torch.cuda._sleep(10**7)  # a replay on another stream would run too soon
                convolve_new_data(input, weight)
    assert graph_cache._graphs
    assert None not in graph_cache._graphs.values()


@pytest.mark.cuda
def test_graphs_need_no_call_that_drivers_before_r550_lack(graph_cache, monkeypatch):
    monkeypatch.delattr("cuda.bindings.driver.cuFuncGetParamInfo")
    input, weight = integers(2, 16, 40, 40, dtype=F16), integers(16, 16, 3, 3, dtype=F16)
    for _ in range(5):
        convolve_new_data(input, weight)
    assert any(graph_cache._graphs.values())


@pytest.mark.cuda
def test_building_and_destroying_graphs_leaves_another_threads_capture_whole(graph_cache):
    input, weight = integers(2, 16, 40, 40, dtype=F16), integers(16, 16, 3, 3, dtype=F16)

    def work():
        for _ in range(3):
            voxkern.conv2d(input, weight)
        assert any(graph_cache._graphs.values())
        graph_cache.forget()

    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with ThreadPoolExecutor(1) as other:
        other.submit(work).result()  # PyTorch's own first allocations would void the capture
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            counter += 1
            done = other.submit(work).exception()
            graph.capture_end()
    assert done is None
    graph.replay()
    assert counter == 1


@pytest.mark.cuda
def test_wandering_addresses_keep_few_graphs(graph_cache):
    weight = integers(16, 16, 3, 3, dtype=F16)
    for input in integers(8, 1, 16, 9, 9, dtype=F16):
        for _ in range(4):
            convolve_new_data(input, weight)
    assert len(graph_cache._graphs) <= 2
    assert graph_cache._threshold > 1
    graph_cache.forget()
    assert (graph_cache._graphs, graph_cache._threshold) == ({}, 1)


@pytest.mark.cuda
def test_threads_build_replay_and_synchronize_at_once(graph_cache):
    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            input, weight = integers(1, 16, 9, 9, dtype=F16), integers(16, 16, 3, 3, dtype=F16)
            for _ in range(20):
                convolve_new_data(input, weight)
                torch.cuda.synchronize()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert graph_cache._graphs
