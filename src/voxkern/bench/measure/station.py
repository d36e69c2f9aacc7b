"""What a worker holds to measure ops: the case in hand, and the contenders that run on it."""

import functools
import itertools
import os
import pkgutil
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

import voxkern
from voxkern.bench.cases.case import Call, Case, Function
from voxkern.bench.cases.contenders import Contender
from voxkern.bench.cases.data import Data
from voxkern.bench.measure import judge, timer
from voxkern.bench.measure.limits import measure_limits
from voxkern.bench.measure.worker import Failure, describe_error, off_the_clock
from voxkern.bench.results import SAMPLES_PER_TURN, Limits, Result
from voxkern.runtime import trace
from voxkern.runtime.backend import Refusal
from voxkern.runtime.launch_plan import forget_graphs

_FIRST, _CHECKED, _AUDITED = Data(0), Data(1), Data(2, edges=True)
_MIN_CHECK_SPINS = 4
_WARMING_CALLS = 2  # the first in another process, or on new addresses, are slow
_MAX_SHIFT_BYTES = (
    2**20,
    2**26,
)  # PyTorch's allocator has a pool for small tensors, and one for large


def prepare_device(cudnn_benchmark: bool) -> torch.device:
    torch.backends.cudnn.benchmark = cudnn_benchmark
    if torch.cuda.is_available():
        return torch.device("cuda")
    os.environ["TRITON_INTERPRET"] = "1"
    return torch.device("cpu")


def versions() -> dict[str, str]:
    triton = next((found.version for found in metadata.distributions(name="triton")), None)
    found = {
        "voxkern": voxkern.__version__,
        "torch": torch.__version__,
        "triton": triton,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }
    return {name: str(version) for name, version in found.items() if version}


class Costs(NamedTuple):
    host_us: float
    peak_bytes: int  # that a warm call allocates
    scratch_bytes: int  # the same, less its results


class _Bout(NamedTuple):
    """A contender, and data that is its own for a while."""

    case: Case
    function: Function
    drawn: list[Tensor]  # in the case's layout
    tensors: list[Tensor]  # the same values, as the contender takes them

    def prepare(self, data: Data | None = None) -> Call:
        if data is not None:
            self.draw(data)
        return self.case.prepare(self.function, self.tensors)

    def draw(self, data: Data) -> None:
        self.case.draw(self.drawn, data)
        if self.tensors is not self.drawn:
            for tensor, values in zip(self.tensors, self.drawn, strict=True):
                tensor.data.copy_(values.data)


class Station:
    """One cuDNN mode to a process: it keeps a shape's first plan, whatever the mode is later."""

    def __init__(self, cudnn_benchmark: bool) -> None:
        self._device = prepare_device(cudnn_benchmark)
        self._synchronize = torch.get_device_module(self._device).synchronize
        self._guests: dict[str, Function] = {}
        self._functions: dict[Contender, Function] = {}  # for the case in hand
        self._expected: dict[Data, list[judge.Expected]] = {}

    def gpu(self) -> tuple[str, str] | tuple[None, None]:
        """Its name and its UUID."""
        if self._device.type != "cuda":
            return None, None
        timer.take(lambda: int)  # or the first contender's first call would start CUDA
        return torch.cuda.get_device_name(), str(torch.cuda.get_device_properties().uuid)

    def versions(self) -> dict[str, str]:
        return versions()

    def limits(self) -> Limits:
        return measure_limits()

    def welcome(self, guest: str) -> None:
        """Import module:function as `python -c` would. A name that is not there is refused."""
        sys.path.insert(0, os.getcwd())
        module = guest.partition(":")[0]
        try:
            function = pkgutil.resolve_name(guest)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):
                raise Failure("refused", f"no module is named {module}") from None
            raise
        except AttributeError as error:
            if module in sys.modules:
                raise Failure("refused", str(error)) from None
            raise
        if not callable(function):
            raise Failure("refused", f"it is a {type(function).__name__}, which cannot be called")
        self._guests[guest] = function

    def enter(self, case: Case, contender: Contender) -> Result:
        """Make a contender's first call on a case, and judge two more, or raise a `Failure`.

        Those are made as timed ones are, on new data at the same addresses.
        """
        self._case = case
        if contender.guest:
            self._functions[contender] = functools.partial(case.call, self._guests[contender.name])
        else:
            self._functions[contender] = case.function(contender)
        bout = self._bout(contender)
        result = Result(contender.name, "right", "" if contender.guest else "torch")
        self._synchronize()
        with _as(contender):
            start = time.perf_counter()
            call = bout.prepare()
            # On this thread, so that a backward pass is recorded too.
            with trace.record() as ops, torch.autograd.set_multithreading_enabled(False):
                outputs = call()
            self._synchronize()
            result.first_call_s = round(time.perf_counter() - start, 4)
        if contender.backend:
            _describe(result, ops)
        judge.check_kinds(case, outputs, self._device)
        first_sums = judge.checksums(outputs)
        judge.poison(outputs)
        del call, outputs
        result.rms_error = max(self._check(contender, bout, _CHECKED, first_sums) for _ in range(2))
        return result

    def audit(self, contender: Contender) -> None:
        """Judge the call after a turn's last. A kernel may be right only while it is new."""
        bout = self._bout(contender)
        with _as(contender):
            for seed in range(_WARMING_CALLS + SAMPLES_PER_TURN):
                judge.poison(bout.prepare(Data(_AUDITED.seed + 1 + seed))())
        self._check(contender, bout, _AUDITED, [])

    def make_room(self) -> None:
        """For the other workers."""
        self._expected = {}
        torch.cuda.empty_cache()

    def put_down(self) -> None:
        """So that no case depends on those before it."""
        if any(contender.backend for contender in self._functions):
            forget_graphs(self._device)
        self._functions = {}
        self.make_room()

    def turn(self, contender: Contender, first_seed: int, waits: bool) -> list[timer.Sample]:
        """Where buffers lie can move a time by a few percent, so each turn has them elsewhere."""
        shift = [
            torch.empty(random.randrange(most), dtype=torch.uint8, device=self._device)
            for most in _MAX_SHIFT_BYTES
        ]
        with _as(contender):
            samples = _samples(self._bout(contender), first_seed, waits)
        del shift
        self.make_room()
        return samples

    def costs(self, contender: Contender, calls: int) -> Costs:
        with _as(contender):
            costs = _costs(self._bout(contender), calls)
        self.make_room()
        return costs

    def _bout(self, contender: Contender) -> _Bout:
        with _as_referee():
            tensors = drawn = self._case.tensors(self._device, _FIRST)
            if contender.contiguous:
                tensors = [t.detach().contiguous().requires_grad_(t.requires_grad) for t in drawn]
        return _Bout(self._case, self._functions[contender], drawn, tensors)

    def _check(
        self, contender: Contender, bout: _Bout, data: Data, first_sums: list[float]
    ) -> float:
        """The truth comes after the call, which so finds no right values lying in memory."""
        with _as(contender):
            results, settled = _watch(bout, data, self._device)
        with _as_referee():
            pristine = bout.case.tensors(self._device, data)
            judge.check_operands(bout.case, bout.tensors, pristine)
            if data not in self._expected:
                self._expected = {data: judge.expectations(bout.case, pristine)}
            del pristine
            try:
                return judge.check_values(results, self._expected[data], settled, first_sums)
            finally:
                judge.poison([*results, *settled])


