"""The spec of the device at hand: whether Triton and NVRTC work on it, and what was tuned."""

import functools
import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from voxkern.runtime import torch_internals as internals
from voxkern.runtime import tuned_file
from voxkern.runtime.specs import GpuSpec, posing_as, spec_for

_NOTHING_TO_DO = nullcontext()


@functools.cache
def describe(device: torch.device) -> GpuSpec:
    spec = _hardware(device)
    if device.type not in ("cpu", "meta") and (architecture := os.environ.get("VOXKERN_ARCH")):
        spec = posing_as(architecture, spec)
    spec = replace(spec, no_triton=_why_no_triton(device))
    if not (spec.no_auto or spec.no_triton or os.environ.get("VOXKERN_TUNED") == "0"):
        spec = replace(spec, tuned=_tuned(tuned_path(device, spec)))
    if spec.no_ampere:
        return spec
    no_cuda = spec.no_triton or _why_no_nvrtc(spec.architecture)  # Triton copies their operands
    return replace(spec, no_ampere=no_cuda, no_hopper=spec.no_hopper or no_cuda)


def name_of(device: torch.device) -> str:
    if device.type not in ("cuda", "xpu"):
        return device.type
    return str(torch.get_device_module(device).get_device_name(device))


def tuned_path(device: torch.device, spec: GpuSpec) -> Path:
    return tuned_file.path_for(name_of(device), spec)


@functools.cache  # equal GPUs share a file, and one warning
def _tuned(path: Path) -> tuned_file.Factors:
    try:
        return tuned_file.read(path)
    except tuned_file.Unusable as why:
        remedy = "Run `voxkern tune` to replace it, or `voxkern tune --forget` to delete it."
        _warned(f"{path} {why}, so it is ignored", remedy)
        return {}


def _hardware(device: torch.device) -> GpuSpec:
    if device.type == "xpu":
        return spec_for("xpu", "xpu", torch.xpu.get_device_properties(device).gpu_subslice_count)
    if device.type != "cuda":
        return spec_for(device.type, device.type, 1)
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return spec_for("hip", facts.gcnArchName.partition(":")[0], facts.multi_processor_count)
    spec = spec_for("cuda", f"sm_{facts.major}{facts.minor}", facts.multi_processor_count)
    return replace(spec, shared_bytes=facts.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Kernels launch on the current device. Switching is slow, so it is skipped where it can be."""
    if device.index is None or device.index == internals.current_device():
        return _NOTHING_TO_DO
    return torch.accelerator.device_index(device.index)


def _why_no_triton(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type not in ("cpu", "cuda", "xpu"):
        return f"Triton does not drive {device.type} tensors"
    from triton import knobs

    if device.type == "cpu":
        return None if knobs.runtime.interpret else "CPU tensors need TRITON_INTERPRET=1"
    if knobs.runtime.interpret:
        return "TRITON_INTERPRET=1 is only for CPU tensors"
    return _why_no_driver()


@functools.cache
def _why_no_driver() -> str | None:
    """Triton builds its driver with a C compiler, which slim containers lack."""
    from triton.runtime import driver

    from voxkern.runtime.triton_cache import checked_cache

    try:
        with checked_cache():
            _ = driver.active
    except Exception as error:  # its build fails in many ways
        return _warned(f"Triton could not start ({error})", "Every op runs on PyTorch.")
    return None


@functools.cache
def _why_no_nvrtc(architecture: str) -> str | None:
    outcome = "Convolutions are slower: they run on Triton or PyTorch, not on our CUDA kernels."
    try:
        from voxkern.runtime.cuda import nvrtc

        known = nvrtc.architectures()
    except (ImportError, RuntimeError) as error:
        return _warned(f"NVRTC could not be loaded ({error})", outcome)
    if architecture in known:
        return None
    return _warned(f"NVRTC {'.'.join(map(str, nvrtc.version()))} has no {architecture}", outcome)


def _warned(reason: str, outcome: str) -> str:
    warnings.warn(f"voxkern: {reason}. {outcome}", RuntimeWarning, stacklevel=2)
    return reason
