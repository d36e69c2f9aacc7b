"""Reading results and cases: ours, ggml's, and those recorded from a model."""

import json
import random
import re

import pytest
import torch
from runs import GGML, ROOT, layer, saved, voxkern
from torch import nn

import voxkern as library
from voxkern.bench import record_layers
from voxkern.bench.cases.rows import is_backward
from voxkern.bench.files.reading import read_cases, read_run
from voxkern.bench.files.result_file import ResultFile
from voxkern.bench.parsing import MAX_BYTES, BadInput
from voxkern.bench.selection import Filters, select

STORED = [*sorted(ROOT.glob("benchmarks/results/*.json")), ROOT / "tests/data/first_format.json"]
EXPECTED = json.loads((GGML / "expected.json").read_text())
TIMED = sorted({row["file"] for row in EXPECTED if row["time_us"]})
CONSOLE = (GGML / "ggml_conv2d_cpu.txt").read_text()
SQL = (GGML / "ggml_conv2d_cpu.sql").read_text()
CONV = {"op": "conv2d", "input": [1, 4, 9, 9], "weight": [4, 4, 3, 3]}


@pytest.fixture
def file(tmp_path):
    def write(content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / "mine.txt").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return tmp_path / "mine.txt"

    return write


def rows_of(path):
    return [(found.case, found.results[0].samples_ms) for found in read_run(path).measurements]


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_stored_files_open_whole(stored, tmp_path):
    """A key may be added, with a default. Any other change needs a version, and a migration."""
    ResultFile(tmp_path / "again.json").finish(read_run(stored))
    old, new = (json.loads(path.read_text()) for path in (stored, tmp_path / "again.json"))
    for old_case, new_case in zip(old.pop("cases"), new["cases"], strict=True):
        for old_result, new_result in zip(
            old_case.pop("results"), new_case["results"], strict=True
        ):
            assert old_result.items() <= new_result.items()
        assert old_case.items() <= new_case.items()
    assert old.items() <= new.items()


@pytest.mark.parametrize("name", TIMED)
def test_every_row_of_ggmls_is_read_as_expected(name, tmp_path):
    assert (
        voxkern("compare", GGML / name, GGML / name, "--json", tmp_path / "c.json").exit_code == 0
    )
    document = json.loads((tmp_path / "c.json").read_text())
    found = [row | row["baseline"] for row in document["pairs"]] + document["unpaired"][::2]
    expected = sorted(
        (row for row in EXPECTED if row["file"] == name), key=lambda r: not r["time_us"]
    )
    for row, wanted in zip(found, expected, strict=True):
        keys = "case", "output", "weight_dtype", "time_us"
        assert [row[key] for key in keys] == [wanted[key] for key in keys]
        assert (row["dtype"], row["layout"] == "channels_last") == ("float32", wanted["cwhn"])


def test_ggmls_axes_run_from_the_width(file):
    timing = ": 5 runs - 10.00 us/run - 1.00 KFLOP/run - 1.00 MFLOPS\n"
    (volume, _), (image, _) = rows_of(
        file(
            "CONV_3D(N=2,IC=3,ID=14,IH=15,IW=16,OC=7,KD=1,KH=2,KW=3,s0=1,s1=2,s2=3,p0=4,p1=5,p2=6,"
            f"d0=3,d1=2,d2=1,type_kernel=f16){timing}"
            "CONV_2D(ne_input=[16,15,3,2],ne_kernel=[3,2,3,7],stride0=1,stride1=2,padding0=4,"
            f"padding1=5,dilation0=3,dilation1=2){timing}"
        )
    )
    assert (volume.input, volume.weight) == ((2, 3, 14, 15, 16), (7, 3, 1, 2, 3))
    assert (volume.stride, volume.padding, volume.dilation) == ((3, 2, 1), (6, 5, 4), (1, 2, 3))
    assert (image.input, image.weight, image.weight_dtype) == ((2, 3, 15, 16), (7, 3, 2, 3), None)
    assert (image.stride, image.padding, image.dilation) == ((2, 1), (5, 4), (2, 3))


