"""Whether this installation works: what it has, and one small case of each op on each backend."""

import os
import platform
from collections.abc import Iterator
from typing import NamedTuple

import torch

import voxkern
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.data import Data
from voxkern.bench.cases.rows import OPS, Row, written_cases
from voxkern.bench.measure import judge
from voxkern.bench.measure.op_worker import versions
from voxkern.bench.measure.worker import Failure, describe_error
from voxkern.bench.parsing import BadInput
from voxkern.runtime import cache
from voxkern.runtime.backend import BACKENDS, CUDA_BACKENDS
from voxkern.runtime.device import describe, name_of
from voxkern.runtime.routing import unsupported_on

_VOLUME = [1, 16, 2, 3, 5]
_ARGUMENTS: dict[str, Row] = {
    "conv2d": {"input": [1, 16, 7, 9], "weight": [16, 16, 2, 2], "stride": 2},
    "conv3d": {"weight": [16, 16, 1, 3, 3], "padding": [0, 1, 1]},
    "conv_transpose2d": {"input": [1, 2, 4, 5], "weight": [2, 1, 3, 3], "groups": 2},
    "conv_transpose3d": {"weight": [16, 3, 2, 2, 2], "stride": 2},
    "max_pool3d": {"kernel": 2},
    "group_norm": {"groups": 4, "activation": "silu"},
    "permute": {"dims": [4, 0, 2, 1, 3]},
    **{op: {"dims": [3]} for op in ("sum", "mean", "amax", "amin", "argmax", "argmin", "var_mean")},
}
# The ampere backend takes no dense layer with a stride.
_WITHOUT_STRIDES: dict[str, Row] = {
    "conv2d": {"weight": [16, 16, 3, 3], "stride": 1},
    "conv_transpose2d": {"input": [1, 16, 4, 5], "weight": [16, 1, 3, 3], "groups": 16},
    "conv_transpose3d": {"weight": [16, 16, 1, 3, 3], "stride": 1},
}


class Check(NamedTuple):
    op: str
    backend: str
    result: str
    detail: str


def choose_device() -> torch.device:
    """Raises `BadInput` if the GPU cannot pose as VOXKERN_ARCH asks."""
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        device = torch.empty(0, device=accelerator).device
        try:
            describe(device)
        except ValueError as error:
            raise BadInput(str(error)) from None
        return device
    os.environ["TRITON_INTERPRET"] = "1"
    return torch.device("cpu")


def timed_device() -> torch.device:
    """The GPU on which `auto` is to be timed. Raises `BadInput` if there is none."""
    if not torch.cuda.is_available():
        raise BadInput("this times kernels on an NVIDIA or AMD GPU, and PyTorch sees none")
    device = choose_device()
    if reason := unsupported_on(device, "auto"):
        raise BadInput(f"there is nothing to time: every op is left to PyTorch, as {reason}")
    return device


def facts(device: torch.device) -> Iterator[str]:
    found = {"python": platform.python_version()} | versions()
    yield ", ".join(f"{name} {version}" for name, version in found.items())
    if device.type in ("cuda", "xpu"):
        gpu = describe(device)
        posing = f"{gpu.runs_on}, posing through VOXKERN_ARCH as " * bool(gpu.runs_on)
        yield f"Device: {name_of(device)} ({posing}{gpu.architecture})"
    else:
        yield f"Device: {device.type}"
    yield f"Kernel cache: {cache.directory()}"
    for backend in BACKENDS:
        unsupported = None if backend == "torch" else unsupported_on(device, backend)
        if unsupported:
            state = f"{'PyTorch only' if backend == 'auto' else 'not available'}, as {unsupported}"
        else:
            interpreted = backend == "triton" and device.type == "cpu"
            state = "available" + ", through the interpreter" * interpreted
        yield f"Backend {backend}: {state}"


def checks(device: torch.device) -> Iterator[Check]:
    """Check every op on each backend that has its own kernels here, or else on PyTorch."""
    ours = [
        backend for backend in (*CUDA_BACKENDS, "triton") if not unsupported_on(device, backend)
    ]
    for op in OPS:
        for backend in ours or ["torch"]:
            if backend not in CUDA_BACKENDS or op.startswith("conv"):
                yield _check(cases_for(op, backend), backend, device)


def cases_for(op: str, backend: str) -> list[Case]:
    row = {"op": op, "input": _VOLUME, "dtype": "float16"} | _ARGUMENTS.get(op, {})
    if backend == "ampere":
        row |= _WITHOUT_STRIDES.get(op, {})
    return written_cases(row, trains=True)


def _check(cases: list[Case], backend: str, device: torch.device) -> Check:
    try:
        error = max(_error(case, backend, device) for case in cases)
    except Failure as failure:
        return Check(cases[0].op, backend, failure.status, failure.reason)
    except Exception as fault:  # the other ops are still worth checking
        return Check(cases[0].op, backend, "crashed", describe_error(fault))
    return Check(cases[0].op, backend, "right", f"RMS error {error:.1e}")


def _error(case: Case, backend: str, device: torch.device) -> float:
    """The reference is computed on the CPU, as not every GPU has float64."""
    tensors = case.tensors(torch.device("cpu"), Data(0))
    moved = [tensor.detach().to(device).requires_grad_(tensor.requires_grad) for tensor in tensors]
    with voxkern.backend(backend):
        results = [result.cpu() for result in case.prepare(case.ours, moved)()]
    return judge.check_values(results, judge.expectations(case, tensors), results, [])