def _watch(bout: _Bout, data: Data, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """A call's results as the current stream sees them when it returns, and as they settle.

    The data is drawn behind the timer's spin, so a stream that does not wait reads the old.
    """
    copies: list[Tensor] = []
    results: list[Tensor] = []

    def prepare() -> Callable[[], None]:
        call = bout.prepare(data)

        def watched() -> None:
            results[:] = call()
            judge.check_kinds(bout.case, results, device)
            copies[:] = _copied(results)

        return watched

    if device.type != "cuda":
        prepare()()
        return copies, results
    for spins in (spins for spins in timer.SPINS if spins >= _MIN_CHECK_SPINS):
        if results:  # of an attempt whose spin was too short. It must not help this one.
            judge.poison([*copies, *results])
            del copies[:], results[:]
            judge.poison(bout.prepare(_FIRST)())
        bout.draw(_FIRST)
        if not timer.take(prepare, spins).waited:
            break
    return copies, results


def _copied(results: Sequence[Tensor]) -> list[Tensor]:
    """The smallest first, before unfinished work has had time to end."""
    try:
        copies = {id(r): r.detach().clone() for r in sorted(results, key=Tensor.numel)}
    except torch.OutOfMemoryError:
        raise Failure("unchecked", "the referee has no memory for a copy of the result") from None
    return [copies[id(result)] for result in results]


def _samples(bout: _Bout, first_seed: int, waits: bool) -> list[timer.Sample]:
    """Each has data of its own, so a cache of results never hits."""
    seeds = itertools.count(first_seed)
    sample: Callable[[timer.Prepare], timer.Sample] = timer.take if waits else timer.device_time
    for _ in range(_WARMING_CALLS):
        bout.prepare()()
    return [sample(lambda: bout.prepare(Data(next(seeds)))) for _ in range(SAMPLES_PER_TURN)]


def _costs(bout: _Bout, calls: int) -> Costs:
    bout.prepare()()
    host_us = timer.host_us(bout.prepare, calls)
    call = bout.prepare()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    kept = sum(result.nbytes for result in call())
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    return Costs(round(host_us, 1), peak, max(peak - kept, 0))


def _describe(result: Result, ops: Sequence[trace.Call]) -> None:
    """A case counts as PyTorch's only if all of its ops are."""
    result.backend = "+".join(dict.fromkeys(op.backend for op in ops))
    result.kernel = ", ".join(op.kernel for op in ops if op.kernel)
    result.reason = ", ".join(dict.fromkeys(op.reason for op in ops if op.reason))


@contextmanager
def _as(contender: Contender) -> Iterator[None]:
    backend: Any = voxkern.backend(contender.backend) if contender.backend else nullcontext()
    try:
        with backend:
            yield
    except (Refusal, NotImplementedError) as refusal:
        raise Failure("refused", str(refusal) or "it does not take this case") from None


@contextmanager
def _as_referee() -> Iterator[None]:
    """A fault here is not the contender's."""
    try:
        with off_the_clock():
            yield
    except (RuntimeError, ValueError) as error:
        raise Failure("unchecked", f"the referee failed: {describe_error(error)}") from None
