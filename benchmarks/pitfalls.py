"""Ways to time a convolution badly that `voxkern bench` never takes. Needs a GPU.

Each pitfall is a suite, whose results are the careless ways and then that of `voxkern bench`.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import typer

from voxkern.bench.cases.case import Case
from voxkern.bench.cases.contenders import PYTORCH, Contender
from voxkern.bench.cases.data import Data
from voxkern.bench.cases.rows import written_cases
from voxkern.bench.files.result_file import ResultFile
from voxkern.bench.measure import timer
from voxkern.bench.measure.clocks import Clocks
from voxkern.bench.measure.op_worker import OpWorker
from voxkern.bench.measure.runner import Rules, Runner
from voxkern.bench.measure.sampling import Budget
from voxkern.bench.measure.worker import Failure
from voxkern.bench.reports import terminal, words
from voxkern.bench.reports.tables import run_tables
from voxkern.bench.results import Measurement, Result

Call = Callable[[], object]
SAMPLES = 15
SUSTAINED_S = 1.5


def layer(input: list[int], out_channels: int, taps: list[int], **options: Any) -> Case:
    weight, padding = [out_channels, input[1], *taps], [side // 2 for side in taps]
    row = {"op": f"conv{len(taps)}d", "input": input, "weight": weight, "padding": padding}
    return written_cases(row | {"layout": "channels_last"} | options)[0]


LARGE = layer([1, 256, 17, 128, 128], 256, [3, 3, 3])
POINTWISE = layer([16, 64, 56, 56], 64, [1, 1])
THIN = layer([2, 32, 20, 320, 256], 32, [1, 3, 3])
MIDDLING = layer([2, 64, 64, 64, 64], 64, [3, 3, 3])


def call_of(case: Case, zeros: bool = False) -> Call:
    tensors = case.tensors(torch.device("cuda"), Data(0))
    call = case.prepare(case.pytorch, [tensor * (not zeros) for tensor in tensors])
    torch.cuda.synchronize()
    return call


def sampled(name: str, ms: Callable[[], float]) -> Result:
    return Result(name, "unchecked", samples_ms=[round(ms(), 5) for _ in range(SAMPLES)])


def carefully(name: str, call: Call) -> Result:
    call()
    return sampled(name, lambda: timer.device_time(lambda: call).ms)


def in_a_loop(call: Call, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(10_000_000)  # while the host queues the calls
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / calls


def cache() -> Measurement:
    call = call_of(POINTWISE)
    careful = carefully("voxkern bench", call)
    warm = sampled("repeats on the same buffers", lambda: in_a_loop(call, 100))
    return Measurement("cache", POINTWISE, [warm, careful])


def baselines(runner: Runner) -> Iterator[Measurement]:
    found, call = runner.measure("mode", THIN), call_of(THIN)
    call()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        late = carefully("benchmark mode, set after a first call", call)
    yield replace(found, results=[late, *found.results])

    single, results = replace(MIDDLING, dtype="float32"), []
    for name in ("fp32", "TF32"):
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=name == "TF32"):
            results.append(carefully(name, call_of(single)))
    yield Measurement("precision", single, results)


def power() -> Measurement:
    """Last, as it heats the GPU."""
    clocks = Clocks(str(torch.cuda.get_device_properties().uuid))
    found = Measurement("power", LARGE, [])
    careful = carefully("voxkern bench", call_of(LARGE))
    for data in ("zeros", "random data"):
        call, samples, end = call_of(LARGE, data == "zeros"), [], time.monotonic() + SUSTAINED_S
        while time.monotonic() < end:
            samples.append(round(in_a_loop(call, 20), 5))
            found.throttled.extend(set(clocks.throttling()) - set(found.throttled))
        found.results.append(
            Result(f"a loop on {data}", "unchecked", samples_ms=samples[-SAMPLES:])
        )
    found.results.append(careful)
    return found


def skips_a_voxel(*arguments: Any) -> torch.Tensor:
    result = torch.conv3d(*arguments)
    result[-1, :, -1, -1, -1] = 0
    return result


def check() -> Measurement:
    worker, kernel = OpWorker(False), Contender("__main__:skips_a_voxel", is_user_kernel=True)
    worker.load_kernel(kernel.name)
    try:
        result = worker.check(LARGE, kernel)
    except Failure as failure:
        result = Result("one voxel left at zero", failure.status, reason=failure.reason)
    return Measurement("check", LARGE, [result, worker.check(LARGE, PYTORCH)])


def main(json_file: Path) -> None:
    file = ResultFile(json_file)
    with Runner(Rules([], budget=Budget(rounds=5))) as runner:
        run = runner.begin()
        run.notes.append("most of these times are taken badly on purpose")
        run.measurements.extend([cache(), *baselines(runner), check(), power()])
    file.finish(run)
    terminal.show([words.hardware(run)], run_tables(run), run.warnings)


if __name__ == "__main__":
    typer.run(main)
