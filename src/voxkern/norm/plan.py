"""The passes of a norm: statistics for each channel, their pooling into groups, and the result."""

from collections.abc import Sequence

import torch

from voxkern.norm import portable
from voxkern.norm.problem import Norm, Problem, statistics_layout
from voxkern.norm.tiling import add_launch, has_images, split_statistics, tiling
from voxkern.reduce.plan import add_reduction
from voxkern.reduce.problem import Problem as Reduction
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.pipeline import Buffer, Pipeline
from voxkern.runtime.triton_launch import constants

_MEASURED_CHANNELS = 32  # by one program. Wider ones leave more pieces than a small input has.
_TRACKED_CHANNELS = 128
_TILE_ELEMENTS = 4096  # four 16-bit vectors in flight for each thread


def plan(problem: Problem, device: Device) -> Pipeline:
    """Its inputs are the problem's operands. Its outputs are the result, then kept statistics."""
    pipeline, norm = Pipeline("triton", *problem.operands), problem.norm
    input, weight, bias, mean, variance, slopes, residual, statistics = pipeline.inputs
    output = pipeline.output(problem.output)
    remainder = None
    if statistics:
        mean, variance, remainder = split_statistics(statistics)
    elif norm.op != "rms_norm" and not mean:
        allocate = pipeline.output if problem.keeps_statistics else pipeline.scratch
        statistics = allocate(statistics_layout(norm.op, input.layout.shape))
        mean, variance, remainder = _add_statistics(pipeline, norm, statistics, device)

    tensors = [buffer.layout for buffer in (output, input, residual) if buffer]
    tiled = tiling(norm, problem.slopes, tensors, _TILE_ELEMENTS, has_images(mean and mean.layout))
    buffers = [output, input, weight, bias]
    kernel, programs = portable.rms_normalize, tiled.pixel_tiles
    if mean:
        kernel, programs = portable.standardize, tiled.tiles
        buffers += slopes, residual, mean, variance, remainder
    add_launch(pipeline, kernel, programs, buffers, tiled.arguments)
    pipeline.kernel = tiled.name(kernel)
    return pipeline


def plan_statistics(input: Layout, norm: Norm, device: Device) -> Pipeline:
    """Only the statistics, as `statistics_layout` has them."""
    pipeline = Pipeline("triton", input)
    _add_statistics(
        pipeline, norm, pipeline.output(statistics_layout(norm.op, input.shape)), device
    )
    pipeline.kernel = pipeline.steps[0][0].kernel.__name__  # type: ignore[attr-defined]
    return pipeline


def plan_tracking(
    operands: Sequence[Layout | None], norm: Norm, momentum: float, device: Device
) -> Pipeline:
    """It takes the input, its statistics, and the running mean and variance, which it updates.
    Statistics that are None are measured, and are then its output.
    """
    pipeline = Pipeline("triton", *operands)
    input, statistics, *running = pipeline.inputs
    if not statistics:
        statistics = pipeline.output(statistics_layout(norm.op, input.layout.shape))
        _add_statistics(pipeline, norm, statistics, device)
    measured, channels = split_statistics(statistics)[:2], input.layout.shape[1]
    images = measured[0].layout.numel // channels
    count = norm.measured_count(input.layout.shape)
    arguments = {
        "images": images,
        "channels": channels,
        "decay": 1.0 - momentum,
        "shares": (momentum / images, momentum / images * count / (count - 1)),
    } | constants(TILE=_TRACKED_CHANNELS)
    programs, buffers = ceil_div(channels, _TRACKED_CHANNELS), [*running, *measured]
    add_launch(pipeline, portable.update_running, programs, buffers, arguments, outputs=2)
    return pipeline


def _add_statistics(pipeline: Pipeline, norm: Norm, target: Buffer, device: Device) -> list[Buffer]:
    """Means and variances for each channel. Measured apart, channels are read as whole vectors."""
    input = pipeline.inputs[0].layout
    dims = norm.measured_dims(len(input.shape))
    reduction = Reduction("var_mean", input, dims, False, torch.float32)
    mean, variance, remainder = split_statistics(target)
    results = [variance, mean, remainder]
    add_reduction(pipeline, reduction, device, pipeline.inputs[:1], results, _MEASURED_CHANNELS)
    statistics = [mean, variance, remainder]
    members = input.shape[1] // norm.groups
    if norm.op == "group_norm" and members > 1:
        arguments = {"members": members} | constants(TILE=128)
        programs = input.shape[0] * norm.groups
        add_launch(pipeline, portable.pool_groups, programs, statistics, arguments, 1, outputs=3)
    return statistics
