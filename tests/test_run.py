"""`voxkern run`: the program behaves as without it, and the right models are accelerated."""

import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from running import RUN, environment, finished, report, run_script
from support import DEVICE
from torch import nn
from typer.testing import CliRunner

from voxkern.cli import app
from voxkern.run.adoption import is_convolutional

NOTHING = ["accelerated nothing: it found no model of 2D or 3D convolutions that it could take."]
MODELS = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList()
        self.blocks.append(nn.Sequential())
        self.blocks[0].extend([nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU()])

    def forward(self, x):
        return self.blocks[0](x)

x = torch.randn(1, 3, 6, 6).to(device)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", [["show.py"], ["-m", "show"], ["-u", "show.py"], ["show"]])
def test_a_program_sees_what_it_would_have(form, tmp_path):
    """That includes the user's own sitecustomize, which ours hides."""
    source = """
import json, os, signal, sys
variables = {k: v for k, v in os.environ.items() if "VOXKERN_RUN" not in k and k != "PYTHONPATH"}
seen = sys.argv, sys.path, __name__, variables, sys.customized, "torch" in sys.modules
print(json.dumps(seen, sort_keys=True))
sys.exit(3)
"""
    Path("bin").mkdir()
    Path("bin/sitecustomize.py").write_text("import sys; sys.customized = True")
    Path("show.py").write_text(source)
    Path("bin/show").write_text(f"#!{sys.executable}{source}")
    Path("bin/show").chmod(0o755)
    found = {name: f"{tmp_path / 'bin'}:{environment()[name]}" for name in ("PATH", "PYTHONPATH")}
    found["TMPDIR"] = str(tmp_path)
    command = *form, "--backend", "x", "--help", "--", "-m", "a b", ""
    ours = finished(*RUN, *command, status=3, **found)
    stock = finished(*[sys.executable] * (form != ["show"]), *command, status=3, **found)
    assert json.loads(ours.stdout) == json.loads(stock.stdout)
    assert report(ours) == NOTHING
    assert not list(tmp_path.glob("voxkern*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_itself(number):
    command = *RUN, "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(100)"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment()}
    # A shell's background job ignores SIGINT, and so would the program.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, preexec_fn=heeding, **options) as program:
        assert int(program.stdout.readline()) == program.pid
        program.send_signal(number)
        assert program.wait() == -number


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["missing.py"], 127, "no script or command missing.py"),
        (["--backend", "cudnn", "program.py"], 2, "no backend is named 'cudnn'"),
        (["./garbage"], 2, "cannot be run: Exec format error"),
    ],
)
def test_bad_input_is_explained(words, status, message, monkeypatch):
    Path("garbage").write_bytes(b"\1\2")
    Path("garbage").chmod(0o755)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    result = CliRunner().invoke(app, ["run", *words])
    assert (result.exit_code, message in result.output) == (status, True)


def test_a_model_is_fused_whole_and_what_it_saves_opens_without_voxkern():
    Path("models.py").write_text(f"import torch\ndevice = {DEVICE!r}\n{MODELS}")
    saving = """
import copy, voxkern
from models import Net, x
net = Net().to(device)
net(x).square().sum().backward()
with torch.no_grad():
    torch.save((net, copy.deepcopy(net), x, net(x)), "whole.pt")
    print([call.fused for call in voxkern.explain(net, x) if call.backend == "triton"])
torch.jit.script(net).save("scripted.pt")
torch.jit.trace(net, x).save("traced.pt")
torch.export.save(torch.export.export(net, (x,)), "exported.pt2")
"""
    done = run_script(saving)
    assert "group_norm relu" in done.stdout
    assert report(done) == ["accelerated Net."]
    assert b"voxkern" not in Path("whole.pt").read_bytes()

    opening = """
import sys
sys.modules["voxkern"] = None
*nets, x, y = torch.load("whole.pt", weights_only=False)
nets += map(torch.jit.load, ["scripted.pt", "traced.pt"])
for net in (*nets, torch.export.load("exported.pt2").module()):
    torch.testing.assert_close(net(x), y)
"""
    run_script(opening, under=[sys.executable])
    unpickling = "net, _, x, y = torch.load('whole.pt', weights_only=False)\n"
    done = run_script(unpickling + "torch.testing.assert_close(net.requires_grad_(False)(x), y)")
    assert report(done) == ["accelerated Net."]


