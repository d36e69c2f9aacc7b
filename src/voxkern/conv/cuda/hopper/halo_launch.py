"""The halo kernel's rings, arguments and tensor maps. halo_fp16.cu shares most of them."""

import ctypes
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

from voxkern.conv.cuda.common.boxes import BARRIER_BYTES
from voxkern.conv.cuda.common.epilogue import Addresses, is_ragged
from voxkern.conv.cuda.common.halo import epilogue_fields, params_argument, schedule_argument
from voxkern.conv.cuda.common.schedule import Schedule, Work
from voxkern.conv.cuda.common.tile import CONSUMERS, PATCH, PatchTile
from voxkern.conv.cuda.hopper.launch import THREADS, forward_source
from voxkern.conv.problem import Problem
from voxkern.runtime.cuda.hopper.tensor_map import TensorMap, volume_map
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.specs import SM90
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div

_MAX_HALO_STAGES = 6
_FLAG_BYTES = 8  # after the rings: whether folded filters were scaled


@dataclass(frozen=True)
class HaloArguments:
    """The arguments before the weight."""

    input_map: TensorMap
    earlier_map: TensorMap | None
    residual_map: TensorMap | None  # only to prefetch by
    epilogue: tuple[Any, ...]  # its fields after the addresses
    schedule: ctypes.Structure
    params: ctypes.Structure

    def __call__(self, at: Addresses) -> tuple[Any, ...]:
        input = self.input_map.at(at.input)
        earlier = self.earlier_map.at(at.earlier) if self.earlier_map else input
        residual = self.residual_map.at(at.residual) if self.residual_map and at.residual else input
        epilogue = at.epilogue(*self.epilogue)
        return input, earlier, residual, epilogue, self.schedule, self.params


@dataclass(frozen=True)
class _DirectArguments:
    shared: HaloArguments
    weight_map: TensorMap

    def __call__(self, *addresses: Any) -> tuple[Any, ...]:
        at = Addresses(*addresses)
        return *self.shared(at), self.weight_map.at(at.weight), c_void_p(at.only_if)


def halo_launch(problem: Problem, weight: TensorMeta, schedule: Schedule, sms: int) -> CudaLaunch:
    """`problem` is 3D, its inputs are already laid out for TMA, and so is `weight`."""
    tile, blocks = schedule.tile, min(schedule.work_tiles, sms)
    weight_map = _weight_map(weight, Work.of(problem), tile)
    arguments = _DirectArguments(halo_arguments(problem, schedule), weight_map)
    size = shared_bytes(tile, *_stages(tile))
    return CudaLaunch(tile_source(tile, problem), blocks, THREADS, size, arguments)


def halo_arguments(problem: Problem, schedule: Schedule) -> HaloArguments:
    tile, residual, is_folded = schedule.tile, problem.residual, Work.of(problem).phases > 1
    # A folded or shuffled patch's pixels are no box, and TMA cannot address ragged ones.
    prefetches = bool(residual) and not (is_folded or problem.shuffle or is_ragged(problem))
    patch_box = tile.out_channels, PATCH, PATCH, 1
    return HaloArguments(
        _halo_map(problem.input, tile),
        _halo_map(problem.earlier, tile) if problem.earlier else None,
        volume_map(residual, patch_box, swizzled=False) if residual and prefetches else None,
        epilogue_fields(problem, prefetches),
        schedule_argument(problem, schedule),
        params_argument(problem),
    )


def tile_source(tile: PatchTile, problem: Problem) -> Source:
    return forward_source("halo_conv", tile, problem, _stages(tile))


def _stages(tile: PatchTile) -> tuple[int, int]:
    """The stages of the halo and weight rings. One warp fills both, so the shorter lead counts."""
    halos = weights = 2
    while halos < _MAX_HALO_STAGES:
        halos_lead = (halos - 1) * tile.plane_taps > (weights - 1) * tile.stage_taps
        if not halos_lead and shared_bytes(tile, halos + 1, weights) <= SM90.shared_bytes:
            halos += 1
        elif shared_bytes(tile, halos, weights + 1) <= SM90.shared_bytes:
            weights += 1
        else:
            break
    return halos, weights


def shared_bytes(tile: PatchTile, halos: int, weights: int) -> int:
    halo_stage = CONSUMERS * tile.patches * tile.halo_stride + BARRIER_BYTES
    weight_stage = tile.stage_taps * tile.tap_bytes + BARRIER_BYTES
    return halos * halo_stage + weights * weight_stage + _FLAG_BYTES


def _halo_map(input: TensorMeta, tile: PatchTile) -> TensorMap:
    return volume_map(input, (tile.pixel_bytes // input.dtype.itemsize, tile.halo, tile.halo, 1))


def _weight_map(weight: TensorMeta, work: Work, tile: PatchTile) -> TensorMap:
    """Map a channels-last weight, with whole vectors per tap, and folded filters back to back."""
    rows, in_channels = weight.shape[:2]
    tap = ceil_div(in_channels, weight.vector) * weight.vector
    plane = tile.plane_taps * tap
    filter_k, filters = work.filter_depth * plane, rows // work.out_channels
    box_taps = 1 if tile.marching else tile.stage_taps
    return TensorMap(
        weight.dtype,
        sizes=(in_channels, work.out_channels, work.filter_depth, tile.plane_taps, filters),
        strides=(filter_k, plane, tap, filter_k * work.out_channels),
        box=(tile.pixel_bytes // weight.dtype.itemsize, tile.out_channels, 1, box_taps, 1),
    )