def console_row(op, parameters, time):
    return f"  {op}({parameters}):  90 runs - {time} us/run - 48 kB/run - 1.20 GB/s\n"


def sql_row(op, parameters, time, backend="CUDA0"):
    return (
        "INSERT INTO test_backend_ops (backend_name, op_name, op_params, test_mode, supported, "
        f"time_us) VALUES ('{backend}', '{op}', '{parameters}', 'perf', '1', '{time}');\n"
    )


each_format = pytest.mark.parametrize("row", [console_row, sql_row])
DEPTHWISE = "ne_input=[21,17,6,2],ne_kernel=[5,3,1,6],{}stride=2,padding=3,dilation=4,cwhn={}"
TRANSPOSED = "{}ne_input=[4,2,6,1],ne_kernel=[5,3,7,6],stride=2"


@each_format
def test_ggmls_depthwise_rows(row, file):
    new, old = DEPTHWISE.format("type_kernel=f16,", 1), DEPTHWISE.format("", 0)
    (case, times), (older, _) = rows_of(
        file(row("CONV_2D_DW", new, 2.5) + row("CONV_2D_DW", old, 3))
    )
    assert (case.op, case.input, case.weight) == ("conv2d", (2, 6, 17, 21), (6, 1, 3, 5))
    assert (case.stride, case.padding, case.dilation, case.groups) == ((2, 2), (3, 3), (4, 4), 6)
    assert (case.output, times) == ((2, 6, 8, 6), [0.0025])
    assert (case.dtype, case.weight_dtype, case.layout) == ("float32", "float16", "channels_last")
    assert (older.weight_dtype, older.layout) == (None, "contiguous")


@each_format
@pytest.mark.parametrize(
    ("named", "dtype"),
    [("kernel_type=f32,", None), ("kernel_type=f16,", "float16"), ("", "float16")],
)
def test_ggmls_transposed_rows(row, named, dtype, file):
    ((case, times),) = rows_of(file(row("CONV_TRANSPOSE_2D", TRANSPOSED.format(named), 2.5)))
    assert (case.op, case.input, case.weight) == ("conv_transpose2d", (1, 6, 2, 4), (6, 7, 3, 5))
    assert (case.stride, case.padding, case.output) == ((2, 2), (0, 0), (1, 7, 5, 11))
    assert (case.dtype, case.weight_dtype, times) == ("float32", dtype, [0.0025])


def test_only_a_suffix_after_the_whole_op_makes_another_contender(file):
    rows = {"CONV_2D_DW": DEPTHWISE.format("", 0), "CONV_TRANSPOSE_2D": TRANSPOSED.format("")}
    text = "".join(sql_row(op + suffix, rows[op], 1) for op in rows for suffix in ("", "_NEW"))
    assert [found.results[0].contender for found in read_run(file(text)).measurements] == [
        "ggml CUDA0",
        "ggml CUDA0 CONV_2D_DW_NEW",
        "ggml CUDA0",
        "ggml CUDA0 CONV_TRANSPOSE_2D_NEW",
    ]


FAST, SLOW = (console_row("CONV_2D_DW", DEPTHWISE.format("", 0), time) for time in (100, 400))
FAST_SQL, SLOW_SQL = (sql_row("CONV_2D_DW", DEPTHWISE.format("", 0), time) for time in (100, 400))
TWO_RUNS = {
    "fragments": f"old:\n{FAST}new:\n{SLOW}",
    "the slower first": f"old:\n{SLOW}new:\n{FAST}",
    "whole": f"Backend 1/2: CUDA0\n{FAST}Backend 1/2: CUDA0\n{SLOW}",
    "of two builds": f"Backend 1/2: CUDA0\n{FAST}Backend 2/3: CUDA0\n{SLOW}",
    "SQL": f"\n{FAST_SQL}\n{SLOW_SQL}",
    "console and SQL": f"Backend 1/2: CUDA0\n{FAST}\n{SLOW_SQL}",
    "of two releases": f"\n{FAST}\n{SLOW.replace('stride', 'type_kernel=f32,stride')}",
    "spaced otherwise": f"\n{FAST}\n{SLOW.replace(',', ', ')}",
    "no longer supported": f"\n{FAST}\n{SLOW.partition('):')[0]}): not supported",
}


