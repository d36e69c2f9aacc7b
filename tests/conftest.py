import ctypes
import gc
import math
import os

import pytest
import torch

# With AVX512-FP16, PyTorch's own fp16 convolution crashes on some strided, widely padded cases.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")
# On Python 3.12.3, Inductor's compile pool can deadlock if it is woken while it shuts down.
os.environ.setdefault("TORCHINDUCTOR_QUIESCE_ASYNC_COMPILE_POOL", "0")
os.environ["VOXKERN_TUNED"] = "0"  # a developer's own timings would change the choices
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    import any_cpu  # noqa: F401
    import quick_interpreter  # noqa: F401
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores, and spare threads spin while they wait for one.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the programs that tests start


GUARD_BYTES, GUARD_VALUE = 4096, 0xA5
HUGE_BYTES = 60 * 2**30


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="so many times the usual random calls")
    parser.addoption("--only-huge", action="store_true", help="just the tests that fill a GPU")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("seeds"):
        (count,) = marker.args
        if not torch.cuda.is_available():  # the interpreter is slow
            count = marker.kwargs.get("cpu", count)
        metafunc.parametrize("seed", range(count * metafunc.config.getoption("seeds")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("huge"):
            item.add_marker("gpu")
        for marker, fixture in (("seeds", "guard_bands"), ("huge", "whole_gpu")):
            if item.get_closest_marker(marker) and fixture not in item.fixturenames:
                item.fixturenames.append(fixture)
    if config.getoption("only_huge"):
        items[:] = [item for item in items if item.get_closest_marker("huge")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    from support import CUDA, has_cuda

    for marker in ("cuda", "hopper", "ampere"):
        if item.get_closest_marker(marker) and not (has_cuda() and marker in ("cuda", CUDA)):
            pytest.skip(f"needs a GPU that runs our {marker} kernels")


@pytest.fixture(autouse=True)
def strict_numbers(monkeypatch):
    """Seed, turn TF32 off, and fill each buffer of ours with NaN so that unwritten parts show."""
    from voxkern.runtime import launch_plan

    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    allocate = launch_plan.allocate

    def poisoned(layout, device):
        buffer = allocate(layout, device)
        # With all bits set, an integer is NaN in any type.
        return buffer.fill_(math.nan if buffer.is_floating_point() else -1)

    monkeypatch.setattr(launch_plan, "allocate", poisoned)
    yield
    if torch.cuda.memory_reserved() > 2**30:  # other test processes share the GPU
        torch.cuda.empty_cache()


@pytest.fixture
def guard_bands(strict_numbers, monkeypatch):
    """Each buffer of ours lies between two that no kernel may change."""
    from voxkern.runtime import launch_plan

    bands = []

    def guarded(layout, device):
        itemsize = layout.dtype.itemsize
        room = torch.empty(
            layout.span * itemsize + 2 * GUARD_BYTES, dtype=torch.uint8, device=device
        )
        room.fill_(0xFF)  # NaN in any type
        bands.extend(band.fill_(GUARD_VALUE) for band in (room[:GUARD_BYTES], room[-GUARD_BYTES:]))
        buffer = torch.empty(0, dtype=layout.dtype, device=device)
        return buffer.set_(room.untyped_storage(), GUARD_BYTES // itemsize, *layout[:2])

    monkeypatch.setattr(launch_plan, "allocate", guarded)
    yield
    assert not bands or (torch.cat(bands) == GUARD_VALUE).all(), "a kernel wrote out of bounds"


@pytest.fixture
def strict_integers(monkeypatch):
    """ctypes drops the upper bits of an integer that is too large, and says nothing."""
    from voxkern.runtime.cuda.hopper.tensor_map import TensorMap
    from voxkern.runtime.divisor import Divisor

    def fill(structure, *values, **named):
        ctypes.Structure.__init__(structure, *values, **named)
        names = (name for name, _ in structure._fields_)
        for name, value in (dict(zip(names, values, strict=False)) | named).items():
            if isinstance(value, int | tuple):
                stored = getattr(structure, name)
                assert (tuple(stored) if isinstance(value, tuple) else stored) == value, name

    ours = [kind for kind in ctypes.Structure.__subclasses__() if "voxkern" in kind.__module__]
    assert Divisor in ours
    for kind in ours:
        monkeypatch.setattr(kind, "__init__", fill)
    monkeypatch.setattr(TensorMap, "at", lambda _, address: address)


@pytest.fixture
def whole_gpu(request):
    if hasattr(request.config, "workerinput"):  # even an idle worker holds about 1 GiB
        pytest.skip("needs the GPU to itself, which `make test` gives it in a second pass")
    if torch.cuda.get_device_properties().total_memory < HUGE_BYTES:
        pytest.skip(f"needs a GPU with {HUGE_BYTES >> 30} GiB")
    yield
    gc.collect()
    torch.cuda.empty_cache()


def pytest_collection_finish():
    """The interpreter makes many small objects, and each collection would walk every library's."""
    gc.freeze()
    gc.set_threshold(20_000)
