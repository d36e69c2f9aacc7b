"""depthwise.cu as a candidate: what it supports, what it costs, and its launch."""

from pathlib import Path

from voxkern.conv.cost import Cost
from voxkern.conv.cuda.common import geometry
from voxkern.conv.cuda.common.boxes import box_settings, box_source
from voxkern.conv.cuda.common.depthwise_tile import DepthwiseLayer, DepthwiseTile, best_tile, tiles
from voxkern.conv.cuda.common.geometry import DirectArguments, tiles_argument
from voxkern.conv.cuda.common.limits import unsupported_size
from voxkern.conv.operands import MAX_GAP_BYTES_BESIDE_SPLITS, KernelOperands, gap_bytes
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.runtime.cuda.launch import CudaLaunch
from voxkern.runtime.cuda.nvrtc import Source
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import VECTOR_BYTES

_GROUP_SIZES = 1, 2, 4, 8


def unsupported(problem: Problem | WgradProblem, gpu: GpuSpec) -> str | None:
    layer = DepthwiseLayer.of(problem, gpu)
    if problem.params.groups == 1:
        return "takes only grouped layers"
    if isinstance(problem, Problem) and (reason := geometry.unsupported(problem)):
        return reason
    if layer.group_in > max(_GROUP_SIZES) or layer.group_out not in _GROUP_SIZES:
        return f"takes no groups of {layer.group_in} inputs and {layer.group_out} outputs"
    read = problem[:2] if isinstance(problem, WgradProblem) else [problem.input]
    gaps = sum(gap_bytes(operand.shape, layer.dtype) for operand in read)
    is_ragged = layer.tile_in_channels * layer.dtype.itemsize % VECTOR_BYTES
    if is_ragged or gaps > MAX_GAP_BYTES_BESIDE_SPLITS:
        return "takes this layer only with channels in whole 16-byte vectors"
    if gpu.cuda_backend == "ampere" and (reason := geometry.unsupported_strides(read)):
        return reason
    if not any(tiles(layer)):
        return "has no tile for so large a filter, stride or dilation"
    return unsupported_size(problem)


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    return Cost("depthwise", best_tile(problem, gpu).cycles(gpu))


def launches(problem: Problem, gpu: GpuSpec, tile: DepthwiseTile | None = None) -> LaunchPlan:
    tile = tile or best_tile(problem, gpu)
    operands = KernelOperands(gpu.cuda_backend, problem, pads_channels=True, repacks_weight=False)
    volume, splits = operands.problem, tile.splits(gpu.sms)
    arguments = DirectArguments.of(
        volume,
        operands.channels_last_output,
        box_source(volume.input, tile.input_box, gpu, swizzled=False),
        tiles_argument(tile.counts, splits, volume.params),
    )
    settings = tile.settings | geometry.forward_settings(tile.axes, problem)
    settings |= box_settings([volume.input], gpu)
    path = Path(__file__).with_suffix(".cu")
    code = Source.of(path, gpu, HAS_RESIDUAL=bool(problem.residual), **settings)
    launch = CudaLaunch(code, tile.layer.parts * splits, tile.threads, tile.shared_bytes, arguments)
    return operands.finish(f"depthwise {tile}", launch)
