"""Whether voxkern is faster on this GPU: a few typical cases, checked and timed as in `bench`."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from voxkern.bench.cases.blocks import BlocksCase, SmallUnetCase
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.contenders import MODES, SHIPPED, Contender
from voxkern.bench.cases.convolutions import Convolution
from voxkern.bench.cases.rows import Row, convolution_row, is_backward, written_cases
from voxkern.bench.measure.candidates import gradients_of, problem_of
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.measure.runner import Rules, Runner
from voxkern.bench.measure.sampling import MIN_ROUNDS, Budget
from voxkern.bench.measure.whole_models import measure_model
from voxkern.bench.measure.worker import InProcess
from voxkern.bench.reports import words
from voxkern.bench.results import Measurement, Result, Run
from voxkern.conv.select import select
from voxkern.runtime.device import describe
from voxkern.runtime.launch_plan import LaunchPlan


def _layer(name: str, row: Row, trains: bool = False) -> list[Case]:
    row |= {"name": f"{name} {row['input'][1]} to {row['weight'][0]}", "layout": "channels_last"}
    return written_cases(row | {"dtype": "float16" if trains else "bfloat16"}, trains)


LAYERS = [
    *_layer("video VAE 3x3x3", convolution_row((1, 128, 4, 160, 160), 128)),
    *_layer("image VAE 3x3", convolution_row((1, 256, 256, 256), 256)),
    *_layer("VAE head 3x3x3", convolution_row((1, 128, 4, 256, 256), 3)),
    *_layer("U-Net 3x3x3", convolution_row((2, 32, 64, 64, 64), 32), trains=True),
    *_layer("depthwise 7x7", convolution_row((32, 96, 56, 56), 96, (7, 7), groups=96), trains=True),
]
MODELS = [
    BlocksCase("two VAE blocks, inference", "blocks", (1, 128, 9, 192, 192), "bfloat16"),
    SmallUnetCase(
        "small U-Net, training step", "unet", (2, 1, 80, 80, 80), config={"channels": 32}
    ),
]
OURS = Contender.ours("auto")
_MODEL_ROUNDS = 2 * MIN_ROUNDS  # a model has one sample in each, and it is cheap
_HEADINGS = "case", "voxkern ms", "PyTorch ms", "speed-up", "verdict", "kernel"
_REMARKS = (
    "PyTorch is eager, at its best of cuDNN's default and benchmark modes. For the two models, "
    "it is the faster of the model as shipped and of channels-last in benchmark mode.",
    "Layers are in GPU time, and models in wall time. Each result was checked first.",
)


def tuning(device: torch.device) -> str:
    if kinds := len(describe(device).tuned):
        return f"Tuned results: in use, for {kinds} kinds of layer"
    return "Tuned results: " + ("off" if os.environ.get("VOXKERN_TUNED") == "0" else "none in use")


def measure(device: torch.device, track: Callable[[Sequence[Any], str], Iterable[Any]]) -> Run:
    compiling = [each for plan in _plans(device) for each in plan.begin_compiling()]
    with Runner(Rules([OURS], budget=Budget(MIN_ROUNDS))) as runner:
        run = runner.begin()
        concurrent.futures.wait(compiling)  # the workers then find the kernels on disk
        run.measurements.extend(runner.measure("layers", case) for case in track(LAYERS, "Layers"))
    # A process for each way to run a model would take longer to start than all of the rest.
    lineup, budget = [OURS, SHIPPED, MODES["tuned"]], Budget(_MODEL_ROUNDS)
    for case in track(MODELS, "Models"):
        empty = Measurement("models", case, [])
        run.measurements.append(measure_model(empty, lineup, budget, Clocks(None), InProcess))
    return run


def _plans(device: torch.device) -> Iterable[LaunchPlan]:
    for case in LAYERS:
        assert isinstance(case, Convolution)
        layer = problem_of(case, tf32=False)
        for problem in gradients_of(layer) if is_backward(case) else [layer]:
            if isinstance(plan := select(problem, describe(device), "auto"), LaunchPlan):
                yield plan


def table(run: Run) -> words.Table:
    rows = list(map(_row, run.measurements))
    return words.Table("voxkern beside PyTorch", _HEADINGS, rows, range(1, 4), _REMARKS)


def verdict(run: Run) -> str:
    """One line that counts every case."""
    ratios = collections.defaultdict(list)
    for found in run.measurements:
        ratios[_verdict(found)].append(found.ratio(_ours(found)))
    parts = []
    for name, each in sorted(ratios.items(), key=lambda item: item[0] != "faster"):
        values = sorted(ratio.value for ratio in each if ratio and name in ("faster", "slower"))
        ends = dict.fromkeys(f"{value:.2f}x" for value in values[:1] + values[-1:])
        parts.append(f"{len(each)} {name}" + f" ({' to '.join(ends)})" * bool(ends))
    return f"Of {len(run.measurements)} cases on this GPU: {', '.join(parts)}."


def _ours(found: Measurement) -> Result:
    return next(result for result in found.results if result.contender == OURS.name)


def _verdict(found: Measurement) -> str:
    ours = _ours(found)
    if ours.status != "right":
        return ours.status
    if ours.is_left_to_pytorch:
        return "left to PyTorch"
    return words.ratio_cells(ratio)[2] if (ratio := found.ratio(ours)) else "not compared"


def _row(found: Measurement) -> list[str]:
    ours, best = _ours(found), found.best
    times = [words.milliseconds(r.median_ms) if r and r.samples_ms else "" for r in (ours, best)]
    ratio = None if ours.is_left_to_pytorch else found.ratio(ours)
    kernel = ours.kernel or ours.reason or "accelerate"
    if ours.status != "right":
        kernel = ours.reason
    elif ours.kernel and ours.reason:  # one gradient is ours, and the other is not
        kernel += ", and PyTorch's"
    speed_up = words.ratio_cells(ratio)[0] if ratio else ""
    return [words.title(found.case), *times, speed_up, _verdict(found), kernel]
