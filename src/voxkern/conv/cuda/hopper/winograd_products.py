"""Winograd with winograd_products.cu for its GEMMs, as a candidate: its cost and its tiles."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common.boxes import BARRIER_BYTES
from voxkern.conv.cuda.hopper.launch import CLUSTER, THREADS, source
from voxkern.conv.problem import Problem
from voxkern.conv.winograd import plan
from voxkern.conv.winograd.guard import PRODUCT_SCALE
from voxkern.conv.winograd.plan import unsupported as unsupported
from voxkern.conv.winograd.points import POINTS
from voxkern.conv.winograd.slabs import Products
from voxkern.runtime.cuda.hopper.tensor_map import TensorMap
from voxkern.runtime.cuda.hopper.wgmma import wgmma_header
from voxkern.runtime.cuda.launch import CudaLaunch, fields
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import KIB, SM90, GpuSpec
from voxkern.runtime.tensor_meta import ceil_div

_STEP = 64  # channels in a stage, and columns in a store
_BOX_ROWS = 16
_STORE_BYTES = 32 * KIB


class ProductsTile(NamedTuple):
    rows: int
    columns: int
    shares_input: bool  # a cluster's tiles lie side by side. Otherwise they share the weight.

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} paired {'across' if self.shares_input else 'down'}"

    @property
    def pair(self) -> tuple[int, int]:
        """A cluster's rows and columns."""
        if self.shares_input:
            return self.rows, CLUSTER * self.columns
        return CLUSTER * self.rows, self.columns

    @property
    def stage_bytes(self) -> int:
        return 2 * _STEP * (self.rows + self.columns) + BARRIER_BYTES

    @property
    def stages(self) -> int:
        return (SM90.shared_bytes - _STORE_BYTES) // self.stage_bytes


_SIZES = (128, 256), (256, 128), (128, 192), (256, 192)
TILES = tuple(ProductsTile(*size, shares) for size in _SIZES for shares in (False, True))


class _Work(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "across down"),
        *fields(c_int, "pairs channels depth first_tap taps first_row tap_rows"),
        ("scale", c_float),
    )


@dataclass(frozen=True)
class _ProductsArguments:
    maps: tuple[TensorMap, ...]
    work: _Work

    def __call__(self, *addresses: int) -> tuple[Any, ...]:
        return *(each.at(at) for each, at in zip(self.maps, addresses, strict=True)), self.work


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    return _cheapest(problem, gpu, TILES)[0]


def launches(problem: Problem, gpu: GpuSpec, tile: ProductsTile | None = None) -> LaunchPlan:
    _, slab = _cheapest(problem, gpu, [tile] if tile else TILES)
    chosen = tile or min(TILES, key=lambda tile: _cycles(slab, tile, gpu))
    return plan.launches(
        "hopper", str(chosen), problem, gpu, slab, lambda part: _launch(part, chosen, gpu)
    )


def _cheapest(
    problem: Problem, gpu: GpuSpec, tiles: Sequence[ProductsTile]
) -> tuple[Cost, Products]:
    def cycles_of(slab: Products) -> float:
        return min(_cycles(slab, tile, gpu) for tile in tiles)

    return plan.cheapest("winograd_products", problem, gpu, cycles_of)


def tile_source(tile: ProductsTile) -> Source:
    wgmma = wgmma_header(tile.columns, torch.float16)
    sizes = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STAGES": tile.stages}
    return source("winograd_products", wgmma, SHARES_INPUT=tile.shares_input, **sizes)


def _launch(part: Products, tile: ProductsTile, gpu: GpuSpec) -> CudaLaunch:
    def matrices(columns: int, rows: int, count: int, box_rows: int) -> TensorMap:
        sizes, strides = (columns, rows, count), (columns, rows * columns)
        return TensorMap(torch.float16, sizes, strides, box=(_STEP, box_rows, 1))

    loaded_rows, loaded_columns = (side // CLUSTER for side in tile.pair)
    maps = (
        matrices(part.columns, part.out_rows, POINTS, _BOX_ROWS),
        matrices(part.in_channels, part.in_rows, POINTS, loaded_rows),
        matrices(part.in_channels, part.filters, POINTS * part.depth, loaded_columns),
    )
    down, across = _pairs(part, tile)
    pairs, taps = POINTS * down * across, part.taps
    work = _Work(
        *(Divisor.of(across), Divisor.of(down), pairs, part.in_channels, part.depth),
        *(taps.start, len(taps), (taps.start - part.before) * part.windows, part.windows),
        PRODUCT_SCALE.value,
    )
    return CudaLaunch(
        tile_source(tile),
        blocks=CLUSTER * min(pairs, gpu.sms // CLUSTER),
        threads=THREADS,
        shared_bytes=tile.stages * tile.stage_bytes + _STORE_BYTES,
        arguments=_ProductsArguments(maps, work),
    )


def _pairs(part: Products, tile: ProductsTile) -> tuple[int, int]:
    """How many clusters' tiles cover one point's rows, and how many its columns."""
    return ceil_div(part.out_rows, tile.pair[0]), ceil_div(part.columns, tile.pair[1])


def _cycles(slab: Products, tile: ProductsTile, gpu: GpuSpec) -> float:
    """Each step takes as long as the tensor cores, or as L2 needs for a block's share of it."""
    loop, area = gpu.loops["winograd_products"], tile.rows * tile.columns
    step = max(2 * area / gpu.tensor_flops, 2 * sum(tile.pair) / CLUSTER / loop.l2_bytes) * _STEP
    each = len(slab.taps) * ceil_div(slab.in_channels, _STEP) * step + loop.store * area
    down, across = _pairs(slab, tile)
    return ceil_div(POINTS * down * across, gpu.sms // CLUSTER) * each