def test_a_transformer_runs_none_of_our_code_but_beside_its_patch_embedding():
    source = """
import sys
class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.layer = nn.Conv2d(3, 8, 2, 2), nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, x):
        return self.layer(self.patches(x).flatten(2).mT)

def our_functions(model):
    model(x)
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    model(x)
    sys.setprofile(None)
    files = {code.co_filename.replace("\\\\", "/").rpartition("voxkern")[1:] for code in called}
    return sorted(file for package, file in files if package)

model = Transformer().to(device)
assert not our_functions(model), "alone"
Net()
assert our_functions(model) == [" Conv2d.forward>", "/capture/accelerate.py", "/run/adoption.py"]
"""
    assert report(run_script(MODELS + source)) == NOTHING


@pytest.mark.parametrize(
    ("layers", "verdict"),
    [
        ([nn.Conv3d(1, 1, (1, 3, 3))], True),
        ([nn.LazyConv2d(4, 3)], True),
        ([nn.ConvTranspose2d(4, 4, 4, 2)], True),
        ([nn.Conv2d(4, 4, 3), nn.Conv2d(4, 64, 1), nn.Linear(64, 4)], True),
        ([nn.Conv2d(4, 4, 3), nn.Linear(64, 4)], False),
        ([nn.Conv2d(4, 4, 3), nn.Conv1d(8, 8, 3)], False),
        ([nn.Conv2d(4, 4, 1), nn.Conv3d(3, 4, (1, 2, 2), (1, 2, 2))], False),
    ],
)
def test_a_model_is_adopted_if_most_of_it_is_convolutions(layers, verdict):
    assert is_convolutional(nn.Sequential(*layers)) == verdict


def test_every_process_is_accelerated_and_one_reports():
    source = """
import torch.distributed as dist
from torch.utils.data import DataLoader

def train(_):
    Spawned = type("Spawned", (Net,), {})
    Spawned().to(device)(x).sum().backward()

if __name__ == "__main__":
    dist.init_process_group("gloo")
    net = nn.parallel.DistributedDataParallel(Net().to(device))
    for batch in DataLoader([x[0].cpu() + dist.get_rank()], num_workers=1):
        net(batch.to(device)).square().sum().backward()
    gradients = [None, None]
    dist.all_gather_object(gradients, [p.grad.tolist() for p in net.parameters()])
    assert gradients[0] == gradients[1]
    if dist.get_rank() == 0:
        torch.multiprocessing.spawn(train)
    dist.destroy_process_group()
"""
    torchrun = *RUN, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    done = run_script(MODELS + source, under=[*torchrun, "--local-addr=127.0.0.1"])
    assert report(done) == ["accelerated Net, Spawned."]


def test_compile_becomes_ours_unless_it_names_another_backend_or_has_no_convolution():
    """Inductor's own work is left out, as it is slow and is tested elsewhere."""
    source = """
import torch._inductor.compile_fx
graphs = []
def keep(graph, *_, **__):
    graphs.append("convolve" in graph.code)
    return graph.forward
torch._inductor.compile_fx.compile_fx = keep

net = Net().to(device)
torch.testing.assert_close(torch.compile(net)(x), torch.compile(net, backend=keep)(x))
torch.compile(nn.Conv2d(3, 8, 2, 2).to(device), mode="max-autotune")(x)
assert graphs == [True, False, False], graphs

class Broken(Net):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)
torch.compile(Broken().to(device))(x)
assert graphs[3:] == [True], graphs
torch.compile(nn.Conv2d(3, 4, 3).to(device), backend="voxkern")(x)
torch._dynamo.reset()
torch.compile(nn.Sequential(nn.Conv2d(3, 4, 3)).to(device).double())(x.double())
"""
    assert report(run_script(MODELS + source)) == [
        "accelerated "
        + ", ".join(f"{n} under torch.compile" for n in ("Net", "Broken", "Conv2d"))
        + ".",
        "did not accelerate Sequential under torch.compile: "
        "voxkern takes none of its convolutions.",
    ]


