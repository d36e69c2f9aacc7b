"""Which axis of a pointwise kernel counts as its channels, and how it is cut into tiles."""

import math
from collections.abc import Sequence

from voxkern.norm.tiling import NormTile, access, add_launch
from voxkern.pointwise.problem import Operand, Problem
from voxkern.pointwise.source import kernel
from voxkern.runtime.axes import Axis, memory_order, tile_side, walk
from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.strided import Strided
from voxkern.runtime.tensor_meta import ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import Multiple, constants, index_type

_TILE_ELEMENTS = 4096  # four 16-bit vectors in flight for each thread
_MIN_IMAGE_PIXELS = 32  # for tiles that stay within one image

Groups = tuple[list[int], list[int], list[int]]  # pixel, channel and image axes, innermost first


def plan(problem: Problem) -> LaunchPlan:
    output = problem.output
    tensors = Operand(Strided.of(*output[:2]), output.dtype, output.aligned), *problem.operands
    groups = _group_axes(problem, tensors)
    pixels, channels, images = (math.prod(problem.shape[dim] for dim in dims) for dims in groups)
    kinds = [_kind(tensor, groups, channels) for tensor in tensors]
    kinds[0] = "_pixels" * (output.shape != problem.shape)
    walks = [[_axes(tensor, problem.shape, dims) for dims in groups] for tensor in tensors]
    accesses = [access(tensor.memory, axes) for tensor, axes in zip(tensors, walks, strict=True)]
    whole = [found for found, kind in zip(accesses, kinds, strict=True) if not kind]
    directions = {along_channels for along_channels, _ in whole}
    sides = _tile_shape(pixels, channels, directions, problem.summed_axis is not None)
    tile = NormTile(
        *sides,
        along_channels=tuple([along for along, _ in accesses]),
        vectors=tuple([vector for _, vector in accesses]),
        loops=False,
        index=index_type(pixels + sides[0], channels + sides[1], images * pixels * channels // 16),
        offset=index_type(*(tensor.strided.span for tensor in tensors)),
    )
    pixel_vector = max((vector for along, vector in whole if not along), default=1)
    arguments = {
        "scalars": problem.scalars or (0.0,),
        "space": (Multiple(pixels, pixel_vector), Multiple(channels, math.gcd(channels, 8))),
        "axes": tuple(tuple(map(walk, axes)) for axes in walks),
    } | constants(TILE=tile)

    plan = LaunchPlan("triton", *(operand.memory for operand in problem.operands))
    code = kernel(problem.instructions, (f"store{kinds[0]}", *(f"load{k}" for k in kinds[1:])))
    programs = images * ceil_div(pixels, sides[0]) * ceil_div(channels, sides[1])
    warps = 4 if math.prod(sides) <= _TILE_ELEMENTS else 8
    add_launch(plan, code, programs, [plan.output(output), *plan.inputs], arguments, warps)
    plan.kernel = f"pointwise {sides[0]}x{sides[1]}"
    return plan


def _group_axes(problem: Problem, tensors: Sequence[Operand]) -> Groups:
    shape, channel = problem.shape, problem.summed_axis
    if channel is None:
        whole = [tensor.strided for tensor in tensors if tensor.strided.shape == shape]
        innermost = [
            dim
            for strided in whole
            for dim, runs in enumerate(strided.axes)
            if runs and runs[0].stride == 1
        ]
        channel = 1 if 1 in innermost else next(iter(innermost), len(shape) - 1)
    others = [dim for dim in range(1, len(shape)) if dim != channel]
    # An operand for each image and channel, such as a norm's statistics, is then loaded as a row.
    per_image = (
        channel > 0
        and math.prod(shape[dim] for dim in others) >= _MIN_IMAGE_PIXELS
        and any(
            tensor.strided.axes[0] and not any(tensor.strided.axes[dim] for dim in others)
            for tensor in tensors[1:]
        )
    )
    pixel_dims = others if per_image or channel == 0 else [0, *others]
    return memory_order(problem.output, pixel_dims), [channel], [0] * per_image


def _kind(tensor: Operand, groups: Groups, channels: int) -> str:
    """The suffix of the function that loads this operand: see portable.py."""
    if channels > 1 and not tensor.strided.axes[groups[1][0]]:
        return "_pixels"
    return "" if any(tensor.strided.axes[dim] for dim in groups[0]) else "_channels"


def _axes(tensor: Operand, shape: tuple[int, ...], dims: list[int]) -> list[Axis]:
    runs = (tensor.strided.axes[dim] or [(shape[dim], 0)] for dim in dims)
    return [Axis(size, stride) for axis in runs for size, stride in axis]


def _tile_shape(
    pixels: int, channels: int, along_channels: set[bool], sums: bool
) -> tuple[int, int]:
    """Pixels and channels, with whole cache lines along each side where a tensor is contiguous."""
    if sums:
        across = next_power_of_two(channels)
    elif along_channels == {True}:
        wider = _TILE_ELEMENTS // max(next_power_of_two(pixels), 16)  # few pixels fill no tall tile
        across = max(tile_side(channels, 128), min(wider, next_power_of_two(channels)))
    else:
        widest = 64 if True in along_channels else tile_side(pixels, 1024, minimum=128)
        across = min(_TILE_ELEMENTS // widest, next_power_of_two(channels))
    return max(_TILE_ELEMENTS // across, 1), across
