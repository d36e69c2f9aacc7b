"""The order of a run: check everyone, then time them in interleaved rounds."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import torch

from voxkern.bench.cases import Case
from voxkern.bench.contenders import PYTORCH, Contender
from voxkern.bench.results import Measurement, Result, Run
from voxkern.bench.worker import Station, Worker

_SAMPLES_PER_ROUND = 3
_LONG_MS = 20  # some of PyTorch's depthwise kernels take over a second
_HOST_CALLS = 50  # few enough that the launch queue never fills


class Runner:
    """Asks one worker at a time, so nothing else is on the GPU while a contender is timed."""

    def __init__(self, workers: dict[bool, Worker], ours: Sequence[Contender], timed: bool) -> None:
        self._workers, self._ours, self._timed = workers, ours, timed

    def begin(self) -> Run:
        starting = [worker.ask(Station.gpu) for worker in self._workers.values()]
        gpu, *_ = [future.result() for future in starting]
        first = self._workers[False]
        limits = first.ask(Station.limits).result() if self._timed else None
        started = datetime.now(UTC).isoformat(timespec="seconds")
        return Run(started, gpu, first.ask(Station.versions).result(), limits)

    def measure(self, suite: str, case: Case, rounds: int) -> Measurement[Case]:
        case = case if self._timed else case.shrunk()
        contenders = [*self._ours, *(case.peers if self._timed else [PYTORCH])]
        results: dict[Contender, Result] = {}
        for mode, worker in self._workers.items():
            here = [entrant for entrant in contenders if entrant.cudnn_benchmark == mode]
            if here:
                results.update(
                    zip(here, worker.ask(Station.check, case, here).result(), strict=True)
                )
        if self._timed:
            right = {who: result for who, result in results.items() if result.status == "right"}
            self._time(right, rounds)
        wait([worker.ask(Station.put_down) for worker in self._workers.values()])
        return Measurement(suite, case, [results[contender] for contender in contenders])

    def _time(self, results: dict[Contender, Result], rounds: int) -> None:
        order = list(results)
        for _ in range(rounds):
            for contender in order:
                worker = self._workers[contender.cudnn_benchmark]
                samples = worker.ask(Station.device_ms, contender, _SAMPLES_PER_ROUND)
                results[contender].samples_ms += samples.result()
            order = order[1:] + order[:1]  # the GPU warms up, so nobody may always go first
            order = [who for who in order if who.backend or not _is_hopeless(who, results)]
        for contender, result in results.items():
            worker = self._workers[contender.cudnn_benchmark]
            calls = min(math.ceil(_LONG_MS / result.median_ms), _HOST_CALLS)
            result.host_us = worker.ask(Station.host_us, contender, calls).result()
            result.peak_bytes = worker.ask(Station.peak_bytes, contender).result()


def _is_hopeless(peer: Contender, results: dict[Contender, Result]) -> bool:
    """It is slow, and no noise could make it PyTorch's best."""
    best = min(result.median_ms for who, result in results.items() if not who.backend)
    return results[peer].median_ms > max(_LONG_MS, 2 * best)


@contextmanager
def open_runner(backends: Sequence[str]) -> Iterator[Runner]:
    timed = torch.cuda.is_available()
    ours = [Contender(name) for name in backends]
    with ExitStack() as stack:
        modes = (False, True) if timed else (False,)
        workers = {mode: stack.enter_context(Worker(Station, mode)) for mode in modes}
        yield Runner(workers, ours, timed)
