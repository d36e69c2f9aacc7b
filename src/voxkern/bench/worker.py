"""A process that runs contenders in one cuDNN mode.

cuDNN keeps the first plan that it chose for a shape, whatever the mode is later.
"""

import math
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import metadata
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.cases import Case
from voxkern.bench.contenders import Contender
from voxkern.bench.limits import Limits, measure_limits
from voxkern.bench.results import Result
from voxkern.bench.timer import Timer
from voxkern.runtime.backend import Refusal
from voxkern.runtime.trace import Call

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


def prepare_device(cudnn_benchmark: bool) -> torch.device:
    torch.backends.cudnn.benchmark = cudnn_benchmark
    if torch.cuda.is_available():
        return torch.device("cuda")
    os.environ["TRITON_INTERPRET"] = "1"
    return torch.device("cpu")


class Station:
    """A worker's state: the timer, and the data of the case in hand."""

    def __init__(self, cudnn_benchmark: bool) -> None:
        self.device = prepare_device(cudnn_benchmark)
        if self.device.type == "cuda":
            self.timer = Timer()

    def gpu(self) -> str | None:
        return torch.cuda.get_device_name() if self.device.type == "cuda" else None

    def versions(self) -> dict[str, str]:
        versions = {
            "voxkern": voxkern.__version__,
            "torch": torch.__version__,
            "triton": next(
                (found.version for found in metadata.distributions(name="triton")), None
            ),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
        return {name: str(version) for name, version in versions.items() if version}

    def limits(self) -> Limits:
        return measure_limits(self.timer)

    def check(self, case: Case, contenders: list[Contender]) -> list[Result]:
        """Take a case in hand, and judge each contender's result on it."""
        tensors = case.tensors(self.device)
        truth = case.truth(tensors)
        allowed = [accuracy.Error(0, 0)] * len(truth)
        if case.rounds_off:
            errors = map(accuracy.measure, case.prepare(case.pytorch, tensors)(), truth)
            allowed = [accuracy.allowance(error, case.torch_dtype) for error in errors]
        self.calls = {who: _prepared(case, who, tensors) for who in contenders}
        results = [self._judge(contender, truth, allowed) for contender in contenders]
        del truth
        torch.cuda.empty_cache()  # the other worker needs the room
        return results

    def put_down(self) -> None:
        """The next case may need all of the GPU's memory."""
        self.calls = {}
        torch.cuda.empty_cache()

    def _judge(
        self, contender: Contender, truth: Sequence[torch.Tensor], allowed: list[accuracy.Error]
    ) -> Result:
        call, result = self.calls[contender], Result(contender.name, "right", "torch")
        with _backend_of(contender):
            try:
                if contender.backend:
                    call()  # a backward case runs its forward pass in the first
                    _describe(result, voxkern.explain(call))
            except Refusal as refusal:
                return Result(contender.name, "refused", reason=str(refusal))
            _poison(call())  # the next outputs will reuse this memory
            errors = [accuracy.measure(*pair) for pair in zip(call(), truth, strict=True)]
        if not all(map(accuracy.Error.is_within, errors, allowed)):
            result.status = "wrong"
        if all(math.isfinite(error.rms) for error in errors):
            result.rms_error = max(error.rms for error in errors)
        return result

    def device_ms(self, contender: Contender, samples: int) -> list[float]:
        call = self.calls[contender]
        with _backend_of(contender):
            call()  # the first after a change of process is slow
            return [round(self.timer.device_ms(call), 5) for _ in range(samples)]

    def host_us(self, contender: Contender, calls: int) -> float:
        with _backend_of(contender):
            return round(self.timer.host_us(self.calls[contender], calls), 1)

    def peak_bytes(self, contender: Contender) -> int:
        """What a warm call allocates, its results included."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with _backend_of(contender):
            self.calls[contender]()
        return torch.cuda.max_memory_allocated() - before


def _prepared(case: Case, contender: Contender, tensors: list[torch.Tensor]) -> Callable[[], Any]:
    if contender.contiguous:
        tensors = [t.detach().contiguous().requires_grad_(t.requires_grad) for t in tensors]
    return case.prepare(case.function(contender), tensors)


def _describe(result: Result, calls: Sequence[Call]) -> None:
    """A case counts as PyTorch's only if all of its ops are."""
    result.backend = "+".join(dict.fromkeys(call.backend for call in calls))
    result.kernel = ", ".join(call.kernel for call in calls if call.kernel)
    result.reason = ", ".join(call.reason for call in calls if call.reason)


def _poison(outputs: Sequence[torch.Tensor]) -> None:
    for output in outputs:
        output.fill_(math.nan if output.is_floating_point() else -1)


def _backend_of(contender: Contender) -> AbstractContextManager[None]:
    return voxkern.backend(contender.backend) if contender.backend else nullcontext()


class Worker(ProcessPoolExecutor):
    """A process that holds one station, made from these arguments."""

    def __init__(self, station: type, *arguments: Any) -> None:
        spawn = multiprocessing.get_context("spawn")
        super().__init__(1, spawn, partial(_open, station, *arguments))

    def ask(
        self,
        method: Callable[Concatenate[Any, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Answer]:
        return self.submit(_answer, method, args, kwargs)


_station: Any  # in a worker only


def _open(station: type, *arguments: Any) -> None:
    global _station
    _station = station(*arguments)


def _answer(method: Callable[..., Answer], args: Any, kwargs: Any) -> Answer:
    return method(_station, *args, **kwargs)
