"""What a run found. docs/result-files.md describes each field."""

import statistics
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from voxkern.bench import uncertainty
from voxkern.bench.cases.case import Case
from voxkern.bench.cases.contenders import PEER_NAMES
from voxkern.bench.cases.rows import AnyCase
from voxkern.bench.parsing import Float, Int
from voxkern.bench.uncertainty import Ratio

Status = Literal["right", "wrong", "crashed", "hung", "refused", "unchecked"]
FAULTS = "wrong", "crashed", "hung"
SAMPLES_PER_TURN = 3  # an op's samples in each round. Readers group stored samples by it.
Milliseconds = Annotated[float, Meta(ge=1e-9, le=2.0**63)]
Rate = Annotated[float, Meta(ge=1, le=2.0**63)]


@dataclass
class Result:
    """One contender on one case. `voxkern bench` times only results that are right."""

    contender: str
    status: Status
    backend: str = ""  # the backend that ran: "torch" also where `auto` fell back to PyTorch
    kernel: str = ""
    reason: str = ""  # explains the status, or the fallback to PyTorch
    rms_error: Float | None = None
    samples_ms: list[Milliseconds] = field(default_factory=list)
    host_us: Float | None = None
    peak_bytes: Int | None = None
    scratch_bytes: Int | None = None
    first_call_s: Float | None = None
    waits: bool = False  # the call synchronizes, so its samples include host time

    @property
    def is_peer(self) -> bool:
        return self.contender in PEER_NAMES

    @property
    def is_left_to_pytorch(self) -> bool:
        return self.backend == "torch" and not self.is_peer

    @property
    def median_ms(self) -> float:
        return statistics.median(self.samples_ms)

    def disqualify(self, status: Status, reason: str) -> None:
        self.status, self.reason, self.samples_ms = status, reason, []
        self.host_us = self.peak_bytes = self.scratch_bytes = self.first_call_s = None


@dataclass(frozen=True)
class Measurement:
    suite: str
    case: AnyCase
    results: list[Result]
    baseline: str | None = None  # a contender's name, or None for PyTorch's best
    throttled: list[str] = field(default_factory=list)  # why the GPU lowered its clocks

    @property
    def rivals(self) -> list[Result]:
        """The timed results of which the fastest is the baseline."""
        return [
            result
            for result in self.results
            if result.samples_ms
            and (result.contender == self.baseline if self.baseline else result.is_peer)
        ]

    @property
    def best(self) -> Result | None:
        return min(self.rivals, key=lambda result: result.median_ms, default=None)

    def rounds(self, result: Result) -> list[float]:
        """The median of a result's samples in each round."""
        turn, samples = SAMPLES_PER_TURN if isinstance(self.case, Case) else 1, result.samples_ms
        return [statistics.median(samples[at : at + turn]) for at in range(0, len(samples), turn)]

    def ratio(self, result: Result) -> Ratio | None:
        best = self.best
        if best is None or result is best or not result.samples_ms:
            return None
        rivals = [self.rounds(rival) for rival in self.rivals if rival is not result]
        return uncertainty.paired(best.median_ms / result.median_ms, self.rounds(result), rivals)


@dataclass(frozen=True)
class Limits:
    """The measured rates of a large copy and of cuBLAS's matmul. A kernel can exceed them."""

    copy_bytes_per_s: Rate  # read plus written
    matmul_flops_per_s: Rate  # bfloat16

    def flops_per_s(self, case: Case) -> float:
        """Tensor cores multiply TF32 at half the rate."""
        return self.matmul_flops_per_s / (2 if case.dtype == "float32" else 1)

    def floor_ms(self, case: Case, kernel: str = "") -> float:
        """The longer of the times for the bytes at a copy's rate and the FLOPs at cuBLAS's."""
        computing = case.flops_on(kernel) / self.flops_per_s(case)
        return 1e3 * max(case.bytes / self.copy_bytes_per_s, computing)


@dataclass(frozen=True)
class Run:
    started: str
    gpu: str | None
    versions: dict[str, str]
    limits: Limits | None
    measurements: list[Measurement] = field(default_factory=list)
    method: Literal["voxkern", "ggml"] = "voxkern"
    notes: list[str] = field(default_factory=list)  # what was left out, or could not be known

    @property
    def suites(self) -> dict[str, list[Measurement]]:
        suites: dict[str, list[Measurement]] = {}
        for found in self.measurements:
            suites.setdefault(found.suite, []).append(found)
        return suites

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.notes)
        if throttled := [found.throttled for found in self.measurements if found.throttled]:
            causes = ", ".join(sorted({cause for causes in throttled for cause in causes}))
            warnings.append(
                f"the GPU's clocks were throttled during {len(throttled)} of "
                f"{len(self.measurements)} cases, by {causes}"
            )
        results = (result for found in self.measurements for result in found.results)
        for name in dict.fromkeys(result.contender for result in results if result.waits):
            warnings.append(f"{name} waits for the GPU, so its device time holds some host time")
        return warnings
