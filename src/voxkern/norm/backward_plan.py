"""The passes of a norm's gradients. Only those that a wanted gradient needs are run."""

from typing import Any

import torch

from voxkern.norm import backward_kernels as kernels
from voxkern.norm.problem import Backward, saved_for_activation
from voxkern.norm.tiling import NormTiling, add_launch, has_images, split_statistics, tiling
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import constants

_TILE_ELEMENTS = 4096
_SUMMED_ELEMENTS = 2048  # a tile of sums takes two registers an element
_SUMMING_STAGES = 3
_PROGRAMS_PER_SM = 4
_MAX_STEPS = 256  # a lane adds one element after another, so its error grows with their number


def plan_backward(problem: Backward, gpu: GpuSpec) -> LaunchPlan:
    """The plan takes `problem.operands`, and returns `problem.results()` without the Nones."""
    plan, norm = LaunchPlan("triton", *problem.operands), problem.norm
    of_input, *of_parameters, of_residual = (r and plan.output(r) for r in problem.results())
    gradient, input, weight, bias, slopes, mean, variance, _, computed, added = plan.inputs
    statistics: list[Any] = split_statistics(computed) if computed else [mean, variance, None]
    per_image = has_images(statistics[0] and statistics[0].layout)
    incoming = of_residual or gradient  # for the pass that writes the input's gradient
    tensors = [each.layout for each in (input, incoming, of_input or input, added) if each]

    if norm.op == "rms_norm":
        writing = tiling(norm, None, tensors, _TILE_ELEMENTS, per_image)
        pixels = problem.input.numel // problem.input.shape[norm.dim]
        factors = _floats(plan, pixels) if any(of_parameters) else None
        kernel = kernels.rms_normalize_backward
        buffers = [of_input, factors, input, gradient, weight, bias, added]
        add_launch(plan, kernel, writing.pixel_tiles, buffers, writing.arguments, 8, outputs=2)
        plan.kernel = writing.name(kernel)
        if factors:
            _add_sums(plan, problem, gpu, [*of_parameters, None, None], [*statistics, factors])
        return plan

    images = problem.input.shape[0] if per_image else 1
    groups = images * problem.input.shape[1] // _group_size(problem)
    group_means = _floats(plan, 2 * groups) if of_input and computed else None
    if group_means or of_residual or any(of_parameters):
        results = [*of_parameters, group_means, of_residual]
        _add_sums(plan, problem, gpu, results, [*statistics, None])
    if of_input:
        norm = norm._replace(activation=IDENTITY) if of_residual else norm
        writing = tiling(norm, problem.slopes, tensors, _TILE_ELEMENTS, per_image)
        if writing.tile.vectors[:2] == (8, 8) and all(writing.tile.along_channels[:2]):
            # What a thread loads for each channel is then shared by more pixels.
            writing = tiling(norm, problem.slopes, tensors, 2 * _TILE_ELEMENTS, per_image)
        buffers = [of_input, input, incoming, weight, bias, slopes, added]
        arguments = writing.arguments | constants(GROUP=_group_size(problem))
        kernel = kernels.normalize_backward
        add_launch(plan, kernel, writing.tiles, [*buffers, *statistics, group_means], arguments)
        plan.kernel = writing.name(kernel)
    return plan


def _add_sums(
    plan: LaunchPlan,
    problem: Backward,
    gpu: GpuSpec,
    results: list[Buffer | None],  # gradients of weight, bias and slopes; group means; of residual
    statistics: list[Buffer | None],  # as `sum_gradients` takes them
) -> None:
    gradient, input, weight, bias, slopes, _, _, kept, _, _ = plan.inputs
    (*totals, of_residual), norm = results, problem.norm
    tensors = [each.layout for each in (input, gradient, of_residual, kept) if each]
    per_image = has_images(statistics[0] and statistics[0].layout)
    summing = tiling(norm, problem.slopes, tensors, _SUMMED_ELEMENTS, per_image)
    plan.kernel = plan.kernel or summing.name(kernels.sum_gradients)

    channels, terms = problem.input.shape[norm.dim], 2 + bool(slopes)
    images, splits = summing.images, _splits(summing, gpu)
    sums = _floats(plan, images * splits * terms * channels)
    keeps_output = saved_for_activation(norm, slopes, kept) == "output"
    known = constants(KEEPS_OUTPUT=keeps_output, STAGES=_SUMMING_STAGES)
    arguments = summing.arguments | {"splits": splits} | known
    buffers = [sums, of_residual, input, gradient, weight, bias, slopes, kept, *statistics]
    programs = images * splits * summing.channel_tiles
    add_launch(plan, kernels.sum_gradients, programs, buffers, arguments, outputs=2)
    if not any(totals):
        return

    group_size = _group_size(problem)
    tile_channels = min(next_power_of_two(group_size), 64)
    tile_groups = max(8 // tile_channels, 1)  # whole sectors, and many programs
    tile = 2048 // (tile_groups * tile_channels), tile_groups, tile_channels
    arguments = {
        "images": images,
        "splits": splits,
        "channels": channels,
        "count": float(problem.input.numel // (images * channels) * group_size),
    } | constants(GROUP=group_size, TERMS=terms, TILE=tile)
    rounds = images * bool(totals[3]) + any(totals[:3])
    programs = rounds * ceil_div(channels // group_size, tile_groups)
    buffers = [*totals, sums, weight]
    add_launch(plan, kernels.finalize_gradients, programs, buffers, arguments, outputs=4)


def _splits(summing: NormTiling, gpu: GpuSpec) -> int:
    """Into how many splits to cut the pixels, so as to fill the GPU in whole waves."""
    wave = max(_PROGRAMS_PER_SM * gpu.sms // (summing.images * summing.channel_tiles), 1)
    return min(wave * ceil_div(summing.pixel_tiles, wave * _MAX_STEPS), summing.pixel_tiles)


def _group_size(problem: Backward) -> int:
    """How many channels share statistics."""
    return problem.input.shape[1] // problem.norm.groups if problem.norm.op == "group_norm" else 1


def _floats(plan: LaunchPlan, count: int) -> Buffer:
    return plan.scratch(TensorMeta((count,), (1,), torch.float32))
