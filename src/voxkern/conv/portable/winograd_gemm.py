"""Winograd's products, as a plain GEMM for each of the 36 points. See `slabs.Products`."""

import triton
import triton.language as tl

from voxkern.conv.portable.gemm import is_below
from voxkern.conv.winograd.guard import PRODUCT_SCALE


@triton.jit
def winograd_gemm(
    products,  # point, row, column
    input,  # point, row, channel
    weight,  # point, depth tap, filter, channel
    in_rows,
    out_rows,
    windows,
    filters,
    columns,
    taps,  # the first, and their count
    before,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,  # rows, columns
    STEP: tl.constexpr,  # channels
):
    # Columns vary fastest and points slowest, so programs that run together share both operands.
    program, across, down = tl.program_id(0), tl.cdiv(columns, TILE[1]), tl.cdiv(out_rows, TILE[0])
    column = program % across * TILE[1] + tl.arange(0, TILE[1])
    row = program // across % down * TILE[0] + tl.arange(0, TILE[0])
    point = program // across // down
    input += point * in_rows * CHANNELS
    weight += (point * DEPTH * filters + tl.minimum(column, filters - 1)[None, :]) * CHANNELS

    STEPS: tl.constexpr = (CHANNELS + STEP - 1) // STEP
    acc = tl.zeros(TILE, tl.float32)
    for step in range(taps[1] * STEPS):
        tap, channel = taps[0] + step // STEPS, step % STEPS * STEP + tl.arange(0, STEP)
        in_row = (row + (tap - before) * windows)[:, None]
        exists = (channel < CHANNELS) | (CHANNELS % STEP == 0)
        inside = is_below(in_row, in_rows) & exists[None, :]
        left = tl.load(input + (in_row * CHANNELS + channel[None, :]), inside, 0.0)
        right = tl.load(
            weight + (tap * filters * CHANNELS + channel[:, None]), exists[:, None], 0.0
        )
        acc = tl.dot(left, right, acc)
    at = (point * out_rows + row[:, None]) * columns + column[None, :]
    wanted = (row < out_rows)[:, None] & (column < columns)[None, :]
    tl.store(products + at, (acc * PRODUCT_SCALE).to(tl.float16), wanted)
