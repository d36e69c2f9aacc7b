"""What a run found, and its file. docs/benchmark.md describes the format."""

import functools
import json
import statistics
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from voxkern.bench.cases import Case
from voxkern.bench.limits import Limits
from voxkern.bench.training import TrainingCase
from voxkern.bench.vaes import VaeCase
from voxkern.runtime.files import write_atomically

FORMAT_VERSION = 1

ModelCase = VaeCase | TrainingCase
Kind = TypeVar("Kind", Case, ModelCase)


@dataclass
class Result:
    """One contender on one case. Only a right result is timed."""

    contender: str
    status: str  # "right", "wrong" or "refused"
    backend: str = ""  # that ran; "torch" also where `auto` left the case to PyTorch
    kernel: str = ""
    reason: str = ""  # for refusing, or for leaving the case to PyTorch
    rms_error: float | None = None
    samples_ms: list[float] = field(default_factory=list)
    host_us: float | None = None
    peak_bytes: int | None = None

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith("voxkern")

    @property
    def median_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        if len(self.samples_ms) < 2:
            return 0.0
        low, median, high = statistics.quantiles(self.samples_ms, method="inclusive")
        return (high - low) / median


@dataclass
class ModelResult(Result):
    """Its samples are wall times."""

    first_call_s: float | None = None


@dataclass(frozen=True)
class Measurement(Generic[Kind]):
    suite: str
    case: Kind
    results: list[Result]

    @property
    def baseline(self) -> Result | None:
        """PyTorch in its faster mode, compiled ones included."""
        timed = [result for result in self.results if result.samples_ms and not result.is_ours]
        return min(timed, key=lambda result: result.median_ms, default=None)

    @functools.cached_property
    def stored(self) -> dict[str, Any]:
        """Kept, as a run is saved again after each case."""
        return {"suite": self.suite, **asdict(self.case), "results": [*map(asdict, self.results)]}


@dataclass(frozen=True)
class Run:
    started: str
    gpu: str | None
    versions: dict[str, str]
    limits: Limits | None
    measurements: list[Measurement[Any]] = field(default_factory=list)

    def save(self, path: Path) -> None:
        header = asdict(replace(self, measurements=[]))
        del header["measurements"]
        cases = [found.stored for found in self.measurements]
        document = {"format": "voxkern-bench", "version": FORMAT_VERSION, **header, "cases": cases}
        write_atomically(path, (json.dumps(document, allow_nan=False) + "\n").encode())
