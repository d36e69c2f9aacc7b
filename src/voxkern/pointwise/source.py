"""Writes a pass as a Triton kernel. Bound by memory: it reads each operand once, and writes once.

    def pointwise(output, x0, x1, scalars, space, axes, TILE):
        at = locate(...)                                # a tile of pixels by channels
        v0 = load(x0, at, space, axes, 1, TILE)
        v1 = load_channels(x1, at, space, axes, 2, TILE)
        v2 = v0 * v1
        store(output, v2, at, space, axes, 0, TILE)

Sizes, strides and scalars are arguments, so the text depends only on the ops.
"""

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl

from voxkern.norm.portable import load, locate, store
from voxkern.pointwise import portable
from voxkern.pointwise.problem import Instruction
from voxkern.runtime.activate import activate

FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",  # NaN wins, as in PyTorch
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "copy": "{0}",
    "abs": "tl.abs({0})",
    "exp": "tl.exp({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "tl.rsqrt({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "tanh": "tanh({0})",
    "elu": "elu({0}, {1})",
    "mish": "mish({0})",
    "relu": "activate({0}, 0.0, 'relu')",
    "leaky_relu": "activate({0}, {1}, 'leaky_relu')",
    "silu": "activate({0}, 0.0, 'silu')",
    "gelu": "activate({0}, 0.0, 'gelu')",
    "sum": "sum_channels({0}, at, space)",
    "float16": "{0}.to(tl.float16).to(tl.float32)",
    "bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
}


@functools.cache
def kernel(instructions: tuple[Instruction, ...], accesses: tuple[str, ...]) -> Any:
    """`accesses` names the function that stores the output, and those that load the operands."""
    operands = "".join(f"x{position}, " for position in range(len(accesses) - 1))
    lines = [
        f"def pointwise(output, {operands}scalars, space, axes, TILE: tl.constexpr):",
        "at = locate(tl.program_id(0).to(TILE.index), space, TILE)",
    ]
    for number, (op, arguments) in enumerate(instructions):
        if op == "operand":
            which = 1 + arguments[0]
            value = f"{accesses[which]}(x{arguments[0]}, at, space, axes, {which}, TILE)"
        elif op == "scalar":
            value = f"tl.full((1, 1), scalars[{arguments[0]}], tl.float32)"
        else:
            value = FORMULAS[op].format(*(f"v{argument}" for argument in arguments))
        lines.append(f"v{number} = {value}")
    lines.append(f"{accesses[0]}(output, v{len(instructions) - 1}, at, space, axes, 0, TILE)")
    return _defined("\n    ".join(lines) + "\n")


def _defined(text: str) -> Any:
    name = f"<voxkern pointwise {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    # Triton reads a kernel's source through `inspect`. An entry with no date is never checked.
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    helpers = {"load": load, "locate": locate, "store": store, "activate": activate}
    scope = vars(portable) | helpers | {"__name__": __name__, "tl": tl}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["pointwise"])
