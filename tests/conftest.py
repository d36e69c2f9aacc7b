import gc
import math
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    import quick_interpreter  # noqa: F401
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores, and spare threads spin while they wait for one.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the programs that tests start


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    from support import has_hopper

    if item.get_closest_marker("hopper") and not has_hopper():
        pytest.skip("needs an H100 or H200")


@pytest.fixture(autouse=True)
def strict_numbers(monkeypatch):
    """Seed, turn TF32 off, and fill each buffer of ours with NaN so that unwritten parts show."""
    from voxkern.runtime import pipeline

    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    allocate = pipeline.allocate

    def poisoned(layout, device):
        buffer = allocate(layout, device)
        return buffer.fill_(
            math.nan if buffer.is_floating_point() else -1
        )  # all bits: NaN in any type

    monkeypatch.setattr(pipeline, "allocate", poisoned)
    yield
    if torch.cuda.memory_reserved() > 2**30:  # other test processes share the GPU
        torch.cuda.empty_cache()


def pytest_collection_finish():
    """The interpreter makes many small objects, and each collection would walk every library's."""
    gc.freeze()
    gc.set_threshold(20_000)
