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
def reduce(
    output,
    input,
    extrema,
    space,
    axes,
    out_axes,
    split_stride,
    extrema_axes,
    divisor,
    OP: tl.constexpr,
    TILE: tl.constexpr,
):
    """OP is "sum", "max", "min", or "ties", which counts the elements that equal their extremum."""
    kept, split, first, end = _locate(space, TILE)
    mask = kept < space[0]
    if OP == "max" or OP == "min":
        lanes = _full(float("-inf"), tl.float32, TILE)
        for step in tl.range(_steps(first, end, TILE), loop_unroll_factor=TILE.unroll):
            values = _load_signed(input, kept, _lane(first, step, TILE), space, axes, OP, TILE)
            lanes = tl.maximum(lanes, values, tl.PropagateNan.ALL)
        result = _signed(_max_with_nan(lanes, TILE), OP)
    else:
        if OP == "ties":
            extremum = _per_kept(extrema, offsets(kept, extrema_axes, TILE.offset), mask, TILE)
        lanes = _full(0, tl.float32, TILE)
        for step in tl.range(_steps(first, end, TILE), loop_unroll_factor=TILE.unroll):
            values, inside = _load(input, kept, _lane(first, step, TILE), space, axes, 0, TILE)
            lanes += (inside & (values == extremum)).to(tl.float32) if OP == "ties" else values
        result = tl.sum(lanes, TILE.axis) / divisor
    tl.store(output + _result_offsets(kept, split, out_axes, split_stride, TILE), result, mask)


@triton.jit
def arg_reduce(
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
    """Finds the first "max" or "min", where NaN wins. `indices` come from an earlier pass."""
    kept, split, first, end = _locate(space, TILE)
    best, best_step = _full(float("-inf"), tl.float32, TILE), _full(0, tl.int32, TILE)
    for step in tl.range(_steps(first, end, TILE), loop_unroll_factor=TILE.unroll):
        values = _load_signed(input, kept, _lane(first, step, TILE), space, axes, OP, TILE)
        better = ~(values <= best) & (best == best)
        best, best_step = tl.where(better, values, best), tl.where(better, step, best_step)

    extremum = _max_with_nan(best, TILE)
    winners = (best == tl.expand_dims(extremum, TILE.axis)) | (best != best)
    positions = best_step * TILE.reduced + tl.expand_dims(tl.arange(0, TILE.reduced), 1 - TILE.axis)
    found = first + tl.min(tl.where(winners, positions, 2**31 - 1), TILE.axis)
    mask = kept < space[0]
    if indices is not None:
        at = offsets(kept, axes[0], TILE.offset) + offsets(found, axes[1], TILE.offset)
        found = tl.load(indices + at, mask)
    out = _result_offsets(kept, split, out_axes, split_stride, TILE)
    tl.store(out_indices + out, found, mask)
    if out_values is not None:
        tl.store(out_values + out, _signed(extremum, OP), mask)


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
    weights,  # how many elements one earlier result stands for, and all of them together
    scales,  # a power of two near 1 / sqrt(the elements in a result), and its inverse
    freedom,  # the variance's divisor. Only the last pass has it.
    TILE: tl.constexpr,
):
    """A lane holds a pivot, and its elements' drift (summed differences from it) and squares.

    The pivot is its first element, or an earlier split's mean. Only differences between near
    numbers are squared, so a large mean costs the variance no digits. Elements are scaled, so that
    their summed squares are about the size of the variance, and overflow no sooner.
    """
    kept, split, first, end = _locate(space, TILE)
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
    # With a large variance, the plain total has more of the mean's digits than the differences.
    mean = tl.where((squares < count * centre * centre) | (squares == 0), centre, rough)

    # Finite elements whose squares overflow can leave NaN there, or minus infinity.
    overflow = tl.where(tl.abs(rough) < float("inf"), float("inf"), float("nan"))
    about_mean = tl.maximum(squares - count * remainder * remainder, 0)
    squares = tl.where(tl.abs(squares) < float("inf"), about_mean, overflow)

    out, mask = _result_offsets(kept, split, out_axes, split_stride, TILE), kept < space[0]
    if out_remainders is not None:
        tl.store(out_remainders + out, ((centre - mean) + remainder) * scales[1], mask)
    divisor = (count if freedom is None else freedom) * unit
    tl.store(out_variances + out, squares / divisor, mask)
    tl.store(out_means + out, mean * scales[1], mask)


