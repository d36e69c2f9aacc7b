"""The hardware's ceilings, measured with the timer that measures everything else."""

import statistics
from collections.abc import Callable

import torch

from voxkern.bench.measure.timer import device_time
from voxkern.bench.results import Limits

_COPY_BYTES = 2**29
_MATRIX_SIDE = 8192


def measure_limits() -> Limits:
    def seconds(call: Callable[[], object]) -> float:
        call()
        return statistics.median(device_time(lambda: call).ms for _ in range(15)) / 1e3

    source = torch.randn(_COPY_BYTES // 4, device="cuda")
    left, right = torch.randn(2, _MATRIX_SIDE, _MATRIX_SIDE, device="cuda", dtype=torch.bfloat16)
    return Limits(
        2 * _COPY_BYTES / seconds(source.clone),
        2 * _MATRIX_SIDE**3 / seconds(lambda: left @ right.T),
    )
