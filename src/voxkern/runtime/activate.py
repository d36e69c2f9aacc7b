"""Activation functions, in Triton. The host's side is in nonlinearity.py."""

import triton
import triton.language as tl


@triton.jit
def activate(values, slope, NAME: tl.constexpr):
    """Of fp32 values. NaN passes through each."""
    if NAME == "silu":
        values = values / (1 + tl.exp(-values))
    elif NAME == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif NAME == "leaky_relu":
        values = tl.where(values < 0, values * slope, values)
    elif NAME == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))
    return values
