"""Reductions, in Triton. Bound by memory: the input is read once.

The kept axes form one flat index and the reduced axes another, and a tile spans both. A program
steps its tile along one split of the reduced index, with each lane summing apart, and combines the
lanes once at the end. Where there are several splits, the same kernel then reduces their results,
so the order of every sum is fixed.

`space` is (kept count, reduced count, splits, split length), and `axes` is (kept, reduced).
A result goes to its kept offset in `out_axes`, plus its split times `split_stride`.
"""

import triton
import triton.language as tl

from voxkern.runtime.indexing import offsets, tiles_over


@triton.jit
def fold(
    output,
    input,
    peaks,
    space,
    axes,
    out_axes,
    split_stride,
    peak_axes,
    divisor,
    OP: tl.constexpr,
    TILE: tl.constexpr,
):
    """OP is "sum", "max", "min", or "ties", which counts the elements that equal their peak."""
    kept, split, first, end = _place(space, TILE)
    wanted = kept < space[0]
    if OP == "max" or OP == "min":
        lanes = _full(float("-inf"), tl.float32, TILE)
        for step in tl.range(_steps(first, end, TILE), loop_unroll_factor=TILE.unroll):
            values = _load_ranked(input, kept, _lane(first, step, TILE), space, axes, OP, TILE)
            lanes = tl.maximum(lanes, values, tl.PropagateNan.ALL)
        result = _ranked(_greatest(lanes, TILE), OP)
    else:
        if OP == "ties":
            peak = _per_kept(peaks, offsets(kept, peak_axes, TILE.offset), wanted, TILE)
        lanes = _full(0, tl.float32, TILE)
        for step in tl.range(_steps(first, end, TILE), loop_unroll_factor=TILE.unroll):
            values, inside = _load(input, kept, _lane(first, step, TILE), space, axes, 0, TILE)
            lanes += (inside & (values == peak)).to(tl.float32) if OP == "ties" else values
        result = tl.sum(lanes, TILE.axis) / divisor
    tl.store(output + _result_offsets(kept, split, out_axes, split_stride, TILE), result, wanted)


@triton.jit
def find(
    out_values,
    out_indices,
    input,
    indices,
    space,
    axes,
    out_axes,
    split_stride,
    OP: tl.constexpr,
    TILE: tl.constexpr,
):
    """The first "max" or "min", where NaN beats any number. `indices` are an earlier pass's."""
    kept, split, first, end = _place(space, TILE)
    best, best_step = _full(float("-inf"), tl.float32, TILE), _full(0, tl.int32, TILE)
    for step in tl.range(_steps(first, end, TILE), loop_unroll_factor=TILE.unroll):
        values = _load_ranked(input, kept, _lane(first, step, TILE), space, axes, OP, TILE)
        better = ~(values <= best) & (best == best)
        best, best_step = tl.where(better, values, best), tl.where(better, step, best_step)

    peak = _greatest(best, TILE)
    winners = (best == tl.expand_dims(peak, TILE.axis)) | (best != best)
    positions = best_step * TILE.reduced + tl.expand_dims(tl.arange(0, TILE.reduced), 1 - TILE.axis)
    found = first + tl.min(tl.where(winners, positions, 2**31 - 1), TILE.axis)
    wanted = kept < space[0]
    if indices is not None:
        at = offsets(kept, axes[0], TILE.offset) + offsets(found, axes[1], TILE.offset)
        found = tl.load(indices + at, wanted)
    out = _result_offsets(kept, split, out_axes, split_stride, TILE)
    tl.store(out_indices + out, found, wanted)
    if out_values is not None:
        tl.store(out_values + out, _ranked(peak, OP), wanted)


