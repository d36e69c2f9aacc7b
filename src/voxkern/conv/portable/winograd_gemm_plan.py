"""Winograd with winograd_gemm.py for its GEMMs, as a candidate: its cost and its tiles."""

import torch

from voxkern.conv.cost import Cost, Gemm
from voxkern.conv.portable.implicit_gemm_plan import GemmTile
from voxkern.conv.portable.winograd_gemm import winograd_gemm
from voxkern.conv.problem import Problem
from voxkern.conv.winograd import plan
from voxkern.conv.winograd.plan import unsupported as unsupported
from voxkern.conv.winograd.points import POINTS
from voxkern.conv.winograd.slabs import Products
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import ceil_div
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants

TILES = (
    GemmTile(128, 256, 64, warps=8, stages=3),
    GemmTile(128, 128, 64, warps=4, stages=3),
    GemmTile(256, 64, 32, warps=4, stages=4),
    GemmTile(128, 64, 32, warps=4, stages=3),
)


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    return _cheapest(problem, gpu, choose_tile(problem, gpu))[0]


def _cheapest(problem: Problem, gpu: GpuSpec, tile: GemmTile) -> tuple[Cost, Products]:
    def cycles_of(slab: Products) -> float:
        gemm = Gemm(slab.out_rows, slab.filters, len(slab.taps) * slab.in_channels, POINTS)
        return gemm.cycles(problem, gpu, tile[:2])

    return plan.cheapest("winograd_gemm", problem, gpu, cycles_of)


def choose_tile(problem: Problem, gpu: GpuSpec) -> GemmTile:
    """The largest tile that fits in shared memory, of those that the weight fills best."""
    filters, channels = problem.weight.shape[:2]

    def padded(tile: GemmTile) -> int:
        return (filters + -filters % tile.channels) * (channels + -channels % tile.k)

    return min((tile for tile in TILES if tile.fits(torch.float16, gpu)), key=padded)


def launches(problem: Problem, gpu: GpuSpec, tile: GemmTile | None = None) -> LaunchPlan:
    chosen = tile or choose_tile(problem, gpu)

    def multiply(part: Products) -> TritonLaunch:
        input, weight, products = part.layouts
        arguments = {
            "in_rows": part.in_rows,
            "out_rows": part.out_rows,
            "windows": part.windows,
            "filters": part.filters,
            "columns": Multiple(part.columns, 8),
            "taps": (part.taps.start, len(part.taps)),
            "before": part.before,
        } | constants(DEPTH=part.depth, CHANNELS=part.in_channels, TILE=chosen[:2], STEP=chosen.k)
        tiles = ceil_div(part.out_rows, chosen.pixels) * ceil_div(part.columns, chosen.channels)
        tensors = products, input, weight
        return TritonLaunch(winograd_gemm, POINTS * tiles, tensors, arguments, *chosen[3:])

    _, slab = _cheapest(problem, gpu, chosen)
    return plan.launches("triton", str(chosen), problem, gpu, slab, multiply)
