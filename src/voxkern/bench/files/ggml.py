"""The console and SQL output of ggml's `test-backend-ops perf`. Its axis 0 is the width."""

import collections
import re
import reprlib
from collections.abc import Iterator
from typing import NamedTuple

from voxkern.bench.cases.rows import Row, identity, written_cases
from voxkern.bench.parsing import BadInput, within
from voxkern.bench.results import Measurement, Result, Run

_RUN_INSTEAD = "run `test-backend-ops perf -o CONV_2D` (or CONV_3D), plain or with `--output sql`"
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_GEOMETRY = "stride", "padding", "dilation"
_LONGEST_LINE = 4096  # no row is longer, so the rest of a line is not searched

_COLOUR = re.compile(r"(?:\x1b|\^\[|␛)?\[[0-9;]{1,12}m")  # a paste may lose or spell the escape
_BACKEND = re.compile(r"Backend (\d{1,9})/(\d+): *(\S+)")
_DEVICE = re.compile(r"Device description: *(.*\S)")
_CONSOLE_ROW = re.compile(r"\b([A-Z][A-Z0-9_]+)\((\w+=.*)")
_TIME = re.compile(r"\s*\d+\s+runs\s+-\s+(\S+)\s+us/run")
_INSERT = re.compile(r"INSERT INTO test_backend_ops\b(.*)")
_VALUES = re.compile(r" *\(([^()]*)\) *VALUES *\('(.*)'\)")
_PARAMETER = re.compile(r"(\w+)=(\[[^\]]*\]|[^,]*)")
_CONTENDER = re.compile(r"ggml( (?!CONV_)\S+)?( CONV_\w+)?")
# Pull requests add a suffix to the op's name.
_CONVOLUTION = re.compile(r"(CONV_2D_DW|CONV_TRANSPOSE_2D|CONV_2D|CONV_3D(?!_DW))(_\w+)?")


class _Line(NamedTuple):
    number: int
    op: str
    parameters: dict[str, str]
    backend: str
    time_us: str | None
    reason: str = ""  # why it has no time
    device: str = ""
    commit: str = ""
    started: str = ""


def run_of(text: str, *, several_runs: bool = False) -> Run:
    """`several_runs` admits more than one time for a case, for a reader that uses no times."""
    if re.search(r'^"?backend_name"?[,;\t]', text, re.MULTILINE):
        raise BadInput(f"it is ggml's CSV output, which has no times: {_RUN_INSTEAD}")
    skipped = collections.Counter[str]()
    lines, measurements = [], []
    earlier = collections.defaultdict[tuple[str, str, str], list[_Line]](list)
    for line in _lines(text, skipped):
        with within(f"line {line.number}"):
            if not (found := _measurement(line, skipped)):
                continue
            alike = earlier[line.backend, line.op, identity(found.case)]
            if not several_runs and _is_copy(line, alike):
                skipped["which are copies of another"] += 1
                continue
        alike.append(line)
        lines.append(line)
        measurements.append(found)
    notes = [f"rows left out, {cause}: {count}" for cause, count in skipped.items()]
    if not lines and skipped:
        raise BadInput(f"it has no timed convolution ({'; '.join(notes)}): {_RUN_INSTEAD}")
    if not lines:
        raise BadInput("it holds no results of `voxkern bench --json` or `test-backend-ops perf`")
    devices = ", ".join(dict.fromkeys(line.device for line in lines if line.device))
    commits = ", ".join(dict.fromkeys(line.commit for line in lines if line.commit))
    versions = {"ggml": commits} if commits else {}
    return Run(lines[0].started, devices or None, versions, None, measurements, "ggml", notes)


def may_be_the_same(first: str, second: str) -> bool:
    """Whether two contenders' names can mean one. A pasted fragment does not name its backend."""
    one, other = _CONTENDER.fullmatch(first), _CONTENDER.fullmatch(second)
    return bool(one and other and one[2] == other[2] and not (one[1] and other[1]))


