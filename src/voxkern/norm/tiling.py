"""How a pass of a norm, forward or backward, is cut into tiles of pixels by channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from voxkern.norm.problem import Norm
from voxkern.runtime.axes import Axis, axes_of, memory_order, tile_side, vector_width, walk
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type


@dataclass(frozen=True)
class NormTile:
    pixels: int
    channels: int
    along_channels: tuple[bool, ...]  # this and the next: how each tensor is accessed
    vectors: tuple[int, ...]
    loops: bool  # over the channels, because one pixel of an RMS norm does not fit in a tile
    index: tl.dtype
    offset: tl.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels, self.channels


class NormTiling(NamedTuple):
    tile: NormTile
    images: int
    pixel_tiles: int
    channel_tiles: int
    arguments: dict[str, Any]  # each tiled kernel takes the ones that it has parameters for

    @property
    def tiles(self) -> int:
        return self.images * self.pixel_tiles * self.channel_tiles

    def name(self, kernel: Any) -> str:
        return f"{kernel.__name__} {self.tile.pixels}x{self.tile.channels}"


def split_statistics(statistics: Buffer) -> list[Buffer]:
    whole = statistics.layout
    each = TensorMeta(whole.shape[1:], whole.strides[1:], whole.dtype)
    return [statistics.part(each, index * each.numel) for index in range(3)]


def has_images(statistics: TensorMeta | None) -> bool:
    """Whether each image has statistics of its own."""
    return statistics is not None and len(statistics.shape) > 1


def tiling(
    norm: Norm,
    slopes: TensorMeta | None,
    tensors: Sequence[TensorMeta],
    elements: int,
    per_image: bool,
) -> NormTiling:
    """Pixels follow the first tensor's memory order. With `per_image`, no tile spans images."""
    shape, image_dims = tensors[0].shape, [0] * per_image
    pixel_dims = [dim for dim in range(len(shape)) if dim not in (norm.dim, *image_dims)]
    groups = memory_order(tensors[0], pixel_dims), [norm.dim], image_dims
    pixels, channels, images = (math.prod(shape[dim] for dim in group) for group in groups)

    walks = [[axes_of(tensor, group) for group in groups] for tensor in tensors]
    accesses = list(map(access, tensors, walks))
    along_channels, vectors = zip(*accesses, strict=True)
    sides = _tile_shape(norm.op, pixels, channels, elements, along_channels[0], per_image)
    tile = NormTile(
        *sides,
        along_channels,
        vectors,
        loops=norm.op == "rms_norm" and channels > sides[1],
        index=index_type(pixels + sides[0], channels + sides[1], images * channels),
        offset=index_type(*(tensor.span for tensor in tensors)),
    )
    pixel_vector = max((vector for along, vector in accesses if not along), default=1)
    arguments = {
        "space": (Multiple(pixels, pixel_vector), Multiple(channels, math.gcd(channels, 8))),
        "axes": tuple(tuple(map(walk, axes)) for axes in walks),
        "eps": norm.eps,
        "floor": norm.floor,
        "slope": norm.activation.slope,
        "slope_step": slopes.strides[0] if slopes else 0,
    } | constants(TILE=tile, ACTIVATION=norm.activation.name, RESIDUAL_LAST=norm.residual_last)
    pixel_tiles, channel_tiles = ceil_div(pixels, sides[0]), ceil_div(channels, sides[1])
    return NormTiling(tile, images, pixel_tiles, channel_tiles, arguments)


def add_launch(
    plan: LaunchPlan,
    kernel: Any,
    programs: int,
    buffers: Sequence[Any],
    arguments: dict[str, Any],
    warps: int = 4,
    outputs: int = 1,
) -> None:
    layouts = tuple(buffer and buffer.layout for buffer in buffers)
    launch = TritonLaunch(kernel, programs, layouts, arguments, warps, outputs=outputs)
    plan.add(launch, *buffers)


def access(tensor: TensorMeta, axes: list[list[Axis]]) -> tuple[bool, int]:
    """Whether accesses run along the channels, and their width."""
    pixels, channels, images = axes
    if any(axis.size > 1 and axis.stride == 1 for axis in channels):
        return True, vector_width(tensor, channels, pixels, images)
    return False, vector_width(tensor, pixels, channels, images)


def _tile_shape(
    op: str, pixels: int, channels: int, elements: int, along_channels: bool, per_image: bool
) -> tuple[int, int]:
    if not along_channels:
        widest = 128 if op == "rms_norm" else tile_side(pixels, 1024, minimum=128)
        across = min(elements // widest, next_power_of_two(channels))
    elif op == "rms_norm":
        across = min(next_power_of_two(channels), elements)
    else:
        across = tile_side(channels, 128)
        if per_image:  # a small image cannot fill a tall tile
            wider = elements // max(next_power_of_two(pixels), 16)
            across = max(across, min(wider, next_power_of_two(channels)))
    return elements // across, across
