"""The order of a run: check every contender on a case, time the right ones, and check again."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import torch

from voxkern.bench.cases import contenders as builtin
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.contenders import PYTORCH, SHIPPED, Contender
from voxkern.bench.cases.rows import AnyCase, is_backward
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.measure.op_worker import OpWorker
from voxkern.bench.measure.sampling import LONG_MS, Budget, sample
from voxkern.bench.measure.whole_models import measure_model
from voxkern.bench.measure.worker import Failure, WorkerProcess, explaining_a_full_gpu
from voxkern.bench.parsing import BadInput
from voxkern.bench.results import Measurement, Result, Run

TIMEOUT_S = 300.0
_HOST_CALLS = 50  # few enough that the launch queue never fills
_SEEDS_PER_ROUND = 2**16


@dataclass(frozen=True)
class Rules:
    contenders: Sequence[Contender]  # user kernels, and our backends
    model_peers: Sequence[Contender] = builtin.MODEL_PEERS
    compiled: bool | None = None  # whether ops run under `torch.compile` too; None lets each decide
    baseline: str | None = None
    budget: Budget = Budget()  # noqa: RUF009  (it is immutable)
    timeout_s: float = TIMEOUT_S  # for each request to a user kernel

    def lineup(self, case: AnyCase, timed: bool) -> list[Contender]:
        has_algorithms = case.op in ("conv2d", "conv3d") and not is_backward(case)
        contenders = [
            each for each in self.contenders if has_algorithms or each.algorithm == "direct"
        ]
        if not isinstance(case, Case):
            ours = [contender for contender in contenders if not contender.is_user_kernel]
            return list(dict.fromkeys([*ours, SHIPPED, *(self.model_peers if timed else ())]))
        peers = list(case.peers) if timed else [PYTORCH]
        if self.compiled is not None:
            compiled = builtin.COMPILED_BENCHMARK if case.flops else builtin.COMPILED
            peers = [peer for peer in peers if not peer.compiled] + [compiled] * self.compiled
        return [*contenders, *peers]


class _StartOver(Exception):
    """A worker process that held several contenders has ended, so the case must be redone."""


class Runner(ExitStack):
    """Asks one worker at a time, so nothing else is on the GPU while a contender runs.

    Each user kernel has a process of its own. The others share one for each of cuDNN's modes.
    """

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rules, self._timed = rules, torch.cuda.is_available()
        self._workers: dict[str | bool, WorkerProcess] = {}
        self._unimportable: dict[Contender, Failure] = {}

    def begin(self) -> Run:
        """Raises `BadInput` if a worker cannot start, as then nothing can be measured."""
        try:
            with explaining_a_full_gpu():
                return self._begin()
        except Failure as failure:
            raise BadInput(f"a worker process could not start: {failure.reason}") from None

    def _begin(self) -> Run:
        user_kernels = [who for who in self._rules.contenders if who.is_user_kernel]
        started_now = PYTORCH, *user_kernels, *[builtin.PYTORCH_BENCHMARK] * self._timed
        answers = [self._worker(who).ask(OpWorker.gpu) for who in started_now]  # side by side
        (gpu, uuid), *_ = [answer(None) for answer in answers]
        for kernel in user_kernels:
            try:
                self._worker(kernel).ask(OpWorker.load_kernel, kernel.name)(self._rules.timeout_s)
            except Failure as failure:
                if failure.status == "refused":
                    raise BadInput(f"--contender {kernel.name}: {failure.reason}") from None
                self._unimportable[kernel] = Failure(failure.status, f"on import, {failure.reason}")

        self._clocks = Clocks(uuid)
        notes = [f"throttling cannot be seen: {why}" for why in [self._clocks.unreadable] if why]
        versions, limits = self._worker(PYTORCH).ask(OpWorker.environment)(None)
        started = datetime.now(UTC).isoformat(timespec="seconds")
        return Run(started, gpu, versions, limits, notes=notes)

    def measure(self, suite: str, case: AnyCase) -> Measurement:
        case = case if self._timed else case.shrunk()
        rules, lineup = self._rules, self._rules.lineup(case, self._timed)
        if not isinstance(case, Case):
            empty = Measurement(suite, case, [], rules.baseline)
            return measure_model(empty, lineup, rules.budget, self._clocks)
        results = {contender: Result(contender.name, "right") for contender in lineup}
        for kernel, failure in self._unimportable.items():
            results[kernel].disqualify(failure.status, failure.reason)
        while True:
            found = None
            with suppress(_StartOver):
                found = self._measure(suite, case, results)
            self._tidy(OpWorker.end_case)
            if found:
                return found

    def _measure(self, suite: str, case: Case, results: dict[Contender, Result]) -> Measurement:
        def ask(who: Contender, method: Callable[..., Any], *args: Any) -> Any:
            """Return the worker's answer, or disqualify the contender and return None."""
            try:
                return self._ask(who, method, *args)
            except Failure as failure:
                results[who].disqualify(failure.status, failure.reason)
                if not (who.is_user_kernel or self._worker(who).is_running):
                    raise _StartOver from None

        def right() -> list[Contender]:
            return [who for who, result in results.items() if result.status == "right"]

        # PyTorch goes first, as checking anyone else would warm it.
        order = sorted(right(), key=lambda who: who != PYTORCH)
        for worker in dict.fromkeys(map(self._worker, order)):
            for who in order:
                if self._worker(who) is worker:
                    results[who] = ask(who, OpWorker.check, case, who) or results[who]
            self._tidy(OpWorker.free_memory, worker)
        found = Measurement(suite, case, list(results.values()), self._rules.baseline)

        def turn(result: Result, number: int) -> None:
            who = next(who for who in results if results[who] is result)
            samples = ask(who, OpWorker.turn, who, (number + 1) * _SEEDS_PER_ROUND, result.waits)
            for ms, waited in samples or ():
                result.samples_ms.append(max(round(ms, 5), 1e-5))
                result.waits |= waited

        if self._timed:
            sample(found, turn, self._rules.budget, self._clocks)
        for who in right():
            result = results[who]
            if self._timed:
                calls = min(math.ceil(LONG_MS / result.median_ms), _HOST_CALLS)
                if costs := ask(who, OpWorker.costs, who, calls):
                    result.host_us, result.peak_bytes, result.scratch_bytes = costs
            if who.is_user_kernel and result.status == "right":
                ask(who, OpWorker.recheck, who)
                self._tidy(OpWorker.free_memory, self._worker(who))
        return found

    def _ask(self, who: Contender, method: Callable[..., Any], *args: Any) -> Any:
        worker, timeout_s = self._worker(who), self._rules.timeout_s
        if not worker.is_running:
            worker.ask(OpWorker.gpu)(None)
            if who.is_user_kernel:
                worker.ask(OpWorker.load_kernel, who.name)(timeout_s)
        timeout_s = timeout_s if who.is_user_kernel else max(timeout_s, TIMEOUT_S)
        return worker.ask(method, *args)(timeout_s)

    def _tidy(self, method: Callable[[OpWorker], None], only: WorkerProcess | None = None) -> None:
        for worker in [only] if only else self._workers.values():
            if worker.is_running:
                try:
                    worker.ask(method)(self._rules.timeout_s)
                except Failure:  # a user kernel's thread may end its process at any time
                    worker.stop()

    def _worker(self, who: Contender) -> WorkerProcess:
        key = who.name if who.is_user_kernel else who.cudnn_benchmark and self._timed
        if key not in self._workers:
            self._workers[key] = self.enter_context(WorkerProcess(OpWorker, who.cudnn_benchmark))
        return self._workers[key]
