"""The trial of one problem's candidates: check each, time the right ones, and name the winner."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.bench import accuracy
from voxkern.bench.cases import exact
from voxkern.bench.measure import candidates, judge, timer
from voxkern.bench.measure.candidates import AnyProblem
from voxkern.bench.measure.worker import Failure, describe_error, has_lost_the_gpu, is_out_of_memory
from voxkern.conv.precision import allows_tf32
from voxkern.conv.problem import Problem
from voxkern.conv.select import rank
from voxkern.conv.tuned import LayerKind
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tuned_file import WRONG, Factors

NOISE = 1.03  # the least by which a kernel must beat the default, beyond their samples' spread
_HOPELESS = 4  # a kernel that is modelled so many times slower than our best is not even compiled
_ROUNDS, _FIRST_ROUNDS = 9, 2
_FAR_BEHIND = 2  # a kernel that is so many times slower than the best gets only the first rounds

Run = Callable[[], Tensor]


class Outcome(NamedTuple):
    kind: str
    calls: int = 1
    default: str = ""  # the kernel that `auto` takes with no tuning
    winner: str = ""
    ms: Mapping[str, float] = {}  # the median of each kernel that was right
    factors: Mapping[str, float] = {}
    faults: Mapping[str, str] = {}  # what each kernel that was not right did
    error: str = ""  # which ended the trial, and was no one kernel's fault


class _Crash(Exception):
    """A kernel that passed its check has failed while it was timed: its name, and what it did."""


class Trial:
    def __init__(self, problem: AnyProblem, gpu: GpuSpec) -> None:
        """`gpu` has no tuned results, so its first choice is the default."""
        self._problem, self._gpu = problem, gpu
        self.kind = str(LayerKind.of(problem))
        variants = {"direct": problem}
        if isinstance(problem, Problem) and not problem.is_dgrad:  # inference may take Winograd
            variants = {name: problem._replace(algorithm=name) for name in ("direct", "any")}
        ranked = {name: rank(each, gpu, "auto")[0] for name, each in variants.items()}
        ours = (offer.cycles for offer in ranked["direct"] if isinstance(offer.plan, LaunchPlan))
        most = _HOPELESS * min(ours, default=math.inf)
        self._offers = {
            offer.cost.kernel: offer
            for offers in ranked.values()
            for offer in offers
            if offer.cycles <= most or not isinstance(offer.plan, LaunchPlan)
        }
        self._rankings = {name: [each.cost.kernel for each in ranked[name]] for name in ranked}

    @property
    def plans(self) -> list[LaunchPlan]:
        return [each.plan for each in self._offers.values() if isinstance(each.plan, LaunchPlan)]

    def run(self, device: torch.device, cycles_per_ms: float, earlier: Factors) -> Outcome:
        problem, gpu = self._problem, self._gpu
        tensors = candidates.random_operands(problem, device)
        if isinstance(problem, Problem):  # results near 1, so that a missing bias shows
            tensors[1] *= math.prod(problem.untransposed().weight.shape[1:]) ** -0.5
        runs = {
            kernel: candidates.runner(problem, offer.plan, tensors)
            for kernel, offer in self._offers.items()
        }
        # A kernel that took the GPU with it would end every later run at this layer.
        failed = [k for k in runs if earlier.get(self.kind, {}).get(k) == WRONG]
        faults = dict.fromkeys(failed, "failed before, and is tried again only after --forget")
        fresh = {kernel: run for kernel, run in runs.items() if kernel not in failed}
        faults |= _faults(fresh, _expected(problem, tensors, runs["cudnn"]))
        ranking = self._rankings[getattr(problem, "algorithm", "direct")]
        factors = dict.fromkeys(faults, WRONG)
        outcome = Outcome(self.kind, default=ranking[0], factors=factors, faults=faults)
        right = {kernel: run for kernel, run in runs.items() if kernel not in faults}
        if has_lost_the_gpu() or not right.keys() & set(ranking):
            return outcome

        try:
            samples = _samples(right)
        except _Crash as crash:
            kernel, faults[kernel] = crash.args
            factors[kernel] = WRONG
            return outcome
        host = {kernel: self._offers[kernel].cost.host_cycles(gpu) for kernel in right}
        felt = {k: sorted(ms * cycles_per_ms + host[k] for ms in samples[k]) for k in right}
        cycles = _favouring_defaults(felt, list(self._rankings.values()))
        for kernel in right:
            own = max(cycles[kernel] - host[kernel], 1)
            factors[kernel] = float(f"{own / self._offers[kernel].cost.cycles(gpu):.4g}")
        winner = min((kernel for kernel in ranking if kernel in right), key=cycles.__getitem__)
        return outcome._replace(winner=winner, ms={k: median(samples[k]) for k in right})


def _expected(problem: AnyProblem, tensors: Sequence[Any], pytorch: Run) -> judge.Expected:
    """As in `voxkern bench`, PyTorch's own error against float64 sets the allowance."""
    stock = pytorch()  # first, as cuDNN keeps the plan that fits in the memory that is free now
    if isinstance(problem, Problem):
        truth = exact.convolve(tensors[0], tensors[1], tensors[2], problem.params)
    else:
        truth = exact.weight_gradient(tensors[1], tensors[0], tensors[2], problem.params)
    tf32 = allows_tf32(problem.dtype)  # also for a depthwise layer, so that the verdicts agree
    allowed = accuracy.allowance(accuracy.measure(stock, truth), problem.dtype, tf32=tf32)
    judge.poison([stock])
    return judge.Expected(truth, stock.dtype, allowed)


