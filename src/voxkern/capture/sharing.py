"""One call on several ranks. Their exchanges meet only if they record and plan the same calls."""

import functools
import gc
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import voxkern
from voxkern.capture.calls import attention
from voxkern.conv.precision import CudnnSettings
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.backend import current_backend
from voxkern.runtime.background import shared_by_threads
from voxkern.runtime.device import describe, made_current
from voxkern.runtime.link import Link


def check_group(group: object) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a torch.distributed.ProcessGroup that this process belongs to, "
            f"but got {group!r}"
        )


@contextmanager
def shared_call(
    group: Any, call: str, arguments: Any, device: torch.device, unrecorded: str
) -> Iterator[Link]:
    link = Link(group)
    with _as_plain_code(device):
        _check_agreement(link, call, arguments, device, unrecorded)
    with _without_collections():
        yield link
    with _as_plain_code(device):
        if not link.all_have(link.history, device):
            raise RuntimeError(
                "the ranks that share this call did not run the same ops in the same stretches, so "
                "its result is wrong. A hook may have used a tensor, or waited, on only some ranks."
            )


@contextmanager
def _as_plain_code(device: torch.device) -> Iterator[None]:
    """Someone else's mode or transform must not see our messages."""
    with (
        internals.without_dispatch_modes(),
        internals.without_transforms(),
        torch.DisableTorchFunction(),
        made_current(device),
    ):
        yield


def _check_agreement(
    link: Link, call: str, arguments: Any, device: torch.device, unrecorded: str
) -> None:
    """Raise on every rank if they differ in anything that decides what they exchange."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    mine = {
        "the call": call,
        "the arguments": _described(arguments),
        "whether the call is recorded": unrecorded or "it is",
        "the backend": current_backend(),
        "autocast": str(autocast),
        "inference mode": str(torch.is_inference_mode_enabled()),
        "cuDNN's settings": str(CudnnSettings.now()),
        "attention's kernels": attention.describe_settings(device),
        "the versions": f"voxkern {voxkern.__version__}, torch {torch.__version__}",
        "the kind of GPU, or its tuning": _described_gpu(device),
    }
    if link.all_have(zlib.crc32(repr(mine).encode()), device):
        return
    everyones: list[Any] = [None] * link.group.size()
    dist.all_gather_object(everyones, mine, link.group)
    for topic, first in everyones[0].items():
        for rank, theirs in enumerate(everyones):
            if theirs[topic] != first:
                raise ValueError(
                    f"the ranks that share this call disagree on {topic}: "
                    f"rank 0 has {first}, and rank {rank} has {theirs[topic]}"
                )


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        kind = f"{str(value.dtype).removeprefix('torch.')} {value.device.type} tensor"
        return f"a {kind} of shape {tuple(value.shape)} and strides {value.stride()}"
    if isinstance(value, dict):
        return ", ".join(f"{name}={_described(item)}" for name, item in value.items())
    if isinstance(value, (list, tuple)):
        return f"({', '.join(filter(None, map(_described, value)))})"
    return repr(value) if isinstance(value, (int, float, str)) else type(value).__name__


@functools.cache
def _described_gpu(device: torch.device) -> str:
    gpu = describe(device)
    return f"{gpu.architecture} with checksum {zlib.crc32(repr(gpu).encode()):08x}"


@shared_by_threads
@contextmanager
def _without_collections() -> Iterator[None]:
    """What is fused depends on which tensors the model still holds. Each rank would collect one
    that only a cycle holds at another time. So nothing is collected, even on request.
    """
    was_enabled, has_frozen = gc.isenabled(), False

    def hide_everything(phase: str, _: Any) -> None:
        nonlocal has_frozen
        if phase == "start":
            has_frozen = True
            gc.freeze()

    gc.disable()
    gc.callbacks.append(hide_everything)
    try:
        yield
    finally:
        gc.callbacks.remove(hide_everything)
        if has_frozen:
            gc.unfreeze()
        if was_enabled:
            gc.enable()
