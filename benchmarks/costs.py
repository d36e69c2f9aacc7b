"""Time every candidate kernel of many convolutions, and fit the selector's constants to the times.

python benchmarks/costs.py measure FILE    on the GPU
python benchmarks/costs.py fit FILE        anywhere. It prints `fits` for the GPU's spec.
"""

import itertools
import json
import math
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, get_args, get_type_hints

import numpy
import torch
from scipy.optimize import least_squares

import voxkern
from voxkern.bench.measure import timer
from voxkern.conv import cublas, forward, reference
from voxkern.conv.arguments import parse_params
from voxkern.conv.backward_plan import Backward
from voxkern.conv.cost import Cost
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.conv.select import Offer, rank
from voxkern.norm.statistics import compute_statistics
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import SPECS, Fit, GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta

AnyProblem = Problem | WgradProblem
Sample = tuple[AnyProblem, dict[str, float]]  # microseconds, by `Cost.kernel`

SAMPLES = Path(__file__).with_name("results") / "h100-costs.jsonl"
_PASSES = "copy_tiles", "sum_splits", "cudnn_copy", "torch_broadcast", "torch_op", "torch_pad"
_CHANNELS = 1, 3, 8, 14, 16, 20, 32, 32, 48, 64, 64, 96, 128, 128, 192, 256, 256, 320, 512, 1024


def random_problems(draw: random.Random) -> Iterator[AnyProblem]:
    """The forward pass, dgrad and wgrad of one layer, at several sizes that share its kernels."""
    rank, inputs = draw.choice([2, 3]), draw.choice(_CHANNELS)
    outputs = draw.choice(
        [n for n in _CHANNELS if inputs / 4 <= n <= inputs * 4 or min(n, inputs) < 16]
    )
    taps, stride, dilation = draw.choice(
        [(1, 1, 1)] * 3
        + [(3, 1, 1)] * 4
        + [(3, 2, 1)] * 2
        + [(2, 2, 1), (1, 2, 1), (3, 1, 2), (5, 1, 1), (7, 1, 1), (4, 4, 1)]
    )
    groups = 1
    if inputs % 8 == 0 and draw.random() < 0.2:
        outputs, groups = inputs, inputs // math.gcd(inputs, draw.choice([1, 1, 2, 4, 8, 16, 32]))
    dtype, tf32 = draw.choice(
        [(torch.bfloat16, False)] * 10 + [(torch.float32, True)] * 2 + [(torch.float32, False)]
    )
    last, autocast = draw.random() < 0.8, draw.random() < 0.3
    shape = outputs, inputs // groups, *[taps] * rank
    weight = TensorMeta.dense(
        shape, torch.float32 if autocast else dtype, channels_last=last and not autocast
    )
    bias = TensorMeta((outputs,), (1,), weight.dtype) if draw.random() < 0.5 else None
    params = parse_params(
        shape[2:], stride, (taps - 1) // 2 * dilation * (taps != stride), dilation, groups, "zeros"
    )
    most = min(
        1e8 / max(inputs, outputs),
        (1e11 if dtype.itemsize == 2 else 2e10) * stride**rank / weight.numel,
    )
    for pixels in (most / 2 ** draw.uniform(low, low + 3) for low in (0, 3, 6)):
        images = draw.choice([1, 2, 4, 16])
        side = max(round((pixels / images) ** (1 / rank) / 4), 1) * 4
        input = TensorMeta.dense((images, inputs, *[side] * rank), dtype, channels_last=last)
        layer = Problem(input, weight, bias, params, dtype, tf32)
        backward = Backward(layer.output(), input, weight, params, (), tf32)
        dgrad = backward.dgrad(dtype)._replace(is_dgrad=False)  # `runner` makes a transposed call
        yield from (layer, dgrad, backward.wgrad(weight, None))