def _faults(runs: Mapping[str, Run], expected: judge.Expected) -> dict[str, str]:
    faults = {}
    for kernel, run in runs.items():
        try:
            results = [run()]
            try:
                judge.check_values(results, [expected], results, [])
            finally:
                judge.poison(results)
        except Failure as failure:
            faults[kernel] = f"is wrong: {failure.reason}"
        except Exception as error:  # the others are still worth trying
            faults[kernel] = _described_crash(error)
            if has_lost_the_gpu():
                break
    return faults


def _described_crash(error: Exception) -> str:
    if is_out_of_memory(error):  # which is no kernel's fault
        raise error
    return f"crashed: {describe_error(error)}" + ", which ended the run" * has_lost_the_gpu()


def _samples(runs: Mapping[str, Run]) -> dict[str, list[float]]:
    """In rounds, so that a GPU that heats up slows all alike."""
    samples: dict[str, list[float]] = {kernel: [] for kernel in runs}
    running = list(runs)
    for number in range(_ROUNDS):
        if number == _FIRST_ROUNDS:
            best = min(map(min, samples.values()))
            running = [kernel for kernel in runs if min(samples[kernel]) <= _FAR_BEHIND * best]
        for kernel in running:
            try:
                samples[kernel].append(timer.device_time(partial(runs.__getitem__, kernel)).ms)
            except RuntimeError as error:
                raise _Crash(kernel, _described_crash(error)) from error
    return samples


def _favouring_defaults(
    samples: Mapping[str, Sequence[float]], rankings: Sequence[Sequence[str]]
) -> dict[str, float]:
    """The medians of sorted samples, but with each ranking's first ahead unless clearly beaten."""
    medians = {kernel: median(times) for kernel, times in samples.items()}
    for default, *others in rankings:
        rivals = [kernel for kernel in others if kernel in samples]
        if default in samples and rivals:
            low = samples[default][len(samples[default]) // 4]
            high = min(samples[kernel][-1 - len(samples[kernel]) // 4] for kernel in rivals)
            if NOISE * high >= low:
                medians[default] = min(medians[default], *(medians[k] / NOISE for k in rivals))
    return medians
