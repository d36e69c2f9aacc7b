"""Measuring a whole model: a fresh process for each way to run it, and wall time."""

import math
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.results import Measurement, ModelCase, ModelResult, Result
from voxkern.bench.turns import Turns
from voxkern.bench.worker import Worker, prepare_device
from voxkern.runtime.backend import Refusal


class Mode(NamedTuple):
    name: str
    cudnn_benchmark: bool = False
    channels_last: bool = False  # for the weights
    compiled: bool = False
    backend: str | None = None  # one of ours


SHIPPED = Mode("shipped")
PYTORCH_MODES = {
    mode.name: mode
    for mode in (
        SHIPPED,
        Mode("tuned", cudnn_benchmark=True, channels_last=True),
        Mode("compiled", cudnn_benchmark=True, channels_last=True, compiled=True),
        Mode("compiled-plain", cudnn_benchmark=True, compiled=True),
    )
}


class ModelStation:
    """A worker's state: one model, set up in one mode."""

    def __init__(self, case: ModelCase, mode: Mode, turns: Turns) -> None:
        self.case, self.mode, self.turns = case, mode, turns
        self.device = prepare_device(mode.cudnn_benchmark)
        self.model: torch.nn.Module
        self.model, self.input = case.build(self.device)
        for weight in self.model.parameters():
            if mode.channels_last and weight.dim() in (4, 5):
                order = torch.channels_last if weight.dim() == 4 else torch.channels_last_3d
                weight.data = weight.data.to(memory_format=order)
        if mode.compiled:
            # After a graph break, blocks compile for each shape, and past the limit run eager.
            dynamo = torch._dynamo.config
            dynamo.recompile_limit = dynamo.accumulated_recompile_limit
            case.compiled_part(self.model).compile(dynamic=False)
        if mode.backend:
            voxkern.accelerate(self.model)

    def ready(self) -> None:
        """Answers once the model is built."""

    def save_truth(self, path: Path) -> None:
        """The same weights and input, in fp32 without TF32."""
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            torch.save(_joined(self.case.run(self.model, self.input, exact=True)), path)

    def first_call(self, truth: Path) -> ModelResult:
        result = ModelResult(self.mode.name, "right", self.mode.backend or "torch")
        with self.turns.take():
            try:
                output, seconds = self._timed()
            except Refusal as refusal:
                return ModelResult(self.mode.name, "refused", reason=str(refusal))
            result.first_call_s = round(seconds - self.turns.waited_s, 2)
            error = accuracy.measure(_joined(output), torch.load(truth)).rms
            del output
            if self.device.type == "cuda":
                self._timed()  # Dynamo may go on compiling in a second call
                torch.cuda.empty_cache()  # the other workers need the room
        result.rms_error = error if math.isfinite(error) else None
        return result

    def peak_bytes(self) -> int:
        """Of a warm call, with the weights and the input."""
        torch.cuda.reset_peak_memory_stats()
        self._timed()
        return torch.cuda.max_memory_allocated()

    def wall_ms(self) -> float:
        return round(self._timed()[1] * 1e3, 3)

    def _timed(self) -> tuple[Iterable[torch.Tensor], float]:
        synchronize = torch.get_device_module(self.device).synchronize
        with voxkern.backend(self.mode.backend or "auto"):
            synchronize()
            start = time.perf_counter()
            output = self.case.run(self.model, self.input)
            synchronize()
        return output, time.perf_counter() - start


def _joined(results: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([result.flatten() for result in results])


def measure_model(
    suite: str, case: ModelCase, backends: Sequence[str], modes: Sequence[str], rounds: int
) -> Measurement[ModelCase]:
    """The model as shipped always runs: its error is what the others' are judged by."""
    timed = torch.cuda.is_available()
    case = case if timed else case.shrunk()
    entrants = [Mode(f"voxkern {backend}", backend=backend) for backend in backends]
    entrants += dict.fromkeys([SHIPPED, *(PYTORCH_MODES[name] for name in modes if timed)])
    with ExitStack() as stack:
        truth = Path(stack.enter_context(tempfile.TemporaryDirectory()), "truth.pt")
        turns = Turns()
        workers = [
            stack.enter_context(Worker(ModelStation, case, mode, turns)) for mode in entrants
        ]
        starting = [worker.ask(ModelStation.ready) for worker in workers]
        with Worker(ModelStation, case, SHIPPED, turns) as judge:
            judge.ask(ModelStation.save_truth, truth).result()
        for future in starting:
            future.result()

        # The compiled modes come last and take longest, so they are asked first.
        calls = [worker.ask(ModelStation.first_call, truth) for worker in reversed(workers)]
        results = [call.result() for call in reversed(calls)]
        judge_errors(results, results[entrants.index(SHIPPED)], getattr(torch, case.dtype))
        order = [pair for pair in zip(workers, results, strict=True) if pair[1].status == "right"]
        if timed:
            for worker, result in order:
                result.peak_bytes = worker.ask(ModelStation.peak_bytes).result()
            for _ in range(rounds):
                for worker, result in order:
                    result.samples_ms.append(worker.ask(ModelStation.wall_ms).result())
                order = order[1:] + order[:1]
    return Measurement(suite, case, [*results])


def judge_errors(results: Sequence[Result], shipped: Result, dtype: torch.dtype) -> None:
    allowed = max(2 * (shipped.rms_error or 0), 2 * torch.finfo(dtype).eps)
    for result in results:
        if result.status == "right" and (result.rms_error is None or result.rms_error > allowed):
            result.status = "wrong"