def runner(problem: AnyProblem, offer: Offer) -> Callable[[], torch.Tensor]:
    """With the pass for any sums that the problem asks for, and the kernel does not return."""
    operands = problem.operands if isinstance(problem, Problem) else problem[:3]
    tensors: Any = [each and each.empty(torch.device("cuda")) for each in operands]
    torch.manual_seed(0)
    for tensor in filter(torch.is_tensor, tensors):
        torch.empty(0, dtype=tensor.dtype, device="cuda").set_(tensor.untyped_storage()).normal_()
    plan = offer.plan

    def run() -> torch.Tensor:
        if isinstance(plan, LaunchPlan):
            results = plan(*tensors[: len(plan.inputs)])
        elif isinstance(problem, Problem):
            request = forward.Request(problem.params, problem.activation, problem.dtype, "auto")
            request = request._replace(
                channels_last=problem.channels_last, joins_channels=problem.joins_channels
            )
            results = [forward.run_fallback(forward.Operands(*tensors), request, plan)]
        elif plan is cublas.AS_GEMM:
            results = [cublas.wgrad(tensors[1], tensors[0], problem.weight)]
        else:
            found: Any = reference.gradients(
                tensors[1], tensors[0], tensors[2], problem.params, [False, True, False]
            )
            results = [problem.weight.holding(found[1])]
        if len(results) == 1 and isinstance(problem, Problem) and problem.grouping:
            compute_statistics(results[0], problem.grouping)
        elif len(results) == 1 and isinstance(problem, WgradProblem) and problem.bias:
            summed = tensors[not problem.is_transposed]
            voxkern.sum(summed, (0, *range(2, summed.dim())), dtype=problem.bias.dtype)
        return results[0]

    torch.backends.cudnn.allow_tf32 = problem.tf32
    return run


def timed(problem: AnyProblem, offers: list[Offer]) -> Sample:
    """Each result must agree with the first."""
    times, first = {}, None
    for offer in offers:
        run = runner(problem, offer)
        result = run()
        first = result if first is None else first
        norms = (
            torch.linalg.vector_norm(each, dtype=torch.float32) for each in (result - first, first)
        )
        assert next(norms) <= 0.02 * next(norms), (problem, offer.cost.kernel)
        samples = (timer.device_time(lambda run=run: run).ms for _ in range(3))  # type: ignore[misc]
        times[offer.cost.kernel] = round(1e3 * median(samples), 1)
    return problem, times


def line(sample: Sample) -> str:
    return json.dumps([type(sample[0]).__name__, *sample], default=str, separators=(",", ":"))


def read(path: Path) -> tuple[GpuSpec, list[Sample]]:
    architecture, *rows = map(json.loads, path.read_text("utf-8").splitlines())
    kinds = {kind.__name__: kind for kind in (Problem, WgradProblem)}
    return SPECS[architecture], [
        (typed(kinds[kind], fields), times) for kind, fields, times in rows
    ]


def typed(hint: Any, value: Any) -> Any:
    """Named tuples and dtypes, from the lists and names that JSON has for them."""
    kind = next((each for each in (hint, *get_args(hint)) if hasattr(each, "_fields")), None)
    if kind and value is not None:
        return kind(*map(typed, get_type_hints(kind).values(), value))
    if hint is torch.dtype:
        return getattr(torch, str(value).removeprefix("torch."))
    return tuple(value) if isinstance(value, list) else value


def losses(gpu: GpuSpec, samples: list[Sample]) -> list[float]:
    """The time of the selector's choice over the best time, wherever that choice was timed."""
    chosen = ((rank(problem, gpu, "auto")[0][0].cost.kernel, times) for problem, times in samples)
    return [times[kernel] / min(times.values()) for kernel, times in chosen if kernel in times]


