"""The order of a run: check every contender on a case, time the right ones, and check again."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import torch

from voxkern.bench.cases.case import Case
from voxkern.bench.cases.contenders import (
    COMPILED,
    COMPILED_BENCHMARK,
    MODEL_PEERS,
    PYTORCH,
    PYTORCH_BENCHMARK,
    SHIPPED,
    Contender,
)
from voxkern.bench.cases.rows import AnyCase
from voxkern.bench.decoding import BadInput
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.measure.sampling import LONG_MS, Budget, sample
from voxkern.bench.measure.station import Station
from voxkern.bench.measure.whole_models import measure_model
from voxkern.bench.measure.worker import Failure, Worker
from voxkern.bench.results import Measurement, Result, Run

TIMEOUT_S = 300.0
_HOST_CALLS = 50  # few enough that the launch queue never fills
_SEEDS_PER_ROUND = 2**16


@dataclass(frozen=True)
class Rules:
    contenders: Sequence[Contender]  # guests, and our backends
    model_peers: Sequence[Contender] = MODEL_PEERS
    compiled: bool | None = (
        None  # whether `torch.compile` is an op's peer. None leaves it to the op.
    )
    baseline: str | None = None
    budget: Budget = Budget()  # noqa: RUF009  (it is immutable)
    timeout_s: float = TIMEOUT_S  # for each answer from a guest

    def lineup(self, case: AnyCase, timed: bool) -> list[Contender]:
        if not isinstance(case, Case):
            ours = [contender for contender in self.contenders if not contender.guest]
            return list(dict.fromkeys([*ours, SHIPPED, *(self.model_peers if timed else ())]))
        peers = list(case.peers) if timed else [PYTORCH]
        if self.compiled is not None:
            compiled = COMPILED_BENCHMARK if case.flops else COMPILED
            peers = [peer for peer in peers if not peer.compiled] + [compiled] * self.compiled
        return [*self.contenders, *peers]


class _StartOver(Exception):
    """A process has ended that held other contenders too."""


class Runner:
    """Asks one worker at a time, so nothing else is on the GPU while a contender runs.

    Each guest has a process of its own. The others share one for each of cuDNN's modes.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules, self._timed = rules, torch.cuda.is_available()
        self._workers: dict[str | bool, Worker] = {}
        self._unimportable: dict[Contender, Failure] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def begin(self) -> Run:
        guests = [contender for contender in self._rules.contenders if contender.guest]
        workers = [*map(self._worker, (PYTORCH, *guests, *[PYTORCH_BENCHMARK] * self._timed))]
        (gpu, uuid), *_ = [answer(None) for answer in [w.ask(Station.gpu) for w in workers]]
        for guest in guests:
            try:
                self._worker(guest).ask(Station.welcome, guest.name)(self._rules.timeout_s)
            except Failure as failure:
                if failure.status == "refused":
                    raise BadInput(f"--contender {guest.name}: {failure.reason}") from None
                self._unimportable[guest] = Failure(failure.status, f"on import, {failure.reason}")

        self._clocks = Clocks(uuid)
        notes = [f"throttling cannot be seen: {why}" for why in [self._clocks.unreadable] if why]
        limits = workers[0].ask(Station.limits)(None) if self._timed else None
        started = datetime.now(UTC).isoformat(timespec="seconds")
        return Run(started, gpu, workers[0].ask(Station.versions)(None), limits, notes=notes)

    def measure(self, suite: str, case: AnyCase) -> Measurement:
        case = case if self._timed else case.shrunk()
        rules, lineup = self._rules, self._rules.lineup(case, self._timed)
        if not isinstance(case, Case):
            empty = Measurement(suite, case, [], rules.baseline)
            return measure_model(empty, lineup, rules.budget, self._clocks)
        results = {contender: Result(contender.name, "right") for contender in lineup}
        for guest, failure in self._unimportable.items():
            results[guest].disqualify(failure.status, failure.reason)
        while True:
            found = None
            with suppress(_StartOver):
                found = self._measure(suite, case, results)
            self._tidy(Station.put_down)
            if found:
                return found

    def _measure(self, suite: str, case: Case, results: dict[Contender, Result]) -> Measurement:
        def ask(who: Contender, method: Callable[..., Any], *args: Any) -> Any:
            """None if it fails."""
            try:
                return self._ask(who, method, *args)
            except Failure as failure:
                results[who].disqualify(failure.status, failure.reason)
                if not (who.guest or self._worker(who).is_running):
                    raise _StartOver from None

        def right() -> list[Contender]:
            return [who for who, result in results.items() if result.status == "right"]

        # PyTorch goes first, as checking anyone else would warm it.
        entrants = sorted(right(), key=lambda who: who != PYTORCH)
        for worker in dict.fromkeys(map(self._worker, entrants)):
            for who in entrants:
                if self._worker(who) is worker:
                    results[who] = ask(who, Station.enter, case, who) or results[who]
            self._tidy(Station.make_room, worker)
        found = Measurement(suite, case, list(results.values()), self._rules.baseline)

        def turn(result: Result, number: int) -> None:
            who = next(who for who in results if results[who] is result)
            samples = ask(who, Station.turn, who, (number + 1) * _SEEDS_PER_ROUND, result.waits)
            for ms, waited in samples or ():
                result.samples_ms.append(max(round(ms, 5), 1e-5))
                result.waits |= waited

        if self._timed:
            sample(found, turn, self._rules.budget, self._clocks)
        for who in right():
            result = results[who]
            if self._timed:
                calls = min(math.ceil(LONG_MS / result.median_ms), _HOST_CALLS)
                if costs := ask(who, Station.costs, who, calls):
                    result.host_us, result.peak_bytes, result.scratch_bytes = costs
            if who.guest and result.status == "right":
                ask(who, Station.audit, who)
                self._tidy(Station.make_room, self._worker(who))
        return found

    def _ask(self, who: Contender, method: Callable[..., Any], *args: Any) -> Any:
        worker, timeout_s = self._worker(who), self._rules.timeout_s
        if not worker.is_running:
            worker.ask(Station.gpu)(None)
            if who.guest:
                worker.ask(Station.welcome, who.name)(timeout_s)
        return worker.ask(method, *args)(timeout_s if who.guest else max(timeout_s, TIMEOUT_S))

    def _tidy(self, method: Callable[[Station], None], only: Worker | None = None) -> None:
        for worker in [only] if only else self._workers.values():
            if worker.is_running:
                try:
                    worker.ask(method)(self._rules.timeout_s)
                except Failure:  # a guest's own thread may end its process at any time
                    worker.stop()

    def _worker(self, contender: Contender) -> Worker:
        key = contender.name if contender.guest else contender.cudnn_benchmark and self._timed
        if key not in self._workers:
            worker = Worker(Station, contender.cudnn_benchmark)
            self._workers[key] = self._stack.enter_context(worker)
        return self._workers[key]
