"""What the portable convolution kernels share."""

import triton
import triton.language as tl


@triton.jit
def multiply_add(left, right, acc, carry, TF32: tl.constexpr):
    """acc + left @ right. Exact fp32 takes Kahan's sum: a plain one drifts by the root of K."""
    if left.dtype == tl.float32 and not TF32:
        part = tl.dot(left, right, carry, input_precision="ieee")
        total = acc + part
        carry = tl.where(tl.abs(total) < float("inf"), part - (total - acc), 0.0)
    else:
        total = tl.dot(left, right, acc)
    return total, carry


@triton.jit
def is_below(coordinate, size):
    """0 <= coordinate < size, in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if coordinate.dtype == tl.int64 else tl.uint32
    return coordinate.to(UNSIGNED) < tl.cast(size, UNSIGNED)
