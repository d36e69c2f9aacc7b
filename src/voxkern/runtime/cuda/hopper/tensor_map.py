"""Tensor maps: how the TMA unit sees a tensor."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from voxkern.runtime.cuda.hopper import limits
from voxkern.runtime.cuda.nvrtc import checked
from voxkern.runtime.launch import MAX_COUNT, require
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta

_Encoded = ctypes.c_byte * 128
_DATA_TYPES = {
    torch.float16: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    torch.bfloat16: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    torch.float32: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}
_TF32 = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32


class Corners(NamedTuple):
    """The bounding box of an im2col map. A load takes a run of the first tap's positions in it."""

    lower: tuple[int, ...]  # the first position, relative to the first pixel
    upper: tuple[int, ...]  # the last position, relative to the last pixel
    strides: tuple[int, ...]
    reach: tuple[int, ...]  # the offset of the filter's last tap, which each load is given

    def unsupported(self) -> str | None:
        if max(self.strides) > limits.MAX_IM2COL_STRIDE:
            return f"gathers with a stride of at most {limits.MAX_IM2COL_STRIDE}"
        if max(self.reach) > limits.MAX_IM2COL_OFFSET:
            return f"gathers a filter at most {limits.MAX_IM2COL_OFFSET + 1} pixels across"
        if any(corner not in limits.IM2COL_CORNERS for corner in self.lower + self.upper):
            return "gathers a filter only from within 16 pixels of the image's corners"
        return None


@dataclass(frozen=True)
class TensorMap:
    """Axes run innermost first. Reads outside the tensor give zeros; writes there are dropped.

    A swizzled box has rows of 32, 64 or 128 bytes, and is swizzled over that length.
    """

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of all axes but the first, which is dense
    box: tuple[int, ...]
    swizzled: bool = True
    rounds_to_tf32: bool = True  # float32, as it loads. Tensor cores would truncate.
    gather: Corners | None = None  # selects im2col mode, whose box is (channels, pixels)
    column_step: int = 1  # the element stride along the box's second axis

    def __post_init__(self) -> None:
        element, sides = self.dtype.itemsize, self.box
        if gather := self.gather:
            sides, pixels = self.box[:1], self.box[1]
            fits = pixels <= limits.MAX_IM2COL_PIXELS and not gather.unsupported()
            require(fits, "the limits of TMA's im2col mode", self)
        row = self.box[0] * element
        strides = [step * element for step in self.strides]
        for limit, holds in {
            "sizes": all(0 < size <= MAX_COUNT for size in self.sizes),
            "strides": all(0 <= step <= limits.MAX_STRIDE_BYTES for step in strides),
            "alignment": all(step % VECTOR_BYTES == 0 for step in (row, *strides)),
            "box": all(0 < side <= limits.MAX_BOX_SIDE for side in sides),
            "swizzle": row in limits.SWIZZLE_BYTES or not self.swizzled,
        }.items():
            require(holds, f"the limit of a tensor map's {limit}", self)

    @functools.cached_property
    def at(self) -> Callable[[int], Any]:
        """A function from the tensor's address to the kernel argument."""
        element = self.dtype.itemsize
        # Unit axes have stride 0 here, and the driver checks even those.
        strides = [step * element or VECTOR_BYTES for step in self.strides]
        swizzle = f"{self.box[0] * element}B" if self.swizzled else "NONE"
        encoder = driver.cuTensorMapEncodeTiled
        box: list[Any] = [list(map(driver.cuuint32_t, self.box))]
        steps = (1, self.column_step, 1, 1, 1)[: len(self.sizes)]
        if gather := self.gather:
            encoder, steps = driver.cuTensorMapEncodeIm2col, (1, *gather.strides, 1)
            box = [list(gather.lower), list(gather.upper), *self.box[:2]]
        description = (
            [driver.cuuint64_t(size) for size in self.sizes],
            [driver.cuuint64_t(step) for step in strides],
            *box,
            [driver.cuuint32_t(step) for step in steps],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        rounds = self.rounds_to_tf32 and self.dtype == torch.float32
        kind = (_TF32 if rounds else _DATA_TYPES[self.dtype], len(self.sizes))

        # A map holds no data, so it cannot go stale, and the allocator reuses a few addresses.
        @functools.lru_cache(maxsize=256)
        def encode(address: int) -> Any:
            encoded = checked(encoder(*kind, address, *description))
            return _Encoded.from_buffer_copy(_Encoded.from_address(encoded.getPtr()))

        return encode


def volume_map(volume: TensorMeta, box: tuple[int, ...], **options: Any) -> TensorMap:
    """Map a channels-last volume. A box is channels, columns, rows, planes, and maybe images."""
    inner_first = (1, 4, 3, 2, 0)
    return TensorMap(
        volume.dtype,
        sizes=tuple(volume.shape[axis] for axis in inner_first),
        strides=tuple(volume.strides[axis] for axis in inner_first[1:]),
        box=(*box, 1)[:5],
        **options,
    )
