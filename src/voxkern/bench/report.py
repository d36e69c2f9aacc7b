"""A run as tables for the terminal."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from voxkern.bench.cases import Case
from voxkern.bench.limits import Limits
from voxkern.bench.results import Measurement, ModelCase, ModelResult, Result, Run
from voxkern.bench.workloads import WORKLOADS

_LEAST_JUDGED_MS = 0.05  # a shorter layer is mostly its launch


def render(run: Run) -> Iterator[RenderableType]:
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    if run.limits:
        copy, matmul = run.limits.copy_bytes_per_s / 1e12, run.limits.matmul_flops_per_s / 1e12
        yield Text(f"{run.gpu}: copy {copy:.2f} TB/s, matmul {matmul:.0f} TFLOP/s. {versions}")
    else:
        yield Text(
            f"No GPU: small cases were checked in Triton's interpreter, not timed. {versions}"
        )
    for suite in dict.fromkeys(found.suite for found in run.measurements):
        measurements = [found for found in run.measurements if found.suite == suite]
        if isinstance(measurements[0].case, ModelCase):
            yield _model_table(suite, measurements)
            continue
        yield _table(suite, measurements, run.limits)
        if run.limits:
            yield from map(Text, _summaries(measurements, run.limits))
            if suite in WORKLOADS:
                yield from map(Text, _workload_summaries(measurements))


def _table(suite: str, measurements: Sequence[Measurement[Case]], limits: Limits | None) -> Table:
    table = Table("case", "contender", title=suite, title_justify="left", box=box.SIMPLE_HEAD)
    rate = "TFLOP/s" if measurements[0].case.flops else "GB/s"
    timed = "ms", "spread", "ratio", rate, "of limit", "host µs", "peak MB"
    for heading in timed if limits else ("check", "RMS error"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("kernel")
    for found in measurements:
        for index, result in enumerate(found.results):
            figures = _timed_cells(found, result, limits) if limits else _checked_cells(result)
            cells = ("" if index else found.case.name, result.contender, *figures, _kernel(result))
            table.add_row(*map(Text, cells), style=_style(result))
    return table


def _model_table(suite: str, measurements: Sequence[Measurement[ModelCase]]) -> Table:
    table = Table("case", "contender", title=suite, title_justify="left", box=box.SIMPLE_HEAD)
    headings = ["check", "RMS error"]
    if any(found.baseline for found in measurements):
        headings += ["ms", "spread", "ratio", "first call s", "peak GB"]
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for found in measurements:
        for index, result in enumerate(found.results):
            cells = ["" if index else found.case.name, result.contender, *_checked_cells(result)]
            if isinstance(result, ModelResult) and result.peak_bytes:
                cells += _speed_cells(found, result)
                cells += [f"{result.first_call_s:.1f}", f"{result.peak_bytes / 1e9:.2f}"]
            table.add_row(*map(Text, cells), style=_style(result))
            if result.reason:
                table.caption = Text(f"{result.contender}: {result.reason}")
    return table


def _style(result: Result) -> str | None:
    return "bold red" if result.status == "wrong" else None if result.is_ours else "dim"


def _speed_cells(found: Measurement[Any], result: Result) -> tuple[str, ...]:
    ratio = f"{found.baseline.median_ms / result.median_ms:.2f}x" if found.baseline else ""
    return f"{result.median_ms:.3f}", f"{result.spread:.1%}", ratio


def _checked_cells(result: Result) -> tuple[str, ...]:
    return result.status, "" if result.rms_error is None else f"{result.rms_error:.1e}"


def _timed_cells(found: Measurement[Case], result: Result, limits: Limits) -> tuple[str, ...]:
    if not result.samples_ms:
        return result.status, "", "", "", "", "", ""
    ms = result.median_ms
    return (
        *_speed_cells(found, result),
        f"{(found.case.flops / 1e9 or found.case.bytes / 1e6) / ms:.0f}",
        f"{limits.floor_ms(found.case) / ms:.0%}",
        f"{result.host_us:.0f}",
        "" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:.0f}",
    )


def _kernel(result: Result) -> str:
    left = result.is_ours and result.backend == "torch"
    return f"left to PyTorch: {result.reason}" if left else result.kernel or result.reason


def _summaries(measurements: Sequence[Measurement[Case]], limits: Limits) -> Iterator[str]:
    """Cases left to PyTorch are counted apart, never as wins."""
    for column in zip(*(found.results for found in measurements), strict=False):
        if not column[0].is_ours:
            continue
        timed = [
            (
                found.baseline.median_ms / result.median_ms,
                limits.floor_ms(found.case) / result.median_ms,
            )
            for found, result in zip(measurements, column, strict=True)
            if found.baseline and result.samples_ms and result.backend != "torch"
        ]
        parts = []
        if timed:
            ratios, shares = zip(*timed, strict=True)
            parts.append(
                f"{statistics.geometric_mean(ratios):.2f}x PyTorch's best in geometric mean "
                f"over {len(ratios)} cases, and {min(ratios):.2f}x at worst; "
                f"{statistics.geometric_mean(shares):.0%} of the limit, "
                f"and {min(shares):.0%} at worst"
            )
        counts = {
            "left to PyTorch": sum(result.backend == "torch" for result in column),
            "refused": sum(result.status == "refused" for result in column),
            "wrong": sum(result.status == "wrong" for result in column),
        }
        parts += [f"{count} {kind}" for kind, count in counts.items() if count]
        yield f"{column[0].contender}: {'; '.join(parts)}"


def _workload_summaries(measurements: Sequence[Measurement[Case]]) -> Iterator[str]:
    """Each layer weighs as much as it takes in one call of the network, whoever runs it."""
    for column in zip(*(found.results for found in measurements), strict=False):
        if not (column[0].is_ours and all(result.samples_ms for result in column)):
            continue
        ours = theirs = left = 0.0
        ratios = []
        for found, result in zip(measurements, column, strict=True):
            best, count = (found.baseline or result).median_ms, found.case.count
            ours += count * result.median_ms
            theirs += count * best
            left += count * result.median_ms * ("torch" in result.backend)
            if best > _LEAST_JUDGED_MS:
                ratios.append((best / result.median_ms, found.case.name))
        line = (
            f"{theirs / ours:.2f}x by time; {left / ours:.0%} of ours is wholly or partly PyTorch's"
        )
        if ratios:
            line += "; the worst layer over 50 µs is {1}, at {0:.2f}x".format(*min(ratios))
        yield f"{column[0].contender}: {line}"
