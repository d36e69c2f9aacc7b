"""How one pass of a reduction is cut into tiles, steps and splits."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from voxkern.runtime.axes import Axis, extent, merged, tile_side, vector_width
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div, next_power_of_two
from voxkern.runtime.triton_launch import index_type

_WARP_ELEMENTS = 256  # one 16-bit vector a thread, so that combining lanes costs little
_ROUND_STEPS = 4
_WARPS_PER_SM = 32  # with a round each in flight, these hide DRAM's latency
_SMALL = 2**25  # elements. Up to here, a second pass is a large part of the time.
_PASS_ROUNDS = 6  # this many rounds wait for DRAM as long as one more pass takes
_FEW_SPLITS = 32
_LINE_BYTES = 128


class PassInput(NamedTuple):
    """What a pass reads: the input, or the previous pass's partial results."""

    layout: TensorMeta
    kept: list[Axis]
    reduced: list[Axis]


@dataclass(frozen=True)
class ReduceTile:
    kept: int
    reduced: int
    axis: int  # the reduced one. A warp lies along axis 1, where memory is contiguous.
    unroll: int  # steps in one round
    loops: bool  # over several rounds
    is_split: bool  # a further pass reduces the splits' partial results
    read: int  # elements in one access
    write: int
    index: tl.dtype
    offset: tl.dtype

    @property
    def single(self) -> bool:
        return self.unroll == 1 and not self.loops

    @property
    def shape(self) -> tuple[int, int]:
        return (self.kept, self.reduced) if self.axis else (self.reduced, self.kept)


class ReduceTiling(NamedTuple):
    tile: ReduceTile
    warps: int
    split_length: int
    splits: int


def first_pass(source: PassInput, gpu: GpuSpec, max_steps: int) -> ReduceTiling:
    """The first pass of any op but a variance. A small input gets few splits, or none."""
    small = extent(source.kept) * extent(source.reduced) <= _SMALL
    tiling = _looping(source, gpu, max_steps, small=small)
    if small and tiling.splits > _FEW_SPLITS and not tiling.tile.axis:  # narrow tiles need fewer
        line = _LINE_BYTES // source.layout.dtype.itemsize
        return _looping(source, gpu, max_steps, line, small=True)
    return tiling


def variance_pass(
    source: PassInput, gpu: GpuSpec, max_steps: int, widest: int | None
) -> ReduceTiling:
    """A variance's first pass. Short splits keep more digits if a lane's pivot is an outlier."""
    tiling = _looping(source, gpu, max_steps, widest)
    if tiling.warps == 8 and source.layout.dtype.itemsize == 2:
        # Combining lanes outweighs loading 16-bit rows, so use few lanes where rows fill the GPU.
        narrow = _looping(source, gpu, max_steps, long_row_warps=2)
        return tiling if narrow.tile.is_split else narrow
    return tiling


def _looping(
    source: PassInput,
    gpu: GpuSpec,
    max_steps: int,
    widest: int | None = None,
    small: bool = False,
    long_row_warps: int = 8,
) -> ReduceTiling:
    """A pass that loops over its input, split only to fill the GPU or keep a lane's sum short."""
    kept, reduced = extent(source.kept), extent(source.reduced)
    axis, read = _orient(source)
    long_rows = axis and read > 1 and reduced >= 8 * _WARP_ELEMENTS * _ROUND_STEPS
    warps = long_row_warps if long_rows else 4
    elements = warps * _WARP_ELEMENTS
    if axis:
        length = tile_side(reduced, elements if read > 1 else _WARP_ELEMENTS)
        length = max(length, elements // next_power_of_two(kept))
    else:  # wide, so that few threads share a result
        length = elements // tile_side(kept, widest or elements)
    length = min(length, next_power_of_two(reduced))

    steps = ceil_div(reduced, length)
    if axis and steps == 1:  # short rows: one vector a thread would be too little in flight
        elements *= 2
    unroll = min(steps, _ROUND_STEPS)
    to_fill = _WARPS_PER_SM * gpu.sms // warps // ceil_div(kept, elements // length)
    if small and steps <= _PASS_ROUNDS * unroll:
        to_fill = 1
    splits = max(to_fill, ceil_div(steps, max_steps))
    rounds = ceil_div(steps, unroll * splits)
    return _tiling(source, elements // length, length, warps, unroll, rounds)


def single_step(source: PassInput) -> ReduceTiling:
    """A pass with no loop: for later passes, which have little to read, and for the gradient."""
    elements, (axis, _) = 2048, _orient(source)
    min_kept = 1 if axis else min(next_power_of_two(extent(source.kept)), 8)
    length = min(next_power_of_two(extent(source.reduced)), elements // min_kept)
    return _tiling(source, elements // length, length, warps=4)


def _orient(source: PassInput) -> tuple[int, int]:
    """The tile's reduced axis, and the elements in one load."""
    layout, kept, reduced = source
    kept_stride = merged(kept)[0].stride or layout.span
    reduced_stride = merged(reduced)[0].stride or layout.span
    along_rows = vector_width(layout, reduced, kept)
    # A short row that is no vector is better summed within a thread than across a warp.
    worth_a_warp = extent(reduced) > 8 or along_rows == extent(reduced)
    if extent(kept) == 1 or (reduced_stride < kept_stride and worth_a_warp):
        return 1, along_rows
    return 0, vector_width(layout, kept, reduced)


def _tiling(
    source: PassInput, width: int, length: int, warps: int, unroll: int = 1, rounds: int = 1
) -> ReduceTiling:
    kept, reduced = extent(source.kept), extent(source.reduced)
    axis, read = _orient(source)
    split_length = rounds * unroll * length
    splits = ceil_div(reduced, split_length)
    tile = ReduceTile(
        width,
        length,
        axis,
        unroll,
        loops=rounds > 1,
        is_split=splits > 1,
        read=min(read, length if axis else width),
        write=1,
        index=index_type(kept + width, reduced + split_length),
        offset=index_type(source.layout.span, kept * reduced),
    )
    return ReduceTiling(tile, warps, split_length, splits)
