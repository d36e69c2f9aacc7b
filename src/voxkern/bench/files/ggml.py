"""The console and SQL output of ggml's `test-backend-ops perf`. Its axis 0 is the width."""

import collections
import re
import reprlib
from collections.abc import Iterator
from typing import NamedTuple

from voxkern.bench.cases.rows import Row, written_cases
from voxkern.bench.decoding import BadInput, within
from voxkern.bench.results import Measurement, Result, Run

_RUN_INSTEAD = "run `test-backend-ops perf -o CONV_2D` (or CONV_3D), plain or with `--output sql`"
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_GEOMETRY = "stride", "padding", "dilation"
_LONGEST_LINE = 4096  # of a row. Longer ones are not searched.

_COLOUR = re.compile(r"(?:\x1b|\^\[|␛)?\[[0-9;]{1,12}m")  # a paste may lose or spell the escape
_BACKEND = re.compile(r"Backend \d+/\d+: *(\S+)")
_DEVICE = re.compile(r"Device description: *(.*\S)")
_CONSOLE_ROW = re.compile(r"\b([A-Z][A-Z0-9_]+)\((\w+=.*)")
_TIME = re.compile(r"\s*\d+\s+runs\s+-\s+(\S+)\s+us/run")
_INSERT = re.compile(r"INSERT INTO test_backend_ops\b(.*)")
_VALUES = re.compile(r" *\(([^()]*)\) *VALUES *\('(.*)'\)")
_PARAMETER = re.compile(r"(\w+)=(\[[^\]]*\]|[^,]*)")
_CONTENDER = re.compile(r"ggml( (?!CONV_)\S+)?( CONV_\w+)?")
_CONVOLUTION = re.compile(r"CONV_([23])D(?!_DW)(_\w+)?")  # pull requests add a suffix


class _Line(NamedTuple):
    number: int
    op: str
    parameters: str
    backend: str
    time_us: str | None
    reason: str = ""  # for having no time
    device: str = ""
    commit: str = ""
    started: str = ""


def run_of(text: str) -> Run:
    if re.search(r'^"?backend_name"?[,;\t]', text, re.MULTILINE):
        raise BadInput(f"it is ggml's CSV output, which has no times: {_RUN_INSTEAD}")
    skipped = collections.Counter[str]()
    lines, measurements = [], []
    for line in _lines(text, skipped):
        with within(f"line {line.number}"):
            if found := _measurement(line, skipped):
                lines.append(line)
                measurements.append(found)
    notes = [f"rows left out, {cause}: {count}" for cause, count in skipped.items()]
    if not lines and skipped:
        raise BadInput(f"it has no timed convolution ({'; '.join(notes)}): {_RUN_INSTEAD}")
    if not lines:
        raise BadInput(
            "it holds no results of `voxkern bench --json` or of `test-backend-ops perf`"
        )
    devices = ", ".join(dict.fromkeys(line.device for line in lines if line.device))
    commits = ", ".join(dict.fromkeys(line.commit for line in lines if line.commit))
    versions = {"ggml": commits} if commits else {}
    return Run(lines[0].started, devices or None, versions, None, measurements, "ggml", notes)


def may_be_the_same(first: str, second: str) -> bool:
    """Of two contenders. A pasted fragment does not name its backend."""
    one, other = _CONTENDER.fullmatch(first), _CONTENDER.fullmatch(second)
    return bool(one and other and one[2] == other[2] and not (one[1] and other[1]))


def _lines(text: str, skipped: collections.Counter[str]) -> Iterator[_Line]:
    backend = device = ""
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
                    backend, device = found[1], ""
                elif found := _DEVICE.search(line):
                    device = found[1]
                elif "us/run" in line:
                    skipped["which lack their beginning"] += 1
                continue
        if row is None:
            skipped["of tests, not of `perf`"] += 1
        else:
            yield row


def _console_line(number: int, op: str, rest: str, backend: str) -> _Line | None:
    parameters, _, outcome = rest.partition("):")
    if time := _TIME.match(outcome):
        return _Line(number, op, parameters, backend, time[1])
    if re.search(r"\b(OK|FAIL|SUPPORTED)\b", outcome):
        return None
    if outcome.strip().startswith("not supported") or not _CONVOLUTION.fullmatch(op):
        return _Line(number, op, parameters, backend, None, "not supported")
    raise BadInput(f"this {op} row is damaged or cut short: it has no time in us/run")


def _sql_line(number: int, rest: str) -> _Line | None:
    """Never executed. ggml quotes every value, and escapes none."""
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
    timed = row["supported"] == "1" and row.get("passed") != "0"
    return _Line(
        number,
        row["op_name"],
        row["op_params"],
        row["backend_name"],
        row["time_us"] if timed else None,
        row.get("error_message") or "not supported",
        *(row.get(name, "") for name in ("device_description", "build_commit", "test_time")),
    )


def _measurement(line: _Line, skipped: collections.Counter[str]) -> Measurement | None:
    if not (op := _CONVOLUTION.fullmatch(line.op)):
        skipped["of other ops"] += 1
        return None
    parameters = dict(_PARAMETER.findall(line.parameters))
    weight_type = parameters.get("type_kernel", "f32").strip()
    if weight_type not in _DTYPES:
        skipped[f"with {weight_type} weights"] += 1
        return None
    row = _conv2d(parameters) if op[1] == "2" else _conv3d(parameters)
    axes = zip(row["input"][2:], row["weight"][2:], row["padding"], row["dilation"], strict=True)
    if any(gap * (taps - 1) >= size + 2 * pad for size, taps, pad, gap in axes):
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


def _conv2d(parameters: dict[str, str]) -> Row:
    row = {name: _sizes(parameters, f"{name}1", f"{name}0") for name in _GEOMETRY}
    for name, key in (("input", "ne_input"), ("weight", "ne_kernel")):
        row[name] = _numbers(parameters, key, 4)[::-1]
    return {"op": "conv2d", **row}


def _conv3d(parameters: dict[str, str]) -> Row:
    row = {name: _sizes(parameters, *(name[0] + axis for axis in "210")) for name in _GEOMETRY}
    row["input"] = _sizes(parameters, "N", "IC", "ID", "IH", "IW")
    row["weight"] = _sizes(parameters, "OC", "IC", "KD", "KH", "KW")
    return {"op": "conv3d", **row}


def _sizes(parameters: dict[str, str], *keys: str) -> list[int]:
    return [_numbers(parameters, key, 1)[0] for key in keys]


def _numbers(parameters: dict[str, str], key: str, count: int) -> list[int]:
    if key not in parameters:
        raise BadInput(f"this row has no {key}")
    parts = parameters[key].strip("[]").split(",")
    if len(parts) != count or not all(re.fullmatch(r" *\d{1,15} *", part) for part in parts):
        wanted = "a whole number" if count == 1 else f"{count} whole numbers"
        raise BadInput(f"{key} must be {wanted}, not {reprlib.repr(parameters[key])}")
    return list(map(int, parts))
