"""A run's tables, `voxkern compare`, and the manual's generated parts."""

import html
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from runs import CASE, GGML, HOSTILE, ROOT, hostile_file, layer, run_of, saved, timed, voxkern

from voxkern.bench.cases.suites import SUITES
from voxkern.bench.reports import terminal
from voxkern.bench.reports.tables import run_tables
from voxkern.bench.reports.words import printable
from voxkern.bench.results import Measurement, Result


def shown(capsys, *measurements):
    terminal.show([], run_tables(run_of(*measurements)), [])
    return " ".join(capsys.readouterr().out.split())


@pytest.fixture
def files(tmp_path):
    before = layer("a", 1, 2.0, count=3), layer("b", 2, 1.0), layer("c", 3, 1.0), layer("d", 4, 1.0)
    after = layer("renamed", 2, 1.25), layer("a", 1, 1.0), layer("c", 3, 1.0), layer("e", 5, 1.0)
    return saved(tmp_path / "before.json", *before), saved(tmp_path / "after.json", *after)


def test_a_row_shows_each_cost_apart(capsys):
    ours = replace(
        timed("voxkern auto", 0.5), host_us=20, first_call_s=1.5, scratch_bytes=3 * 10**6
    )
    results = [ours, timed("pytorch default", 9.0), timed("pytorch benchmark", 4.0)]
    text = shown(capsys, Measurement("suite", CASE, results))
    assert "voxkern auto 0.500 8.00x 7.921 to 8.080 faster 464 58% 20 1.50 3.0" in text
    assert "pytorch benchmark 4.000 baseline" in text


def test_totals_weigh_layers_and_count_fallbacks_apart(capsys):
    wrong = layer("wrong", 2, 1.0)
    wrong.results[0].disqualify("wrong", "its error is large")
    text = shown(
        capsys,
        layer("frequent", 2, 0.5, 2.0, count=6),
        layer("left", 2, 0.96, 0.9, backend="torch"),
        layer("too short to judge", 2, 0.04, 0.01),
        wrong,
    )
    assert "1.00x in geometric mean over 2 cases, and 0.25x at worst (1 faster, 1 slower)" in text
    assert "3.23x by time, with each layer counted as often as it runs" in text
    assert "24% of its time is wholly or partly PyTorch's" in text
    assert "the worst layer over 50 µs is left, at 0.94x; 1 left to PyTorch; 1 wrong" in text


def test_the_table_of_a_model(capsys):
    results = [
        Result(name, "right", rms_error=0.02, samples_ms=[ms] * 11, first_call_s=8, peak_bytes=3e9)
        for name, ms in (("voxkern auto", 200.0), ("shipped", 800.0), ("compiled", 400.0))
    ]
    text = shown(capsys, Measurement("vae", SUITES["vae"][0], results))
    assert "voxkern auto 200.000 2.00x 1.980 to 2.020 faster 8.00 3.00 2.0e-02" in text


def test_a_speed_is_a_share_of_cublass_rate_or_of_a_copys(tmp_path):
    pool = SUITES["pool"][0]
    copying = [timed("voxkern auto", pool.bytes / 3e9 / 0.92), timed("pytorch default", 1, "torch")]
    found = layer("dense", 2, CASE.flops / 8e11 / 1.09), Measurement("suite", pool, copying)
    (table,) = run_tables(run_of(*found))
    assert table.rows[0][table.headings.index("of cuBLAS's rate")] == "109%"
    assert table.rows[2][table.headings.index("of a copy's rate")] == "92%"
    voxkern("report", saved(tmp_path / "run.json", *found), "-o", tmp_path / "r.html")
    for text in (table.remarks[0], html.unescape((tmp_path / "r.html").read_text("utf-8"))):
        assert "109% of cuBLAS's rate, and 109% at worst; 92% of a copy's rate" in text


