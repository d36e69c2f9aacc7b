"""The host's side of `Divisor` in cuda/numbers.cuh."""

import ctypes
from typing import Self


class Divisor(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in ("value", "multiplier", "shift"))

    @classmethod
    def of(cls, value: int) -> Self:
        shift = (value - 1).bit_length()
        return cls(value, ((2**shift - value) << 32) // value + 1, shift)
