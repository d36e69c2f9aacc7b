"""What a candidate costs, in cycles, by a model whose constants are in the GPU's spec.

A kernel takes its launch time, and then the longer of its arithmetic and its DRAM traffic. Each
further pass over memory, such as a change of layout, adds its own launch and traffic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxkern.conv.problem import Problem, WgradProblem
from voxkern.runtime.backend import Fallback
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.specs import Fit, GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_LIBRARY_TILES = (256, 128), (128, 256), (128, 128), (256, 64), (128, 64), (64, 128), (64, 64)

Pass = tuple[str, float]  # a launch beside the main kernel: its name, and the bytes that it moves


class Cost(NamedTuple):
    kernel: str
    compute: float  # cycles, by the kernel's own model
    regime: str = ""  # a kind of problem on which it runs other code, and so has its own constants
    passes: tuple[Pass, ...] = ()
    traffic: float = 0  # the bytes that the kernel itself moves, by default the problem's

    @property
    def key(self) -> str:
        """The key of its constants in `GpuSpec.fits`."""
        return f"{self.kernel} {self.regime}".strip()

    def cycles(self, gpu: GpuSpec) -> float:
        """The time on the GPU."""
        fit = gpu.fits.get(self.key, Fit())
        bounds = fit.compute * self.compute, fit.memory * gpu.dram_cycles(self.traffic)
        passes = sum(pass_cycles(gpu, size, name) for name, size in self.passes)
        return fit.launch + overlapped(*bounds) + passes

    def host_cycles(self, gpu: GpuSpec) -> float:
        """Our launches start as one CUDA graph, but PyTorch dispatches each of its own apart."""
        return gpu.dispatch_cycles * sum(name.startswith("torch") for name, _ in self.passes)


def overlapped(first: float, second: float) -> float:
    """The time of two units at once: the longer, and more where they are close."""
    return float((first**3 + second**3) ** (1 / 3))


def pass_cycles(gpu: GpuSpec, size: float, kernel: str = "copy_tiles") -> float:
    """A launch that is "skipped" finds a guard's flag clear, and returns."""
    key = "skipped" if kernel.endswith("skipped") else kernel
    fit = gpu.fits.get(key) or gpu.fits["copy_tiles"]
    return fit.launch + fit.memory * gpu.dram_cycles(size)


def with_launches(cost: Cost, problem: Problem | WgradProblem, plan: LaunchPlan | Fallback) -> Cost:
    """Add what the cost leaves out: the plan's other launches, and a pass for omitted sums."""
    counted = {cost.kernel, *(name.partition(" ")[0] for name, _ in cost.passes)}
    steps, outputs = (plan.steps, len(plan.outputs)) if isinstance(plan, LaunchPlan) else ([], 1)
    passes = [
        (launch.name, _bytes_moved(launch.name, buffers))
        for launch, buffers in steps
        if launch.name not in counted
    ]
    if (summed := problem.summed) and outputs == 1:
        passes.append(("moments", summed.nbytes))
    return cost._replace(passes=(*cost.passes, *passes))


def _bytes_moved(kernel: str, buffers: Sequence[Buffer | None]) -> int:
    """Two kernels read their further buffers only after a rerun."""
    used = buffers[:2] if kernel in ("sum_partials", "sum_squares") else buffers
    return sum(buffer.layout.nbytes for buffer in used if buffer)


def flops_rate(problem: Problem | WgradProblem, gpu: GpuSpec) -> float:
    """The FLOPs that one SM does in a cycle, in the problem's precision."""
    if problem.dtype != torch.float32:
        return gpu.tensor_flops
    return gpu.tensor_flops / 2 if problem.tf32 else gpu.fma_flops


def gemm_regime(problem: Problem | WgradProblem, has_vectors: bool) -> str:
    if problem.params.groups > 1 and problem.weight.shape[1] < 16:
        return "grouped"
    if problem.dtype == torch.float32:
        return "tf32" if problem.tf32 and has_vectors else "fp32"
    return "" if has_vectors else "unaligned"


class Gemm(NamedTuple):
    """A batch of matrix products, each of m x k by k x n."""

    m: int
    n: int
    k: float
    batch: int = 1

    def cycles(
        self, problem: Problem | WgradProblem, gpu: GpuSpec, tile: tuple[int, int], splits: int = 1
    ) -> float:
        """The time of a kernel whose blocks each take a tile of m x n, and load it from L2."""
        loop = gpu.loops["gemm"]
        multiplying = 2 * math.prod(tile) / flops_rate(problem, gpu)
        step = max(multiplying, sum(tile) * problem.dtype.itemsize / loop.l2_bytes)
        tiles = self.batch * ceil_div(self.m, tile[0]) * ceil_div(self.n, tile[1])
        waves = ceil_div(tiles * splits, gpu.sms)
        adding = loop.split_launch + splits * self.batch * self.m * self.n / loop.split_sums
        each = self.k / splits * step + loop.store * math.prod(tile)
        return waves * each + adding * (splits > 1)

    def library_cycles(self, problem: Problem | WgradProblem, gpu: GpuSpec, splits: int) -> float:
        """The time with the best of cuDNN's and cuBLAS's tiles, and split-K of up to `splits`."""
        counts = [count for count in (1, 2, 4, 8, 16, 32, 64, 128) if count <= splits]
        return min(self.cycles(problem, gpu, tile, n) for tile in _LIBRARY_TILES for n in counts)
