"""Tiles and arguments for the resampling kernels."""

import math

import triton.language as tl

from voxkern.resample import portable
from voxkern.resample.problem import Average, Linear
from voxkern.runtime.axes import divisor, tile_side
from voxkern.runtime.layout import Layout, ceil_div
from voxkern.runtime.pipeline import Pipeline
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_TILE_ELEMENTS = 1024  # one 16-bit vector for each thread and tap


def plan(input: Layout, output: Layout, method: Linear | Average) -> Pipeline:
    """Both are 5D. The output is dense and channels-last."""
    images, channels, *out_size = output.shape
    pixels, across = images * math.prod(out_size), tile_side(channels, 128)
    tile = _TILE_ELEMENTS // across, across
    strides: tuple[object, ...] = input.strides
    if input.has_channel_vectors():
        image, _, *spatial = (Multiple(step, input.vector) for step in input.as_volume().strides)
        strides = image, tl.constexpr(1), *spatial
    arguments = {
        "pixels": pixels,
        "channels": Multiple(channels, math.gcd(channels, 8)),
        "out_size": tuple(map(divisor, out_size)),
        "in_size": input.shape[2:],
        "strides": strides,
    } | constants(TILE=tile, INDEX=index_type(2 * input.span, output.span + _TILE_ELEMENTS))
    if isinstance(method, Linear):
        kernel = portable.interpolate
        taps = [1 if axis == (1, 0) else 2 for axis in zip(*method, strict=True)]
        arguments |= method._asdict() | constants(TAPS=tuple(taps))
    else:
        kernel = portable.average_pool
        arguments |= {"stride": method.stride, "padding": method.padding}
        arguments |= constants(TAPS=method.size, COUNTS_PADDING=int(method.counts_padding))

    pipeline = Pipeline("triton", input)
    programs = ceil_div(pixels, tile[0]) * ceil_div(channels, tile[1])
    launch = TritonLaunch(kernel, programs, (output, input), arguments, warps=4)
    pipeline.add(launch, pipeline.output(output), *pipeline.inputs)
    pipeline.kernel = f"{kernel.__name__} {tile[0]}x{tile[1]}"
    return pipeline
