"""The passes of a norm: statistics for each channel, their pooling into groups, and the result."""

import torch

from voxkern.norm import portable
from voxkern.norm.problem import Problem, statistics_layout
from voxkern.norm.tiling import add_launch, has_images, split_statistics, tiling
from voxkern.reduce.plan import add_reduction
from voxkern.reduce.problem import Problem as Reduction
from voxkern.runtime.device import Device
from voxkern.runtime.pipeline import Buffer, Pipeline
from voxkern.runtime.triton_launch import constants

_MEASURED_CHANNELS = 32  # by one program. Wider ones leave more pieces than a small input has.
_TILE_ELEMENTS = 4096  # four 16-bit vectors in flight for each thread


def plan(problem: Problem, device: Device) -> Pipeline:
    """Its inputs are the problem's operands. Its outputs are the result, then kept statistics."""
    pipeline, norm = Pipeline("triton", *problem[:7]), problem.norm
    input, weight, bias, mean, variance, scale, shift = pipeline.inputs
    output = pipeline.output(problem.output)
    remainder = None
    if norm.op != "rms_norm" and not mean:
        mean, variance, remainder = _add_statistics(pipeline, problem, device)

    tensors = [buffer.layout for buffer in (output, input, scale, shift) if buffer]
    tiled = tiling(norm, tensors, _TILE_ELEMENTS, has_images(mean and mean.layout))
    buffers = [output, input, weight, bias, scale, shift]
    kernel, programs = portable.rms_normalize, tiled.pixel_tiles
    if mean:
        kernel, programs = portable.standardize, tiled.tiles
        buffers += mean, variance, remainder
    add_launch(pipeline, kernel, programs, buffers, tiled.arguments)
    pipeline.kernel = tiled.name(kernel)
    return pipeline


def _add_statistics(pipeline: Pipeline, problem: Problem, device: Device) -> list[Buffer]:
    """Means and variances for each channel. Measured apart, channels are read as whole vectors."""
    input, norm = problem.input, problem.norm
    dims = norm.measured_dims(len(input.shape))
    reduction = Reduction("var_mean", input, dims, False, torch.float32)
    allocate = pipeline.output if problem.keeps_statistics else pipeline.scratch
    mean, variance, remainder = split_statistics(allocate(statistics_layout(norm.op, input.shape)))
    results = [variance, mean, remainder]
    add_reduction(pipeline, reduction, device, pipeline.inputs[:1], results, _MEASURED_CHANNELS)
    statistics = [mean, variance, remainder]
    members = input.shape[1] // norm.groups
    if norm.op == "group_norm" and members > 1:
        arguments = {"members": members} | constants(TILE=128)
        programs = input.shape[0] * norm.groups
        add_launch(pipeline, portable.pool_groups, programs, statistics, arguments, 1, outputs=3)
    return statistics
