"""A test of `voxkern bench` itself: how often it tells a kernel from itself, and from a slower one.

Needs a GPU. Each contender has a process of its own, as any user kernel does. The exit status is 1
if over 5% of the verdicts on either are mistaken.
"""

import math
import random
import statistics
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

from voxkern.bench.cases.case import Case
from voxkern.bench.cases.contenders import Contender
from voxkern.bench.cases.rows import AnyCase, written_cases
from voxkern.bench.files.result_file import ResultFile
from voxkern.bench.measure import timer
from voxkern.bench.measure.runner import Rules, Runner
from voxkern.bench.results import Limits
from voxkern.bench.totals import pairs_of

KERNEL, TWIN, SLOWED = "referee:kernel", "referee:twin", "referee:slowed"
SLOWDOWN = 1.05
# Ranges of `floor_ms`. A spin's own launch takes microseconds, so only the long cases are slowed.
SUITES = {"long": (0.025, 0.25), "short": (0.0002, 0.025)}
_SIZING = Limits(3e12, 8e14)  # fixed, so that every GPU gets the same cases

_spins: dict[Any, int] = {}


def kernel(input: Tensor, *arguments: Any) -> Tensor:
    return (torch.conv2d if input.dim() == 4 else torch.conv3d)(input, *arguments)


twin = kernel


def slowed(input: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    """The kernel, and then a spin. Its length is fitted on a shape's first call."""

    def with_spin(cycles: int) -> Tensor:
        result = kernel(input, weight, *arguments)
        if cycles:
            torch.cuda._sleep(cycles)
        return result

    def ms(cycles: int) -> float:
        return statistics.median(timer.take(lambda: lambda: with_spin(cycles)).ms for _ in range(7))

    key = input.shape, weight.shape, input.stride(), input.dtype, arguments
    if key not in _spins:
        with_spin(1)
        plain, short, long = ms(0), ms(1), ms(100_001)
        _spins[key] = max(round((SLOWDOWN * plain - short) / (long - short) * 100_000), 1)
    return with_spin(_spins[key])


class UserKernelsOnly(Rules):
    def lineup(self, case: AnyCase, timed: bool) -> list[Contender]:
        is_long = isinstance(case, Case) and _SIZING.floor_ms(case) >= SUITES["long"][0]
        return [who for who in self.contenders if is_long or who.name != SLOWED]


def random_cases(min_ms: float, max_ms: float) -> Iterator[Case]:
    draw = random.Random(0)
    while True:
        rank, channels = draw.choice((2, 3)), draw.choices((32, 48, 64, 96, 128, 256, 320), k=2)
        size = [draw.randint(6, 200 if rank == 2 else 56) for _ in range(rank)]
        (case,) = written_cases(
            {
                "op": f"conv{rank}d",
                "input": [draw.choice((1, 2, 4, 8)), channels[0], *size],
                "weight": [channels[1], channels[0], *[taps := draw.choice((1, 3, 3, 3))] * rank],
                "stride": draw.choice((1, 1, 1, 2)),
                "padding": taps // 2,
                "dtype": draw.choice(("bfloat16", "float16", "float32")),
                "layout": draw.choice(("contiguous", "channels_last")),
            }
        )
        if min_ms <= _SIZING.floor_ms(case) < max_ms:
            yield case


def main(json_file: Path, long: int = 100, short: int = 50) -> None:
    user_kernels = [Contender(name, is_user_kernel=True) for name in (KERNEL, TWIN, SLOWED)]
    file, passed = ResultFile(json_file), True
    with Runner(UserKernelsOnly(user_kernels, baseline=KERNEL)) as runner:
        run = runner.begin()
        for suite, count in (("long", long), ("short", short)):
            for case in islice(random_cases(*SUITES[suite]), count):
                run.measurements.append(runner.measure(suite, case))
                file.save(run)
            for name, truth in {TWIN: "no difference", SLOWED: "slower"}.items():
                if count and (name == TWIN or suite == "long"):
                    ratios = [pair.ratio for pair in pairs_of(run.suites[suite], name)]
                    right = sum(ratio.verdict == truth for ratio in ratios)
                    middle = statistics.median([1 / ratio.value for ratio in ratios] or [math.nan])
                    print(
                        f"{suite}, {name}: {truth} in {right} of {count}, at {middle:.3f}x the time"
                    )
                    passed &= right >= 0.95 * count
        file.finish(run)
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
