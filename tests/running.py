"""Starting programs under `voxkern run`, and without it."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from support import DEVICE, python_path

BACKEND = "triton"  # the interpreter on the CPU; on a GPU, tiny layers would go to cuDNN
RUN = [sys.executable, "-m", "voxkern", "run", "--backend", BACKEND]
# A program imports this to make the interpreter quicker, and cuDNN exact.
PRELUDE = f"""
import torch
{"import quick_interpreter" * (DEVICE == "cpu")}
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)
device = {DEVICE!r}
"""


def environment(**variables):
    programs = os.pathsep.join((sysconfig.get_path("scripts"), os.environ["PATH"]))
    return os.environ | {"PYTHONPATH": python_path(), "PATH": programs} | variables


def finished(*command, status=0, **variables):
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=280
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def report(done):
    return [line[9:] for line in done.stderr.splitlines() if line.startswith("voxkern: ")]


def run_script(source, *arguments, under=RUN, **options):
    Path("program.py").write_text(PRELUDE + source)
    return finished(*under, "program.py", *arguments, **options)
