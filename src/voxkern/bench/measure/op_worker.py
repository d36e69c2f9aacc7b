"""The worker that checks and times contenders on single ops, inside a `WorkerProcess`."""

import itertools
import os
import pkgutil
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

import voxkern
from voxkern.bench.cases.case import Call, Case, Function
from voxkern.bench.cases.contenders import Contender
from voxkern.bench.cases.data import Data
from voxkern.bench.measure import judge, timer
from voxkern.bench.measure.worker import Failure, describe_error, timeout_paused
from voxkern.bench.results import SAMPLES_PER_TURN, Limits, Result
from voxkern.runtime import trace
from voxkern.runtime.backend import Refusal
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import forget_graphs

_FIRST, _CHECKED, _RECHECKED = Data(0), Data(1), Data(2, edges=True)
_MIN_CHECK_SPINS = 4
_WARMING_CALLS = 2  # calls are slow at first after a switch of process, or on new addresses
_MAX_SHIFT_BYTES = 2**20, 2**26  # for the allocator's pools of small and of large tensors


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
    peak_bytes: int  # the most that a warm call allocates
    scratch_bytes: int  # the same, less its results


class _Inputs(NamedTuple):
    """A contender's function, with input tensors that were allocated for it alone."""

    case: Case
    contender: Contender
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


class OpWorker:
    """Each cuDNN mode needs its own process, as cuDNN keeps a shape's first plan in any mode."""

    def __init__(self, cudnn_benchmark: bool) -> None:
        self._device = prepare_device(cudnn_benchmark)
        self._synchronize = torch.get_device_module(self._device).synchronize
        self._user_kernels: dict[str, Function] = {}
        self._functions: dict[Contender, Function] = {}  # for the current case
        self._expected: dict[Data, list[judge.Expected]] = {}

    def gpu(self) -> tuple[str, str] | tuple[None, None]:
        """Start CUDA, and return the GPU's name and UUID."""
        if self._device.type != "cuda":
            return None, None
        timer.take(lambda: int)  # or the first contender's first call would start CUDA
        name, gpu = torch.cuda.get_device_name(), describe(self._device)
        uuid = str(torch.cuda.get_device_properties().uuid)
        return f"{name} posing as {gpu.architecture}" if gpu.runs_on else name, uuid

    def environment(self) -> tuple[dict[str, str], Limits | None]:
        return versions(), timer.measure_limits() if self._device.type == "cuda" else None

    def load_kernel(self, kernel: str) -> None:
        """Import module:function as `python -c` would. A name that is not there is refused."""
        sys.path.insert(0, os.getcwd())
        module = kernel.partition(":")[0]
        try:
            function = pkgutil.resolve_name(kernel)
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
        self._user_kernels[kernel] = function

    def check(self, case: Case, contender: Contender) -> Result:
        """Make a contender's first call on a case, and judge two more, or raise a `Failure`.

        Those two are made as timed calls are, on new data at the same addresses.
        """
        self._case = case
        if contender.is_user_kernel:
            self._functions[contender] = partial(case.call, self._user_kernels[contender.name])
        else:
            self._functions[contender] = case.function(contender)
        inputs = self._inputs(contender)
        result = Result(contender.name, "right", "" if contender.is_user_kernel else "torch")
        self._synchronize()
        with _as_contender(contender):
            start = time.perf_counter()
            call = inputs.prepare()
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
        result.rms_error = max(self._judge(inputs, _CHECKED, first_sums) for _ in range(2))
        return result

    def recheck(self, contender: Contender) -> None:
        """Check again after a turn's worth of calls, as a kernel may be right only at first."""
        inputs = self._inputs(contender)
        with _as_contender(contender):
            for seed in range(_WARMING_CALLS + SAMPLES_PER_TURN):
                judge.poison(inputs.prepare(Data(_RECHECKED.seed + 1 + seed))())
        self._judge(inputs, _RECHECKED, [])

    def free_memory(self) -> None:
        """Leave the GPU's memory to the other workers."""
        self._expected = {}
        torch.cuda.empty_cache()

    def end_case(self) -> None:
        """Drop cached graphs and memory, so that no case depends on earlier ones."""
        if any(contender.backend for contender in self._functions):
            forget_graphs(self._device)
        self._functions = {}
        self.free_memory()

    def turn(self, contender: Contender, first_seed: int, waits: bool) -> list[timer.Sample]:
        """Take a round's samples at new addresses, which can move a time by a few percent."""
        sizes = map(random.randrange, _MAX_SHIFT_BYTES)
        shift = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]
        with _as_contender(contender):
            samples = _samples(self._inputs(contender), first_seed, waits)
        del shift
        self.free_memory()
        return samples

    def costs(self, contender: Contender, calls: int) -> Costs:
        with _as_contender(contender):
            costs = _costs(self._inputs(contender), calls)
        self.free_memory()
        return costs

    def _inputs(self, contender: Contender) -> _Inputs:
        with _as_referee():
            tensors = drawn = self._case.tensors(self._device, _FIRST)
            if contender.contiguous:
                tensors = [t.detach().contiguous().requires_grad_(t.requires_grad) for t in drawn]
        return _Inputs(self._case, contender, self._functions[contender], drawn, tensors)

    def _judge(self, inputs: _Inputs, data: Data, first_sums: list[float]) -> float:
        """The reference is computed after the call, so the call cannot find it in memory."""
        with _as_contender(inputs.contender):
            results, settled = _watch(inputs, data, self._device)
        with _as_referee():
            pristine = inputs.case.tensors(self._device, data)
            judge.check_operands(inputs.case, inputs.tensors, pristine)
            if data not in self._expected:
                self._expected = {data: judge.expectations(inputs.case, pristine)}
            del pristine
            try:
                return judge.check_values(results, self._expected[data], settled, first_sums)
            finally:
                judge.poison([*results, *settled])


