"""Wan's decode beside fastvae, and nnU-Net's step beside `torch.compile`, as a CSV file.

VOXKERN_ARCH=sm_89 python benchmarks/posing.py

Needs `pip install fastvae`. Only our kernels pose, so it also gives cuDNN's share of each time.
"""

import copy
import csv
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from statistics import median
from typing import Any

import torch
from tables import MODELS

import voxkern
from voxkern.bench.cases.training import TRAINING_SUITES
from voxkern.bench.cases.vaes import VAE_SUITES

Call = Callable[[], Any]

_ROUNDS, _WARM_CALLS = 12, 6
_CUDNN_OPS = "aten::cudnn_convolution", "aten::convolution_backward"


def fastvae(model: Any, case: Any, input: torch.Tensor) -> list[Call]:
    from fastvae import FastVAEDecoder

    decoder = FastVAEDecoder.from_vae(model)
    return [lambda: [decoder.decode(input)]]


def compiled(model: Any, case: Any, input: torch.Tensor) -> list[Call]:
    """With the weights in either layout."""
    models = model, copy.deepcopy(model).to(memory_format=torch.channels_last_3d)
    return [partial(case.run, torch.compile(each), input) for each in models]


def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.float().flatten() for tensor in tensors])


def wall_ms(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def cudnn_ms(call: Call) -> float:
    with torch.profiler.profile() as profile:
        wall_ms(call)
    ops = (op for op in profile.key_averages() if op.key.startswith(_CUDNN_OPS))
    return float(sum(op.self_device_time_total for op in ops) / 1e3)


def contenders(name: str, peers_of: Callable[..., list[Call]]) -> list[Call]:
    """Ours and then the peers, each warm, and checked against the stock model in fp32."""
    (case,) = (VAE_SUITES | TRAINING_SUITES)[name]
    model, input = case.build(torch.device("cuda"))
    ours = partial(case.run, voxkern.accelerate(copy.deepcopy(model)), input)
    calls = [ours, *peers_of(copy.deepcopy(model), case, input)]
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        truth = flat(case.run(model.float(), input.float(), exact=True))
    errors = [float((flat(call()) - truth).norm() / truth.norm()) for call in calls]
    print(name, "errors:", *(f"{error:.2%}" for error in errors), file=sys.stderr)
    if not max(errors) < 2 * min(errors):
        raise SystemExit("they should be alike, so one contender is wrong")
    for call in calls * _WARM_CALLS:
        call()
    return calls


def main() -> None:
    torch.backends.cudnn.benchmark, measured = True, []
    for name, peer, peers_of in (
        ("wan2.1-decode", "fastvae", fastvae),
        ("nnunet", "`torch.compile`", compiled),
    ):
        calls = contenders(name, peers_of)
        rounds = [list(map(wall_ms, calls)) for _ in range(_ROUNDS)]
        ours, *peers = zip(map(median, zip(*rounds, strict=True)), calls, strict=True)
        measured.append((name, peer, min(peers, key=lambda timed: timed[0]), ours))
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(
        ["Model", "Peer", "Peer, ms", "In cuDNN", "`accelerate`, ms", "In cuDNN", "Ratio"]
    )
    for name, peer, *both in measured:  # once the profiler has run, launches take the host longer
        cells = (cell for ms, call in both for cell in (f"{ms:.1f}", f"{cudnn_ms(call) / ms:.0%}"))
        table.writerow([MODELS[name], peer, *cells, f"{both[0][0] / both[1][0]:.2f}"])


if __name__ == "__main__":
    main()
