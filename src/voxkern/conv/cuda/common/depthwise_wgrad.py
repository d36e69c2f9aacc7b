"""depthwise_wgrad.cu as a candidate. It supports the layers that the forward kernel does."""

from ctypes import c_int
from pathlib import Path

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common import geometry
from voxkern.conv.cuda.common.boxes import WgradArguments, box_settings, box_source
from voxkern.conv.cuda.common.depthwise import unsupported as unsupported
from voxkern.conv.cuda.common.depthwise_tile import DepthwiseTile, best_tile
from voxkern.conv.cuda.common.geometry import tiles_argument
from voxkern.conv.operands import in_channel_vectors
from voxkern.conv.problem import WgradProblem
from voxkern.conv.split_k import finish_wgrad, max_splits
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec


def cost(problem: WgradProblem, gpu: GpuSpec) -> Cost:
    return Cost("depthwise_wgrad", best_tile(problem, gpu).cycles(gpu))


def launches(problem: WgradProblem, gpu: GpuSpec, tile: DepthwiseTile | None = None) -> LaunchPlan:
    volume, tile = problem.as_volume(), tile or best_tile(problem, gpu)
    splits = min(tile.splits(gpu.sms), max_splits(problem.weight))
    plan = LaunchPlan(gpu.cuda_backend, volume.input, volume.gradient)
    input, gradient = (in_channel_vectors(plan, operand) for operand in plan.inputs)
    arguments = WgradArguments(
        box_source(input.layout, tile.input_box, gpu, swizzled=False),
        box_source(gradient.layout, tile.gradient_box, gpu, swizzled=False),
        (tiles_argument(tile.counts, splits, volume.params), c_int(volume.weight.shape[0])),
    )
    settings = tile.settings | geometry.wgrad_settings(tile.axes, problem.dtype)
    settings |= box_settings(volume[:2], gpu)
    path = Path(__file__).with_suffix(".cu")
    code = Source.of(path, gpu, FILTER_DEPTH=tile.layer.filter_size[0], **settings)
    launch = CudaLaunch(code, tile.layer.parts * splits, tile.threads, tile.shared_bytes, arguments)
    return finish_wgrad(plan, problem, f"depthwise_wgrad {tile}", splits, launch, input, gradient)
