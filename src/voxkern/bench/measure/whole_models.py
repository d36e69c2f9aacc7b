"""Measuring a whole model: a fresh process for each way to run it, and wall time."""

import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.cases.contenders import SHIPPED, Contender
from voxkern.bench.cases.rows import ModelCase
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.measure.op_worker import prepare_device
from voxkern.bench.measure.sampling import Budget, sample
from voxkern.bench.measure.turns import Turns
from voxkern.bench.measure.worker import Failure, InProcess, WorkerProcess
from voxkern.bench.results import Measurement, Result
from voxkern.runtime import torch_internals as internals
from voxkern.runtime.backend import Refusal


class ModelWorker:
    """One model, set up in one mode, inside a `WorkerProcess`."""

    def __init__(self, case: ModelCase, mode: Contender, turns: Path) -> None:
        self.case, self.mode, self.turns = case, mode, Turns(turns)
        self.device = prepare_device(mode.cudnn_benchmark)
        self.model: torch.nn.Module
        self.model, self.input = case.build(self.device)
        for weight in self.model.parameters():
            if not (mode.contiguous or mode.backend) and weight.dim() in (4, 5):
                order = torch.channels_last if weight.dim() == 4 else torch.channels_last_3d
                weight.data = weight.data.to(memory_format=order)
        if mode.compiled:
            # After a graph break, blocks compile for each shape, and past the limit run eager.
            dynamo = internals.dynamo_config
            dynamo.recompile_limit = dynamo.accumulated_recompile_limit
            case.compiled_part(self.model).compile(
                backend="voxkern" if mode.backend else "inductor",
                mode="reduce-overhead" if mode.graphs else None,
                dynamic=False,
            )
        elif mode.backend:
            voxkern.accelerate(self.model)

    def ready(self) -> None:
        """Do nothing. Asking for this waits until the model is built."""

    def save_truth(self, path: Path) -> None:
        """Save the reference result: the same weights and input, run in fp32 without TF32."""
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            torch.save(_joined(self.case.run(self.model, self.input, exact=True)), path)

    def first_call(self, truth: Path) -> Result:
        result = Result(self.mode.name, "right", self.mode.backend or "torch")
        with self.turns.take():
            try:
                output, seconds = self._timed()
            except Refusal as refusal:
                return Result(self.mode.name, "refused", reason=str(refusal))
            result.first_call_s = round(seconds - self.turns.waited_s, 2)
            error = accuracy.measure(_joined(output), torch.load(truth)).rms
            del output
            if self.device.type == "cuda":
                # Dynamo may go on compiling in a second call, and CUDA graphs are recorded in it.
                self._second_peak = self._peak_of_a_call()
                torch.cuda.empty_cache()  # the other workers need the room
        result.rms_error = error if math.isfinite(error) else None
        return result

    def peak_bytes(self) -> int:
        """A warm call's peak, with weights and input. A graph allocates only while recorded."""
        return self._second_peak if self.mode.graphs else self._peak_of_a_call()

    def _peak_of_a_call(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        self._timed()
        return torch.cuda.max_memory_allocated()

    def wall_ms(self) -> float:
        return round(self._timed()[1] * 1e3, 3)

    def _timed(self) -> tuple[Iterable[torch.Tensor], float]:
        torch.backends.cudnn.benchmark = self.mode.cudnn_benchmark  # modes may share a process
        synchronize = torch.get_device_module(self.device).synchronize
        with voxkern.backend(self.mode.backend or "auto"):
            if self.mode.graphs:
                torch.compiler.cudagraph_mark_step_begin()
            synchronize()
            start = time.perf_counter()
            output = self.case.run(self.model, self.input)
            synchronize()
        return output, time.perf_counter() - start


def _joined(results: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([result.flatten() for result in results])


def measure_model(
    empty: Measurement,
    lineup: Sequence[Contender],
    budget: Budget,
    clocks: Clocks,
    host: Callable[..., WorkerProcess | InProcess] = WorkerProcess,
) -> Measurement:
    """`lineup` must include `SHIPPED`, whose error sets the tolerance for the others."""
    case = empty.case
    results = {mode.name: Result(mode.name, "right") for mode in lineup}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        truth, turns = folder / "truth.pt", folder / "turns"
        workers: dict[str, Any] = {
            mode.name: stack.enter_context(host(ModelWorker, case, mode, turns)) for mode in lineup
        }
        starting = {name: worker.ask(ModelWorker.ready) for name, worker in workers.items()}
        try:
            with host(ModelWorker, case, SHIPPED, turns) as judge:
                judge.ask(ModelWorker.save_truth, truth)(None)
        except Failure as failure:
            reason = f"the referee failed: {failure.reason}"
            return replace(empty, results=[Result(n, "unchecked", reason=reason) for n in results])
        for name, answer in starting.items():
            with _disqualifying(results[name]):
                answer(None)

        # The compiled modes come last and take longest, so they are asked first.
        asked = [name for name in reversed(workers) if results[name].status == "right"]
        calls = {name: workers[name].ask(ModelWorker.first_call, truth) for name in asked}
        for name, call in calls.items():
            with _disqualifying(results[name]):
                results[name] = call(None)
        found = replace(empty, results=list(results.values()))
        judge_errors(found.results, results[SHIPPED.name], getattr(torch, case.dtype))

        def turn(result: Result, number: int) -> None:
            worker = workers[result.contender]
            with _disqualifying(result):
                if number == 0:
                    result.peak_bytes = worker.ask(ModelWorker.peak_bytes)(None)
                result.samples_ms.append(worker.ask(ModelWorker.wall_ms)(None))

        if torch.cuda.is_available():
            sample(found, turn, budget, clocks)
    return found


@contextmanager
def _disqualifying(result: Result) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        result.disqualify(failure.status, failure.reason)


def judge_errors(results: Sequence[Result], shipped: Result, dtype: torch.dtype) -> None:
    allowed = max(2 * (shipped.rms_error or 0), 2 * torch.finfo(dtype).eps)
    for result in (result for result in results if result.status == "right"):
        if result.rms_error is not None and result.rms_error <= allowed:
            continue
        if result.rms_error is not None and shipped.rms_error is None:
            result.disqualify("unchecked", "the shipped model gave no error to judge by")
        else:
            result.disqualify("wrong", f"its RMS error is not within {allowed:.1e}")
