"""Cases from JSON rows: whole ones as we store them, and short ones as people write them."""

import json
import reprlib
from dataclasses import asdict, fields, replace
from typing import Any

from voxkern.bench.cases.case import Case, Sizes
from voxkern.bench.cases.convolutions import Convolution, ConvolutionGradients
from voxkern.bench.cases.memory_ops import Normalization, Permutation, Pooling, Reduction
from voxkern.bench.cases.training import InferenceCase, TrainingCase
from voxkern.bench.cases.vaes import VaeCase
from voxkern.bench.parsing import BadInput, decode

Row = dict[str, Any]
ModelCase = VaeCase | TrainingCase
AnyCase = Case | ModelCase

OPS: dict[str, type[Case]] = {
    **dict.fromkeys(("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"), Convolution),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "argmax", "argmin", "var_mean"), Reduction),
    **dict.fromkeys(("group_norm", "instance_norm", "batch_norm", "rms_norm"), Normalization),
    "max_pool3d": Pooling,
    "permute": Permutation,
}
MODEL_OPS = {"encode": VaeCase, "decode": VaeCase, "train": TrainingCase, "infer": InferenceCase}
_REMARKS = {"source", "use", "note"}  # keys that a short row may have, and that mean nothing here


def stored_case(row: Row) -> AnyCase:
    op = decode(str, row.get("op"), "op")
    if op in MODEL_OPS:
        model: ModelCase = decode(MODEL_OPS[op], row)
        return model
    if op not in OPS:
        raise BadInput(f"no op is named {reprlib.repr(op)}")
    backward = decode(bool, row.get("backward", False), "backward")
    kind = ConvolutionGradients if backward and OPS[op] is Convolution else OPS[op]
    case: Case = decode(kind, row)
    try:
        case.validate()
    except (ValueError, RuntimeError) as error:
        raise BadInput(str(error)) from None
    return case


def written_cases(row: Row, trains: bool = False) -> list[Case]:
    """Read a short row, with PyTorch's defaults and shorthands. `trains` adds the backward pass."""
    kind = OPS[row["op"]]
    known = {field.name for field in fields(kind)} | _REMARKS | {"backward"}
    if unknown := sorted(row.keys() - known):
        raise BadInput(f"{row['op']} has no argument {reprlib.repr(unknown[0])}")
    if row.get("backward") and kind in (Reduction, Permutation):
        raise BadInput(f"{row['op']} has no backward case")
    passes = [row.get("backward", trains)]
    if trains and kind is Convolution and "backward" not in row:
        passes = [False, True]

    cases = []
    for backward in passes:
        case = stored_case({"name": ""} | _completed(row) | {"backward": backward})
        assert isinstance(case, Case)
        name = case.name or case.shapes + " backward" * is_backward(case)
        cases.append(replace(case, name=name))
    return cases


def _completed(row: Row) -> Row:
    op, row = row["op"], dict(row)
    if "input" not in row:
        raise BadInput("input is missing")
    input = decode(list[int], row["input"], "input")
    if OPS[op] in (Convolution, Pooling):
        rank = 3 if op.endswith("3d") else 2
        row["input"] = [1] * (len(input) == rank + 1) + input  # an unbatched one
        defaults = {"stride": row.get("kernel", 1), "padding": 0, "dilation": 1}
        row = defaults | ({"output_padding": 0} if "transpose" in op else {}) | row
        for name in row.keys() & {"kernel", "stride", "padding", "dilation", "output_padding"}:
            if type(row[name]) is int:
                row[name] = [row[name]] * rank
        if row.get("weight_dtype") == row.get("dtype", "bfloat16"):
            del row["weight_dtype"]
        if op in ("conv2d", "conv3d") and type(row["padding"]) is list:
            row |= _padded_evenly(row["input"], row["padding"])
    elif OPS[op] is Normalization and op != "group_norm":
        row.pop("groups", None)
    elif "dims" in row:
        dims = decode(list[int], row["dims"], "dims")
        row["dims"] = [dim + len(input) * (dim < 0) for dim in dims]
    return row


def _padded_evenly(input: list[int], padding: list[Any]) -> Row:
    """PyTorch takes no (before, after) pairs, so their excess becomes part of the input."""
    pairs = [sides if type(sides) is list else [sides] for sides in padding]
    pairs = decode(list[list[int]], pairs, "padding")
    if len(pairs) != len(input) - 2 or not all(0 < len(sides) <= 2 for sides in pairs):
        raise BadInput("padding must have a number or a pair for each of the input's spatial axes")
    size = [n + max(sides) - min(sides) for n, sides in zip(input[2:], pairs, strict=True)]
    return {"input": input[:2] + size, "padding": list(map(min, pairs))}


def is_backward(case: AnyCase) -> bool:
    return getattr(case, "backward", case.op == "train")


def count_of(case: AnyCase) -> int:
    return case.count if isinstance(case, Case) else 1


def identity(case: AnyCase) -> str:
    """A key that is equal for cases that make the same call, whatever they are named."""
    row = {key: value for key, value in asdict(case).items() if key not in ("name", "count")}
    return json.dumps(row, sort_keys=True)


def convolution_row(
    input: Sizes, out_channels: int, taps: Sizes = (), stride: int = 1, groups: int = 1
) -> Row:
    """A short row for a layer that pads by half of its filter, whose sides are 3 by default."""
    taps = taps or (3,) * (len(input) - 2)
    return {
        "op": f"conv{len(taps)}d",
        "input": list(input),
        "weight": [out_channels, input[1] // groups, *taps],
        "stride": stride,
        "padding": [count // 2 for count in taps],
        "groups": groups,
    }
