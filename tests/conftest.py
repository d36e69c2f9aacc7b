import math
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    from triton.runtime import interpreter

    # Otherwise it works out each integer operation's overflow, and then ignores the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    patched_modules = set()

    def call_device_function(function, *arguments, **keywords):
        """The interpreter's own patches the whole language anew for each call."""
        if function.fn.__module__ not in patched_modules:
            patched_modules.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_device_function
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
