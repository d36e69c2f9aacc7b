"""Time every candidate kernel of many convolutions, and fit the selector's constants to the times.

python benchmarks/costs.py measure FILE       on the GPU
python benchmarks/costs.py fit FILE           anywhere. It prints `fits` for the GPU's spec,
python benchmarks/costs.py fit-guarded FILE   and then those of the kernels that compute in fp16.
"""

import itertools
import json
import math
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, get_args, get_type_hints

import numpy
import torch
from scipy.optimize import least_squares

from voxkern.bench.cases.convolutions import Convolution
from voxkern.bench.cases.rows import is_backward
from voxkern.bench.cases.suites import SUITES
from voxkern.bench.measure import candidates, timer
from voxkern.bench.measure.candidates import AnyProblem
from voxkern.conv.arguments import parse_params
from voxkern.conv.cost import Cost
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.conv.select import FORWARD, Offer, rank
from voxkern.runtime.device import describe
from voxkern.runtime.specs import SPECS, Fit, GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta


class Sample(NamedTuple):
    problem: AnyProblem
    times: dict[str, float]  # microseconds, by `Cost.kernel`
    is_pinned: bool = False  # a layer of the suites: it must get no slower kernel than its first


SAMPLES = Path(__file__).with_name("results") / "h100-costs.jsonl"
_PASSES = "copy_tiles", "sum_splits", "cudnn_copy", "torch_broadcast", "torch_op", "torch_pad"
_GUARDED = "halo_fp16", "winograd"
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
        yield from (layer, *gradients_of(layer))


