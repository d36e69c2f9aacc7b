"""From flat indices to offsets, in Triton. The host's side is in axes.py."""

import re

import triton
import triton.language as tl

from voxkern.runtime.triton_release import triton_distribution

# Triton lays a tile's warps along its most contiguous side. Up to 3.8, a claim of contiguous pairs
# with no alignment does only that. 3.9 believes it, and reads each pair from its first address. So
# may a nightly build that still calls itself 3.8, or a fork with a compiler of its own.
STEERS_BY_FALSE_CONTIGUITY = tl.constexpr(
    bool(re.fullmatch(r"triton(_windows)?-3\.[678]\.\d+(\.post\d+)?", triton_distribution()))
)


@triton.jit
def tiles_over(count, size):
    """ceil(count / size) for a count of 1 or more. `tl.cdiv` would overflow just below 2**31."""
    return (count - 1) // size + 1


@triton.jit
def split(index, divisor):
    """index // value and index % value, by a multiply and a shift where the index has 32 bits."""
    if index.dtype == tl.int64:
        quotient = index // divisor[0]
    else:
        unsigned = index.to(tl.uint32)
        high = tl.umulhi(unsigned, tl.cast(divisor[1], tl.uint32))
        quotient = ((high + unsigned) >> tl.cast(divisor[2], tl.uint32)).to(tl.int32)
    return quotient, index - quotient * divisor[0]


@triton.jit
def offsets(
    index, axes, OFFSET: tl.constexpr, VECTOR: tl.constexpr = 1, INNER: tl.constexpr = False
):
    """Offsets of flat indices. An axis is a divisor, a stride, and a count of further values: a
    flipped axis has its last index, and one with a border has the border's width before that.

    The caller promises that offsets are multiples of VECTOR or, along a tile's INNER side, come in
    aligned runs of VECTOR. The compiler learns no more of the strides, so new ones need no compile.
    """
    for i in tl.static_range(len(axes)):
        if i + 1 < len(axes):
            index, at = split(index, axes[i])
        else:
            at = index
        if axes[i][4] == 1:
            at = axes[i][5] - at
        elif axes[i][4] == 2:
            at = tl.minimum(tl.maximum(at - axes[i][5], 0), axes[i][6])
        if i == 0:
            total = at.to(OFFSET) * axes[i][3]
        else:
            total += at.to(OFFSET) * axes[i][3]
    # A hint belongs to an instruction, so these cannot move to a function that is handed `total`.
    if VECTOR > 1:
        total = tl.multiple_of(total, VECTOR)
        if INNER:
            total = tl.max_contiguous(total, VECTOR)
    elif INNER and total.shape[0] > 4 and STEERS_BY_FALSE_CONTIGUITY:
        total = tl.max_contiguous(tl.multiple_of(total, 1), 2)
    return total
