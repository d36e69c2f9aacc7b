"""Max pooling and its gradient, in Triton.

A tile moves through depth. Its first side is a flat run of pixels, over width, height and batch.
In a channels-last tensor its second side is channels. In a channels-first one, channels count as
batch, and the second side is a band of rows, whose windows share their loads.

Memory bounds small windows, and instructions bound overlapping ones, so neither kernel masks a
load. Both clamp its position instead: a maximum does not mind meeting an element twice.
"""

import triton
import triton.language as tl

from voxkern.runtime.indexing import STEERS_BY_FALSE_CONTIGUITY, offsets, split, tiles_over


@triton.jit
def max_pool(
    output,
    taps,  # optional, as is the next; both are laid out as the output is
    indices,
    input,
    space,  # pixels, channels, programs along depth, planes for each
    columns_and_rows,  # divisors
    in_size,  # depth, height, width
    out_size,
    in_strides,  # depth, height, width, channel
    out_strides,
    in_batch,  # axes
    out_batch,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
):
    """Takes the maximum of each plane's maximum, and keeps the planes that windows share."""
    SHARED: tl.constexpr = TILE.shared_planes
    TRACK: tl.constexpr = taps is not None or indices is not None
    batch, top, column, channel, segment, mask = _locate(space, columns_and_rows, TILE)
    input += _start(batch, channel, in_batch, in_strides, TILE.read, TILE)
    out = _target(batch, top, column, channel, out_batch, out_strides, TILE)
    row = top[:, None] + _band(TILE)
    if TILE.band > 1:
        mask &= row < out_size[1]
    tops, rows = _span(top[:, None], in_size[1], 1, WINDOW), _span(row, in_size[1], 1, WINDOW)
    columns = _span(column[:, None], in_size[2], 2, WINDOW)
    first = segment * space[3]

    kept_values, kept_taps = (), ()
    for n in tl.static_range(SHARED):
        depth = _clamp(_span(first, in_size[0], 0, WINDOW), n, in_size[0], 0, WINDOW)
        plane = input + _offset(depth, in_strides[0], TILE)
        value, tap = _plane_max(plane, tops, columns, in_size, in_strides, TRACK, WINDOW, TILE)
        kept_values, kept_taps = kept_values + (value,), kept_taps + (tap,)  # noqa: RUF005

    for out_plane in range(first, tl.minimum(first + space[3], out_size[0])):
        planes = _span(out_plane, in_size[0], 0, WINDOW)
        best, best_tap = _empty_max(TILE.pixels, TILE.channels * TILE.band)
        for n in tl.static_range(SHARED):
            kept_tap = n * WINDOW.plane_taps + kept_taps[n]
            best, best_tap = _take_max(best, best_tap, kept_values[n], kept_tap, TRACK)
        for k in tl.range(SHARED, WINDOW.size[0], loop_unroll_factor=TILE.unrolled_planes):
            plane = input + _offset(_clamp(planes, k, in_size[0], 0, WINDOW), in_strides[0], TILE)
            value, tap = _plane_max(plane, tops, columns, in_size, in_strides, TRACK, WINDOW, TILE)
            best, best_tap = _take_max(best, best_tap, value, k * WINDOW.plane_taps + tap, TRACK)
            if SHARED:
                kept_values, kept_taps = kept_values[1:] + (value,), kept_taps[1:] + (tap,)  # noqa: RUF005

        if WINDOW.dilated:  # only then can a window hold nothing but padding
            empty = (planes[1] > planes[2]) | (rows[1] > rows[2]) | (columns[1] > columns[2])
            best, best_tap = tl.where(empty, float("-inf"), best), tl.where(empty, 0, best_tap)
        at = out + _offset(out_plane, out_strides[0], TILE)
        tl.store(output + at, best, mask)
        if TRACK:  # loads were clamped, so find the tap where the maximum really lies
            k = _clamp_tap(planes, best_tap // WINDOW.plane_taps)
            i = _clamp_tap(rows, best_tap // WINDOW.size[2] % WINDOW.size[1])
            j = _clamp_tap(columns, best_tap % WINDOW.size[2])
            if taps is not None:
                tl.store(taps + at, k * WINDOW.plane_taps + i * WINDOW.size[2] + j, mask)
            if indices is not None:
                index = (planes[0] + k * WINDOW.dilation[0]).to(TILE.offset) * in_size[1]
                index = (index + rows[0] + i * WINDOW.dilation[1]) * in_size[2]
                tl.store(indices + at, index + columns[0] + j * WINDOW.dilation[2], mask)


@triton.jit
def max_pool_gradient(
    output,  # the input's gradient
    gradient,  # of the pooled tensor
    taps,  # laid out as `gradient` is
    added,  # the input's gradient from its other readers, laid out as `output` is, or None
    space,
    columns_and_rows,
    pooled_size,
    out_size,
    pooled_strides,
    out_strides,
    pooled_batch,
    out_batch,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
):
    """Each element gathers from the windows whose maximum it is. A few planes share loads."""
    PLANES: tl.constexpr = TILE.planes
    batch, row, column, channel, segment, mask = _locate(space, columns_and_rows, TILE)
    out = _target(batch, row, column, channel, out_batch, out_strides, TILE)
    row, column = row[:, None], column[:, None]
    start = _start(batch, channel, pooled_batch, pooled_strides, TILE.read, TILE)
    front = segment * PLANES + WINDOW.padding[0]
    earliest = front - (WINDOW.size[0] - 1) * WINDOW.dilation[0]
    first = tl.maximum(earliest + WINDOW.stride[0] - 1, 0) // WINDOW.stride[0]
    end = tl.minimum((front + PLANES - 1) // WINDOW.stride[0] + 1, pooled_size[0])

    sums = ()
    for p in tl.static_range(PLANES):
        if added is None:
            sums += (tl.full(TILE.shape, 0, tl.float32),)
        else:
            depth = _offset(tl.minimum(segment * PLANES + p, out_size[0] - 1), out_strides[0], TILE)
            sums += (tl.load(added + out + depth).to(tl.float32),)
    for pooled_plane in range(first, end):
        plane = start + _offset(pooled_plane, pooled_strides[0], TILE)
        COLUMNS: tl.constexpr = WINDOW.overlap[2]
        WINDOWS: tl.constexpr = WINDOW.overlap[1] * COLUMNS
        for n in tl.range(WINDOWS, loop_unroll_factor=WINDOWS if TILE.unrolled else 1):
            y, i, has_row = _window_over(row, n // COLUMNS, pooled_size[1], 1, WINDOW)
            x, j, has_column = _window_over(column, n % COLUMNS, pooled_size[2], 2, WINDOW)
            at = plane + (_offset(y, pooled_strides[1], TILE) + _offset(x, pooled_strides[2], TILE))
            value = tl.load(gradient + at).to(tl.float32)
            # If the winner lies in this row and column, what is left of its tap is a depth tap.
            ours = tl.where(
                has_row & has_column, i * WINDOW.size[2] + j, -WINDOW.size[0] * WINDOW.plane_taps
            )
            rest = tl.load(taps + at).to(tl.int32) - ours
            updated = ()
            for p in tl.static_range(PLANES):
                reach = front + p - pooled_plane * WINDOW.stride[0]
                k = reach // WINDOW.dilation[0]
                inside = (reach >= 0) & (k < WINDOW.size[0]) & (k * WINDOW.dilation[0] == reach)
                won = rest == tl.where(inside, k, -1).to(tl.int32) * WINDOW.plane_taps
                updated += (tl.where(won, sums[p] + value, sums[p]),)
            sums = updated

    for p in tl.static_range(PLANES):
        at = segment * PLANES + p
        # Not `&`: in Triton's interpreter, a scalar comparison turns a mask into integers.
        stored = tl.where(at < out_size[0], mask, False)
        tl.store(output + out + _offset(at, out_strides[0], TILE), sums[p], stored)


@triton.jit
def _locate(space, columns_and_rows, TILE: tl.constexpr):
    """Pixels and channels past the end repeat earlier ones, and are masked out."""
    program, channel_tiles = tl.program_id(0).to(TILE.index), tiles_over(space[1], TILE.channels)
    channel = program % channel_tiles * TILE.channels + tl.arange(0, TILE.channels)
    segment = program // channel_tiles % space[2]
    pixel = program // channel_tiles // space[2] * TILE.pixels + tl.arange(0, TILE.pixels)
    mask = (pixel < space[0])[:, None] & (channel < space[1])[None, :]
    rest, column = split(tl.minimum(pixel, space[0] - 1), columns_and_rows[0])
    batch, row = split(rest, columns_and_rows[1])
    return batch, row * TILE.band, column, channel % space[1], segment, mask


@triton.jit
def _start(batch, channel, batch_axes, strides, VECTOR: tl.constexpr, TILE: tl.constexpr):
    across = channel.to(TILE.offset) * strides[3]
    return offsets(batch, batch_axes, TILE.offset, VECTOR)[:, None] + across[None, :]


@triton.jit
def _target(batch, row, column, channel, batch_axes, strides, TILE: tl.constexpr):
    """The tile's offsets in the first plane of the tensor that it writes."""
    pixel = offsets(batch, batch_axes, TILE.offset, TILE.write)
    pixel += _offset(row, strides[1], TILE) + _offset(column, strides[2], TILE)
    across = _offset(channel[None, :], strides[3], TILE)
    if TILE.band > 1:
        if STEERS_BY_FALSE_CONTIGUITY:  # warps along the pixels
            pixel = tl.max_contiguous(tl.multiple_of(pixel, 1), 2)
        across = _offset(_band(TILE), strides[1], TILE)
    return pixel[:, None] + across


@triton.jit
def _band(TILE: tl.constexpr):
    return tl.arange(0, TILE.band)[None, :] if TILE.band > 1 else 0


@triton.jit
def _offset(position, stride, TILE: tl.constexpr):
    return tl.cast(position, TILE.offset) * stride


@triton.jit
def _span(position, size, AXIS: tl.constexpr, WINDOW: tl.constexpr):
    """Where a window starts, and its first and last tap inside the input."""
    start = position * WINDOW.stride[AXIS] - WINDOW.padding[AXIS]
    first = tl.cdiv(tl.maximum(-start, 0), WINDOW.dilation[AXIS])
    return start, first, (size - 1 - start) // WINDOW.dilation[AXIS]


@triton.jit
def _clamp_tap(reach, tap):
    return tl.maximum(tl.minimum(tap, reach[2]), reach[1])


@triton.jit
def _clamp(reach, tap, size, AXIS: tl.constexpr, WINDOW: tl.constexpr):
    """The position of a tap, or of the window's nearest tap inside the input."""
    if WINDOW.dilation[AXIS] > 1:
        return tl.minimum(reach[0] + _clamp_tap(reach, tap) * WINDOW.dilation[AXIS], size - 1)
    elif WINDOW.overhangs[AXIS]:
        return tl.minimum(tl.maximum(reach[0] + tap, 0), size - 1)
    else:
        return reach[0] + tap


@triton.jit
def _plane_max(
    plane,
    rows,
    columns,
    size,
    strides,
    TRACK: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
):
    """Each row's maximum is found once, and offered to every window of the band that covers it."""
    ROWS: tl.constexpr = TILE.band - 1 + WINDOW.size[1]  # a band's windows are one row apart
    WIDTH: tl.constexpr = WINDOW.size[2]
    best, best_tap = _empty_max(TILE.pixels, TILE.channels * TILE.band)
    for n in tl.range(ROWS, loop_unroll_factor=ROWS if TILE.unrolled else 1):
        row = _offset(_clamp(rows, n, size[1], 1, WINDOW), strides[1], TILE)
        value, tap = _empty_max(TILE.pixels, TILE.channels)
        for j in tl.range(WIDTH, loop_unroll_factor=WIDTH if TILE.unrolled else 1):
            column = _offset(_clamp(columns, j, size[2], 2, WINDOW), strides[2], TILE)
            loaded = tl.load(plane + (row + column)).to(tl.float32)
            value, tap = _take_max(value, tap, loaded, j, TRACK)
        i = n - _band(TILE)
        offered = tl.where((i >= 0) & (i < WINDOW.size[1]), value, float("-inf"))
        best, best_tap = _take_max(best, best_tap, offered, i * WINDOW.size[2] + tap, TRACK)
    return best, best_tap


@triton.jit
def _empty_max(PIXELS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.full((PIXELS, WIDTH), float("-inf"), tl.float32), tl.zeros((PIXELS, WIDTH), tl.int32)


@triton.jit
def _take_max(best, best_tap, value, tap, TRACK: tl.constexpr):
    """As in PyTorch, the first maximum wins a tie, and the last NaN wins."""
    if TRACK:
        wins = (value > best) | (value != value)
        return tl.where(wins, value, best), tl.where(wins, tap, best_tap)
    else:
        return tl.maximum(best, value, tl.PropagateNan.ALL), best_tap


@triton.jit
def _window_over(position, n, windows, AXIS: tl.constexpr, WINDOW: tl.constexpr):
    """The nth window that may cover a position, the tap that would, and whether it does."""
    STRIDE: tl.constexpr = WINDOW.stride[AXIS]
    padded = position + WINDOW.padding[AXIS]
    if WINDOW.dilation[AXIS] == 1:
        window, tap = padded // STRIDE - n, padded % STRIDE + n * STRIDE
        covers = tap < WINDOW.size[AXIS]
    else:
        start = padded - n * WINDOW.dilation[AXIS]
        window, tap = start // STRIDE, n + tl.zeros_like(position)
        covers = window * STRIDE == start
    nearest = tl.minimum(tl.maximum(window, 0), windows - 1)
    return nearest, tap, covers & (nearest == window)