def test_a_narrow_terminal_cuts_no_figure(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_PIPE_WIDTH", 80)
    found = layer("a long name of a layer", 2, 0.5)
    found.results[0].host_us, found.results[0].scratch_bytes = 12345, 987654321
    text = shown(capsys, found)
    assert all(figure in text for figure in ("0.500", "1.980 to 2.020", "12345", "987.7"))
    assert "…" not in text


def test_equal_cases_pair_whatever_their_names(files, tmp_path):
    outcome = voxkern("compare", *files, "--json", tmp_path / "c.json")
    assert outcome.exit_code == 0
    assert "1.52x by time" in outcome.output
    document = json.loads((tmp_path / "c.json").read_text())
    assert [(p["name"], p["ratio"], p["verdict"]) for p in document["pairs"]] == [
        ("a", 2, "faster"),
        ("b", 0.8, "slower"),
        ("c", 1, "no difference"),
    ]
    assert [(row["name"], row["reason"]) for row in document["unpaired"]] == [
        ("d", f"not in {files[1]}"),
        ("e", f"not in {files[0]}"),
    ]
    (totals,) = document["totals"]
    assert totals["weighted_ratio"] == pytest.approx(8 / 5.25)
    assert totals["geometric_mean"] == pytest.approx(1.6 ** (1 / 3))
    assert document["warnings"] == []


def test_ggml_beside_ours_and_a_third_file(tmp_path):
    theirs = GGML / "ggml_conv3d_cpu.txt"
    case = replace(SUITES["conv-ggml"][0], weight_dtype=None, count=4)
    results = [timed("voxkern auto", 0.5), timed("pytorch default", 1.0)]
    ours = saved(tmp_path / "ours.json", Measurement("", case, results), layer("bf16", 1, 1.0))
    files = theirs, ours, theirs.with_suffix(".sql")
    outcome = voxkern(
        "compare", *files, "--contender=pytorch default", "--json", tmp_path / "c.json"
    )
    first, second = json.loads((tmp_path / "c.json").read_text())["pairs"]
    assert (first["ratio"], first["interval"], first["count"]) == (22885.626, None, 4)
    assert second["ratio"] == pytest.approx(22885626 / 21289603)
    for warning in ("the GPUs differ", "the methods differ", "sql names no GPU"):
        assert warning in outcome.output


def test_a_repeated_case_pairs_once_and_within_its_suite_first(tmp_path):
    twice = saved(
        tmp_path / "a.json", replace(layer("a", 1, 1.0), suite="other"), layer("a", 1, 3.0)
    )
    voxkern(
        "compare", twice, saved(tmp_path / "b.json", layer("a", 1, 2.0)), "--json", tmp_path / "c"
    )
    document = json.loads((tmp_path / "c").read_text())
    assert [pair["ratio"] for pair in document["pairs"]] == [1.5]
    assert [row["time_us"] for row in document["unpaired"]] == [1000]


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [([1], [1, 4], 1), ([4, 1], [4], 1), ([1], [1, 1.01], 0), ([1, 2], [1, 2, 2], 0)],
    ids=str,
)
def test_fail_below_judges_a_repeat_that_has_no_partner(before, after, status, tmp_path):
    files = (
        saved(tmp_path / name, *(layer("a", 1, ms) for ms in times))
        for name, times in (("before", before), ("after", after))
    )
    outcome = voxkern("compare", *files, "--fail-below", 0.97)
    assert outcome.exit_code == status
    assert ("a repeat of a is at 0.250x" in outcome.stderr) == bool(status)


def test_fail_below_judges_ggmls_namesakes_and_lost_cases(tmp_path):
    header, row = (
        "Backend 1/2: CUDA0\n",
        (GGML / "ggml_conv2d_cpu.txt").read_text().splitlines(True)[6],
    )
    slow, other = row.replace("64756", "964756"), row.replace(",128]", ",64]")
    both = row + other + slow.replace("CONV_2D", "CONV_2D_IMPLICIT")
    (tmp_path / "a").write_text(header + both)
    for status, text in (
        (0, both),
        (0, f"{header}{both}Backend 2/2: CPU\n{slow}"),
        (1, both.replace(row, slow)),
        (1, both.replace(other, other.split("):")[0] + "): not supported\n")),
    ):
        (tmp_path / "b").write_text(text)
        assert (
            voxkern("compare", tmp_path / "a", tmp_path / "b", "--fail-below", 1).exit_code
            == status
        )


def test_fail_below(files, tmp_path):
    assert [voxkern("compare", *files, "--fail-below", r).exit_code for r in (0.8, 0.81)] == [0, 1]
    wrong = layer("b", 2, 0.1)
    wrong.results[0].disqualify("wrong", "")
    for cause, measurements in (
        ("b is wrong", [layer("a", 1, 1.0), wrong]),
        ("no case", [layer("z", 9, 1.0)]),
    ):
        outcome = voxkern(
            "compare", files[0], saved(tmp_path / "c.json", *measurements), "--fail-below", 0.1
        )
        assert (outcome.exit_code, cause in outcome.stderr) == (1, True)


def test_names_stay_text_in_markdown_and_in_a_terminal(tmp_path):
    path = hostile_file(tmp_path / "- *x*.json")
    text = voxkern("compare", path, path, "--markdown").stdout
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    tags = {
        "p",
        "blockquote",
        "strong",
        "h3",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "ul",
        "li",
    }
    assert set(re.findall(r"<(\w+)", page)) == tags
    cell = html.unescape(re.search(r"<td>(.*?)</td>", page)[1])
    assert cell.replace("\N{WORD JOINER}", "").startswith(printable(HOSTILE))
    assert not re.search(r"@\w|http:/|(?<!\\)\$", text)

    plain = voxkern("compare", path, path).stdout
    assert "\x1b" not in plain
    assert printable(HOSTILE) in plain


def test_bad_arguments(files):
    assert "two or more" in voxkern("compare", files[0]).output
    assert "there are voxkern auto" in voxkern("compare", *files, "--contender", "x").output
    assert "positive" in voxkern("compare", *files, "--fail-below", "nan").output


def test_the_manuals_tables_and_chart_are_those_of_the_stored_results():
    check = "import publish as p; print([f for f, t in p.generated() if f.read_text('utf-8') != t])"
    stale = subprocess.check_output(
        [sys.executable, "-c", check], cwd=ROOT / "benchmarks", text=True
    )
    assert stale == "[]\n", "run python benchmarks/publish.py"