def guarded_problems(draw: random.Random) -> Iterator[Problem]:
    """A layer in inference that Winograd or fp16 operands could take, at several sizes."""
    inputs = draw.choice([64, 96, 128, 192, 256, 384, 512, 1024])
    outputs = min(inputs * draw.choice([2, 2, 2, 1, 4]) // 2, 1024)
    dtype, depth = draw.choice([torch.bfloat16] * 3 + [torch.float32]), draw.choice([3, 3, 3, 1])
    weight = TensorMeta.dense((outputs, inputs, depth, 3, 3), dtype, channels_last=False)
    params = parse_params(weight.shape[2:], 1, (0, 1, 1), 1, 1, "zeros")
    most, adds = min(1.5e8 / max(inputs, outputs), 5e11 / weight.numel), draw.random() < 0.5
    for pixels in (most / 2 ** draw.uniform(low, low + 1.5) for low in (0, 1.5, 3, 4.5)):
        planes = draw.choice([1, 2, 4, 4, 7, 13, 32]) if depth > 1 else 1
        side = round((pixels / planes) ** 0.5)
        shape = 1, inputs, planes + depth - 1, side, side
        input = TensorMeta.dense(shape, dtype, channels_last=True)
        bias = TensorMeta.flat(outputs, dtype)
        layer = Problem(input, weight, bias, params, dtype, dtype == torch.float32, algorithm="any")
        yield layer._replace(residual=layer.output() if adds else None)


def gradients_of(layer: Problem) -> tuple[Problem, WgradProblem]:
    dgrad, wgrad = candidates.gradients_of(layer)
    return dgrad._replace(is_dgrad=False), wgrad  # PyTorch's runs as a transposed call


def suite_problems() -> Iterator[AnyProblem]:
    for case in itertools.chain(*SUITES.values()):
        if isinstance(case, Convolution):
            layer = candidates.problem_of(case, tf32=True)
            yield from gradients_of(layer) if is_backward(case) else [layer]


def timed(problem: AnyProblem, offers: list[Offer]) -> Sample:
    """Each result must agree with the first."""
    times, first = {}, None
    tensors = candidates.random_operands(problem, torch.device("cuda"))
    torch.backends.cudnn.allow_tf32 = problem.tf32
    for offer in offers:
        run = candidates.runner(problem, offer.plan, tensors)
        result = run()
        first = result if first is None else first
        norms = (
            torch.linalg.vector_norm(each, dtype=torch.float32) for each in (result - first, first)
        )
        assert next(norms) <= 0.02 * next(norms), (problem, offer.cost.kernel)
        samples = (timer.device_time(lambda run=run: run).ms for _ in range(3))  # type: ignore[misc]
        times[offer.cost.kernel] = round(1e3 * median(samples), 1)
    return Sample(problem, times)


def line(sample: Sample) -> str:
    return json.dumps([type(sample[0]).__name__, *sample], default=str, separators=(",", ":"))


def read(path: Path) -> tuple[GpuSpec, list[Sample]]:
    architecture, *rows = map(json.loads, path.read_text("utf-8").splitlines())
    kinds = {kind.__name__: kind for kind in (Problem, WgradProblem)}
    return SPECS[architecture], [
        Sample(typed(kinds[kind], fields), *rest) for kind, fields, *rest in rows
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
    chosen = ((rank(each.problem, gpu, "auto")[0][0].cost.kernel, each.times) for each in samples)
    return [times[kernel] / min(times.values()) for kernel, times in chosen if kernel in times]


def rounded(launch: float, compute: float, memory: float) -> Fit:
    """As the spec will hold it, since rounding afterwards would overturn close choices."""
    return Fit(int(round(launch, -2)), round(compute, 2), round(memory, 2))


def fits_of(names: list[str], logs: Any) -> dict[str, Fit]:
    """From the logarithms of their ratios to the defaults. A constant has one for each column."""
    rows = numpy.exp(logs).reshape(len(names), 3, -1) * numpy.c_[list(Fit())]
    return {name: Fit(*row) for name, row in zip(names, rows, strict=True)}


def fit(gpu: GpuSpec, samples: list[Sample]) -> dict[str, Fit]:
    """Least squares on the logarithms of the times, and of what each wrong ranking would lose.

    A sample's first kernel is the one that was chosen when it was measured. Leaving it for a slower
    one counts for more than missing a faster one. So does leaving cuDNN for a slower Triton kernel,
    which is the choice on other GPUs. Outliers are discounted, as cuDNN is erratic.
    """
    costs: list[Cost] = []
    cycles: list[float] = []
    pairs = []
    for problem, times, _ in samples:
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

    def errors(logs: Any, ranking: float) -> Any:
        """For each column of `logs` at once, which gives all derivatives in one pass."""
        spec = replace(gpu, fits=fits_of(names, logs))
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
    return {name: rounded(*numpy.ravel(found)) for name, found in fits_of(names, best).items()}


def penalties(gpu: GpuSpec, sample: Sample, costs: list[Cost]) -> Any:
    """What choosing each candidate would lose. One that was not timed is taken to be slow."""
    cycles = {kernel: time * gpu.gigahertz * 1e3 for kernel, time in sample.times.items()}
    felt = {c.kernel: cycles[c.kernel] + c.host_cycles(gpu) for c in costs if c.kernel in cycles}
    first = next(iter(cycles))
    slower = numpy.log([felt.get(cost.kernel, 1.2 * felt[first]) / felt[first] for cost in costs])
    over = numpy.array([cycles.get(cost.kernel, math.inf) / cycles[first] - 1.02 for cost in costs])
    regressed = sample.is_pinned * (over > 0) * (50 + 400 * numpy.minimum(over, 0.1))
    return slower + 20 * numpy.maximum(slower - 0.02, 0) + regressed


def polished(gpu: GpuSpec, samples: list[Sample], steps: int = 1_000_000) -> dict[str, Fit]:
    """Anneal each kernel's constants towards better choices, without straying far from `fit`'s.

    That cannot see the candidates that were not timed, and only approximates a choice.
    """
    cycles, lost = numpy.full((2, len(samples), len(FORWARD)), numpy.inf)
    places = defaultdict(list)
    for row, sample in enumerate(samples):
        offers = rank(sample.problem, gpu, "auto")[0]
        lost[row, : len(offers)] = penalties(gpu, sample, [offer.cost for offer in offers])
        for column, (total, cost, _) in enumerate(offers):
            cycles[row, column] = total
            others = total - cost._replace(passes=()).cycles(gpu)
            places[cost.key].append((row, column, cost.compute, cost.traffic, others))
    tables = {key: numpy.array(places[key]).T for key in gpu.fits if key in places}
    drifts, draw = dict.fromkeys(tables, numpy.zeros(3)), numpy.random.default_rng(0)

    def moved(key: str, drift: Any) -> Fit:
        return rounded(*gpu.fits[key] * numpy.exp(drift))

    for step, key in enumerate(draw.choice(list(tables), steps)):
        (rows, columns), (compute, traffic, others) = tables[key][:2].astype(int), tables[key][2:]
        nudge = draw.normal(size=3) * draw.choice([0.02, 0.06, 0.15]) * (draw.random(3) < 0.6)
        drift, tried = drifts[key] + nudge, cycles[rows]
        before = lost[rows, tried.argmin(1)].sum() + 20 * drifts[key] @ drifts[key]
        spec = replace(gpu, fits={key: moved(key, drift)})
        tried[range(len(rows)), columns] = Cost(key, compute, traffic=traffic).cycles(spec) + others
        after = lost[rows, tried.argmin(1)].sum() + 20 * drift @ drift
        if after - before <= draw.exponential(5 * (1 - step / steps) ** 2):
            cycles[rows], drifts[key] = tried, drift
    return {**gpu.fits, **{key: moved(key, drift) for key, drift in drifts.items()}}


def fit_guarded(gpu: GpuSpec, samples: list[Sample]) -> dict[str, Fit]:
    """Fit each time as a multiple of the direct kernel's, whose own constants stay as they are.

    Long layers run at the power limit, which the direct kernels' constants know little of.
    """
    costs, cycles = [], []
    for problem, times, _ in samples:
        offers = [each for each in rank(problem, gpu, "auto")[0] if each.cost.kernel in times]
        direct = next(each for each in offers if not each.cost.kernel.startswith(_GUARDED))
        for cost in (each.cost for each in offers if each.cost.kernel.startswith(_GUARDED)):
            costs.append(cost)
            cycles.append(direct.cost.cycles(gpu) * times[cost.kernel] / times[direct.cost.kernel])
    names = sorted({cost.key for cost in costs})

    def errors(logs: Any) -> Any:
        spec = replace(gpu, fits={**gpu.fits, **fits_of(names, logs)})
        modelled = numpy.ravel([cost.cycles(spec) for cost in costs])
        return numpy.r_[numpy.log(modelled) - numpy.log(cycles), logs / 20]

    best = least_squares(errors, numpy.zeros(3 * len(names)), loss="soft_l1", f_scale=0.1).x
    return {name: rounded(*numpy.ravel(found)) for name, found in fits_of(names, best).items()}


def is_guarded(sample: Sample) -> bool:
    return isinstance(sample.problem, Problem) and sample.problem.algorithm == "any"


def main(command: str, path: Path) -> None:
    if command != "measure":
        gpu, samples = read(path)
        samples = [each for each in samples if is_guarded(each) == (command == "fit-guarded")]
        if command == "fit":
            fits = polished(replace(gpu, fits={**gpu.fits, **fit(gpu, samples)}), samples)
        else:
            fits = fit_guarded(gpu, samples)
        for name, found in fits.items():
            print(f'"{name}": Fit({found.launch}, {found.compute:.2f}, {found.memory:.2f}),')
        return
    gpu = describe(torch.device("cuda", 0))
    with path.open("w") as file:
        print(json.dumps(gpu.architecture), file=file)
        drawn = (each for seed in range(120) for each in random_problems(random.Random(seed)))
        are_pinned = dict.fromkeys(drawn, False) | dict.fromkeys(suite_problems(), True)
        for seed in range(40):
            are_pinned |= dict.fromkeys(guarded_problems(random.Random(seed)), False)
        for problem, is_pinned in are_pinned.items():
            sample = timed(problem, rank(problem, gpu, "auto")[0])._replace(is_pinned=is_pinned)
            print(line(sample), file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
