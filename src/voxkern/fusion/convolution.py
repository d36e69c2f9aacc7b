"""A convolution in the graph, and whether a fusion would keep it on a good kernel."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxkern.conv.cost import pass_cycles
from voxkern.conv.params import ConvParams
from voxkern.conv.precision import CudnnSettings, always_runs_on_cudnn
from voxkern.conv.problem import Problem, RmsNorm
from voxkern.conv.select import Offer, Plan, offers, select
from voxkern.fusion.graph import Node
from voxkern.norm.problem import Grouping, Norm
from voxkern.pointwise.problem import Instruction, Prologue
from voxkern.runtime.activation import IDENTITY, Activation
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.routing import unsupported_gpu
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta

OPERANDS = "input", "weight", "bias", "earlier", "residual", "gain", "shift"
PER_FILTER = "weight", "bias", "gain", "shift"
_MIN_EPS = 1e-16


class Conv(NamedTuple):
    params: ConvParams
    cudnn: CudnnSettings  # as they were at the model's line
    activation: Activation = IDENTITY
    rms_norm: RmsNorm | None = None
    joins_channels: bool = False
    shuffle: tuple[int, ...] = ()
    fused: tuple[str, ...] = ()  # the names of the ops fused into it, for `explain`
    # `Prologue` without its operands, which follow the node's other inputs
    prologue: tuple[tuple[str, ...], tuple[Instruction, ...]] | None = None


class Target(NamedTuple):
    """The GPU and the backend that a program is planned for."""

    gpu: GpuSpec
    backend: str

    def plan(
        self,
        node: Node,
        operands: Sequence[TensorMeta | None],
        channels_last: bool = True,
        grouping: Grouping | None = None,
        sums_squares: bool = False,
    ) -> Plan:
        problem = self._problem(node, operands)
        problem = problem._replace(
            channels_last=channels_last, grouping=grouping, sums_squares=sums_squares
        )
        return _select(problem, self.gpu, self._backend_for(node))

    def takes(self, node: Node) -> bool:
        """Whether one of our kernels would run the convolution, on channels-last activations."""
        best = self._best_offer(node)
        return best is not None and isinstance(best.plan, LaunchPlan)

    def leaves_to_cudnn(self, node: Node) -> bool:
        best = self._best_offer(node)
        return best is not None and best.cost.kernel == "cudnn"

    def sums_squares(self, node: Node) -> bool:
        """Whether the convolution's kernel would also give each pixel's sum of squares."""
        best = self._best_offer(node, sums_squares=True)
        return best is not None and isinstance(best.plan, LaunchPlan) and len(best.plan.outputs) > 1

    def prefers(self, fused: Node, plain: Node, passes: float = 1) -> bool:
        """Whether our kernel for `fused` beats the best for `plain`, and the passes it saves."""
        with_fusion, without = self._best_offer(fused), self._best_offer(plain)
        if with_fusion is None or not isinstance(with_fusion.plan, LaunchPlan):
            return False
        unwritten = plain if fused.inputs[0] is plain.inputs[0] else plain.inputs[0]
        saved = passes * pass_cycles(
            self.gpu, 2 * math.prod(unwritten.shape) * plain.dtype.itemsize
        )
        return without is None or with_fusion.cycles <= without.cycles + saved

    def microseconds(self, node: Node) -> float:
        best = self._best_offer(node)
        return math.inf if best is None else best.cycles / self.gpu.gigahertz / 1e3

    def _best_offer(self, node: Node, sums_squares: bool = False) -> Offer | None:
        operands = [
            source
            and TensorMeta.dense(source.shape, source.dtype, channels_last=name not in PER_FILTER)
            for name, source in itertools.zip_longest(OPERANDS, node.inputs)
        ]
        problem = self._problem(node, operands)._replace(sums_squares=sums_squares)
        return _best_offer(problem, self.gpu, self._backend_for(node))

    def _problem(self, node: Node, operands: Sequence[Any]) -> Problem:
        conv, given = node.settings, dict(zip(OPERANDS, operands, strict=False))
        tf32 = node.dtype == torch.float32 and conv.cudnn.allows_tf32 and self.gpu.has_tf32
        return Problem(
            **given,
            params=conv.params,
            dtype=node.dtype,
            tf32=tf32 and always_runs_on_cudnn(given["weight"].shape, conv.params),
            channels_last=True,
            activation=conv.activation,
            rms_norm=conv.rms_norm,
            joins_channels=conv.joins_channels,
            shuffle=conv.shuffle,
            algorithm="any",
            prologue=conv.prologue and Prologue(tuple(operands[len(OPERANDS) :]), *conv.prologue),
        )

    def _backend_for(self, node: Node) -> str:
        params: ConvParams = node.settings.params
        return params.backend_in_a_model(self.backend, node.inputs[1].shape)


_select = functools.lru_cache(maxsize=4096)(select)


@functools.lru_cache(maxsize=4096)
def _best_offer(problem: Problem, gpu: GpuSpec, backend: str) -> Offer | None:
    if problem.is_empty or unsupported_gpu(gpu, backend):
        return None
    return next(offers(problem, gpu, backend, []), None)


def operand(node: Node, name: str) -> Node | None:
    found: Node | None = node.inputs[OPERANDS.index(name)]
    return found


def grouping_for(norm: Norm, channels: int) -> Grouping | None:
    """The statistics that an epilogue computes for a norm. It loses variances near a tiny eps."""
    return Grouping.of(norm, channels) if norm.eps >= _MIN_EPS else None


def changed(node: Node, *fused: str, **changes: Any) -> Node:
    """A copy of the convolution with the named operands or settings changed, and more ops fused."""
    inputs = [changes.pop(name, source) for name, source in zip(OPERANDS, node.inputs, strict=True)]
    shape = changes.pop("shape", node.shape)
    names = tuple(dict.fromkeys(node.settings.fused + fused))
    settings = node.settings._replace(fused=names, **changes)
    return Node("conv", inputs, shape, node.dtype, settings, node.origin)
