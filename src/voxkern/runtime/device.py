"""Facts about a device. Plans take them as a value, so any GPU can be planned for anywhere."""

import functools
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import NamedTuple

import torch

_NOTHING_TO_DO = nullcontext()


class Device(NamedTuple):
    kind: str  # "cuda", "hip", "xpu", "cpu", ...
    architecture: str  # "sm_90", "gfx942", ...
    processors: int
    shared_bytes: int  # the most that one block may use
    no_triton: str | None = None  # why Triton kernels cannot run here
    no_hopper: str | None = "it needs an H100 or H200"


@functools.cache
def describe(device: torch.device) -> Device:
    no_triton = _triton_obstacle(device)
    if device.type != "cuda":
        return Device(device.type, device.type, 1, 64 * 1024, no_triton)
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        architecture = facts.gcnArchName.partition(":")[0]
        return Device("hip", architecture, facts.multi_processor_count, 64 * 1024, no_triton)
    described = Device(
        "cuda",
        f"sm_{facts.major}{facts.minor}",
        facts.multi_processor_count,
        facts.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        no_triton,
    )
    if described.architecture == "sm_90":
        return described._replace(no_hopper=_nvrtc_obstacle())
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
    return "TRITON_INTERPRET=1 is only for CPU tensors" if knobs.runtime.interpret else None


def _nvrtc_obstacle() -> str | None:
    try:
        from voxkern.runtime import nvrtc

        nvrtc.version()
    except (ImportError, RuntimeError) as error:
        return f"NVRTC could not be loaded ({error})"
    return None
