"""The wgrad kernel of few_channels.py as a candidate, for the layers that the forward one takes."""

import math

import torch

from voxkern.conv.cost import Cost
from voxkern.conv.portable.few_channels import few_channels_wgrad
from voxkern.conv.portable.few_channels_plan import kernel_arguments, scalar_cycles
from voxkern.conv.portable.few_channels_plan import unsupported as unsupported
from voxkern.conv.problem import WgradProblem
from voxkern.conv.split_k import add_split_k
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import TritonLaunch

_TILE = 128
_MAX_STEPS = 512  # a lane adds one product after another, so its error grows with their number


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    return Cost("few_channels_wgrad", scalar_cycles(problem, gpu))


def launches(problem: WgradProblem, gpu: GpuSpec) -> LaunchPlan:
    input, gradient, result, params, *_ = problem.as_volume()
    arguments = kernel_arguments(input, gradient, result, params, _TILE)
    lines, tiles = math.prod(result.shape[2:4]), ceil_div(arguments["pixels"], _TILE)
    count = min(max(12 * gpu.sms // lines, ceil_div(tiles, _MAX_STEPS)), tiles)
    arguments |= {"count": count, "gradient_strides": gradient.strides}
    splits = TensorMeta((count * result.numel,), (1,), torch.float32)
    launch = TritonLaunch(
        few_channels_wgrad, count * lines, (splits, input, gradient), arguments, 4
    )
    plan = LaunchPlan("triton", input, gradient)
    add_split_k(plan, plan.output(problem.weight), count, launch, *plan.inputs)
    plan.kernel = f"few_channels_wgrad split-K {count}"
    return plan
