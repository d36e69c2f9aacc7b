"""What the portable convolution kernels share."""

import triton
import triton.language as tl


@triton.jit
def multiply_add(left, right, sums, lost, TF32: tl.constexpr):
    """Exact fp32 takes Kahan's sum: a plain one would drift by the root of its length."""
    if left.dtype == tl.float32 and not TF32:
        part = tl.dot(left, right, lost, input_precision="ieee")
        total = sums + part
        lost = tl.where(tl.abs(total) < float("inf"), part - (total - sums), 0.0)
    else:
        total = tl.dot(left, right, sums)
    return total, lost


@triton.jit
def is_below(coordinate, size):
    """0 <= coordinate < size, in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if coordinate.dtype == tl.int64 else tl.uint32
    return coordinate.to(UNSIGNED) < tl.cast(size, UNSIGNED)