def fit(gpu: GpuSpec, samples: list[Sample]) -> dict[str, Fit]:
    """Least squares on the logarithms of the times, and of what each wrong ranking would lose.

    A sample's first kernel is the one that was chosen when it was measured. Leaving it for a slower
    one counts for more than missing a faster one. So does leaving cuDNN for a slower Triton kernel,
    which is the choice on other GPUs. Outliers are discounted, as cuDNN is erratic.
    """
    costs: list[Cost] = []
    cycles: list[float] = []
    pairs = []
    for problem, times in samples:
        offered = {offer.cost.kernel: offer.cost for offer in rank(problem, gpu, "auto")[0]}
        for i, j in itertools.permutations(range(len(times)), 2):
            (faster, time), (slower, other) = ([*times.items()][each] for each in (i, j))
            weight = 500 if i == 0 else 100 if faster == "cudnn" and "gemm" in slower else 10
            if time < 0.98 * other:
                pairs.append((len(costs) + i, len(costs) + j, weight))
        costs += map(offered.__getitem__, times)
        cycles += (time * gpu.gigahertz * 1e3 for time in times.values())
    names = sorted({cost.key for cost in costs} | set(_PASSES))
    host = numpy.array([cost.host_cycles(gpu) for cost in costs])
    measured, (first, second, weights) = numpy.log(cycles), numpy.array(pairs).T
    felt = numpy.log(cycles + host)
    lost = weights * numpy.clip(felt[second] - felt[first], 0, 0.3)

    def fits(logs: Any) -> dict[str, Fit]:
        rows = numpy.exp(logs).reshape(len(names), 3, -1) * numpy.c_[list(Fit())]
        return {name: Fit(*row) for name, row in zip(names, rows, strict=True)}

    def errors(logs: Any, ranking: float) -> Any:
        """For each column of `logs` at once, which gives all derivatives in one pass."""
        spec = replace(gpu, fits=fits(logs))
        modelled = numpy.array([cost.cycles(spec) for cost in costs])
        ranked = numpy.log(modelled + host[:, None])
        misranked = lost[:, None] * numpy.maximum(ranked[first] - ranked[second] + 0.01, 0)
        return numpy.concatenate(
            [numpy.log(modelled) - measured[:, None], ranking * misranked, logs / 8]
        )

    def slopes(logs: Any, ranking: float) -> Any:
        nudged = logs[:, None] + 1e-6 * numpy.c_[numpy.zeros(len(logs)), numpy.eye(len(logs))]
        found = errors(nudged, ranking)
        return (found[:, 1:] - found[:, :1]) * 1e6

    # Only split-K's sums, which stay in L2, move bytes much faster than DRAM.
    floor = numpy.ravel([(-3, -3, -3 if name == "sum_splits" else -0.4) for name in names])
    best = floor * 0
    for ranking, outliers in (0, 1), (0.03, 0.3), (0.2, 0.2), (1, 0.2):  # the times first
        best = least_squares(
            lambda logs, ranking: errors(logs[:, None], ranking)[:, 0],
            *(best, slopes, (floor, 8)),
            loss="soft_l1",
            f_scale=outliers,
            max_nfev=60,
            args=(ranking,),
        ).x
    return {name: Fit(*numpy.ravel(found).tolist()) for name, found in fits(best).items()}


def polished(gpu: GpuSpec, samples: list[Sample]) -> dict[str, Fit]:
    """Nudge one constant at a time, while that makes the selector's own choices better.

    `fit` cannot see the candidates that were not timed, and only approximates a choice.
    """
    rows = []
    for problem, times in samples:
        costs = [offer.cost for offer in rank(problem, gpu, "auto")[0]]
        felt = {
            c.kernel: times[c.kernel] * gpu.gigahertz * 1e3 + c.host_cycles(gpu)
            for c in costs
            if c.kernel in times
        }
        best, first = min(felt.values()), felt[next(iter(times))]
        slower = numpy.log([felt.get(cost.kernel, 1.2 * first) / first for cost in costs])
        rows.append((costs, slower + math.log(first / best) + 20 * numpy.maximum(slower - 0.02, 0)))
    start = values = numpy.array(list(gpu.fits.values()), float).ravel()
    for step in (0.2, 0.05, 0.1, 0.02) * 30:
        nudges = numpy.c_[values * 0, numpy.eye(len(values)), -numpy.eye(len(values))]
        tried = values[:, None] * numpy.exp(step * nudges)
        columns = zip(gpu.fits, tried.reshape(len(gpu.fits), 3, -1), strict=True)
        spec = replace(gpu, fits={name: Fit(*row) for name, row in columns})
        total = 3 * (numpy.log(tried / start[:, None]) ** 2).sum(0)
        for costs, losses in rows:
            total += losses[numpy.argmin([c.cycles(spec) + c.host_cycles(gpu) for c in costs], 0)]
        values = tried[:, total.argmin()]
    return {
        name: Fit(*row) for name, row in zip(gpu.fits, values.reshape(-1, 3).tolist(), strict=True)
    }


def main(command: str, path: Path) -> None:
    if command == "fit":
        gpu, samples = read(path)
        for name, found in polished(replace(gpu, fits=fit(gpu, samples)), samples).items():
            rounded = int(round(found.launch, -2)), round(found.compute, 2), round(found.memory, 2)
            print(f'"{name}": Fit{rounded},')
        return
    gpu = describe(torch.device("cuda", 0))
    with path.open("w") as file:
        print(json.dumps(gpu.architecture), file=file)
        for problem in (
            each for seed in range(120) for each in random_problems(random.Random(seed))
        ):
            print(line(timed(problem, rank(problem, gpu, "auto")[0])), file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
