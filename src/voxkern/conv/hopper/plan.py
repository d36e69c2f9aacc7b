"""Which convolutions the halo kernel takes, and with which tile."""

import torch

from voxkern.conv.hopper.launch import halo_launch
from voxkern.conv.hopper.schedule import Work, best_schedule
from voxkern.conv.hopper.tile import Tile
from voxkern.conv.kernel_plan import KernelPlan
from voxkern.conv.problem import Problem
from voxkern.permute.plan import plan_relayout
from voxkern.runtime.device import Device

TILES = ()


def obstacle(problem: Problem) -> str | None:
    """Why the halo kernel cannot take this problem."""
    window = problem.window
    out_channels, in_channels, *filter_size = problem.weight.shape
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"Hopper takes float16 and bfloat16, not {problem.dtype}"
    if filter_size not in ([3, 3, 3], [1, 3, 3], [3, 3]):
        return f"Hopper takes 3x3x3, 1x3x3 and 3x3 filters, not {'x'.join(map(str, filter_size))}"
    if max(window.stride) > 1:
        return f"Hopper takes stride 1, not {window.stride}"
    if max(window.dilation) > 1:
        return f"Hopper takes dilation 1, not {window.dilation}"
    if window.groups > 1:
        return f"Hopper takes one group, not {window.groups}"
    if in_channels % 8 or out_channels % 8:
        return f"Hopper takes channels in multiples of 8, not {in_channels} to {out_channels}"
    return None


def plan(problem: Problem, device: Device, tile: Tile | None = None) -> KernelPlan:
    """Plan with the rule's tile, or with the one given."""
    output = problem.output()
    problem = problem.as_volume()
    input, weight, window, dtype = problem.input, problem.weight, problem.window, problem.dtype
    out_channels, in_channels, filter_depth = weight.shape[:3]
    work = Work(input.shape[0], in_channels, out_channels, output.as_volume().shape[2:], filter_depth)

    input_copy = weight_copy = output_copy = None
    if window.replicate:  # TMA pads only with zeros
        input_copy = plan_relayout(input, dtype, channels_last=True, border=window.padding)
        window = window._replace(before=(0, 0, 0), after=(0, 0, 0), replicate=False)
    elif not input.has_channel_vectors():
        input_copy = plan_relayout(input, dtype, channels_last=True)
    if not (weight.dtype == dtype and weight.aligned and weight.is_dense(channels_last=True)):
        weight_copy = plan_relayout(weight, dtype, channels_last=True)
    problem = problem._replace(input=input_copy.target if input_copy else input, window=window)

    schedule = min(best_schedule(work, tile, device.processors) for tile in ([tile] if tile else TILES))
    launch = halo_launch(problem, work, schedule, device.processors)
    return KernelPlan("hopper", f"halo_conv {schedule.tile}", output, launch, input_copy, weight_copy)
