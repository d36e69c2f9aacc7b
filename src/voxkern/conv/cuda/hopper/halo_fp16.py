"""halo_fp16.cu as a candidate: what it supports, what it costs, and with which tile."""

import functools

import torch

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common.halo import fitting_tiles
from voxkern.conv.cuda.common.schedule import Schedule, Work
from voxkern.conv.cuda.common.tile import CONSUMERS
from voxkern.conv.cuda.hopper import halo_conv
from voxkern.conv.cuda.hopper.fp16_launch import Fp16Tile, add_launches
from voxkern.conv.cuda.hopper.halo_launch import halo_launch
from voxkern.conv.cuda.hopper.launch import CLUSTER, wgmma_cycles
from voxkern.conv.problem import Problem
from voxkern.conv.statistics import add_statistics
from voxkern.conv.winograd.steps import new_plan
from voxkern.conv.winograd.taps import STEP_CHANNELS
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div

TILES = (
    Fp16Tile(4, 96, 1),
    Fp16Tile(3, 128, 1),
    Fp16Tile(2, 128, 1),
    Fp16Tile(2, 192, 1),
    Fp16Tile(1, 96, 3),
    Fp16Tile(1, 128, 2),
    Fp16Tile(1, 192, 2),
)
_SHARED_BYTES = 128  # that shared memory moves in a cycle
_MAX_POINTS_BYTES = 2**25  # scratch memory for the weight's points
_MAX_DEPTH = 7


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    weight, params = problem.weight.as_volume(), problem.params
    depths = {torch.bfloat16: (3,), torch.float32: range(1, _MAX_DEPTH + 1)}.get(problem.dtype, ())
    if weight.shape[2] not in depths or weight.shape[3:] != (3, 3):
        return "takes only 3x3x3 filters in bfloat16, and short 3x3 ones in float32"
    if params.groups > 1 or params.phases > 1:
        return "takes no groups and no upsampling"
    if reason := halo_conv.unsupported(problem, gpu):
        return reason
    return None if tiles(problem) else "has no tile for these channels"


def tiles(problem: Problem) -> list[Fp16Tile]:
    narrows, weight = problem.dtype == torch.float32, problem.weight.as_volume()
    fitting = fitting_tiles(problem, [tile.halo for tile in TILES])
    return [
        tile
        for tile in TILES
        if (tile.planes == 1) == narrows
        and tile.halo in fitting
        and tile.points_layout(weight).nbytes <= _MAX_POINTS_BYTES
    ]


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    tile, schedule = _fastest(problem, gpu)
    passes = ("probe", 0), ("halo_conv skipped", 0), ("transform_taps", 2 * problem.weight.nbytes)
    return Cost("halo_fp16", schedule.cycles, "fp32" * (tile.planes == 1), passes)


def launches(problem: Problem, gpu: GpuSpec, tile: Fp16Tile | None = None) -> LaunchPlan:
    tile, own = (tile, _schedule(Work.of(problem), tile, gpu)) if tile else _fastest(problem, gpu)
    partials, operands = own.partials(Work.of(problem)), halo_conv.kernel_operands(problem)
    volume = operands.problem._replace(weight=operands.weight.layout, grouping=None)
    plan = new_plan(volume)
    output = plan.output(operands.channels_last_output)
    failed = plan.scratch(TensorMeta.flat(1, torch.int32))
    written = plan.scratch(partials.layout(problem)) if partials.suit(problem) else None
    fused = volume._replace(grouping=written and problem.grouping)
    add_launches(plan, (output, written, failed), fused, tile, own, gpu)

    direct = halo_conv.schedule(problem, gpu, None)
    again = halo_launch(volume, volume.weight, direct, gpu.sms)
    plan.add(again, output, *plan.inputs, None, None, failed)
    if written:
        add_statistics(plan, written, partials, problem, (failed, output))
    name = "winograd " * (tile.planes > 1) + f"halo_fp16 {tile}"
    return operands.finish(name + " with rms_norm" * bool(problem.rms_norm), plan)


@functools.lru_cache(maxsize=1)  # `cost` and `launches` both ask
def _fastest(problem: Problem, gpu: GpuSpec) -> tuple[Fp16Tile, Schedule]:
    work = Work.of(problem)
    options = ((tile, _schedule(work, tile, gpu)) for tile in tiles(problem))
    return min(options, key=lambda option: option[1].cycles)


def _schedule(work: Work, tile: Fp16Tile, gpu: GpuSpec) -> Schedule:
    """Its work tiles are a cluster's. A step takes as long as tensor cores or shared memory do."""
    loop, halo, patches = gpu.loops["halo_fp16"], tile.halo, CONSUMERS * tile.patches
    wgmmas, weight_bytes = patches * 9 * halo.pixel_bytes // 32, 9 * halo.tap_bytes

    def step_cycles(loads: int, points: int) -> float:
        moved = points * weight_bytes + (2 * loads + points) * patches * halo.halo_stride
        feeding = points * wgmmas * (16 + halo.columns / 4) + moved / _SHARED_BYTES
        return max(points * wgmmas * wgmma_cycles(halo.columns), feeding)

    depth, edge = work.out_size[0], step_cycles(tile.edge_loads, 1)
    windows, step = ceil_div(depth, tile.planes), work.filter_depth * edge
    if tile.planes > 1:
        edges = 2 - (depth % tile.planes > 0) / windows
        step = step_cycles(tile.planes, tile.planes) + edges * edge
    steps = ceil_div(work.pixel_bytes, STEP_CHANNELS.value * (4 if tile.planes == 1 else 2))
    storing = loop.store * tile.patches * tile.out_channels * depth / windows + loop.epilogue
    groups = ceil_div(work.tile_columns, patches)
    pairs = ceil_div(groups, CLUSTER) * windows * ceil_div(work.out_channels, tile.out_channels)
    cycles = ceil_div(pairs, gpu.sms // CLUSTER) * (steps * step + storing)
    return Schedule(cycles, halo, tile.planes, groups, pairs)
