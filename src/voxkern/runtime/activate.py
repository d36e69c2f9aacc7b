"""Activation functions, in Triton. The host's side is in activation.py."""

import triton
import triton.language as tl


@triton.jit
def activate(values, slope, NAME: tl.constexpr):
    """Apply the activation to fp32 values. Every activation passes NaN through."""
    if NAME == "silu":
        values = values / (1 + tl.exp(-values))
    elif NAME == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif NAME == "leaky_relu":
        values = tl.where(values < 0, values * slope, values)
    elif NAME == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))
    return values


@triton.jit
def activate_backward(gradient, values, slope, NAME: tl.constexpr):
    """The gradient of the `values` that went into the activation."""
    if NAME == "silu":
        sigmoid = 1 / (1 + tl.exp(-values))
        gradient *= sigmoid * (1 + values * (1 - sigmoid))
    elif NAME == "relu":
        gradient = tl.where(values <= 0, 0.0, gradient)
    elif NAME == "leaky_relu":
        gradient = tl.where(values > 0, gradient, gradient * slope)
    elif NAME == "gelu":
        density = 0.3989422804014327 * tl.exp(-0.5 * values * values)
        gradient *= 0.5 * (1 + tl.erf(values * 0.7071067811865476)) + values * density
    return gradient