def _watch(inputs: _Inputs, data: Data, device: torch.device) -> tuple[list[Tensor], ...]:
    """A call's results as the current stream sees them when it returns, and as they settle.

    The data is drawn behind the timer's spin, so a stream that does not wait reads the old.
    """
    copies: list[Tensor] = []
    results: list[Tensor] = []

    def prepare() -> Callable[[], None]:
        call = inputs.prepare(data)

        def watched() -> None:
            results[:] = call()
            judge.check_kinds(inputs.case, results, device)
            copies[:] = _copied(results)

        return watched

    if device.type != "cuda":
        prepare()()
        return copies, results
    for spins in (spins for spins in timer.SPINS if spins >= _MIN_CHECK_SPINS):
        if results:  # left by an attempt whose spin was too short, and must not help this one
            judge.poison([*copies, *results])
            del copies[:], results[:]
            judge.poison(inputs.prepare(_FIRST)())
        inputs.draw(_FIRST)
        if not timer.take(prepare, spins).waited:
            break
    return copies, results


def _copied(results: Sequence[Tensor]) -> list[Tensor]:
    """Copy the smallest result first, before unfinished work has had time to end."""
    try:
        copies = {id(r): r.detach().clone() for r in sorted(results, key=Tensor.numel)}
    except torch.OutOfMemoryError:
        raise Failure("unchecked", "the referee has no memory for a copy of the result") from None
    return [copies[id(result)] for result in results]


def _samples(inputs: _Inputs, first_seed: int, waits: bool) -> list[timer.Sample]:
    """Each sample has new data, so a contender that caches results gains nothing."""
    seeds = itertools.count(first_seed)
    sample: Callable[[timer.Prepare], timer.Sample] = timer.take if waits else timer.device_time
    for _ in range(_WARMING_CALLS):
        inputs.prepare()()
    return [sample(lambda: inputs.prepare(Data(next(seeds)))) for _ in range(SAMPLES_PER_TURN)]


def _costs(inputs: _Inputs, calls: int) -> Costs:
    inputs.prepare()()
    host_us = timer.host_us(inputs.prepare, calls)
    call = inputs.prepare()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    kept = sum(result.nbytes for result in call())
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    return Costs(round(host_us, 1), peak, max(peak - kept, 0))


def _describe(result: Result, ops: Sequence[trace.Call]) -> None:
    """Record which backends and kernels ran. A case is a fallback only if all of its ops are."""
    result.backend = "+".join(dict.fromkeys(op.backend for op in ops))
    result.kernel = ", ".join(op.kernel for op in ops if op.kernel)
    result.reason = ", ".join(dict.fromkeys(op.reason for op in ops if op.reason))


@contextmanager
def _as_contender(contender: Contender) -> Iterator[None]:
    backend: Any = voxkern.backend(contender.backend) if contender.backend else nullcontext()
    try:
        with backend:
            yield
    except (Refusal, NotImplementedError) as refusal:
        raise Failure("refused", str(refusal) or "it does not take this case") from None


@contextmanager
def _as_referee() -> Iterator[None]:
    """Run the benchmark's own work, whose errors and time are not the contender's."""
    try:
        with timeout_paused():
            yield
    except (RuntimeError, ValueError) as error:
        raise Failure("unchecked", f"the referee failed: {describe_error(error)}") from None