def _is_copy(line: _Line, alike: list[_Line]) -> bool:
    """A run lists each case once for a backend, so a second time comes from a second run."""
    for other in alike:
        # A parameter that we do not read may still tell two of ggml's cases apart.
        if all(other.parameters.get(key, value) == value for key, value in line.parameters.items()):
            if other.time_us != line.time_us:
                raise BadInput(
                    f"the file is ambiguous: line {other.number} has another result for this case "
                    "on this backend. Put each run in a file of its own"
                )
            return True
    return False


def _lines(text: str, skipped: collections.Counter[str]) -> Iterator[_Line]:
    backend = device = ""
    names: list[str] = []  # from the current run's headings, such as "Backend 1/2: CUDA0"
    place, total = 0, ""
    for number, whole in enumerate(text.splitlines(), 1):
        line = _COLOUR.sub("", whole[:_LONGEST_LINE]).replace("\xa0", " ")
        with within(f"line {number}"):
            if max(line.count("us/run"), line.count("INSERT INTO")) > 1:
                raise BadInput("it holds several rows, whose line breaks were lost")
            if insert := _INSERT.search(line):
                row = _sql_line(number, insert[1])
            elif console := _CONSOLE_ROW.search(line):
                row = _console_line(number, console[1], console[2], backend)
                row = row and row._replace(device=device)
            else:
                if found := _BACKEND.search(line):
                    is_same_run = found[2] == total and int(found[1]) > place  # a run counts up
                    names = [*names, found[3]] if is_same_run else [found[3]]
                    place, total, device = int(found[1]), found[2], ""
                    count = names.count(found[3])  # OpenCL gives every GPU the same name
                    backend = found[3] if count == 1 else f"{found[3]}#{count}"
                elif found := _DEVICE.search(line):
                    device = found[1]
                elif "us/run" in line:
                    skipped["which lack their beginning"] += 1
                continue
        if row is None:
            skipped["of tests, not of `perf`"] += 1
        else:
            yield row


def _parameters(text: str) -> dict[str, str]:
    return {
        key: value.replace(" ", "") if value.startswith("[") else value.strip()
        for key, value in _PARAMETER.findall(text)
    }


def _console_line(number: int, op: str, rest: str, backend: str) -> _Line | None:
    listed, _, outcome = rest.partition("):")
    parameters = _parameters(listed)
    if time := _TIME.match(outcome):
        return _Line(number, op, parameters, backend, time[1])
    if re.search(r"\b(OK|FAIL|SUPPORTED)\b", outcome):
        return None
    if outcome.strip().startswith("not supported") or not _CONVOLUTION.fullmatch(op):
        return _Line(number, op, parameters, backend, None, "not supported")
    raise BadInput(f"this {op} row is damaged or cut short: it has no time in us/run")


def _sql_line(number: int, rest: str) -> _Line | None:
    """Parse an INSERT, without executing it. ggml quotes every value, and escapes none."""
    if not (parts := _VALUES.match(rest)):
        raise BadInput("this INSERT is damaged or cut short")
    names, values = re.findall(r"\w+", parts[1]), re.split(r"', *'", parts[2])
    if len(names) != len(values):
        raise BadInput(f"this INSERT has {len(values)} values for {len(names)} columns")
    row = dict(zip(names, values, strict=True))
    for name in ("backend_name", "op_name", "op_params", "test_mode", "supported", "time_us"):
        if name not in row:
            raise BadInput(f"this INSERT has no column {name}")
    if row["test_mode"] != "perf":
        return None
    time_us = row["time_us"] if row["supported"] == "1" and row.get("passed") != "0" else None
    op, parameters = row["op_name"], _parameters(row["op_params"])
    reason = row.get("error_message") or "not supported"
    origin = (row.get(name, "") for name in ("device_description", "build_commit", "test_time"))
    return _Line(number, op, parameters, row["backend_name"], time_us, reason, *origin)


