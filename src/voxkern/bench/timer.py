"""Device time with a cold L2 and no host time in it, and host time by itself."""

import statistics
import time
from collections.abc import Callable

import torch

_SPIN_CYCLES = 2_000_000  # about a millisecond
_MOST_SPIN_CYCLES = 64 * _SPIN_CYCLES


class Timer:
    def __init__(self) -> None:
        cache_bytes = torch.cuda.get_device_properties().L2_cache_size
        self._ballast = torch.zeros(cache_bytes, dtype=torch.float32, device="cuda")  # four L2s

    def device_ms(self, call: Callable[[], object]) -> float:
        """The GPU spins until all of the call's launches are queued, so it never waits for one."""
        spin = _SPIN_CYCLES
        while spin <= _MOST_SPIN_CYCLES:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(spin)
            self._ballast.sum()  # a read: a write would leave dirty lines for the call to evict
            start.record()
            call()
            end.record()
            queued_in_time = not start.query()
            end.synchronize()
            if queued_in_time:
                return float(start.elapsed_time(end))
            spin *= 2
        raise RuntimeError("the call waits for the GPU, so its device time cannot be told apart")

    def host_us(self, call: Callable[[], object], count: int) -> float:
        """The median time that a warm call takes to return."""
        seconds = []
        for _ in range(count):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        return statistics.median(seconds) * 1e6
