"""What `voxkern tune` gains on whole models, as a CSV file.

voxkern tune nnunet wan2.1-decode && python benchmarks/tuned.py nnunet wan2.1-decode

A process reads the tuned file once, so each model runs in one with it, and in one without.
"""

import csv
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from statistics import median

import torch
from posing import accelerated, wall_ms, warm_calls
from tables import MODELS

from voxkern.bench.measure.worker import WorkerProcess

_ROUNDS = 24


class Model:
    def __init__(self, name: str, is_tuned: bool) -> None:
        os.environ["VOXKERN_TUNED"], torch.backends.cudnn.benchmark = str(int(is_tuned)), True
        (self._call,) = warm_calls(name, [accelerated]).values()

    def wall_ms(self) -> float:
        return wall_ms(self._call)


def in_turns(workers: Sequence[WorkerProcess]) -> list[float]:
    rounds = [[each.ask(Model.wall_ms)(None) for each in workers] for _ in range(_ROUNDS)]
    return list(map(median, zip(*rounds, strict=True)))


def main(names: Sequence[str]) -> None:
    with ExitStack() as stack:
        ways = product(names, (False, True))
        workers = [stack.enter_context(WorkerProcess(Model, *way)) for way in ways]
        for answer in [each.ask(Model.wall_ms) for each in workers]:  # they compile side by side
            answer(None)
        times = in_turns(workers)
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["Model", "Untuned, ms", "Tuned, ms", "Ratio"])
    for name, untuned, tuned in zip(names, times[::2], times[1::2], strict=True):
        table.writerow([MODELS[name], f"{untuned:.1f}", f"{tuned:.1f}", f"{untuned / tuned:.2f}"])


if __name__ == "__main__":
    main(sys.argv[1:])
