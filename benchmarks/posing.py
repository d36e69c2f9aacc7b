"""Wan's decode beside fastvae, and nnU-Net's step beside `torch.compile`, as a CSV file.

export VOXKERN_ARCH=sm_89; voxkern tune nnunet wan2.1-decode && python benchmarks/posing.py

Needs `pip install fastvae`. Only our kernels pose, so it also gives cuDNN's share of each time.
As in `voxkern bench`, each contender has a process of its own, and they are timed in turns.
"""

import csv
import os
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tables import MODELS

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.cases.training import TRAINING_SUITES
from voxkern.bench.cases.vaes import VAE_SUITES
from voxkern.bench.measure.turns import Turns
from voxkern.bench.measure.worker import WorkerProcess
from voxkern.runtime.device import describe

Call = Callable[[], Any]
Way = Callable[..., Call]  # from a model, its case and its input

_ROUNDS, _WARM_CALLS = 24, 6
_CUDNN_OPS = "aten::cudnn_convolution", "aten::convolution_backward"


def exact(model: Any, case: Any, input: torch.Tensor) -> Call:
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
    return partial(case.run, model.float(), input.float(), exact=True)


def accelerated(model: Any, case: Any, input: torch.Tensor) -> Call:
    return partial(case.run, voxkern.accelerate(model), input)


def tuned(model: Any, case: Any, input: torch.Tensor) -> Call:
    del os.environ["VOXKERN_TUNED"]
    if not describe(input.device).tuned:
        raise RuntimeError("run `voxkern tune` first")
    return accelerated(model, case, input)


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
    "`accelerate`, tuned": tuned,
    "Our backend": partial(compiled, backend="voxkern"),
    "Our backend, graphs": partial(_GRAPHS, backend="voxkern"),
}
_PEER_OF = {
    "wan2.1-decode": {"`accelerate`": "fastvae", "`accelerate`, tuned": "fastvae"},
    "nnunet": {ours: "`torch.compile`" + ", graphs" * ours.endswith("graphs") for ours in _OURS},
}


def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.float().flatten() for tensor in tensors])


def wall_ms(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


class Contender:
    """One way to run one model, inside a `WorkerProcess`."""

    def __init__(self, name: str, way: Way) -> None:
        os.environ["VOXKERN_TUNED"], torch.backends.cudnn.benchmark = "0", True
        (case,) = (VAE_SUITES | TRAINING_SUITES)[name]
        model, input = case.build(torch.device("cuda"))
        self._call = way(model, case, input)

    def save(self, path: Path) -> None:
        torch.save(flat(self._call()), path)
        torch.cuda.empty_cache()  # the contenders need the room

    def warm_up(self, turns: Path) -> None:
        with Turns(turns).take():
            for _ in range(_WARM_CALLS):
                self.wall_ms()

    def error(self, path: Path) -> float:
        return accuracy.measure(flat(self._call()), torch.load(path)).rms

    def wall_ms(self) -> float:
        return wall_ms(self._call)

    def cudnn_ms(self) -> float:
        """Ask last: once the profiler has run, launches take the host longer."""
        with torch.profiler.profile() as profile:
            self.wall_ms()
        ops = (op for op in profile.key_averages() if op.key.startswith(_CUDNN_OPS))
        return float(sum(op.self_device_time_total for op in ops) / 1e3)


def warm_up_and_check(name: str, workers: Collection[WorkerProcess]) -> None:
    """They compile side by side, and are checked against the stock model in fp32."""
    with tempfile.TemporaryDirectory() as folder, WorkerProcess(Contender, name, exact) as judge:
        truth, turns = Path(folder, "truth.pt"), Path(folder, "turns")
        judge.ask(Contender.save, truth)(None)
        for answer in [worker.ask(Contender.warm_up, turns) for worker in workers]:
            answer(None)
        errors = [worker.ask(Contender.error, truth)(None) for worker in workers]
    print(name, "errors:", *(f"{error:.2%}" for error in errors), file=sys.stderr)
    if not all(error < 2 * min(errors) for error in errors):
        raise SystemExit("they should be alike, so one contender is wrong")


def rows(name: str, stack: ExitStack) -> Iterator[Sequence[str]]:
    ways = (way for ours, peer in _PEER_OF[name].items() for way in (*_PEERS[peer], _OURS[ours]))
    workers = {way: WorkerProcess(Contender, name, way) for way in ways}
    warm_up_and_check(name, list(map(stack.enter_context, workers.values())))
    rounds = [[w.ask(Contender.wall_ms)(None) for w in workers.values()] for _ in range(_ROUNDS)]
    ms = dict(zip(workers, map(median, zip(*rounds, strict=True)), strict=True))
    shares = {way: workers[way].ask(Contender.cudnn_ms)(None) / ms[way] for way in workers}

    def cells(label: str, way: Way) -> tuple[str, str, str]:
        """The profiler sees no op in a graph's replay."""
        return label, f"{ms[way]:.1f}", "" if label.endswith("graphs") else f"{shares[way]:.0%}"

    for ours, peer in _PEER_OF[name].items():
        best, own = min(_PEERS[peer], key=ms.__getitem__), _OURS[ours]
        yield MODELS[name], *cells(peer, best), *cells(ours, own), f"{ms[best] / ms[own]:.2f}"


def main() -> None:
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["Model", "Peer", "ms", "In cuDNN", "voxkern", "ms", "In cuDNN", "Ratio"])
    for name in _PEER_OF:
        with ExitStack() as stack:
            table.writerows(rows(name, stack))


if __name__ == "__main__":
    main()
