"""halo_fp16.cu's tiles, rings and arguments, and the launch that transforms its weight."""

import ctypes
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from voxkern.conv.cuda.common.epilogue import Addresses, lane_run
from voxkern.conv.cuda.common.schedule import Schedule
from voxkern.conv.cuda.common.tile import PatchTile
from voxkern.conv.cuda.hopper.halo_launch import HaloArguments, halo_arguments, shared_bytes
from voxkern.conv.cuda.hopper.launch import CLUSTER, THREADS, forward_source
from voxkern.conv.problem import Problem
from voxkern.conv.winograd.depth import matrices
from voxkern.conv.winograd.steps import TritonStep, add_probes, weight_arguments
from voxkern.conv.winograd.taps import LEAST_OUTPUT, STEP_CHANNELS, transform_taps
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Setting, Source
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.specs import KIB, SM90, GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import constants

_WEIGHT_RING_BYTES = 90 * KIB  # less makes the consumers wait for L2


class Fp16Tile(NamedTuple):
    planes: int  # of a window's output. One means fp32, with no Winograd.
    out_channels: int
    patches: int  # per consumer

    def __str__(self) -> str:
        return f"F({self.planes},3) " * (self.planes > 1) + str(self.halo)

    @property
    def halo(self) -> PatchTile:
        """A stage of weights is a row of three taps."""
        pixel_bytes = 2 * STEP_CHANNELS.value
        stage_bytes = 3 * self.out_channels * pixel_bytes
        return PatchTile(self.out_channels, self.patches, pixel_bytes, stage_limit=stage_bytes)

    @property
    def edge_loads(self) -> int:
        return 2 if self.planes == 1 else sum(map(bool, matrices(self.planes).edge))

    @property
    def stages(self) -> tuple[int, int]:
        """The slots for halos, at least four, and the stages for weights."""
        halos, weights = 4, ceil_div(_WEIGHT_RING_BYTES, self.halo.stage_limit)
        while shared_bytes(self.halo, halos, weights) > SM90.shared_bytes:
            weights -= 1
        while shared_bytes(self.halo, halos + 1, weights) <= SM90.shared_bytes:
            halos += 1
        return halos, weights

    def filters(self, weight: TensorMeta) -> int:
        """With those that fill the last tile."""
        return ceil_div(weight.shape[0], self.out_channels) * self.out_channels

    def points_layout(self, weight: TensorMeta) -> TensorMeta:
        points = weight.shape[2] if self.planes == 1 else self.planes + 2
        channels = ceil_div(weight.shape[1], STEP_CHANNELS.value) * STEP_CHANNELS.value
        return TensorMeta.flat(self.filters(weight) * points * 9 * channels, torch.float16)


class _Guard(ctypes.Structure):
    _fields_ = fields(c_void_p, "restoring input_scale failed")


@dataclass(frozen=True)
class _Fp16Arguments:
    shared: HaloArguments

    def __call__(self, *addresses: Any) -> tuple[Any, ...]:
        at = Addresses(*addresses[:-3])
        return *self.shared(at), c_void_p(at.weight), _Guard(*addresses[-3:])


def add_launches(
    plan: LaunchPlan,
    results: tuple[Buffer, Buffer | None, Buffer],
    volume: Problem,
    tile: Fp16Tile,
    schedule: Schedule,
    gpu: GpuSpec,
) -> None:
    """The plan's inputs are the operands as the halo kernel reads them. `results` are the output,
    any partial statistics, and the guard's flag.
    """
    (input, weight, bias, *fused), (output, partials, failed) = plan.inputs, results
    probes, programs = add_probes(plan, volume), tile.filters(volume.weight)
    points = plan.scratch(tile.points_layout(volume.weight))
    restoring = plan.scratch(TensorMeta.flat(2 * programs, torch.float32))
    scale = plan.scratch(TensorMeta.flat(1, torch.float32))
    arguments = weight_arguments(volume.weight) | {"filters": volume.weight.shape[0]}
    arguments |= constants(
        INNER=tile.planes * (tile.planes > 1),
        FACTORS=matrices(tile.planes).weight if tile.planes > 1 else None,
        TILE_FILTERS=tile.out_channels,
        LANE_RUN=lane_run(volume),
        VECTORS=256,
    )
    written, read = (points, restoring, scale, failed), (weight, bias, probes)
    TritonStep(transform_taps, programs, written, read, arguments, warps=8).add_to(plan)

    launch = CudaLaunch(
        tile_source(tile, volume),
        blocks=CLUSTER * min(schedule.work_tiles, gpu.sms // CLUSTER),
        threads=THREADS,
        shared_bytes=shared_bytes(tile.halo, *tile.stages),
        arguments=_Fp16Arguments(halo_arguments(volume, schedule)),
    )
    plan.add(launch, output, input, points, None, *fused, None, partials, restoring, scale, failed)


def tile_source(tile: Fp16Tile, problem: Problem) -> Source:
    mix, inner, edge = matrices(tile.planes)[:3] if tile.planes > 1 else ((0.0,),) * 3
    planes = [plane for plane, factor in enumerate(edge) if factor] or [0, 0]
    settings: dict[str, Setting] = {
        "PLANES": tile.planes,
        "MIX_FACTORS": mix,
        "INNER_FACTORS": inner,
        "EDGE_LOADS": tile.edge_loads,
        "EDGE_PLANES": tuple(planes),
        "EDGE_FACTORS": tuple(edge[plane] for plane in planes),
        "LEAST_OUTPUT": LEAST_OUTPUT,
        "LANE_RUN": lane_run(problem),
    }
    without_bias = problem._replace(bias=None)  # it comes with each filter's factor
    return forward_source(
        "halo_fp16", tile.halo, without_bias, tile.stages, torch.float16, **settings
    )
