"""The passes of a norm's gradients. Only those that a wanted gradient needs are run."""

from typing import Any

import torch

from voxkern.norm import backward_kernels as kernels
from voxkern.norm.problem import Backward
from voxkern.norm.tiling import Tiling, add_launch, has_images, split_statistics, tiling
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout, ceil_div, next_power_of_two
from voxkern.runtime.pipeline import Buffer, Pipeline
from voxkern.runtime.triton_launch import constants

_TILE_ELEMENTS = 4096
_SUMMED_ELEMENTS = 2048  # a tile of sums takes two registers an element
_SUMMING_STAGES = 3
_PROGRAMS_PER_PROCESSOR = 4
_MOST_STEPS = 256  # a lane adds one element after another, so its error grows with their number


def plan_backward(problem: Backward, device: Device) -> Pipeline:
    """Its inputs are the problem's tensors, and its outputs the gradients that are wanted."""
    pipeline, norm = Pipeline("triton", *problem[:7]), problem.norm
    of_input, *of_affine = (result and pipeline.output(result) for result in problem.results())
    *operands, mean, variance, measured = pipeline.inputs
    statistics: list[Any] = split_statistics(measured) if measured else [mean, variance, None]
    per_image = has_images(statistics[0] and statistics[0].layout)
    tensors = [problem.input, problem.gradient, (of_input or operands[0]).layout]
    summing = tiling(norm, tensors[:2], _SUMMED_ELEMENTS, per_image)

    if norm.op == "rms_norm":
        writing = tiling(norm, tensors, _TILE_ELEMENTS, per_image)
        pixels = problem.input.numel // problem.input.shape[norm.dim]
        factors = _floats(pipeline, pixels) if any(of_affine) else None
        kernel, buffers = kernels.rms_normalize_back, [of_input, factors, *operands]
        add_launch(pipeline, kernel, writing.pixel_tiles, buffers, writing.arguments, 8, outputs=2)
        if factors:
            _add_sums(
                pipeline, problem, device, summing, [*of_affine, None], [*statistics, factors]
            )
    else:
        # What a thread loads for each channel is then shared by more pixels.
        narrow_vectors = summing.tile.vectors == (8, 8) and all(summing.tile.along_channels)
        writing = tiling(norm, tensors, _TILE_ELEMENTS * (1 + narrow_vectors), per_image)
        groups = writing.images * problem.input.shape[1] // _members(problem)
        centres = _floats(pipeline, 2 * groups) if of_input and measured else None
        if centres or any(of_affine):
            _add_sums(
                pipeline, problem, device, summing, [*of_affine, centres], [*statistics, None]
            )
        kernel, buffers = kernels.standardize_back, [of_input, *operands, *statistics, centres]
        if of_input:
            arguments = writing.arguments | constants(MEMBERS=_members(problem))
            add_launch(pipeline, kernel, writing.tiles, buffers, arguments)
    pipeline.kernel = writing.name(kernel) if of_input else summing.name(kernels.sum_slopes)
    return pipeline


def _add_sums(
    pipeline: Pipeline,
    problem: Backward,
    device: Device,
    summing: Tiling,
    results: list[Buffer | None],  # of the weight and the bias, and the centres
    statistics: list[Buffer | None],  # as `sum_slopes` takes them
) -> None:
    channels = problem.input.shape[problem.norm.dim]
    images, pieces = summing.images, _pieces(summing, device)
    sums = _floats(pipeline, images * pieces * 2 * channels)
    arguments = summing.arguments | {"pieces": pieces} | constants(STAGES=_SUMMING_STAGES)
    programs, buffers = (
        images * pieces * summing.channel_tiles,
        [sums, *pipeline.inputs[:4], *statistics],
    )
    add_launch(pipeline, kernels.sum_slopes, programs, buffers, arguments)

    members = _members(problem)
    tile_members = min(next_power_of_two(members), 64)
    tile_groups = max(8 // tile_members, 1)  # whole sectors, and many programs
    arguments = {
        "images": images,
        "pieces": pieces,
        "channels": channels,
        "count": float(problem.input.numel // (images * channels) * members),
    } | constants(
        MEMBERS=members, TILE=(2048 // (tile_groups * tile_members), tile_groups, tile_members)
    )
    rounds = images * bool(results[2]) + any(results[:2])
    programs, weight = rounds * ceil_div(channels // members, tile_groups), pipeline.inputs[2]
    add_launch(
        pipeline, kernels.total_slopes, programs, [*results, sums, weight], arguments, outputs=3
    )


def _pieces(summing: Tiling, device: Device) -> int:
    """Enough to fill the GPU, in whole waves."""
    wave = max(
        _PROGRAMS_PER_PROCESSOR * device.processors // (summing.images * summing.channel_tiles), 1
    )
    return min(wave * ceil_div(summing.pixel_tiles, wave * _MOST_STEPS), summing.pixel_tiles)


def _members(problem: Backward) -> int:
    """The channels that share statistics."""
    return problem.input.shape[1] // problem.norm.groups if problem.norm.op == "group_norm" else 1


def _floats(pipeline: Pipeline, count: int) -> Buffer:
    return pipeline.scratch(Layout((count,), (1,), torch.float32))
