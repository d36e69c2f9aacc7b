"""Device time with a cold L2 and no host time in it, and host time by itself."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Prepare = Callable[[], Callable[[], object]]  # does what is not timed, and returns what is

_SPIN_CYCLES = 2_000_000  # about a millisecond
SPINS = tuple(2**power for power in range(8))


class Sample(NamedTuple):
    ms: float
    waited: bool  # the GPU, for the host. The time then holds some of the host's.


def take(prepare: Prepare, spins: int = 1) -> Sample:
    """The GPU first spins, so that all of the call's launches can be queued before it starts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    ballast = _ballast()
    torch.cuda._sleep(spins * _SPIN_CYCLES)
    call = prepare()
    ballast.sum()  # a read: a write would leave dirty lines for the call to evict
    start.record()
    call()
    end.record()
    waited = start.query()
    torch.cuda.synchronize()
    return Sample(start.elapsed_time(end), waited)


def device_time(prepare: Prepare) -> Sample:
    """Taken again until the spin is long enough, which it never is if the call synchronizes."""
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


@functools.cache
def _ballast() -> torch.Tensor:
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    return torch.zeros(cache_bytes, dtype=torch.float32, device="cuda")  # four L2s
