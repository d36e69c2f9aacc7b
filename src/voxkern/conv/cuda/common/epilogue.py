"""The host's side of epilogue.cuh: its struct, and the settings that select its fusions."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

from voxkern.conv.problem import Problem
from voxkern.conv.statistics import stats_scale
from voxkern.runtime.cuda.launch import fields
from voxkern.runtime.cuda.nvrtc import Setting
from voxkern.runtime.divisor import Divisor
from voxkern.runtime.tensor_meta import VECTOR_BYTES


class Shuffle(ctypes.Structure):
    _fields_ = (
        *fields(Divisor, "channels columns rows"),
        ("planes", c_int),
        ("row_stride", c_int64),
    )


class Epilogue(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "output residual bias scales gain shift partials"),
        *fields(c_int, "channels depth height width"),
        *fields(c_float, "slope eps floor"),
        ("prefetches", c_int),
        ("shuffle", Shuffle),
    )


class Addresses(NamedTuple):
    """A forward launch's buffers, in the order of `KernelOperands.finish`."""

    output: int
    input: int
    weight: int
    bias: int | None
    earlier: Any  # an address exactly where the launch has a tensor map for it
    residual: int | None
    gain: int | None
    shift: int | None
    scales: int | None = None
    partials: int | None = None
    only_if: int | None = None  # a flag on the GPU, without which the kernel returns at once

    def epilogue(self, *rest: object) -> Epilogue:
        output, _, _, bias, _, residual, gain, shift, scales, partials, _ = self
        return Epilogue(output, residual, bias, scales, gain, shift, partials, *rest)


def epilogue_settings(problem: Problem) -> dict[str, Setting]:
    per_channel = {"Bias": problem.bias, "Gain": problem.gain, "Shift": problem.shift}
    return {
        **{name: (operand or problem).dtype for name, operand in per_channel.items()},
        "Element": problem.dtype,
        "ACTIVATION": problem.activation,
        "HAS_BIAS": bool(problem.bias),
        "HAS_GAIN": bool(problem.gain) and problem.rms_norm is None,
        "HAS_SHIFT": bool(problem.shift),
        "HAS_STATS": bool(problem.grouping),
        "STATS_SCALE": stats_scale(problem.dtype),
        "NORMALIZED": problem.rms_norm is not None,
        "SCALED": problem.params.phases > 1,
        "SHUFFLED": bool(problem.shuffle),
        "RAGGED": is_ragged(problem),
        "LANE_RUN": 2,
    }


def lane_run(problem: Problem) -> int:
    """The neighbouring output channels that one lane holds, in a kernel that orders its filters."""
    return 2 if is_ragged(problem) else VECTOR_BYTES // problem.dtype.itemsize


def is_ragged(problem: Problem) -> bool:
    """Whether the output channels are no multiple of 8, so that they are stored one by one."""
    return problem.weight.shape[0] % 8 > 0