@triton.jit
def reduce_backward(
    output,  # the input's gradient
    input,
    centres,  # means or extrema. This and the next three have one value for each kept index.
    ties,  # if given, the centres are extrema, and this many elements share each gradient
    gradients,  # of the extremum, or of the variance
    of_means,  # the gradient of the mean
    space,
    axes,
    out_axes,
    kept_axes,
    divisors,  # of the variance and the mean
    TILE: tl.constexpr,
):
    kept, _, first, _ = _locate(space, TILE)
    lane, mask, at = _lane(first, 0, TILE), kept < space[0], offsets(kept, kept_axes, TILE.offset)
    values, inside = _load(input, kept, lane, space, axes, 0, TILE)
    result = _full(0, tl.float32, TILE)
    if ties is not None:
        share = _per_kept(gradients, at, mask, TILE) / _per_kept(ties, at, mask, TILE)
        result += share * (values == _per_kept(centres, at, mask, TILE)).to(tl.float32)
    elif gradients is not None:
        slope = _per_kept(gradients, at, mask, TILE) * (2 / divisors[0])
        result += slope * (values - _per_kept(centres, at, mask, TILE))
    if of_means is not None:
        result += _per_kept(of_means, at, mask, TILE) / divisors[1]
    tl.store(output + _tile_offsets(kept, lane, out_axes, TILE.write, TILE), result, inside)


@triton.jit
def _locate(space, TILE: tl.constexpr):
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
    """The number of steps, in whole unrolled rounds, whose loads are all in flight together."""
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
def _tile_offsets(kept, lane, axes, VECTOR: tl.constexpr, TILE: tl.constexpr):
    kept = offsets(kept, axes[0], TILE.offset, VECTOR, INNER=TILE.axis == 0)
    lane = offsets(lane, axes[1], TILE.offset, VECTOR, INNER=TILE.axis == 1)
    return tl.expand_dims(kept, TILE.axis) + tl.expand_dims(lane, 1 - TILE.axis)


@triton.jit
def _load(input, kept, lane, space, axes, outside, TILE: tl.constexpr):
    inside = tl.expand_dims(kept < space[0], TILE.axis)
    inside &= tl.expand_dims(lane < space[1], 1 - TILE.axis)
    values = tl.load(input + _tile_offsets(kept, lane, axes, TILE.read, TILE), inside, outside)
    return values.to(tl.float32), inside


@triton.jit
def _load_signed(input, kept, lane, space, axes, OP: tl.constexpr, TILE: tl.constexpr):
    LAST: tl.constexpr = float("inf") if OP == "min" else float("-inf")
    return _signed(_load(input, kept, lane, space, axes, LAST, TILE)[0], OP)


@triton.jit
def _signed(values, OP: tl.constexpr):
    """A minimum is the maximum of the negatives."""
    return values * -1.0 if OP == "min" else values


@triton.jit
def _per_kept(pointer, at, mask, TILE: tl.constexpr):
    return tl.expand_dims(tl.load(pointer + at, mask).to(tl.float32), TILE.axis)


@triton.jit
def _full(value, DTYPE: tl.constexpr, TILE: tl.constexpr):
    return tl.full(TILE.shape, value, DTYPE)


@triton.jit
def _max_with_nan(lanes, TILE: tl.constexpr):
    """`tl.max` skips NaN."""
    has_nan = tl.max((lanes != lanes).to(tl.int32), TILE.axis) > 0
    return tl.where(has_nan, float("nan"), tl.max(lanes, TILE.axis))
