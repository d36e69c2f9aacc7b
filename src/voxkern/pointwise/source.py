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
from collections.abc import Iterator, Mapping, Sequence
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
_IN_A_KERNEL = {"scalar": "tl.full((1, 1), scalars[{0}], tl.float32)"}
# A prologue is bound by instructions, and its result is rounded to 16 bits.
_IN_A_PROLOGUE = {"scalar": "tl.cast(scalars[{0}], tl.float32)", "silu": "quick_silu({0})"}


@functools.cache
def kernel(instructions: tuple[Instruction, ...], accesses: tuple[str, ...]) -> Any:
    """`accesses` names the function that stores the output, and those that load the operands."""
    operands = [f"x{position}" for position in range(len(accesses) - 1)]
    loads = [
        f"{accesses[which]}({operand}, at, space, axes, {which}, TILE)"
        for which, operand in enumerate(operands, 1)
    ]
    return _defined(
        f"def pointwise(output, {', '.join(operands)}, scalars, space, axes, TILE: tl.constexpr):",
        "at = locate(tl.program_id(0).to(TILE.index), space, TILE)",
        *_statements(instructions, loads, FORMULAS | _IN_A_KERNEL),
        f"{accesses[0]}(output, v{len(instructions) - 1}, at, space, axes, 0, TILE)",
    )


@functools.cache
def prologue(instructions: tuple[Instruction, ...]) -> Any:
    """A function of the first operand's values. See `load_at` for its other arguments."""
    others = range(sum(op == "operand" for op, _ in instructions) - 1)
    loads = ["values", *(f"load_at(operands[{i}], strides[{i}], at, exists)" for i in others)]
    return _defined(
        "def pointwise(values, operands, strides, scalars, at, exists):",
        *_statements(instructions, loads, FORMULAS | _IN_A_PROLOGUE),
        f"return v{len(instructions) - 1}",
    )


def _statements(
    instructions: Sequence[Instruction], loads: Sequence[str], formulas: Mapping[str, str]
) -> Iterator[str]:
    for number, (op, arguments) in enumerate(instructions):
        if op == "operand":
            value = loads[arguments[0]]
        elif op == "scalar":
            value = formulas[op].format(*arguments)
        else:
            value = formulas[op].format(*(f"v{argument}" for argument in arguments))
        yield f"v{number} = {value}"


def _defined(*lines: str) -> Any:
    text = "\n    ".join(lines) + "\n"
    name = f"<voxkern pointwise {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    # Triton reads a kernel's source through `inspect`. An entry with no date is never checked.
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    helpers = {"load": load, "locate": locate, "store": store, "activate": activate}
    scope = vars(portable) | helpers | {"__name__": __name__, "tl": tl}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["pointwise"])
