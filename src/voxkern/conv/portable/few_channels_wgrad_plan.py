"""The wgrad kernel of few_channels.py as a candidate, for the layers that the forward one takes."""

import math

from voxkern.conv.cost import Cost
from voxkern.conv.portable.few_channels import few_channels_wgrad
from voxkern.conv.portable.few_channels_plan import kernel_arguments, scalar_cycles
from voxkern.conv.portable.few_channels_plan import unsupported as unsupported
from voxkern.conv.problem import WgradProblem
from voxkern.conv.split_k import finish_wgrad, splits_layout
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import ceil_div
from voxkern.runtime.triton_launch import TritonLaunch

_TILE = 128
_MAX_STEPS = 512  # a lane accumulates serially, so its error grows with the number of steps


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    return Cost("few_channels_wgrad", scalar_cycles(problem, gpu))


def launches(problem: WgradProblem, gpu: GpuSpec) -> LaunchPlan:
    input, gradient, result, params, *_ = problem.as_volume()
    arguments = kernel_arguments(input, gradient, result, params, _TILE)
    lines, tiles = math.prod(result.shape[2:4]), ceil_div(arguments["pixels"], _TILE)
    count = min(max(12 * gpu.sms // lines, ceil_div(tiles, _MAX_STEPS)), tiles)
    arguments |= {"count": count, "gradient_strides": gradient.strides}
    tensors = splits_layout(result, count), input, gradient
    launch = TritonLaunch(few_channels_wgrad, count * lines, tensors, arguments, warps=4)
    plan = LaunchPlan("triton", input, gradient)
    return finish_wgrad(plan, problem, "few_channels_wgrad", count, launch, *plan.inputs)
