"""Running a function as the body of an accelerated model."""

import copy
from concurrent.futures import Future

import torch
from support import DEVICE
from torch import nn

import voxkern
from voxkern.capture import stretch
from voxkern.fusion.program import Program

CHANNELS = 16


class Body(nn.Module):
    """`code` takes the model and its inputs."""

    def __init__(self, code, rank=3):
        super().__init__()
        conv = nn.Conv3d if rank == 3 else nn.Conv2d
        self.code = code
        self.first = conv(CHANNELS, CHANNELS, 3, padding=1)
        self.second = conv(CHANNELS, CHANNELS, 3, padding=1)
        self.unpadded = conv(CHANNELS, CHANNELS, 3)
        self.pointwise = conv(CHANNELS, CHANNELS, 1)
        self.joining = conv(2 * CHANNELS, CHANNELS, 3, padding=1)
        self.widening = conv(CHANNELS, 4 * CHANNELS, 3, padding=1)
        self.gain, self.bias = (nn.Parameter(torch.randn(CHANNELS)) for _ in range(2))

    def forward(self, *inputs):
        return self.code(self, *inputs)

    def per_channel(self, values):
        return values.view(-1, *[1] * len(self.first.kernel_size))


def pair(code, rank=3, dtype=torch.float32):
    stock = Body(code, rank).to(DEVICE, dtype).requires_grad_(False)
    return stock, voxkern.accelerate(copy.deepcopy(stock))


def explained(model, *inputs, backend="triton"):
    results = []
    with voxkern.backend(backend):
        calls = voxkern.explain(lambda: results.append(model(*inputs)))
    return results[0], calls


def as_stock(code, *inputs, rank=3, backend="triton", tolerance=1e-4):
    """The explanation of a call that gave stock's result."""
    stock, fast = pair(code, rank, inputs[0].dtype)
    result, calls = explained(fast, *inputs, backend=backend)
    torch.testing.assert_close(
        result, stock(*inputs), rtol=tolerance, atol=tolerance, equal_nan=True
    )
    assert any(call.backend != "torch" for call in calls)
    return calls


def with_endless_compiles(monkeypatch):
    """A list that gets "compile" and "run" as each new program does so."""
    events, run = [], Program.run
    monkeypatch.setattr(
        Program, "begin_compiling", lambda _: events.append("compile") or [Future()]
    )
    monkeypatch.setattr(Program, "run", lambda *call: events.append("run") or run(*call))
    stretch.plan.cache_clear()
    return events
