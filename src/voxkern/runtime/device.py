"""Facts about a device. Plans take them as a value, so any GPU can be planned for anywhere."""

import functools
import warnings
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import NamedTuple

import torch

_NOTHING_TO_DO = nullcontext()
_LEAST_SHARED_BYTES = 64 * 1024  # of any GPU that Triton drives


class Device(NamedTuple):
    kind: str  # "cuda", "hip", "xpu", "cpu", ...
    architecture: str  # "sm_90", "gfx942", ...
    processors: int
    shared_bytes: int  # the most that one block may use
    no_triton: str | None = None  # why Triton kernels cannot run here
    no_hopper: str | None = "it needs an H100 or H200"

    @property
    def has_tf32(self) -> bool:
        """In PyTorch's own convolutions, whose precision ours must match."""
        return self.kind == "cuda" and not self._predates_ampere

    @property
    def no_auto(self) -> str | None:
        """Why `auto` runs none of our kernels here, though a forced backend may."""
        if self.kind == "cpu":
            return "the tensors are on the CPU"
        if self._predates_ampere:
            return f"Triton supports sm_80 and later, and this is {self.architecture}"
        return None

    @property
    def _predates_ampere(self) -> bool:
        return self.kind == "cuda" and int(self.architecture.removeprefix("sm_")) < 80


@functools.cache
def describe(device: torch.device) -> Device:
    no_triton = _triton_obstacle(device)
    if device.type == "xpu":
        cores = torch.xpu.get_device_properties(device).gpu_subslice_count
        return Device("xpu", "xpu", cores, _LEAST_SHARED_BYTES, no_triton)
    if device.type != "cuda":
        return Device(device.type, device.type, 1, _LEAST_SHARED_BYTES, no_triton)
    facts = torch.cuda.get_device_properties(device)
    processors = facts.multi_processor_count
    if torch.version.hip:
        architecture = facts.gcnArchName.partition(":")[0]
        return Device("hip", architecture, processors, _LEAST_SHARED_BYTES, no_triton)
    shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    described = Device(
        "cuda", f"sm_{facts.major}{facts.minor}", processors, shared_bytes, no_triton
    )
    if described.architecture == "sm_90":  # Hopper's layout changes are Triton kernels
        return described._replace(no_hopper=no_triton or _nvrtc_obstacle())
    return described


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Kernels launch on the current device. Switching is slow, so it is skipped where it can be."""
    if device.index is None or device.index == torch._C._accelerator_getDeviceIndex():
        return _NOTHING_TO_DO
    return torch.accelerator.device_index(device.index)


def _triton_obstacle(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type not in ("cpu", "cuda", "xpu"):
        return f"Triton does not drive {device.type} tensors"
    from triton import knobs

    if device.type == "cpu":
        return None if knobs.runtime.interpret else "CPU tensors need TRITON_INTERPRET=1"
    if knobs.runtime.interpret:
        return "TRITON_INTERPRET=1 is only for CPU tensors"
    return _driver_obstacle()


@functools.cache
def _driver_obstacle() -> str | None:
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
def _nvrtc_obstacle() -> str | None:
    try:
        from voxkern.runtime.hopper import nvrtc

        nvrtc.version()
    except (ImportError, RuntimeError) as error:
        outcome = "Convolutions are slower: they run on Triton or PyTorch, not on Hopper's kernels."
        return _warned(f"NVRTC could not be loaded ({error})", outcome)
    return None


def _warned(reason: str, outcome: str) -> str:
    warnings.warn(f"voxkern: {reason}. {outcome}", RuntimeWarning, stacklevel=2)
    return reason
