"""A process that runs contenders in one cuDNN mode.

cuDNN keeps the first plan that it chose for a shape, whatever the mode is later.
"""

import math
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import metadata
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.nn.functional as F

import voxkern
from voxkern.bench import accuracy
from voxkern.bench.cases import Case
from voxkern.bench.contenders import Contender
from voxkern.bench.limits import Limits, measure_limits
from voxkern.bench.results import Result
from voxkern.bench.timer import Timer
from voxkern.conv.reference import exact
from voxkern.runtime.backend import Refusal

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


class Station:
    """A worker's state: the timer, and the data of the case in hand."""

    def __init__(self, cudnn_benchmark: bool) -> None:
        torch.backends.cudnn.benchmark = cudnn_benchmark
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if self.device.type == "cuda":
            self.timer = Timer()
        else:
            os.environ["TRITON_INTERPRET"] = "1"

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
        self.op, self.arguments = case.op, case.arguments(self.device)
        input, weight, bias = self.arguments[:3]
        truth = exact(input, weight, bias, case.window)
        own = accuracy.measure(getattr(F, case.op)(*self.arguments), truth)
        allowed = accuracy.allowance(own, case.torch_dtype)
        results = [self._judge(contender, truth, allowed) for contender in contenders]
        del truth
        torch.cuda.empty_cache()  # the other worker needs the room
        return results

    def _judge(self, contender: Contender, truth: torch.Tensor, allowed: accuracy.Error) -> Result:
        call, route = self._call(contender), {"backend": "torch"}
        with _backend_of(contender):
            try:
                for ran in voxkern.explain(call):
                    route = {"backend": ran.backend, "kernel": ran.kernel, "reason": ran.reason}
            except Refusal as refusal:
                return Result(contender.name, "refused", reason=str(refusal))
            call().fill_(math.nan)  # the next output will reuse this memory
            error = accuracy.measure(call(), truth)
        status = "right" if error.is_within(allowed) else "wrong"
        rms = error.rms if math.isfinite(error.rms) else None
        return Result(contender.name, status, rms_error=rms, **route)  # type: ignore[arg-type]

    def device_ms(self, contender: Contender, samples: int) -> list[float]:
        call = self._call(contender)
        with _backend_of(contender):
            call()  # the first after a change of process is slow
            return [round(self.timer.device_ms(call), 5) for _ in range(samples)]

    def host_us(self, contender: Contender) -> float:
        with _backend_of(contender):
            return round(self.timer.host_us(self._call(contender)), 1)

    def _call(self, contender: Contender) -> Callable[[], torch.Tensor]:
        return partial(getattr(voxkern if contender.backend else F, self.op), *self.arguments)


def _backend_of(contender: Contender) -> AbstractContextManager[None]:
    return voxkern.backend(contender.backend) if contender.backend else nullcontext()


class Worker(ProcessPoolExecutor):
    def __init__(self, cudnn_benchmark: bool) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _open, (cudnn_benchmark,))

    def ask(
        self,
        method: Callable[Concatenate[Station, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Answer]:
        return self.submit(_answer, method, args, kwargs)


_station: Station  # in a worker only


def _open(cudnn_benchmark: bool) -> None:
    global _station
    _station = Station(cudnn_benchmark)


def _answer(method: Callable[..., Answer], args: Any, kwargs: Any) -> Answer:
    return method(_station, *args, **kwargs)