@pytest.mark.parametrize("paste", TWO_RUNS)
def test_two_runs_in_one_paste_are_ambiguous_except_as_cases(paste, file, tmp_path):
    one, two = tmp_path / "one.txt", file(TWO_RUNS[paste])
    one.write_text(FAST)
    for command in (
        ["compare", one, two, "--fail-below", 0.97],
        ["compare", two, one],
        ["report", two, "-o", tmp_path / "r.html"],
    ):
        outcome = voxkern(*command)
        assert outcome.exit_code == 2
        assert "mine.txt: line 4: the file is ambiguous: line 2 has" in outcome.stderr
    assert len(read_cases(two, {}).suites["mine"]) == 1


@pytest.mark.parametrize(
    ("text", "contenders"),
    [
        (f"Backend 1/3: CUDA0\n{FAST}Backend 2/3: CUDA1\n{SLOW}", ["ggml CUDA0", "ggml CUDA1"]),
        (FAST_SQL + SLOW_SQL.replace("CUDA0", "CPU"), ["ggml CUDA0", "ggml CPU"]),
        (f"Backend 1/3: CL\n{FAST}Backend 2/3: CL\n{SLOW}", ["ggml CL", "ggml CL#2"]),
        (f"{FAST}Backend 2/3: CUDA1\n{SLOW}", ["ggml", "ggml CUDA1"]),
        (FAST.replace("cwhn", "new=0,cwhn") + SLOW.replace("cwhn", "new=1,cwhn"), ["ggml"] * 2),
        (f"{FAST}> {FAST}", ["ggml"]),
    ],
    ids=["backends", "in SQL", "of one name", "cut short", "an unknown parameter", "a copy"],
)
def test_what_is_no_second_run_is_read_and_judged(text, contenders, file, tmp_path):
    assert [found.results[0].contender for found in read_run(file(text)).measurements] == contenders
    (tmp_path / "fast.txt").write_text(FAST)
    outcome = voxkern("compare", tmp_path / "fast.txt", file(text), "--fail-below", 0.97)
    assert outcome.exit_code == (1 if "400" in text else 0)