def test_it_says_why_a_model_was_left_alone():
    source = """
with torch.no_grad():
    Net().to("meta")(x.to("meta"))
    with torch.overrides.BaseTorchFunctionMode():
        type("Watched", (Net,), {})().to(device)(x)
"""
    lines = report(run_script(MODELS + source))
    assert lines == [
        "did not accelerate Net: Triton does not drive meta tensors; "
        "Watched: a torch function mode is active."
    ]


def test_a_python_that_lacks_voxkern_runs_as_stock_and_says_so():
    done = finished(*RUN, "-c", "import sys; sys.modules['voxkern'] = None; import torch")
    assert "it cannot import voxkern" in report(done)[0]


def test_a_python_that_ignores_its_environment_runs_as_stock():
    done = finished(*RUN, "-I", "-c", "import sys; print(sys.meta_path)")
    assert ("_AfterImports" in done.stdout, report(done)) == (False, [])


def test_the_backend_is_every_threads_default():
    source = """
from concurrent.futures import ThreadPoolExecutor
from voxkern.runtime.backend import current_backend
print(current_backend(), ThreadPoolExecutor().submit(current_backend).result())
"""
    assert finished(*RUN, "-c", source).stdout == "triton triton\n"


@pytest.mark.parametrize(("on_a_terminal", "patience", "count"), [(1, 0, 1), (1, 99, 0), (0, 0, 0)])
def test_a_long_first_call_says_once_that_it_is_compiling(on_a_terminal, patience, count):
    source = f"""
import threading, voxkern
from voxkern.runtime import background, notice
notice._PATIENCE_S = {patience}
def compile():
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and thread.interval <= 0:
            thread.join()
for _ in range(2):
    background.in_background(compile).result()
"""
    reading, writing = pty.openpty() if on_a_terminal else os.pipe()
    subprocess.run([sys.executable, "-c", source], stderr=writing, check=True, timeout=60)
    os.write(writing, b".")
    assert os.read(reading, 1000).count(b"voxkern: compiling") == count
    os.close(reading), os.close(writing)


def test_a_forward_that_slices_its_layers_compiles_whole_and_leaks_nothing():
    source = """
import gc, weakref
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.ReLU()])

    def forward(self, x):
        for layer in self.layers[:2]:  # as transformers' models do
            x = layer(x)
        return x

def dead_references():
    return sum(type(each) is weakref.ref and each() is None for each in gc.get_objects())

stack = Stack().to(device)
before = dead_references()
for _ in range(100):
    stack(x)
assert dead_references() < before + 10
torch.compile(stack, fullgraph=True, backend="eager")(x)
torch.export.export(stack, (x,), strict=True)
"""
    run_script(MODELS + source)


def test_numbers_as_settings_an_unhashable_model_and_one_that_the_program_accelerates():
    source = """
import copy
net = Net().to(device).requires_grad_(False)
net.blocks[0][0].stride, net.blocks[0][0].kernel_size = 2, 3
assert copy.deepcopy(net)(x).shape == (1, 8, 3, 3)
type("Unhashable", (Net,), {"__hash__": None})().to(device)(x)
import voxkern
voxkern.accelerate(nn.Conv2d(3, 4, 1).to(device).requires_grad_(False))(x)
"""
    assert report(run_script(MODELS + source)) == ["accelerated Net, Sequential, Conv2d."]


def test_a_compiled_model_is_saved_as_inductors():
    run_script(
        MODELS + "torch.save(torch.compile(nn.Flatten(), mode='max-autotune'), 'compiled.pt')"
    )
    opening = """
import sys
sys.modules["voxkern"] = None
torch.load("compiled.pt", weights_only=False)(torch.ones(2, 2, 2))
"""
    run_script(opening, under=[sys.executable])


def test_a_compiled_model_can_be_transformed_and_its_parameters_swapped():
    source = """
layer = nn.Conv2d(3, 2, 3).to(device)
gradient = torch.func.grad(lambda x: layer(x).sum())
torch.testing.assert_close(torch.compile(gradient)(x), gradient(x))
torch.compile(lambda x: layer(x))(x).sum().backward()
torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.zeros(3)))
"""
    run_script(MODELS + source)