@triton.jit
def moments(
    out_variances,
    out_means,
    out_remainders,  # optional in the last pass: what the mean's rounding lost
    input,  # the data, or an earlier pass's variances
    means,
    remainders,
    space,
    axes,
    out_axes,
    split_stride,
    weights,  # the elements behind one earlier result, and behind all
    scales,  # a power of two, near 1 / the root of the elements behind a result, and its inverse
    freedom,  # the variance's divisor. Only the last pass has it.
    TILE: tl.constexpr,
):
    """A lane holds a pivot, and its elements' drift (summed differences from it) and squares.

    The pivot is its first element, or an earlier split's mean. Only differences between near
    numbers are squared, so a large mean costs the variance no digits. Elements are scaled, so that
    their summed squares are about the size of the variance, and overflow no sooner.
    """
    kept, split, first, end = _place(space, TILE)
    lane, scale, unit = _lane(first, 0, TILE), scales[0], scales[0] * scales[0]
    if means is None:
        pivot = _load(input, kept, lane, space, axes, 0, TILE)[0] * scale
        drift, squares = _full(0, tl.float32, TILE), _full(0, tl.float32, TILE)
        total, counts = pivot * scale, lane < end  # the total is scaled twice, as squares are
        if not TILE.single:
            total = drift
            for step in tl.range(_steps(first, end, TILE), loop_unroll_factor=TILE.unroll):
                values, inside = _load(input, kept, _lane(first, step, TILE), space, axes, 0, TILE)
                difference = tl.where(inside, values * scale - pivot, 0.0)
                total += values * unit
                drift += difference
                squares += difference * difference
            counts = tl.cdiv(tl.maximum(end - lane, 0), TILE.reduced)
        count = (end - first).to(tl.float32)
        counts = tl.expand_dims(counts.to(tl.float32), 1 - TILE.axis)
    else:
        counts = tl.minimum(tl.maximum(weights[1] - lane.to(tl.int64) * weights[0], 0), weights[0])
        count = tl.minimum(
            weights[1] - first.to(tl.int64) * weights[0], (end - first).to(tl.int64) * weights[0]
        ).to(tl.float32)
        counts = tl.expand_dims(counts.to(tl.float32), 1 - TILE.axis)
        pivot = _load(means, kept, lane, space, axes, 0, TILE)[0] * scale
        lost = _load(remainders, kept, lane, space, axes, 0, TILE)[0] * scale
        total, drift = pivot * (counts * scale), lost * counts
        squares = _load(input, kept, lane, space, axes, 0, TILE)[0] * (counts * unit) + lost * drift

    # The centre is the mean, corrected for its rounding. Equal elements have no gap from it, whose
    # square could overflow.
    SINGLE: tl.constexpr = means is None and TILE.single  # each lane holds one element, or none
    # A quotient: a product would be fused, unrounded, into some of the sums that use it.
    rough = tl.sum(total, TILE.axis) / (count * scale)
    errors = counts * (pivot - tl.expand_dims(rough, TILE.axis))
    error = tl.sum(errors if SINGLE else errors + drift, TILE.axis) * (1 / count)
    centre = rough + error
    gap = pivot - tl.expand_dims(centre, TILE.axis)
    squares = counts * gap * gap if SINGLE else squares + gap * (2 * drift + counts * gap)
    squares = tl.sum(squares, TILE.axis)
    remainder = tl.where(squares == 0, 0.0, (rough - centre) + error)
    # Beside a wide spread, the plain total has more of the mean's digits than the differences have.
    mean = tl.where((squares < count * centre * centre) | (squares == 0), centre, rough)

    # Finite elements whose squares overflow can leave NaN there, or minus infinity.
    overflow = tl.where(tl.abs(rough) < float("inf"), float("inf"), float("nan"))
    about_mean = tl.maximum(squares - count * remainder * remainder, 0)
    squares = tl.where(tl.abs(squares) < float("inf"), about_mean, overflow)

    out, wanted = _result_offsets(kept, split, out_axes, split_stride, TILE), kept < space[0]
    if out_remainders is not None:
        tl.store(out_remainders + out, ((centre - mean) + remainder) * scales[1], wanted)
    divisor = (count if freedom is None else freedom) * unit
    tl.store(out_variances + out, squares / divisor, wanted)
    tl.store(out_means + out, mean * scales[1], wanted)