SAVINGS = {
    "fragment": lambda text: "".join(
        line for line in text.splitlines(True) if "CONV" in line
    ).strip(),
    "no colours": lambda text: re.sub(r"\x1b\[[0-9;]*m", "", text),
    "no escapes": lambda text: text.replace("\x1b", ""),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "quoted": lambda text: "```\n> " + text.replace("\n", "\n> ") + "\n```",
    "in a log": lambda text: "[12:00:01] " + text.replace("\n", "\n[12:00:02] "),
    "with remarks": lambda text: text.replace("\n", " -- noted\n"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", TIMED)
def test_how_ggmls_output_was_saved_changes_nothing(name, saving, file):
    assert rows_of(file(SAVINGS[saving]((GGML / name).read_text()))) == rows_of(GGML / name)


@pytest.mark.parametrize("saving", ["CRLF", "byte-order mark", "UTF-16", "blank lines"])
def test_how_our_file_was_saved_changes_nothing(saving, file):
    assert read_run(file(SAVINGS[saving](STORED[0].read_text()))) == read_run(STORED[0])


def test_ggmls_backends_and_variants_are_contenders_and_other_rows_are_counted(file):
    row = CONSOLE.splitlines()[6]
    others = [
        "Backend 2/2: CUDA0",
        "  Device description: NVIDIA H100",
        row.replace("CONV_2D", "CONV_2D_IMPLICIT"),
        row.replace("CONV_2D", "CONV_TRANSPOSE_1D"),
        row.replace("ne_input", "type=f32,op_params=[0:1],sources=f32[3,3,1,8],ne"),
        row.replace("f32", "q8_0"),
        row.replace("dilation0=1", "dilation0=7"),
        row[40:],
        "  ADD(type=f32,ne=[4096,1,1,1]): 8190 runs - 2.51 us/run - 48 kB/run - 18.2 GB/s",
    ]
    run = read_run(file(CONSOLE + "\n".join(others)))
    names = [found.results[0].contender for found in run.measurements]
    assert names == ["ggml CPU"] * 12 + ["ggml CUDA0 CONV_2D_IMPLICIT"]
    assert run.gpu.endswith("GHz, NVIDIA H100")
    assert [note.split(", ", 1)[1] for note in run.notes] == [
        "of other ops: 2",
        "of `--test-file`, which name no convolution's arguments: 1",
        "with q8_0 weights: 1",
        "whose filter is larger than the padded input: 1",
        "which lack their beginning: 1",
    ]


def test_sql_columns_are_matched_by_name(file):
    parameters = re.search(r"ne_input[^']*", SQL)[0]
    row = f"(time_us, op_params, supported, test_mode, op_name, backend_name) VALUES ('2.5', '{parameters}', '1', 'perf', 'CONV_2D', 'it's');"  # noqa: E501
    (found,) = read_run(file(f"INSERT INTO test_backend_ops {row}")).measurements
    assert (found.results[0].contender, found.results[0].samples_ms) == ("ggml it's", [0.0025])


def spoiled(change):
    document = json.loads(STORED[-1].read_text())
    change(document, document["cases"][0], document["cases"][0]["results"][0])
    return json.dumps(document)


DAMAGED = {
    "CSV output, which has no times: run `test-backend-ops perf.*--output sql": (
        GGML / "ggml_conv2d_cpu_no_timings.csv"
    ).read_text(),
    "of tests, not of `perf`": re.sub(r"\):.*", "): OK", CONSOLE),
    "it is empty": " \n",
    "holds no results": random.Random(0).randbytes(999),
    "line 7: this CONV_2D row is damaged": CONSOLE[: CONSOLE.index("756.45")],
    "line 7: the time must be a positive number, not 'nan'": CONSOLE.replace("64756.45", "nan"),
    "line 7: ne_input must be 4 whole numbers": CONSOLE.replace("[19,19,8,16]", "[19,8,16]"),
    "line 7: .*must have 9 channels": CONSOLE.replace("[4,4,8,128]", "[4,4,9,128]"),
    "line 20: this INSERT is damaged": SQL[: SQL.index("47934")],
    "line 20: this INSERT has 15 values for 16": SQL.replace("'perf', ", ""),
    "incomplete JSON": STORED[-1].read_text()[:500],
    "incomplete JSON: Expecting value: line 1": "// mine\n" + STORED[-1].read_text(),
    "line 1: it holds several rows": CONSOLE.replace("\n", " "),
    "ambiguous: more follows the end of its JSON, on line 2": f"{spoiled(lambda *_: None)}\n" * 2,
    "ambiguous: one object has the key 'cases' twice": '{"cases": [1], "cases": []}',
    "nested too deeply": "[" * 10**5,
    "not a result file": [CONV],
    "format version 2": spoiled(lambda file, case, result: file.update(version=2)),
    "limits.copy_bytes_per_s: .* >= 1": spoiled(
        lambda f, c, r: f["limits"].update(copy_bytes_per_s=0)
    ),
    "case 1: .*missing .*`weight`": spoiled(lambda file, case, result: case.pop("weight")),
    "case 1: stride must have 3 sizes": spoiled(lambda f, case, r: case.update(stride=[1])),
    "case 1: dtype: must be one of bfloat16, .* not 'load'": spoiled(
        lambda f, case, r: case.update(dtype="load")
    ),
    "samples_ms.0.: .* >= 1e-09": spoiled(lambda f, c, result: result.update(samples_ms=[0])),
    "samples_ms.0.: Expected `float` [<>]": spoiled(
        lambda f, c, r: r.update(samples_ms=[float("nan")])
    ),
    "case 1: result 1: status: must be one of right, wrong, .* not 'fine'": spoiled(
        lambda f, c, result: result.update(status="fine")
    ),
    "case 1: result 1: samples_ms.0.: Expected `float`, got `str`": spoiled(
        lambda f, c, result: result.update(samples_ms=["1"])
    ),
    "is wrong cannot have samples": spoiled(lambda f, c, result: result.update(status="wrong")),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_named_with_the_cause(cause, file):
    outcome = voxkern("compare", STORED[0], file(DAMAGED[cause]))
    assert outcome.exit_code == 2
    assert re.search(f"mine.txt: .*{cause}", outcome.output)


def test_an_oversized_file_is_refused(tmp_path):
    with (tmp_path / "huge.json").open("wb") as huge:
        huge.truncate(100 * MAX_BYTES)
    with pytest.raises(BadInput, match=r"huge\.json: it is too large: the limit is 64 MiB"):
        read_run(tmp_path / "huge.json")


def test_no_value_in_a_result_file_gets_a_traceback(file, tmp_path):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    draw, text = random.Random(0), STORED[-1].read_text()
    for _ in range(150):
        document = json.loads(text)
        node, key = draw.choice(list(places(document)))
        node[key] = draw.choice([None, -1, 0, 2**62, 1e-300, 1e18, "", "x", [], [0], {}, True])
        path = file(document)
        for command in (["compare", STORED[-1], path], ["report", path, "-o", tmp_path / "r.html"]):
            assert voxkern(*command).exit_code in (0, 2), (key, node[key])


def test_written_cases_have_pytorchs_defaults(file):
    rows = [
        CONV | {"input": [4, 9, 9], "padding": 1, "source": "mine"},
        {"op": "max_pool3d", "input": [1, 2.0, 4, 4, 4], "kernel": 2},
        {"op": "reduce", "input": [3, 4], "dims": [-1]},
        {"op": "layer_norm", "input": [3, 4]},
        CONV | {"input": [0, 4, 9, 9]},
    ]
    suites, notes = read_cases(file(rows), {})
    conv, pool, total = suites["mine"]
    assert (conv.input, conv.stride, conv.padding, conv.bias) == (
        (1, 4, 9, 9),
        (1, 1),
        (1, 1),
        False,
    )
    assert (pool.stride, total.op, total.dims, len(notes)) == ((2, 2, 2), "sum", (1,), 2)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([CONV, CONV | {"strides": 2}], "case 2: conv2d has no argument 'strides'"),
        ([CONV | {"weight": [4, 5, 3, 3]}], "must have 5 channels"),
        ([CONV | {"padding": "same"}], "case 1: padding: Expected `array`, got `str`"),
        ([CONV | {"weight_dtype": "fp16"}], "weight_dtype: must be one of bfloat16, float16"),
        ([CONV | {"dtype": "\ud800"}], "case 1: .*surrogates"),
        ([CONV | {"input": [1, 4, 9.5, 9]}], r"input\[2\]: Expected `int`, got `float`"),
        ([CONV | {"count": 10**400}], "count: Expected `int` <="),
        ([CONV | {"count": 0}], "count must be 1 or more"),
        ([CONV | {"input": [10**6, 4, 10**4, 10**4]}], "over 16 TiB"),
        ([{"op": "max_pool3d", "input": [1, 1, 4, 4, 4]}], "missing required field `kernel`"),
        ([{"op": "permute", "input": [2, 3], "dims": [0, 0]}], "each axis of the input once"),
        ([{"op": "sum", "input": [2], "dims": [0], "backward": True}], "no backward case"),
        ([{"op": "conv1d", "input": [1, 2, 3]}], "no case that can be measured.*conv1d"),
        ('{"net": [], "net": []}', "ambiguous: one object has the key 'net' twice"),
        ({"net": {"cases": [{"op": "sum"}]}}, "net, case 1: input is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_case_is_named_with_the_cause(rows, cause, file):
    with pytest.raises(BadInput, match=f"mine.txt: .*{cause}"):
        read_cases(file(rows), {})


def test_filters_keep_cases_and_fill_in_what_a_file_leaves_open(file):
    path = file({"net": {"train": True, "cases": [CONV, CONV | {"dtype": "float32"}]}})

    def chosen(*filters, suites=None):
        cases = select(suites, [] if suites else [path], Filters.of(*filters)).cases
        return [(case.dtype, case.layout, is_backward(case)) for _, case in cases]

    assert len(chosen([], [], [], [])) == 4
    assert chosen(["conv2d"], ["fp16"], ["channels-last"], ["backward"]) == [
        ("float16", "channels_last", True)
    ]
    both = ["pool", "pool-backward", "norm"]
    assert chosen(["max_pool3d"], [], ["contiguous"], ["forward"], suites=both) == 3 * [
        ("bfloat16", "contiguous", False)
    ]


def test_results_are_cases_too(tmp_path):
    (from_ggml,) = read_cases(GGML / "ggml_conv2d_cpu.sql", {}).suites.values()
    assert [(c.dtype, c.weight_dtype) for c in from_ggml[5:7]] == [
        ("float32", None),
        ("float32", "float16"),
    ]
    found = layer("mine", 3, 1.0, count=7)
    assert read_cases(saved(tmp_path / "run.json", found), {}).suites == {"suite": [found.case]}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("accelerated", [False, True])
def test_a_models_layers_are_recorded_with_their_counts(accelerated, file):
    shared = nn.Conv3d(4, 4, 3, padding=1, bias=False)
    model = nn.Sequential(
        nn.Conv3d(1, 4, (1, 2, 3), padding="same"),
        *(shared, nn.InstanceNorm3d(4), shared, nn.BatchNorm3d(4).eval(), nn.GroupNorm(2, 4)),
        nn.MaxPool3d(2),
        nn.ConvTranspose3d(4, 2, 2, stride=2),
    )
    model, input = library.accelerate(model) if accelerated else model, torch.randn(2, 1, 4, 6, 8)
    with torch.no_grad():
        cases = read_cases(file(record_layers(model, input)), {}).suites["mine"]
    assert [(case.name, case.count) for case in cases[1:]] == [
        ("conv3d 2x4x4x6x8 * 4x4x3x3x3 pad 1x1x1", 2),
        ("instance_norm 2x4x4x6x8", 1),
        ("group_norm 2x4x4x6x8 in 2 groups", 1),
        ("max_pool3d 2x4x4x6x8 by 2x2x2 / 2x2x2", 1),
        ("conv_transpose3d 2x4x2x3x4 * 4x2x2x2x2 / 2x2x2", 1),
    ]
    assert (cases[0].output, cases[0].bias, cases[1].bias) == ((2, 4, 4, 6, 8), True, False)


def test_recording_sees_autocast_layouts_gradients_and_the_meta_device():
    model, input = nn.Conv2d(4, 4, 3), torch.randn(1, 4, 8, 8).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        rows = record_layers(model, input)
    traits = [(row["dtype"], row["layout"], row["backward"]) for row in rows]
    assert traits == [("bfloat16", "channels_last", backward) for backward in (False, True)]
    huge = torch.empty(999, 4, 9999, 9999, device="meta")
    assert record_layers(model.to("meta"), huge)[0]["input"] == list(huge.shape)
    assert record_layers(nn.RMSNorm(8), input)[0]["input"] == [32, 8]
