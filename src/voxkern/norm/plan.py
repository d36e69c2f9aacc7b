"""The passes of a norm: statistics for each channel, their merging into groups, and the result."""

from collections.abc import Sequence
from typing import Any

import torch

from voxkern.norm import portable
from voxkern.norm.problem import Norm, Problem, statistics_meta
from voxkern.norm.tiling import add_launch, has_images, split_statistics, tiling
from voxkern.reduce.plan import add_reduction
from voxkern.reduce.problem import Problem as Reduction
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import constants

_STATISTICS_CHANNELS = 32  # per program. More would need more splits than a small input has.
_UPDATE_CHANNELS = 128
_TILE_ELEMENTS = 4096  # four 16-bit vectors in flight for each thread


def plan(problem: Problem, gpu: GpuSpec) -> LaunchPlan:
    """The plan takes `problem.operands`, and returns the result, then any kept statistics."""
    plan, norm = LaunchPlan("triton", *problem.operands), problem.norm
    input, weight, bias, slopes, residual, mean, variance, statistics = plan.inputs
    output = plan.output(problem.output)
    if not (statistics or mean or norm.op == "rms_norm"):
        allocate = plan.output if problem.keeps_statistics else plan.scratch
        statistics = allocate(statistics_meta(norm.op, input.layout.shape))
        _add_statistics(plan, norm, statistics, gpu)
    given: list[Any] = [mean, variance, None]
    mean, variance, remainder = split_statistics(statistics) if statistics else given

    tensors = [buffer.layout for buffer in (output, input, residual) if buffer]
    tiled = tiling(norm, problem.slopes, tensors, _TILE_ELEMENTS, has_images(mean and mean.layout))
    buffers = [output, input, weight, bias]
    kernel, programs = portable.rms_normalize, tiled.pixel_tiles
    if mean:
        kernel, programs = portable.normalize, tiled.tiles
        buffers += slopes, residual, mean, variance, remainder
    add_launch(plan, kernel, programs, buffers, tiled.arguments)
    plan.kernel = tiled.name(kernel)
    return plan


def plan_statistics(input: TensorMeta, norm: Norm, gpu: GpuSpec) -> LaunchPlan:
    """Plan to compute only the input's statistics, laid out as `statistics_meta` says."""
    plan = LaunchPlan("triton", input)
    _add_statistics(plan, norm, plan.output(statistics_meta(norm.op, input.shape)), gpu)
    plan.kernel = plan.steps[0][0].name
    return plan


def plan_running_update(
    operands: Sequence[TensorMeta | None], norm: Norm, momentum: float, gpu: GpuSpec
) -> LaunchPlan:
    """The plan takes the input, its statistics, and the running mean and variance, which it
    updates. If the statistics are None, it computes and returns them.
    """
    plan = LaunchPlan("triton", *operands)
    input, statistics, *running = plan.inputs
    if not statistics:
        statistics = plan.output(statistics_meta(norm.op, input.layout.shape))
        _add_statistics(plan, norm, statistics, gpu)
    computed, channels = split_statistics(statistics)[:2], input.layout.shape[1]
    images = computed[0].layout.numel // channels
    count = norm.reduced_count(input.layout.shape)
    arguments = {
        "images": images,
        "channels": channels,
        "decay": 1.0 - momentum,
        "shares": (momentum / images, momentum / images * count / (count - 1)),
    } | constants(TILE=_UPDATE_CHANNELS)
    programs, buffers = ceil_div(channels, _UPDATE_CHANNELS), [*running, *computed]
    add_launch(plan, portable.update_running, programs, buffers, arguments, outputs=2)
    return plan


def _add_statistics(plan: LaunchPlan, norm: Norm, target: Buffer, gpu: GpuSpec) -> None:
    """Reduce each channel alone, so that loads are whole vectors, and then merge the groups."""
    input = plan.inputs[0].layout
    dims = norm.reduced_dims(len(input.shape))
    reduction = Reduction("var_mean", input, dims, False, torch.float32)
    mean, variance, remainder = split_statistics(target)
    results = [variance, mean, remainder]
    add_reduction(plan, reduction, gpu, plan.inputs[:1], results, _STATISTICS_CHANNELS)
    statistics, group_size = [mean, variance, remainder], input.shape[1] // norm.groups
    if norm.op == "group_norm" and group_size > 1:
        arguments = {"size": group_size} | constants(TILE=128)
        programs = input.shape[0] * norm.groups
        add_launch(plan, portable.merge_groups, programs, statistics, arguments, 1, outputs=3)