@triton.jit
def spread(
    output,  # the input's gradient
    input,
    centres,  # this and the next three have one value for each kept index
    ties,  # if given, the centres are peaks, whose gradient these many elements share
    slopes,  # the gradient of the peak, or of the variance
    levels,  # the gradient of the mean
    space,
    axes,
    out_axes,
    kept_axes,
    divisors,  # of the variance and the mean
    TILE: tl.constexpr,
):
    kept, _, first, _ = _place(space, TILE)
    lane, wanted, at = _lane(first, 0, TILE), kept < space[0], offsets(kept, kept_axes, TILE.offset)
    values, inside = _load(input, kept, lane, space, axes, 0, TILE)
    result = _full(0, tl.float32, TILE)
    if ties is not None:
        share = _per_kept(slopes, at, wanted, TILE) / _per_kept(ties, at, wanted, TILE)
        result += share * (values == _per_kept(centres, at, wanted, TILE)).to(tl.float32)
    elif slopes is not None:
        slope = _per_kept(slopes, at, wanted, TILE) * (2 / divisors[0])
        result += slope * (values - _per_kept(centres, at, wanted, TILE))
    if levels is not None:
        result += _per_kept(levels, at, wanted, TILE) / divisors[1]
    tl.store(output + _grid(kept, lane, out_axes, TILE.write, TILE), result, inside)


@triton.jit
def _place(space, TILE: tl.constexpr):
    """This program's kept indices, and its split. Neighbours in memory run together."""
    program, kept_tiles = tl.program_id(0).to(TILE.index), tiles_over(space[0], TILE.kept)
    if not TILE.is_split:
        kept_tile, split = program, tl.cast(0, TILE.index)
    elif TILE.axis == 1:
        kept_tile, split = program // space[2], program % space[2]
    else:
        kept_tile, split = program % kept_tiles, program // kept_tiles
    first = split * space[3]
    end = tl.minimum(first + space[3], space[1])
    return kept_tile * TILE.kept + tl.arange(0, TILE.kept), split, first, end


@triton.jit
def _steps(first, end, TILE: tl.constexpr):
    """In whole unrolled rounds, whose loads are all in flight together."""
    rounds = tl.cdiv(end - first, TILE.reduced * TILE.unroll).to(tl.int32) if TILE.loops else 1
    return rounds * TILE.unroll


@triton.jit
def _lane(first, step, TILE: tl.constexpr):
    return first + step * TILE.reduced + tl.arange(0, TILE.reduced)


@triton.jit
def _result_offsets(kept, split, out_axes, split_stride, TILE: tl.constexpr):
    at = offsets(kept, out_axes, TILE.offset, TILE.write, INNER=True)
    return at + split.to(TILE.offset) * split_stride if TILE.is_split else at


@triton.jit
def _grid(kept, lane, axes, VECTOR: tl.constexpr, TILE: tl.constexpr):
    kept = offsets(kept, axes[0], TILE.offset, VECTOR, INNER=TILE.axis == 0)
    lane = offsets(lane, axes[1], TILE.offset, VECTOR, INNER=TILE.axis == 1)
    return tl.expand_dims(kept, TILE.axis) + tl.expand_dims(lane, 1 - TILE.axis)


@triton.jit
def _load(input, kept, lane, space, axes, outside, TILE: tl.constexpr):
    inside = tl.expand_dims(kept < space[0], TILE.axis) & tl.expand_dims(
        lane < space[1], 1 - TILE.axis
    )
    values = tl.load(input + _grid(kept, lane, axes, TILE.read, TILE), inside, outside)
    return values.to(tl.float32), inside


@triton.jit
def _load_ranked(input, kept, lane, space, axes, OP: tl.constexpr, TILE: tl.constexpr):
    LAST: tl.constexpr = float("inf") if OP == "min" else float("-inf")
    return _ranked(_load(input, kept, lane, space, axes, LAST, TILE)[0], OP)


@triton.jit
def _ranked(values, OP: tl.constexpr):
    """A minimum is the maximum of the negatives."""
    return values * -1.0 if OP == "min" else values


@triton.jit
def _per_kept(pointer, at, wanted, TILE: tl.constexpr):
    return tl.expand_dims(tl.load(pointer + at, wanted).to(tl.float32), TILE.axis)


@triton.jit
def _full(value, DTYPE: tl.constexpr, TILE: tl.constexpr):
    return tl.full(TILE.shape, value, DTYPE)


@triton.jit
def _greatest(lanes, TILE: tl.constexpr):
    """Triton's own maximum skips NaN."""
    has_nan = tl.max((lanes != lanes).to(tl.int32), TILE.axis) > 0
    return tl.where(has_nan, float("nan"), tl.max(lanes, TILE.axis))
