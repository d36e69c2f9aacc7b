"""The one copy kernel, in Triton. Bound by memory: it reads and writes each element once.

A tile spans two groups of axes: `columns`, the target's innermost, and `rows`, which continue the
source's innermost. Where the source is contiguous along the rows, the tile is read transposed,
and Triton transposes it back in shared memory. The other axes are the batch.
"""

import triton
import triton.language as tl

from voxkern.runtime.indexing import offsets, tiles_over


@triton.jit
def copy_tiles(
    target,
    source,
    columns,
    rows,
    target_axes,  # of the columns, the rows and the batch
    source_axes,
    TILE: tl.constexpr,
    ROUND_TO_TF32: tl.constexpr,
):
    program = tl.program_id(0).to(TILE.index)
    column_tiles, row_tiles = tiles_over(columns, TILE.columns), tiles_over(rows, TILE.rows)
    batch = program // (column_tiles * row_tiles)
    if TILE.rows_first:
        column_tile, row_tile = program // row_tiles % column_tiles, program % row_tiles
    else:
        column_tile, row_tile = program % column_tiles, program // column_tiles % row_tiles
    column = column_tile * TILE.columns + tl.arange(0, TILE.columns)
    row = row_tile * TILE.rows + tl.arange(0, TILE.rows)

    source += offsets(batch, source_axes[2], TILE.offset, TILE.read)
    if TILE.transposed:
        at = _offsets(column, row, source_axes[0], source_axes[1], TILE.offset, TILE.read)
        values = tl.load(source + at, (column < columns)[:, None] & (row < rows)[None, :]).T
    else:
        at = _offsets(row, column, source_axes[1], source_axes[0], TILE.offset, TILE.read)
        values = tl.load(source + at, (row < rows)[:, None] & (column < columns)[None, :])

    if ROUND_TO_TF32:
        values = round_to_tf32(values.to(tl.float32))
    if values.dtype != target.dtype.element_ty:
        values = values.to(tl.float32).to(target.dtype.element_ty)

    target += offsets(batch, target_axes[2], TILE.offset, TILE.write)
    at = _offsets(row, column, target_axes[1], target_axes[0], TILE.offset, TILE.write)
    tl.store(target + at, values, (row < rows)[:, None] & (column < columns)[None, :])


@triton.jit
def round_to_tf32(values):
    """Round to nearest, as tensor cores only truncate. Truncate where rounding could overflow."""
    half = tl.where(tl.abs(values) < 3.4e38, 0x1000, 0)
    rounded = (values.to(tl.int32, bitcast=True) + half) & -0x2000
    return tl.where(values == values, rounded.to(tl.float32, bitcast=True), values)


@triton.jit
def _offsets(outer, inner, outer_axes, inner_axes, OFFSET: tl.constexpr, VECTOR: tl.constexpr):
    across = offsets(inner, inner_axes, OFFSET, VECTOR, INNER=VECTOR > 1 or outer.shape[0] > 1)
    return offsets(outer, outer_axes, OFFSET, VECTOR)[:, None] + across[None, :]
