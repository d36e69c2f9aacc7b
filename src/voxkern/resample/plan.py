"""Tiles and arguments for the resampling kernels."""

import math
from typing import Any

from voxkern.resample import portable
from voxkern.resample.problem import Average, Linear
from voxkern.runtime.axes import divisor, tile_side
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type, strides_of

_TILE_ELEMENTS = 1024  # one 16-bit vector for each thread and tap


def plan(input: TensorMeta, output: TensorMeta, method: Linear | Average) -> LaunchPlan:
    """Input and output are 5D. The output is dense and channels-last."""
    if isinstance(method, Linear):
        arguments = method._asdict() | constants(TAPS=method.taps)
        return _plan(portable.interpolate, input, output, arguments)
    arguments = {"stride": method.stride, "padding": method.padding}
    arguments |= constants(TAPS=method.size, COUNTS_PADDING=int(method.counts_padding))
    return _plan(portable.average_pool, input, output, arguments)


def plan_linear_gradient(gradient: TensorMeta, result: TensorMeta, method: Linear) -> LaunchPlan:
    """One pass for each axis, which costs the sum of the axes' taps and not their product. The
    volume shrinks with each pass, so together they read less than twice the gradient.
    """
    axes = [axis for axis, taps in enumerate(method.taps) if taps > 1] or [0]
    plan = LaunchPlan("triton", gradient)
    source = plan.inputs[0]
    for axis in axes:
        if axis == axes[-1]:
            target = plan.output(result)
        else:
            shape = list(source.layout.shape)
            shape[2 + axis] = result.shape[2 + axis]
            target = plan.scratch(TensorMeta.dense(shape, gradient.dtype, channels_last=True))
        step, start = method.steps[axis], method.starts[axis]
        count = source.layout.shape[2 + axis]
        arguments = {"step": step, "start": start, "rate": 1 / step if step else 0.0}
        arguments |= {"reach": min(math.ceil(2 / step) + 2, count) if step else count}
        arguments |= {"size": target.layout.shape[2 + axis]} | constants(AXIS=axis)
        part = _plan(portable.interpolate_backward, source.layout, target.layout, arguments)
        plan.add(part.steps[0][0], target, source)
        plan.kernel, source = part.kernel, target
    return plan


def plan_average_gradient(
    gradient: TensorMeta, result: TensorMeta, method: Average, adds: bool
) -> LaunchPlan:
    """The plan's second input is None, or with `adds` a gradient laid out as the result is."""
    arguments = {"size": result.shape[2:], "padding": method.padding} | constants(
        TAPS=method.size,
        STRIDE=method.stride,
        READERS=tuple(map(ceil_div, method.size, method.stride)),
        COUNTS_PADDING=int(method.counts_padding),
    )
    added = result if adds else None
    return _plan(portable.average_pool_backward, gradient, result, arguments, added)


def _plan(
    kernel: Any,
    input: TensorMeta,
    output: TensorMeta,
    own: dict[str, Any],
    *others: TensorMeta | None,
) -> LaunchPlan:
    images, channels, *out_size = output.shape
    pixels, across = images * math.prod(out_size), tile_side(channels, 128)
    tile = _TILE_ELEMENTS // across, across
    arguments = {
        "pixels": pixels,
        "channels": Multiple(channels, math.gcd(channels, 8)),
        "out_size": tuple(map(divisor, out_size)),
        "in_size": input.shape[2:],
        "strides": strides_of(input, input.has_channel_vectors()),
    } | constants(TILE=tile, INDEX=index_type(2 * input.span, output.span + _TILE_ELEMENTS))

    plan = LaunchPlan("triton", input, *others)
    programs = ceil_div(pixels, tile[0]) * ceil_div(channels, tile[1])
    launch = TritonLaunch(kernel, programs, (output, input, *others), arguments | own, warps=4)
    plan.add(launch, plan.output(output), *plan.inputs)
    plan.kernel = f"{kernel.__name__} {tile[0]}x{tile[1]}"
    return plan
