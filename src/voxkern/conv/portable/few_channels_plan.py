"""few_channels.py as a candidate: what it supports, what it costs, and its launch."""

from typing import Any

from voxkern.conv.cost import Cost
from voxkern.conv.operands import KernelOperands
from voxkern.conv.params import ConvParams
from voxkern.conv.portable.few_channels import few_channels
from voxkern.conv.portable.implicit_gemm_plan import padded_size, phase_pixels
from voxkern.conv.problem import Problem, WgradProblem
from voxkern.runtime.axes import divisor
from voxkern.runtime.launch import unsupported_grid
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type

_MAX_CHANNELS, _MAX_SIDE = 4, 5
_TILE = 256


def unsupported(problem: Problem | WgradProblem, gpu: GpuSpec) -> str | None:
    params, weight = problem.params, problem.weight
    if max(weight.shape[:2]) > _MAX_CHANNELS or max(weight.shape[2:]) > _MAX_SIDE:
        return f"takes up to {_MAX_CHANNELS} channels, and filters of up to {_MAX_SIDE}"
    if max(*params.stride, *params.in_dilation, *params.dilation, params.groups) > 1:
        return "takes only one group, with stride 1 and dilation 1"
    if isinstance(problem, WgradProblem):
        return None
    reason = "fuses no gain" if problem.gain else problem.unsupported_without_halos
    return reason or unsupported_grid(ceil_div(phase_pixels(problem), _TILE))


def cost(problem: Problem, gpu: GpuSpec) -> Cost:
    return Cost("few_channels", scalar_cycles(problem, gpu))


def scalar_cycles(problem: Problem | WgradProblem, gpu: GpuSpec) -> float:
    """Each input value takes a load of its own, and then an FMA for each output channel."""
    loads = problem.flops / 2 / problem.weight.shape[0] / gpu.loops["gemm"].instructions
    return (loads + problem.flops / gpu.fma_flops) / gpu.sms


def launches(problem: Problem, gpu: GpuSpec) -> LaunchPlan:
    operands = KernelOperands("triton", problem, reads_vectors=False)
    volume, output = operands.problem, problem.output().as_volume()
    arguments = kernel_arguments(volume.input, output, volume.weight, volume.params, _TILE)
    arguments |= {"output_strides": output.strides, "slope": problem.activation.slope}
    arguments |= constants(ACTIVATION=problem.activation.name)
    bias = problem.bias and problem.bias._replace(aligned=False)
    tensors = output, volume.input, operands.weight.layout, bias, volume.residual
    launch = TritonLaunch(few_channels, ceil_div(arguments["pixels"], _TILE), tensors, arguments, 4)
    return operands.finish(
        f"few_channels {_TILE}", launch, operands.residual, fused=False, writes_any_layout=True
    )


def kernel_arguments(
    input: TensorMeta, output: TensorMeta, weight: TensorMeta, params: ConvParams, tile: int
) -> dict[str, Any]:
    """The arguments that the forward and the wgrad kernel share."""
    pixels, padded = output.numel // output.shape[1], padded_size(input.shape, params)
    reach = input._replace(shape=(*input.shape[:2], *padded)).span  # of masked loads
    return {
        "pixels": pixels,
        "out_size": tuple(map(divisor, output.shape[2:])),
        "in_size": input.shape[2:],
        "before": params.before,
        "input_strides": input.strides,
    } | constants(
        FILTER=tuple(weight.shape[2:]),
        INPUTS=weight.shape[1],
        OUTPUTS=weight.shape[0],
        TILE=tile,
        INDEX=index_type(reach, *padded, output.span, _MAX_CHANNELS * (pixels + tile)),
    )
