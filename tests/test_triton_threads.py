"""Triton, while several threads compile. None of it needs a GPU."""

import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import build
from triton.runtime.build import compile_module_from_src

import voxkern.runtime.triton_launch  # noqa: F401
from voxkern.runtime import triton_threads

NUMBERED_MODULE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "same_name", NULL, -1};
PyMODINIT_FUNC PyInit_same_name(void) {
  PyObject *module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "number", %d);
  return module;
}
"""


@pytest.fixture
def threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(6) as pool:
        yield pool
    sys.setswitchinterval(usual)


def doubling(address):
    tl.store(address, 2 * tl.load(address))


def test_threads_keep_their_own_launchers(threads, tmp_path, monkeypatch):
    """Like Triton 3.6's launchers, these modules have one name."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    numbers = [0, 1, 2] * 1500

    def load(number):
        return compile_module_from_src(NUMBERED_MODULE % number, "same_name")

    assert [module.number for module in list(map(load, numbers[:6]))] == numbers[:6]
    assert list(threads.map(lambda number: load(number).number, numbers)) == numbers


def test_threads_parse_while_the_collector_runs_python_code(threads):
    kernel, usual = triton.JITFunction(doubling), gc.get_threshold()
    gc.callbacks.append(lambda *_: threading.Event().wait(1e-5))
    gc.set_threshold(20, 10**6)
    try:
        names = set(threads.map(lambda _: kernel.parse().body[0].name, range(200)))
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.pop()
    assert names == {"doubling"}


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemError])
def test_an_interrupted_kernel_still_gets_its_own_cache_key(error):
    kernel = triton.JITFunction(doubling)
    with mock.patch.object(kernel, "parse", side_effect=error), pytest.raises(error):
        hash(kernel)
    assert kernel.cache_key == triton.JITFunction(doubling).cache_key


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("work", ["hash", "parse", "load"])
def test_dynamo_never_takes_its_lock_within_ours(work, tmp_path, monkeypatch):
    """A thread that traces a Triton kernel takes the two in the other order."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, within_ours = triton.JITFunction(doubling), []
    compile_module_from_src(NUMBERED_MODULE % 0, "same_name")
    run = {
        "hash": kernel.__hash__,
        "parse": kernel.parse,
        "load": partial(build._load_module_from_path, "same_name", str(*tmp_path.rglob("*.so"))),
    }[work]
    torch.compiler.reset()
    with mock.patch("torch._dynamo.convert_frame.compile_lock") as theirs:
        theirs.__enter__.side_effect = lambda: within_ours.append(triton_threads._lock._is_owned())
        torch.compile(lambda: run(), backend="eager")()
    assert set(within_ours) == {False}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_compile_can_compile(threads):
    is_held = threading.Event()

    def hold():
        with triton_threads._lock:
            is_held.set()
            threading.Event().wait(0.3)

    child = multiprocessing.get_context("fork").Process(target=triton.JITFunction(doubling).parse)
    threads.submit(hold)
    is_held.wait()
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
