"""Every layer of real networks that voxkern has an op for, with how often a call runs it.

workloads.jsonl also holds the performance cases of ggml, and reductions like those of Caffe2.
"""

import json
from dataclasses import replace
from pathlib import Path

from voxkern.bench.cases.case import Case
from voxkern.bench.cases.convolutions import Convolution
from voxkern.bench.cases.memory_ops import Reduction
from voxkern.bench.cases.rows import OPS, written_cases


def _read() -> dict[str, list[Case]]:
    suites: dict[str, list[Case]] = {}
    for line in Path(__file__).with_suffix(".jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        workload, trains = row.pop("workload"), row.pop("trains")
        flat = row["op"] == "permute" or (OPS[row["op"]] is Reduction and len(row["input"]) <= 3)
        row["layout"] = "contiguous" if flat else "channels_last"
        suites.setdefault(f"layers-{workload}", []).extend(written_cases(row, trains))
    return suites


WORKLOADS = _read()

# As ggml runs them: contiguous fp32 data, and fp16 weights.
GGML_3D = tuple(
    replace(case, dtype="float32", layout="contiguous", weight_dtype="float16")
    for case in WORKLOADS["layers-ggml"]
    if isinstance(case, Convolution) and case.op == "conv3d"
)
