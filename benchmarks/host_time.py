"""How an accelerated model's call divides between the host and the GPU, as a CSV file.

python benchmarks/host_time.py wan2.1-decode nnunet-infer ...
"""

import csv
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from tables import MODELS

import voxkern
from voxkern.bench.cases.training import TRAINING_SUITES
from voxkern.bench.cases.vaes import VAE_SUITES

_CALLS = 5


def host_ms(call: Callable[[], object]) -> float:
    """From an idle GPU until the call returns."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def kernels_ms(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return float(sum(event.self_device_time_total for event in profile.key_averages()) / 1e3)


def main(names: list[str]) -> None:
    calls, hosts = [], []
    for name in names:
        (case,) = (VAE_SUITES | TRAINING_SUITES)[name]
        model, input = case.build(torch.device("cuda"))
        calls.append(call := partial(case.run, voxkern.accelerate(model), input))
        hosts.append(median([host_ms(call) for _ in range(2 * _CALLS)][_CALLS:]))
    # Once the profiler has run, every launch takes the host longer.
    rows = zip(names, hosts, map(kernels_ms, calls), strict=True)
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["Model", "Host, ms", "Kernels, ms"])
    table.writerows([MODELS[name], f"{host:.1f}", f"{gpu:.1f}"] for name, host, gpu in rows)


if __name__ == "__main__":
    main(sys.argv[1:])
