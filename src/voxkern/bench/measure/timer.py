"""Device time with a cold L2 and no host time in it, and host time by itself."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from voxkern.bench.results import Limits
from voxkern.runtime import torch_internals as internals

Prepare = Callable[[], Callable[[], object]]  # does what is not timed, and returns what is

_SPIN_CYCLES = 2_000_000  # about a millisecond
SPINS = tuple(2**power for power in range(8))
_COPY_BYTES, _MATRIX_SIDE = 2**29, 8192


class Sample(NamedTuple):
    ms: float
    waited: bool  # the GPU waited for the host, so `ms` includes host time


def take(prepare: Prepare, spins: int = 1) -> Sample:
    """Time one call. The GPU first spins, so that every launch is queued before the call starts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    l2_flush = _l2_flush_buffer()
    internals.spin_gpu(spins * _SPIN_CYCLES)
    call = prepare()
    l2_flush.sum()  # a read: a write would leave dirty lines for the call to evict
    start.record()
    call()
    end.record()
    waited = start.query()
    torch.cuda.synchronize()
    return Sample(start.elapsed_time(end), waited)


def device_time(prepare: Prepare) -> Sample:
    """Time a call, with longer spins until one hides the host. None does if it synchronizes."""
    for spins in SPINS:
        if not (sample := take(prepare, spins)).waited:
            break
    return sample


def host_us(prepare: Prepare, count: int) -> float:
    """The median time that a warm call takes to return."""
    seconds = []
    for _ in range(count):
        call = prepare()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(seconds) * 1e6


def measure_limits() -> Limits:
    def seconds(call: Callable[[], object]) -> float:
        call()
        return statistics.median(device_time(lambda: call).ms for _ in range(15)) / 1e3

    source = torch.randn(_COPY_BYTES // 4, device="cuda")
    left, right = torch.randn(2, _MATRIX_SIDE, _MATRIX_SIDE, device="cuda", dtype=torch.bfloat16)
    copy_s, matmul_s = seconds(source.clone), seconds(lambda: left @ right.T)
    return Limits(2 * _COPY_BYTES / copy_s, 2 * _MATRIX_SIDE**3 / matmul_s)


@functools.cache
def _l2_flush_buffer() -> torch.Tensor:
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    return torch.zeros(cache_bytes, dtype=torch.float32, device="cuda")  # four L2s
