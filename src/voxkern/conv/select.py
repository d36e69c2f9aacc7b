"""The one place that chooses a convolution's kernel: the cheapest that supports the problem.

An input gradient (dgrad) is a forward problem too: see `ConvParams.for_dgrad`.
Under `auto`, costs are corrected by whatever `voxkern tune` has measured: see tuned.py.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import NamedTuple, Protocol, TypeVar

from voxkern.conv.cost import Cost, with_launches
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.conv.tuned import UNTUNED, Correction, correction_for
from voxkern.runtime.backend import Fallback, fall_back
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.routing import unsupported_gpu
from voxkern.runtime.specs import GpuSpec

Plan = LaunchPlan | Fallback
_Problem = TypeVar("_Problem", contravariant=True)


class Kernel(Protocol[_Problem]):
    """What a kernel's module defines. All three are pure functions."""

    def unsupported(self, problem: _Problem, gpu: GpuSpec) -> str | None:
        """Why it would miss a limit, or ignore a field of the problem. Being slow is no reason."""

    def cost(self, problem: _Problem, gpu: GpuSpec) -> Cost:
        """The cost of the kernel alone. The copies around it are read from its launches."""

    def launches(self, problem: _Problem, gpu: GpuSpec) -> Plan: ...


class Candidate(NamedTuple):
    backend: str  # "cuda" stands for either generation
    module: str  # in this package, imported on first use: Triton and cuda-bindings may be missing
    flips_weight: bool = False  # it reads a transposed layer's weight as it is. Others get a copy.
    is_exact: bool = False  # it never multiplies in TF32, so no copy may round its weight
    algorithm: str = "direct"
    takes_prologue: bool = False


FORWARD = (
    Candidate("hopper", "cuda.hopper.halo_conv"),
    Candidate("hopper", "cuda.hopper.im2col_conv"),
    Candidate("hopper", "cuda.hopper.halo_transposed"),
    Candidate("hopper", "cuda.hopper.im2col_transposed"),
    Candidate("ampere", "cuda.ampere.mma_conv"),
    Candidate("cuda", "cuda.common.depthwise", flips_weight=True),
    Candidate("cuda", "cuda.common.stem", flips_weight=True),
    Candidate("cuda", "cuda.common.head", flips_weight=True),
    Candidate("triton", "portable.implicit_gemm_plan"),
    Candidate("triton", "portable.transposed_gemm_plan"),
    Candidate("triton", "portable.few_channels_plan", is_exact=True),
    Candidate("hopper", "cuda.hopper.halo_fp16", algorithm="winograd"),
    Candidate("hopper", "cuda.hopper.winograd_products", algorithm="winograd", takes_prologue=True),
    Candidate("triton", "portable.winograd_gemm_plan", algorithm="winograd", takes_prologue=True),
    Candidate("torch", "cudnn", flips_weight=True),
    Candidate("torch", "cublas", flips_weight=True),
)
WGRAD = (
    Candidate("hopper", "cuda.hopper.halo_wgrad"),
    Candidate("hopper", "cuda.hopper.im2col_wgrad"),
    Candidate("ampere", "cuda.ampere.mma_wgrad"),
    Candidate("cuda", "cuda.common.depthwise_wgrad"),
    Candidate("cuda", "cuda.common.thin_wgrad"),
    Candidate("triton", "portable.weight_gemm_plan"),
    Candidate("triton", "portable.few_channels_wgrad_plan"),
    Candidate("torch", "cudnn"),
    Candidate("torch", "cublas"),
)


class Offer(NamedTuple):
    cycles: float
    cost: Cost
    plan: Plan


def select(problem: Problem | WgradProblem, gpu: GpuSpec, backend: str) -> Plan:
    """Raises `Refusal` if the backend is forced, and none of its kernels supports the problem."""
    if problem.is_empty:
        return Fallback("the result is empty, so no kernel runs")
    if reason := unsupported_gpu(gpu, backend):
        return fall_back(backend, reason)
    refusals: list[str] = []
    ranked = offers(problem, gpu, backend, refusals)
    if (best := next(ranked, None)) is None:
        return fall_back(backend, "; ".join(refusals) or "it has no kernel of this algorithm")
    if best.cost.kernel == "cudnn":
        ours = next((offer for offer in ranked if isinstance(offer.plan, LaunchPlan)), None)
        return Fallback(_comparison(best, ours, problem, gpu) if ours else "; ".join(refusals))
    return best.plan


