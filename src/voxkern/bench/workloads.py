"""Every layer of real networks that voxkern has an op for, with how often a call runs it.

workloads.jsonl also holds the performance cases of ggml, and reductions like those of Caffe2.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from voxkern.bench.cases import Case, Normalization, Permutation, Pooling, Reduction
from voxkern.bench.convolutions import Convolution, ConvolutionGradients


def _cases(op: str, trains: bool, **sizes: Any) -> Iterator[Case]:
    """A network that trains has each layer's backward pass too."""
    name = f"{op} {_text(sizes['input'])}"
    if op.startswith("conv"):
        name += f" * {_text(sizes['weight'])}" + f" / {_text(sizes['stride'])}" * (
            max(sizes["stride"]) > 1
        )
        layer = Convolution(name, op, layout="channels_last", **sizes)
        yield layer
        if trains:
            yield replace(ConvolutionGradients(**asdict(layer)), name=f"{name} backward")
    elif op.endswith("norm"):
        yield Normalization(
            name, op, activation=None, backward=trains, layout="channels_last", **sizes
        )
    elif op == "max_pool3d":
        yield Pooling(name, op, backward=trains, layout="channels_last", **sizes)
    elif op == "permute":
        yield Permutation(f"{name} to {_text(sizes['dims'])}", op, **sizes)
    else:
        layout = "channels_last" if len(sizes["input"]) > 3 else "contiguous"
        yield Reduction(f"{name} over {_text(sizes['dims'])}", op, layout=layout, **sizes)


def _text(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _read() -> dict[str, list[Case]]:
    suites: dict[str, list[Case]] = {}
    for line in Path(__file__).with_suffix(".jsonl").read_text("utf-8").splitlines():
        row: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(line).items()}
        suites.setdefault(f"layers-{row.pop('workload')}", []).extend(_cases(**row))
    return suites


WORKLOADS = _read()

# As ggml runs them: contiguous fp32 data, and fp16 weights.
GGML_3D = tuple(
    replace(case, dtype="float32", layout="contiguous", weight_dtype="float16")
    for case in WORKLOADS["layers-ggml"]
    if isinstance(case, Convolution) and case.op == "conv3d"
)
