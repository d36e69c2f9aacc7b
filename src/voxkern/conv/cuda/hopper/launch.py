"""The sources and the arguments that the wgmma kernels share."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from voxkern.conv.cuda.common.epilogue import Addresses, epilogue_settings
from voxkern.conv.cuda.common.tile import CONSUMERS, PatchTile
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda.hopper.tensor_map import TensorMap
from voxkern.runtime.cuda.hopper.wgmma import wgmma_header
from voxkern.runtime.cuda.nvrtc import Setting, Source
from voxkern.runtime.specs import SM90

THREADS = (CONSUMERS + 1) * 128
CLUSTER = 2  # blocks that share an operand, in the kernels that have clusters


@dataclass(frozen=True)
class ForwardArguments:
    """The arguments of a kernel that has two tensor maps and the usual epilogue."""

    input_map: TensorMap
    weight_map: TensorMap
    epilogue: tuple[float, ...]  # its fields after the addresses
    work: ctypes.Structure

    @classmethod
    def of(
        cls, volume: Problem, input_map: TensorMap, weight_map: TensorMap, work: ctypes.Structure
    ) -> Self:
        epilogue = *volume.output().shape[1:], volume.activation.slope, 0.0, 0.0, False
        return cls(input_map, weight_map, epilogue, work)

    def __call__(self, *addresses: Any) -> tuple[Any, ...]:
        at = Addresses(*addresses)
        maps = self.input_map.at(at.input), self.weight_map.at(at.weight)
        return *maps, at.epilogue(*self.epilogue), self.work


def source(kernel: str, wgmma: str = "", /, **settings: Setting) -> Source:
    """A variant of a .cu file in this folder. `wgmma` is its wgmma.cuh, if it includes one."""
    return Source.of(Path(__file__).with_name(f"{kernel}.cu"), SM90, wgmma, **settings)


def forward_source(
    kernel: str,
    tile: PatchTile,
    problem: Problem,
    stages: tuple[int, int],
    operands: torch.dtype | None = None,
    /,
    **settings: Setting,
) -> Source:
    """A variant of a forward wgmma kernel. `stages` counts the input's and the weight's ring, and
    `operands` is the wgmmas' type, if it is not the problem's.
    """
    in_depth, *in_plane = (mode == "reflect" for mode in problem.params.as_volume().modes)
    return source(
        kernel,
        wgmma_header(tile.columns, operands or problem.dtype),
        **epilogue_settings(problem) | tile.settings | settings,
        HALO_STAGES=stages[0],
        WEIGHT_STAGES=stages[1],
        REFLECTS_DEPTH=in_depth,
        REFLECTS_PLANE=any(in_plane),
        FIXES_HALOS=any(problem.params.replicate[-2:]),
        JOINS_CHANNELS=problem.joins_channels,
    )


def wgmma_cycles(columns: int) -> float:
    """One wgmma takes as long as the tensor cores do, or as shared memory needs to feed them."""
    return max(columns / 2, 16 + columns / 4)
