"""The layout-changing copy, in Triton. Bound by memory: one read and one write of each element."""

import triton
import triton.language as tl


@triton.jit
def relayout(
    target,
    source,
    channels,
    pixels,
    target_strides,  # image, channel, pixel
    source_strides,  # image, channel, depth, height, width
    target_size,  # depth, height, width
    source_size,
    border,  # replicated pixels before each spatial axis
    FLAT: tl.constexpr,  # the source's pixels lie one width stride apart, and there is no border
    ROUND_TO_TF32: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A tile is pixels x channels. Triton turns it in shared memory when the two sides differ."""
    program = tl.program_id(0).to(INDEX)
    channel_tiles, pixel_tiles = tl.cdiv(channels, TILE_CHANNELS), tl.cdiv(pixels, TILE_PIXELS)
    channel = program % channel_tiles * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    program //= channel_tiles
    pixel = program % pixel_tiles * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    image = program // pixel_tiles
    inside = (pixel < pixels) & (channel < channels)

    source += image * source_strides[0] + channel * source_strides[1]
    if FLAT:
        source += pixel * source_strides[4]
    else:
        rest = pixel
        for axis in tl.static_range(2, -1, -1):
            at = tl.minimum(
                tl.maximum(rest % target_size[axis] - border[axis], 0), source_size[axis] - 1
            )
            source += at * source_strides[2 + axis]
            rest //= target_size[axis]
    values = tl.load(source, inside)

    if ROUND_TO_TF32:  # tensor cores would truncate
        values = values.to(tl.float32)
        rounded = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        values = tl.where(values == values, rounded.to(tl.float32, bitcast=True), values)
    if values.dtype != target.dtype.element_ty:
        values = values.to(tl.float32).to(target.dtype.element_ty)
    target += image * target_strides[0] + channel * target_strides[1] + pixel * target_strides[2]
    tl.store(target, values, inside)
