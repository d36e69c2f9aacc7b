"""A fused pointwise pass over memory, without its data."""

from typing import NamedTuple

import torch

from voxkern.runtime.strided import Strided
from voxkern.runtime.tensor_meta import TensorMeta


class Operand(NamedTuple):
    """An input. Each axis has the problem's size, or size 1, which broadcasts."""

    strided: Strided  # from its first element on
    dtype: torch.dtype
    aligned: bool

    @property
    def memory(self) -> TensorMeta:
        return TensorMeta((self.strided.span,), (1,), self.dtype, self.aligned)


class Instruction(NamedTuple):
    op: str  # "operand", "scalar", or a key of `source.FORMULAS`
    arguments: tuple[int, ...]  # the position of the operand or scalar, or of earlier instructions


class Problem(NamedTuple):
    """The result is that of the last instruction. All arithmetic is in fp32."""

    shape: tuple[int, ...]
    output: TensorMeta  # of that shape, or else with the summed axis as a unit axis
    operands: tuple[Operand, ...]
    scalars: tuple[float, ...]
    instructions: tuple[Instruction, ...]
    summed_axis: int | None


class Prologue(NamedTuple):
    """A pass with no sum, which another kernel runs as it loads the first operand."""

    operands: tuple[TensorMeta, ...]  # the others. Their unit axes broadcast.
    scalars: tuple[str, ...]  # as `float.hex` gives them: a cache would take -0.0 for 0.0
    instructions: tuple[Instruction, ...]

    def as_volume(self) -> "Prologue":
        return self._replace(operands=tuple([operand.as_volume() for operand in self.operands]))


MAX_SUMMED = 8192  # elements on the summed axis, which one tile must hold
MAX_OPERANDS = 24