def _measurement(line: _Line, skipped: collections.Counter[str]) -> Measurement | None:
    if not (op := _CONVOLUTION.fullmatch(line.op)):
        skipped["of other ops"] += 1
        return None
    parameters = line.parameters
    if "sources" in parameters:
        skipped["of `--test-file`, which name no convolution's arguments"] += 1
        return None
    weight_type = parameters.get("type_kernel", "f32")
    if transposed := op[1] == "CONV_TRANSPOSE_2D":  # its weights were fp16 before it named a type
        weight_type = parameters.get("kernel_type", "f16")
    if weight_type not in _DTYPES:
        skipped[f"with {weight_type} weights"] += 1
        return None
    row = _geometry(op[1], parameters)
    if not transposed and _overhangs(row):
        skipped["whose filter is larger than the padded input"] += 1
        return None
    layout = "channels_last" if parameters.get("cwhn") == "1" else "contiguous"
    storage = {"dtype": "float32", "weight_dtype": _DTYPES[weight_type], "layout": layout}
    (case,) = written_cases(row | storage)

    contender = " ".join(filter(None, ["ggml", line.backend, line.op if op[2] else ""]))
    if line.time_us is None:
        return Measurement("ggml", case, [Result(contender, "refused", reason=line.reason)])
    if not re.fullmatch(r"\d{1,15}(\.\d{1,9})?", line.time_us) or not float(line.time_us):
        raise BadInput(f"the time must be a positive number, not {reprlib.repr(line.time_us)}")
    result = Result(contender, "unchecked", samples_ms=[float(line.time_us) / 1e3])
    return Measurement("ggml", case, [result])


def _overhangs(row: Row) -> bool:
    axes = zip(row["input"][2:], row["weight"][2:], row["padding"], row["dilation"], strict=True)
    return any(gap * (taps - 1) >= size + 2 * pad for size, taps, pad, gap in axes)


def _geometry(op: str, parameters: dict[str, str]) -> Row:
    """A row's op, shapes and conv parameters, in PyTorch's conventions."""
    if op == "CONV_3D":
        row = {name: _sizes(parameters, *(name[0] + axis for axis in "210")) for name in _GEOMETRY}
        row["input"] = _sizes(parameters, "N", "IC", "ID", "IH", "IW")
        row["weight"] = _sizes(parameters, "OC", "IC", "KD", "KH", "KW")
        return {"op": "conv3d", **row}
    keys = {"input": "ne_input", "weight": "ne_kernel"}
    row = {name: _numbers(parameters, key, 4)[::-1] for name, key in keys.items()}
    if op == "CONV_TRANSPOSE_2D":  # no padding, and the reversed weight is already PyTorch's
        return {"op": "conv_transpose2d", "stride": _sizes(parameters, "stride", "stride"), **row}
    if op == "CONV_2D_DW":
        row |= {name: _sizes(parameters, name, name) for name in _GEOMETRY}
        return {"op": "conv2d", **row, "groups": row["input"][1]}
    row |= {name: _sizes(parameters, f"{name}1", f"{name}0") for name in _GEOMETRY}
    return {"op": "conv2d", **row}


def _sizes(parameters: dict[str, str], *keys: str) -> list[int]:
    return [_numbers(parameters, key, 1)[0] for key in keys]


def _numbers(parameters: dict[str, str], key: str, count: int) -> list[int]:
    if key not in parameters:
        raise BadInput(f"this row has no {key}")
    parts = parameters[key].strip("[]").split(",")
    if len(parts) != count or not all(re.fullmatch(r"\d{1,15}", part) for part in parts):
        wanted = "a whole number" if count == 1 else f"{count} whole numbers"
        raise BadInput(f"{key} must be {wanted}, not {reprlib.repr(parameters[key])}")
    return list(map(int, parts))
