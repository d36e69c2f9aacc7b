"""What `bench --json`, `compare --json` and `report -o` replace, and what they refuse."""

import errno
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from runs import GGML, layer, run_of, saved, voxkern

from voxkern.bench.files import writing
from voxkern.bench.files.reading import read_run
from voxkern.bench.measure.runner import Runner

COMMANDS = {
    "bench": ["bench", "--cases", "in.json", "--json"],
    "compare": ["compare", "in.json", "in.json", "--json"],
    "report": ["report", "in.json", "-o"],
}
each_command = pytest.mark.parametrize("command", COMMANDS)


def write(command, path):
    return voxkern(*COMMANDS[command], path)


@pytest.fixture(autouse=True)
def steps(tmp_path, monkeypatch):
    """A folder with an input of three cases, and a runner that makes its times up.

    A test may put in `steps` what happens while the case of that number is measured.
    """
    steps = {}

    def measure(self, suite, case):
        steps.get(case.input[0], int)()
        return layer(case.name, case.input[0], 2.0)

    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(Runner, "begin", lambda self: run_of())
    monkeypatch.setattr(Runner, "measure", measure)
    saved(Path("in.json"), *(layer(f"case {n}", n, 1.0) for n in (1, 2, 3)))
    return steps


def contents():
    return {path: os.path.isfile(path) and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def assert_refused(monkeypatch):
    def check(command, path, cause):
        monkeypatch.setattr(Runner, "begin", lambda self: pytest.fail("it began to measure"))
        before = contents()
        outcome = write(command, path)
        assert outcome.exit_code == 2
        assert re.search(f"Error: {re.escape(str(path))} .*{cause}", outcome.stderr)
        assert contents() == before

    return check


FOREIGN = {
    "ggml's console": (GGML / "ggml_conv2d_cpu.txt").read_bytes(),
    "ggml's SQL": (GGML / "ggml_conv2d_cpu.sql").read_bytes(),
    "cases": b'[{"op": "sum", "input": [4, 4], "dims": [0]}]',
    "a network": b'{"cases": [], "note": "voxkern-bench"}',
    "a script": b'assert document == {"format": "voxkern-bench"} or {"format": "voxkern-compare"}',
    "a web page": b'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>Mine',
    "damaged results": b'{"format": "voxkern-bench", "version": 1, "cases": [',
    "binary": bytes(range(256)),
}


@each_command
@pytest.mark.parametrize("kind", FOREIGN)
def test_a_file_that_is_not_ours_stays(command, kind, assert_refused):
    Path("theirs").write_bytes(FOREIGN[kind])
    Path("link").symlink_to("theirs")
    for path in ("theirs", "link", "missing/../theirs"):
        assert_refused(command, path, "would be overwritten: choose another name")


@each_command
def test_another_commands_output_stays(command, assert_refused):
    others = [other for other in COMMANDS if other != command]
    assert [write(other, other).exit_code for other in others] == [0, 0]
    for other in others:
        assert_refused(command, other, f"is not a .* of `voxkern {command}`")


@each_command
def test_an_input_stays_under_any_name(command, assert_refused):
    Path("link").symlink_to("in.json")
    Path("hard").hardlink_to("in.json")
    for path in ("in.json", Path("in.json").resolve(), "link", "hard"):
        assert_refused(command, path, "is an input")


@each_command
def test_a_path_that_cannot_be_written_is_refused(command, assert_refused):
    assert write(command, "kept").exit_code == 0
    Path("kept").chmod(0o444)
    Path("loop").symlink_to("loop")
    Path("astray").symlink_to("missing/out")
    os.mkfifo("pipe")
    for path, cause in {
        "missing/out": os.strerror(errno.ENOENT),
        "astray": os.strerror(errno.ENOENT),
        "in.json/out": os.strerror(errno.ENOTDIR),
        "loop": os.strerror(errno.ELOOP),
        "x" * 300: os.strerror(errno.ENAMETOOLONG),
        "kept": "read-only",
        ".": "not a regular file",
        "pipe": "not a regular file",
    }.items():
        assert_refused(command, path, cause)


@each_command
def test_the_file_that_a_command_prints_to_is_no_output(command, assert_refused):
    standard_output = os.dup(1)
    with open("log", "w") as log:
        os.dup2(log.fileno(), 1)
        try:
            assert_refused(command, "log", "is where this command prints")
        finally:
            os.dup2(standard_output, 1)
            os.close(standard_output)


@each_command
def test_an_empty_file_and_its_own_output_are_replaced_through_a_link(command):
    Path("out").touch()
    Path("link").symlink_to("out")
    for name in ("first", "second"):
        saved(Path("in.json"), layer(f"the {name} layer", 1, 1.0))
        assert write(command, "link").exit_code == 0
        assert f"the {name} layer" in Path("out").read_text()
    assert Path("link").is_symlink()
    assert sorted(os.listdir()) == ["in.json", "link", "out"]


@pytest.mark.parametrize("command", ["bench", "compare"])
def test_our_json_is_known_after_it_was_formatted_anew(command):
    write(command, "out")
    original = Path("out").read_text()
    Path("out").write_text(json.dumps(json.loads(original), indent=4, sort_keys=True), "utf-16")
    assert (write(command, "out").exit_code, Path("out").read_text()) == (0, original)


def test_a_draft_takes_no_name_that_is_in_use(steps):
    write("bench", "out.json")
    Path("out.partial.json").write_text("mine")
    Path("out.partial1.json").symlink_to("elsewhere")
    drafted = []
    steps[3] = lambda: drafted.extend(read_run(Path("out.partial2.json")).measurements)
    before = contents()
    assert write("bench", "out.json").exit_code == 0
    assert (len(drafted), contents()) == (2, before)


def rescued(outcome):
    """The names of the cases in the file that the message points to."""
    assert outcome.exit_code == 2
    count, path = re.search(r"(\d) of \d finished cases are in (.*)", outcome.stderr).groups()
    names = [found.case.name for found in read_run(Path(path)).measurements]
    assert len(names) == int(count)
    return names


def test_a_run_outlives_its_folder(steps):
    Path("folder").mkdir()
    steps[2] = lambda: shutil.rmtree("folder")
    assert rescued(write("bench", "folder/out.json")) == ["case 1", "case 2"]


@pytest.mark.parametrize(("existing", "finished"), [(False, 1), (True, 3)])
def test_a_file_that_appears_during_a_run_stays(existing, finished, steps):
    if existing:
        write("bench", "out.json")
    steps[1] = lambda: Path("out.json").write_text("mine")
    assert len(rescued(write("bench", "out.json"))) == finished
    assert Path("out.json").read_text() == "mine"


def test_with_every_disk_full_the_last_save_stays_and_the_rest_is_shown(steps, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    steps[3] = lambda: monkeypatch.setattr(writing, "write_atomically", full)
    outcome = write("bench", "out.json")
    assert rescued(outcome) == ["case 1", "case 2"]
    assert "out.json cannot be written: No space left" in outcome.stderr
    assert "case 3" in outcome.stdout
    for command in COMMANDS:
        outcome = write(command, "other")
        assert (outcome.exit_code, "No space left" in outcome.stderr) == (2, True)
