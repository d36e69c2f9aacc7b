"""Plans for copies between any strides and a dense channels-first or channels-last tensor."""

import math
from dataclasses import dataclass

import torch
import triton.language as tl

from voxkern.permute.portable import relayout
from voxkern.runtime.layout import Layout, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type

_TILE_ELEMENTS = 4096
_NO_BORDER = ((0, 0),) * 3


@dataclass(frozen=True)
class Relayout:
    target: Layout
    launch: TritonLaunch

    def __call__(self, source: torch.Tensor) -> torch.Tensor:
        target = self.target.empty(source.device)
        self.launch(source.get_device(), target.data_ptr(), source.data_ptr())
        return target


def plan_relayout(
    source: Layout,
    dtype: torch.dtype,
    *,
    channels_last: bool,
    border: tuple[tuple[int, int], ...] = _NO_BORDER,
    round_to_tf32: bool = False,
) -> Relayout:
    """Copy a non-empty 5D tensor, casting it and replicating its edges into a border on the way."""
    images, channels, *source_size = source.shape
    size = tuple(n + sum(sides) for n, sides in zip(source_size, border, strict=True))
    target = Layout.dense((images, channels, *size), dtype, channels_last=channels_last)
    pixels = math.prod(size)
    pixel_stride = _pixel_stride(source) if border == _NO_BORDER else None
    source_strides = source.strides
    if pixel_stride is not None:
        source_strides = (*source.strides[:2], 0, 0, pixel_stride)

    if pixels <= 32:  # a filter
        tile_pixels, tile_channels = 32, min(next_power_of_two(channels), 128)
    else:
        tile_channels = min(next_power_of_two(channels), 32 if channels % 64 else 64)
        tile_pixels = _TILE_ELEMENTS // tile_channels
    arguments = {
        "channels": _hinted(channels)[0],
        "pixels": _hinted(pixels)[0],
        "target_strides": _hinted(*target.strides[:2], target.strides[4]),
        "source_strides": _hinted(*source_strides),
        "target_size": size,
        "source_size": tuple(source_size),
        "border": tuple(before for before, _ in border),
    } | constants(
        FLAT=pixel_stride is not None,
        ROUND_TO_TF32=round_to_tf32,
        TILE_PIXELS=tile_pixels,
        TILE_CHANNELS=tile_channels,
        INDEX=index_type(source.span, target.span + _TILE_ELEMENTS),
    )
    programs = images * ceil_div(pixels, tile_pixels) * ceil_div(channels, tile_channels)
    return Relayout(target, TritonLaunch(relayout, programs, (target, source), arguments, warps=4))


def plan_channels_first(source: Layout) -> Relayout:
    """Copy a non-empty 4D or 5D tensor to a contiguous one."""
    target = Layout.dense(source.shape, source.dtype, channels_last=False)
    volume = plan_relayout(source.as_volume(), source.dtype, channels_last=False)
    return Relayout(target, volume.launch)


def _pixel_stride(layout: Layout) -> int | None:
    """The one stride that walks all spatial axes, if there is one."""
    axes = [axis for axis in zip(layout.shape[2:], layout.strides[2:], strict=True) if axis[0] > 1]
    stride = axes[-1][1] if axes else 0
    expected = stride
    for size, step in reversed(axes):
        if step != expected:
            return None
        expected *= size
    return stride


def _hinted(*values: int) -> tuple[int | Multiple | tl.constexpr, ...]:
    """Tell the compiler what it needs to know to move whole vectors."""
    return tuple(tl.constexpr(1) if v == 1 else v if v % 8 else Multiple(v, 8) for v in values)
