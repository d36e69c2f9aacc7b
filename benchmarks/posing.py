"""Wan's decode beside fastvae, and nnU-Net's step beside `torch.compile`, as a CSV file.

VOXKERN_ARCH=sm_89 python benchmarks/posing.py

Needs `pip install fastvae`. Only our kernels pose, so it also gives cuDNN's share of each time.
"""

import copy
import csv
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from tables import MODELS

import voxkern
from voxkern.bench.cases.training import TRAINING_SUITES
from voxkern.bench.cases.vaes import VAE_SUITES

Call = Callable[[], Any]
Way = Callable[..., Call]  # from a model, its case and its input

_ROUNDS, _WARM_CALLS = 12, 6
_CUDNN_OPS = "aten::cudnn_convolution", "aten::convolution_backward"


class Timed(NamedTuple):
    label: str
    ms: float
    call: Call

    def cells(self) -> tuple[str, str, str]:
        """The profiler sees no op in a graph's replay."""
        share = "" if self.label.endswith("graphs") else f"{cudnn_ms(self.call) / self.ms:.0%}"
        return self.label, f"{self.ms:.1f}", share


def accelerated(model: Any, case: Any, input: torch.Tensor) -> Call:
    return partial(case.run, voxkern.accelerate(model), input)


def fastvae(model: Any, case: Any, input: torch.Tensor) -> Call:
    from fastvae import FastVAEDecoder

    decoder = FastVAEDecoder.from_vae(model)
    return lambda: [decoder.decode(input)]


def compiled(model: Any, case: Any, input: torch.Tensor, last: bool = False, **how: Any) -> Call:
    model = model.to(memory_format=torch.channels_last_3d) if last else model
    return partial(case.run, torch.compile(model, **how), input)


_GRAPHS = partial(compiled, mode="reduce-overhead")
_PEERS: dict[str, list[Way]] = {  # the fastest of each counts
    "fastvae": [fastvae],
    "`torch.compile`": [compiled, partial(compiled, last=True)],
    "`torch.compile`, graphs": [_GRAPHS, partial(_GRAPHS, last=True)],
}
_OURS: dict[str, Way] = {
    "`accelerate`": accelerated,
    "Our backend": partial(compiled, backend="voxkern"),
    "Our backend, graphs": partial(_GRAPHS, backend="voxkern"),
}
_PAIRS = {
    "wan2.1-decode": [("fastvae", "`accelerate`")],
    "nnunet": [
        ("`torch.compile`", "`accelerate`"),
        ("`torch.compile`", "Our backend"),
        ("`torch.compile`, graphs", "Our backend, graphs"),
    ],
}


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


def warm_calls(name: str, ways: Iterable[Way]) -> dict[Way, Call]:
    """Each is checked against the stock model in fp32."""
    (case,) = (VAE_SUITES | TRAINING_SUITES)[name]
    model, input = case.build(torch.device("cuda"))
    calls = {way: way(copy.deepcopy(model), case, input) for way in dict.fromkeys(ways)}
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        truth = flat(case.run(model.float(), input.float(), exact=True))
    for _ in range(_WARM_CALLS):  # the last round replays any graphs
        errors = [float((flat(call()) - truth).norm() / truth.norm()) for call in calls.values()]
    print(name, "errors:", *(f"{error:.2%}" for error in errors), file=sys.stderr)
    if not all(error < 2 * min(errors) for error in errors):
        raise SystemExit("they should be alike, so one contender is wrong")
    return calls


def timed_pairs(name: str) -> Iterator[tuple[str, Timed, Timed]]:
    pairs = _PAIRS[name]
    calls = warm_calls(name, (way for peer, ours in pairs for way in (*_PEERS[peer], _OURS[ours])))
    rounds = [list(map(wall_ms, calls.values())) for _ in range(_ROUNDS)]
    ms = dict(zip(calls, map(median, zip(*rounds, strict=True)), strict=True))
    for peer, ours in pairs:
        best, own = min(_PEERS[peer], key=ms.__getitem__), _OURS[ours]
        yield MODELS[name], Timed(peer, ms[best], calls[best]), Timed(ours, ms[own], calls[own])


def main() -> None:
    torch.backends.cudnn.benchmark = True
    # All come first: once the profiler has run, launches take the host longer.
    measured = [pair for name in _PAIRS for pair in timed_pairs(name)]
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["Model", "Peer", "ms", "In cuDNN", "voxkern", "ms", "In cuDNN", "Ratio"])
    for model, peer, ours in measured:
        table.writerow([model, *peer.cells(), *ours.cells(), f"{peer.ms / ours.ms:.2f}"])


if __name__ == "__main__":
    main()
