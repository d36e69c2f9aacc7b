"""The package as a stranger gets it, and `voxkern doctor`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import has_cuda, has_hopper, python_path
from typer.testing import CliRunner

import voxkern
from voxkern.bench import doctor
from voxkern.bench.cases.rows import OPS
from voxkern.cli import app

ROOT = Path(__file__).parents[1]
WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, voxkern
assert "msgspec" not in sys.modules
from voxkern.cli import app
model = voxkern.accelerate(torch.nn.Conv3d(1, 1, 3))
print(voxkern.__file__, voxkern.explain(model, torch.ones(1, 1, 3, 3, 4))[0].backend)
app(["doctor"])
"""


def files_in(package):
    paths = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Two folders: one from a git URL, and one from a wheel."""
    home = tmp_path_factory.mktemp("install")
    shutil.copytree(
        ROOT / "src", home / "repository/src", ignore=shutil.ignore_patterns("*.pyc", "*.egg-info")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, home / "repository")
    git = ["git", "-C", home / "repository", "-c", "user.name=test", "-c", "user.email="]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.check_call([*git, *command])

    def pip(verb, *arguments):
        offline = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
        subprocess.check_call([sys.executable, "-m", "pip", verb, *offline, *arguments], cwd=home)

    pip("install", "--no-compile", "--target", "from-git", f"git+{(home / 'repository').as_uri()}")
    pip("wheel", "./repository")
    pip("install", "--no-compile", "--target", "from-wheel", *home.glob("*.whl"))
    return home / "from-git", home / "from-wheel"


def test_an_installed_package_is_whole_and_runs(installed, tmp_path):
    for site in installed:
        assert files_in(site / "voxkern") == files_in(ROOT / "src/voxkern")

    def run(*command):
        environment = os.environ | {"PYTHONPATH": python_path(site)}
        environment.pop("TRITON_INTERPRET", None)
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    report = run(site / "bin/voxkern", "doctor")
    assert report.count(" right ") == len(OPS) + 4 * (has_hopper() + has_cuda())
    assert "Backend triton: available" in report

    case = {"op": "sum", "input": [4, 6], "dims": [1]}
    (tmp_path / "cases.json").write_text(json.dumps([case]))
    options = "--cases", "cases.json", "--rounds", "1", "--no-compile"
    assert "reduce " in run(site / "bin/voxkern", "bench", *options)

    report = run(sys.executable, "-c", WITHOUT_TRITON)
    assert report.startswith(f"{site / 'voxkern/__init__.py'} torch\n")
    assert "Triton is not installed" in report
    assert report.count(" right ") == len(OPS)


@pytest.mark.parametrize(
    ("fault", "status"), [(lambda input, _: input.amax(3), "wrong"), (None, "crashed")]
)
def test_the_doctor_fails_on_one_bad_op(monkeypatch, fault, status):
    monkeypatch.setattr(doctor, "OPS", ["sum", "mean"])
    monkeypatch.setattr(voxkern, "sum", fault)
    outcome = CliRunner().invoke(app, ["doctor"])
    assert outcome.exit_code == 1
    assert (outcome.output.count(f" {status} "), outcome.output.count(" right ")) == (1, 1)
