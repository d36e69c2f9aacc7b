"""The hardware's ceilings, measured with the timer that measures everything else."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from voxkern.bench.cases import Case
from voxkern.bench.timer import Timer

_COPY_BYTES = 2**29
_MATRIX_SIDE = 8192


@dataclass(frozen=True)
class Limits:
    copy_bytes_per_s: float  # read plus written
    matmul_flops_per_s: float  # bfloat16

    def floor_ms(self, case: Case) -> float:
        return 1e3 * max(case.bytes / self.copy_bytes_per_s, case.flops / self.matmul_flops_per_s)


def measure_limits(timer: Timer) -> Limits:
    def seconds(call: Callable[[], object]) -> float:
        call()
        return statistics.median(timer.device_ms(call) for _ in range(15)) / 1e3

    source = torch.randn(_COPY_BYTES // 4, device="cuda")
    left, right = torch.randn(2, _MATRIX_SIDE, _MATRIX_SIDE, device="cuda", dtype=torch.bfloat16)
    return Limits(
        2 * _COPY_BYTES / seconds(source.clone),
        2 * _MATRIX_SIDE**3 / seconds(lambda: left @ right.T),
    )
