"""depthwise_wgrad.cu as a candidate. It supports the layers that the forward kernel does."""

from ctypes import c_int

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common import geometry
from voxkern.conv.cuda.common.geometry import tiles_argument
from voxkern.conv.cuda.hopper.depthwise import box_map
from voxkern.conv.cuda.hopper.depthwise import unsupported as unsupported
from voxkern.conv.cuda.hopper.depthwise_tile import DepthwiseTile, best_tile
from voxkern.conv.cuda.hopper.launch import WgradArguments, source
from voxkern.conv.operands import in_channel_vectors
from voxkern.conv.problem import WgradProblem
from voxkern.conv.split_k import finish_wgrad, max_splits
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    return Cost("depthwise_wgrad", best_tile(problem, gpu).cycles(gpu))


def launches(problem: WgradProblem, gpu: GpuSpec, tile: DepthwiseTile | None = None) -> LaunchPlan:
    volume, tile = problem.as_volume(), tile or best_tile(problem, gpu)
    splits = min(tile.splits(gpu.sms), max_splits(problem.weight))
    plan = LaunchPlan("hopper", volume.input, volume.gradient)
    input, gradient = (in_channel_vectors(plan, operand) for operand in plan.inputs)
    arguments = WgradArguments(
        box_map(input.layout, tile.input_box),
        box_map(gradient.layout, tile.gradient_box),
        (tiles_argument(tile.counts, splits, volume.params), c_int(volume.weight.shape[0])),
    )
    settings = tile.settings | geometry.wgrad_settings(tile.axes, problem.dtype)
    code = source("depthwise_wgrad", FILTER_DEPTH=tile.layer.filter_size[0], **settings)
    launch = CudaLaunch(code, tile.layer.parts * splits, tile.threads, tile.shared_bytes, arguments)
    return finish_wgrad(plan, problem, f"depthwise_wgrad {tile}", splits, launch, input, gradient)