def rank(
    problem: Problem | WgradProblem, gpu: GpuSpec, backend: str
) -> tuple[list[Offer], list[str]]:
    """The offers of a backend's candidates, cheapest first, and why each other one made none."""
    refusals: list[str] = []
    return list(offers(problem, gpu, backend, refusals)), refusals


def offers(
    problem: Problem | WgradProblem, gpu: GpuSpec, backend: str, refusals: list[str]
) -> Iterator[Offer]:
    """Cheapest first. Launches only add to a cost, so they are built once it could be the least."""
    waiting: list[tuple[float, int, Offer | Callable[[], Offer]]] = []
    gpu = gpu.without_hopper if backend == "ampere" else gpu
    correction = correction_for(problem, gpu) if backend == "auto" else UNTUNED
    for order, candidate in enumerate(_candidates(problem)):
        if not _competes(candidate, gpu, backend):
            continue
        bid = _bid(candidate, problem, gpu, correction)
        if not isinstance(bid, str):
            heapq.heappush(waiting, (bid[0], order, bid[1]))
        elif candidate.backend != "torch" and not _is_optional(candidate, problem):
            refusals.append(f"{candidate.module.rpartition('.')[2].removesuffix('_plan')} {bid}")
    while waiting:
        _, order, found = heapq.heappop(waiting)
        if isinstance(found, Offer):
            yield found
        else:
            heapq.heappush(waiting, ((offer := found()).cycles, order, offer))


def _candidates(problem: Problem | WgradProblem) -> Sequence[Candidate]:
    if isinstance(problem, WgradProblem):
        return WGRAD
    fitting = (each for each in FORWARD if each.takes_prologue or not problem.prologue)
    return [each for each in fitting if problem.algorithm in ("any", each.algorithm)]


def _competes(candidate: Candidate, gpu: GpuSpec, backend: str) -> bool:
    """Only one generation of CUDA kernels does: Hopper's beat the older ones wherever both run."""
    own = gpu.cuda_backend if candidate.backend == "cuda" else candidate.backend
    if backend not in ("auto", own) or (own == "ampere" and not gpu.no_hopper):
        return False
    return own == "torch" or not unsupported_gpu(gpu, own)


def _is_optional(candidate: Candidate, problem: Problem | WgradProblem) -> bool:
    """Nobody needs to be told why a layer that runs on cuDNN does not suit Winograd either."""
    return isinstance(problem, Problem) and candidate.algorithm not in ("direct", problem.algorithm)


def _bid(
    candidate: Candidate, problem: Problem | WgradProblem, gpu: GpuSpec, correction: Correction
) -> tuple[float, Callable[[], Offer]] | str:
    """The least that its offer can cost, and a function that makes it. Or why there is none."""
    from voxkern.conv.operands import after_flipping  # it imports Triton

    kernel: Kernel[Problem | WgradProblem] = import_module(f".{candidate.module}", __package__)
    problem = problem._replace(tf32=False) if candidate.is_exact else problem
    flipped = problem if isinstance(problem, Problem) and not candidate.flips_weight else None
    seen = flipped.untransposed() if flipped else problem
    if reason := kernel.unsupported(seen, gpu):
        return reason
    own = kernel.cost(seen, gpu)
    own = own._replace(traffic=own.traffic or problem.traffic)
    factor = correction.factor(own.kernel, 1 if candidate.backend == "torch" else gpu.margin)

    def offer() -> Offer:
        plan = kernel.launches(seen, gpu)
        if flipped and isinstance(plan, LaunchPlan):
            plan = after_flipping(flipped, plan)
        cost = with_launches(own, problem, plan)
        return Offer(factor * cost.cycles(gpu) + cost.host_cycles(gpu), cost, plan)

    return factor * own.cycles(gpu), offer


def _comparison(best: Offer, ours: Offer, problem: Problem | WgradProblem, gpu: GpuSpec) -> str:
    if correction_for(problem, gpu).factors:
        return f"by the times of `voxkern tune`, {ours.cost.kernel} does not beat cuDNN"
    theirs, own = (offer.cycles / gpu.gigahertz / 1e3 for offer in (best, ours))
    return f"cuDNN should take {theirs:.0f} us, and {ours.cost.kernel} {own:.0f}"
