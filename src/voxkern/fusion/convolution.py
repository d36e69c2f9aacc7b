"""A convolution in the graph, and whether a fusion would keep it on a good kernel."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxkern.conv.arguments import Window
from voxkern.conv.plan import Plan, plan
from voxkern.conv.precision import CudnnSettings, always_runs_on_cudnn
from voxkern.conv.problem import Problem, RmsNorm
from voxkern.fusion.graph import Node
from voxkern.norm.problem import Measure, Norm
from voxkern.runtime.backend import LeftToTorch, Refusal
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout
from voxkern.runtime.nonlinearity import IDENTITY, Nonlinearity
from voxkern.runtime.pipeline import Pipeline

OPERANDS = "input", "weight", "bias", "earlier", "residual", "gain", "shift"
PER_FILTER = "weight", "bias", "gain", "shift"
_LEAST_EPS = 1e-16


class Conv(NamedTuple):
    window: Window
    cudnn: CudnnSettings  # as they were at the model's line
    activation: Nonlinearity = IDENTITY
    rms_norm: RmsNorm | None = None
    joins_channels: bool = False
    shuffle: tuple[int, ...] = ()
    fused: tuple[str, ...] = ()  # for `explain`


class Target(NamedTuple):
    """What a program is planned for."""

    device: Device
    backend: str

    def plan(
        self,
        node: Node,
        operands: Sequence[Any],
        channels_last: bool = True,
        measure: Measure | None = None,
    ) -> Plan:
        input, weight, bias, earlier, residual, gain, shift = operands
        window, cudnn, activation, rms_norm, joins_channels, shuffle, _ = node.settings
        tf32 = node.dtype == torch.float32 and cudnn.allows_tf32 and self.device.has_tf32
        tf32 = tf32 and always_runs_on_cudnn(weight.shape, window)
        fused = earlier, residual, activation, rms_norm, gain, shift, joins_channels, shuffle
        problem = Problem(input, weight, bias, window, node.dtype, tf32, channels_last, *fused)
        problem = problem._replace(measure=measure)
        backend = "triton" if window.transposed and self.backend == "hopper" else self.backend
        return _cached_plan(problem, self.device, backend)

    def backend_of(self, node: Node) -> str | None:
        """Whose kernel would run it, on channels-last activations. None is PyTorch's."""
        operands = [
            source
            and Layout.dense(source.shape, source.dtype, channels_last=name not in PER_FILTER)
            for name, source in zip(OPERANDS, node.inputs, strict=True)
        ]
        try:
            chosen = self.plan(node, operands)
        except Refusal:
            return None
        return chosen.backend if isinstance(chosen, Pipeline) else None

    def prefers(self, fused: Node, plain: Node) -> bool:
        """Saving a pass is not worth leaving Hopper's kernels, nor what PyTorch would add."""
        backend = self.backend_of(fused)
        return backend == "hopper" or (backend is not None and self.backend_of(plain) != "hopper")


@functools.lru_cache(maxsize=4096)
def _cached_plan(problem: Problem, device: Device, backend: str) -> Pipeline | LeftToTorch:
    return plan(problem, device, backend)


def operand(node: Node, name: str) -> Node | None:
    found: Node | None = node.inputs[OPERANDS.index(name)]
    return found


def measure_for(norm: Norm, channels: int) -> Measure | None:
    """An epilogue loses variances that are far below any usual eps."""
    return Measure.of(norm, channels) if norm.eps >= _LEAST_EPS else None


def changed(node: Node, *fused: str, **changes: Any) -> Node:
    """The convolution with other operands or settings, by name, and with more ops fused into it."""
    inputs = [changes.pop(name, source) for name, source in zip(OPERANDS, node.inputs, strict=True)]
    shape = changes.pop("shape", node.shape)
    names = tuple(dict.fromkeys(node.settings.fused + fused))
    settings = node.settings._replace(fused=names, **changes)
    return Node("conv", inputs, shape, node.dtype, settings, node.origin)
