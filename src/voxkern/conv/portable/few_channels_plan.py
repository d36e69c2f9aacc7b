"""Which layers the kernels of few_channels.py take, and their launches."""

import math
from typing import Any

import torch

from voxkern.conv.arguments import Window
from voxkern.conv.operands import Operands
from voxkern.conv.pieces import add_piece_sums
from voxkern.conv.portable.few_channels import few_channels, few_channels_wgrad
from voxkern.conv.problem import Problem, WeightProblem
from voxkern.runtime.axes import divisor
from voxkern.runtime.device import Device
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.triton_launch import TritonLaunch, constants, index_type

_MOST_CHANNELS, _MOST_SIDE = 4, 5
_LEAST_PIXELS = 2**16  # with fewer, any kernel is over in a moment, and others are already compiled
_TILE, _SUMMED_TILE = 256, 128
_MOST_STEPS = 512  # a lane adds one product after another, so its error grows with their number


def takes(weight: Layout, output: Layout, window: Window) -> bool:
    plain = max(*window.stride, *window.spread, *window.dilation, window.groups, window.phases) == 1
    small = max(weight.shape[:2]) <= _MOST_CHANNELS and max(weight.shape[2:]) <= _MOST_SIDE
    many = output.numel // output.shape[1] >= _LEAST_PIXELS
    return plain and small and many and not any(window.replicate)


def plan(problem: Problem) -> Pipeline:
    """Of an ordinary problem."""
    operands = Operands("triton", problem._replace(tf32=False))
    operands.copy_inputs_unless(lambda _: True)
    volume, output = operands.problem, problem.output().as_volume()
    arguments = _arguments(volume.input, output, volume.weight, volume.window, _TILE)
    arguments |= {"output_strides": output.strides, "slope": problem.activation.slope}
    arguments |= constants(ACTIVATION=problem.activation.name)
    bias = problem.bias and problem.bias._replace(aligned=False)
    tensors = output, volume.input, operands.weight.layout, bias, volume.residual
    launch = TritonLaunch(few_channels, ceil_div(arguments["pixels"], _TILE), tensors, arguments, 4)
    return operands.finish(
        f"few_channels {_TILE}", launch, operands.residual, fused=False, writes_any_layout=True
    )


def plan_weight(problem: WeightProblem, device: Device) -> Pipeline:
    input, gradient, result, window, _ = problem.as_volume()
    arguments = _arguments(input, gradient, result, window, _SUMMED_TILE)
    lines, tiles = math.prod(result.shape[2:4]), ceil_div(arguments["pixels"], _SUMMED_TILE)
    count = min(max(12 * device.processors // lines, ceil_div(tiles, _MOST_STEPS)), tiles)
    arguments |= {"count": count, "gradient_strides": gradient.strides}
    pieces = Layout((count * result.numel,), (1,), torch.float32)
    launch = TritonLaunch(
        few_channels_wgrad, count * lines, (pieces, input, gradient), arguments, 4
    )
    pipeline = Pipeline("triton", input, gradient)
    add_piece_sums(pipeline, pipeline.output(problem.result), count, launch, *pipeline.inputs)
    pipeline.kernel = f"few_channels_wgrad in {count} pieces"
    return pipeline


def _arguments(
    input: Layout, output: Layout, weight: Layout, window: Window, tile: int
) -> dict[str, Any]:
    pixels = output.numel // output.shape[1]
    padded = [
        n + abs(a) + abs(b) for n, (a, b) in zip(input.shape[2:], window.padding, strict=True)
    ]
    reach = input._replace(shape=(*input.shape[:2], *padded)).span  # of masked loads
    return {
        "pixels": pixels,
        "out_size": tuple(map(divisor, output.shape[2:])),
        "in_size": input.shape[2:],
        "before": window.before,
        "input_strides": input.strides,
    } | constants(
        FILTER=tuple(weight.shape[2:]),
        INPUTS=weight.shape[1],
        OUTPUTS=weight.shape[0],
        TILE=tile,
        INDEX=index_type(reach, *padded, output.span, _MOST_CHANNELS * (pixels + tile)),
    )
