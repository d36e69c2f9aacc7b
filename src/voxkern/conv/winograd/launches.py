"""A Winograd layer's launches, around the GEMMs of whichever kernel computes the products."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from voxkern.conv.portable import implicit_gemm_plan as direct
from voxkern.conv.problem import Problem
from voxkern.conv.statistics import Partials, add_statistics, stats_scale
from voxkern.conv.winograd.input_transform import transform_input, write_input
from voxkern.conv.winograd.output_transform import sum_squares, transform_output
from voxkern.conv.winograd.slabs import WINDOW_STEP, Products
from voxkern.conv.winograd.weight_transform import transform_weight
from voxkern.pointwise import source
from voxkern.pointwise.problem import Prologue
from voxkern.runtime.axes import divisor, tile_side
from voxkern.runtime.launch import Launch
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type, strides_of

Multiply = Callable[[Products], Launch]  # which takes the products, and then both sets of points

_WARP_ELEMENTS, _WARPS = 128, 4  # of a transform's tile
# The transforms hide their loads better with more warps on an SM, though a few registers spill.
_REGISTERS, _PROLOGUE_REGISTERS = 168, 96


class _Block(NamedTuple):
    warps: int
    registers: int | None = None


class SlabPlanner:
    """For a 3D problem whose operands need no more copies. The plan takes all seven, and then the
    prologue's.
    """

    def __init__(self, volume: Problem, slab: Products, multiply: Multiply) -> None:
        self._volume, self._slab, self._multiply = volume, slab, multiply
        self._whole = whole = Products.of(volume)
        given = volume.operands if volume.prologue else [*volume.operands, None, None][:7]
        self._plan = plan = LaunchPlan("", *given)
        self._input, self._weight, self._bias, self._earlier = plan.inputs[:4]
        self._output = plan.output(volume.shuffled_output().as_volume())
        self._filter_scales = plan.scratch(TensorMeta.flat(slab.filters, torch.float32))
        self._input_scales = plan.scratch(TensorMeta.flat(2, torch.float32))
        self._failed = plan.scratch(TensorMeta.flat(1, torch.int32))

        per_image = whole.windows // volume.input.shape[0]
        groups = ceil_div(whole.windows, WINDOW_STEP)
        self._partials = Partials(per_image, WINDOW_STEP, groups, WINDOW_STEP, whole.out_planes)
        is_aligned = slab.windows == whole.windows or slab.windows % WINDOW_STEP == 0
        self._output_tile = _tile(slab.columns)
        self._written: Buffer | None = None
        if is_aligned and self._output_tile[0] == WINDOW_STEP and self._partials.suit(volume):
            self._written = plan.scratch(self._partials.layout(volume))
        self._squares: Buffer | None = None
        if volume.sums_squares and not (volume.shuffle or self._written):
            count = self._channel_tiles * whole.out_rows * 16
            self._squares = plan.scratch(TensorMeta.flat(count, torch.float32))

    def plan(self, gpu: GpuSpec) -> LaunchPlan:
        """The slabs, the rerun and the statistics use the same scratch memory in turn."""
        plan, volume, failed = self._plan, self._volume, self._failed
        with plan.temporary_scratch():
            self._add_slabs()
        with plan.temporary_scratch():
            input = self._write_input(gpu) if volume.prologue else self._input
            plain = volume._replace(input=input.layout, prologue=None)
            tile = direct.choose_tile(plain, gpu)
            again = direct.launch(plain, volume.weight, tile, only_if=failed.layout)
            plan.add(again, self._output, input, *plan.inputs[1:7], None, failed)
        if self._written:
            add_statistics(plan, self._written, self._partials, volume, (failed, self._output))
        if self._squares:
            self._sum_squares()
        return plan

    def _add_slabs(self) -> None:
        whole, slab, plan = self._whole, self._slab, self._plan
        input_points, weight_points, products = map(plan.scratch, slab.layouts)
        for first_window in range(0, whole.windows, slab.windows):
            windows = min(slab.windows, whole.windows - first_window)
            for first_filter in range(0, whole.filters, slab.filters):
                filters = min(slab.filters, whole.filters - first_filter)
                part = slab._replace(windows=windows, filters=filters)
                if first_window == 0 or filters < whole.filters:
                    self._transform_weight(weight_points, part, first_filter)
                if first_filter == 0:
                    self._transform_input(input_points, part, first_window)
                plan.add(self._multiply(part), products, input_points, weight_points)
                self._transform_output(products, part, first_window, first_filter)

    def _transform_weight(self, points: Buffer, part: Products, first_filter: int) -> None:
        input, (_, channels, *size) = self._volume.input, self._volume.weight.shape
        terms, samples = channels * math.prod(size), not self._plan.steps
        layout = TensorMeta.flat(part.filters * terms, self._volume.dtype)
        arguments = {
            "filters": part.filters,
            "in_shape": (input.shape[0], *input.shape[2:]),
            "input_strides": input.strides,
        } | constants(DEPTH=part.depth, CHANNELS=channels, PITCH=part.in_channels, TILE=1024)
        results = points, self._filter_scales, self._input_scales, self._failed
        operands = self._weight.part(layout, first_filter * terms), self._input
        kernel, programs = transform_weight, part.filters + samples
        self._add_with_prologue(kernel, programs, results, operands, arguments, _Block(_WARPS))

    def _transform_input(self, points: Buffer, part: Products, first_window: int) -> None:
        volume, vectors = self._volume, direct.has_vectors(self._volume)
        params, earlier = volume.params, volume.earlier
        # A last window may reach three pixels past the padding.
        padded = [size + 3 for size in direct.padded_size(volume.joined_shape, params)]
        spans = direct.input_spans(volume, padded)
        spans += (buffer.layout.span for buffer in self._plan.inputs[7:])
        tile, block = _input_tile(part.in_channels, volume.prologue)
        joined_multiple = volume.input.vector if volume.joins_channels else 1
        arguments = {
            "rows": part.in_rows,
            "first_window": first_window,
            "windows": divisor(part.windows),
            "grid": self._grid,
            "in_size": volume.joined_shape[2:],
            "before": (params.before[0] - part.before, *params.before[1:]),
            "input_strides": strides_of(volume.input, vectors),
            "earlier_strides": earlier and strides_of(earlier, vectors),
            "earlier_size": earlier and Multiple(volume.earlier_size, joined_multiple),
        } | constants(
            CHANNELS=volume.weight.shape[1],
            PITCH=part.in_channels,
            REPLICATE=params.replicate,
            REFLECT=params.reflect or (False,) * 3,
            JOINS_CHANNELS=volume.joins_channels,
            TILE=tile,
            INDEX=index_type(*spans, self._whole.windows),
        )
        programs = ceil_div(part.in_rows, tile[0]) * ceil_div(part.in_channels, tile[1])
        operands = self._input, self._earlier, self._input_scales
        self._add_with_prologue(transform_input, programs, (points,), operands, arguments, block)

    def _transform_output(
        self, products: Buffer, part: Products, first_window: int, first_filter: int
    ) -> None:
        volume, tile = self._volume, self._output_tile
        _, channels, *size = volume.output().shape
        arguments = {
            "first_window": first_window,
            "windows": part.windows,
            "grid": self._grid,
            "out_size": tuple(size),
            "all_windows": self._whole.windows,
            "first_filter": Multiple(first_filter, 8),
            "filters": Multiple(part.filters, math.gcd(channels, 8)),
            "pitch": Multiple(part.columns, 8),
            "slope": volume.activation.slope,
        } | constants(
            OUT_CHANNELS=channels,
            SHUFFLE=volume.shuffle or (1, 1, 1),
            ACTIVATION=volume.activation.name,
            STATS_SCALE=stats_scale(volume.dtype),
            TILE=tile,
            INDEX=index_type(self._output.layout.span, self._whole.windows + tile[0]),
        )
        results = self._output, self._failed, self._written, self._squares
        scales = self._filter_scales, self._input_scales
        operands = products, *scales, self._bias, *self._plan.inputs[4:7]
        tiles = ceil_div(part.windows, tile[0]) * ceil_div(part.columns, tile[1])
        programs, block = part.out_planes * tiles, _Block(_WARPS, _REGISTERS)
        self._add(transform_output, programs, results, operands, arguments, block)

    def _write_input(self, gpu: GpuSpec) -> Buffer:
        input = self._volume.input
        images, channels, *size = input.shape
        layout = TensorMeta.dense(input.shape, input.dtype, channels_last=True).as_volume()
        written = self._plan.scratch(layout)
        arguments = {
            "pixels": images * math.prod(size),
            "in_size": tuple(size),
            "input_strides": strides_of(input, direct.has_vectors(self._volume)),
        } | constants(CHANNELS=channels, TILE=(16, 128))
        operands = self._failed, self._input
        self._add_with_prologue(
            write_input, 4 * gpu.sms, (written,), operands, arguments, _Block(8)
        )
        return written

    def _sum_squares(self) -> None:
        images, channels, *size = self._volume.output().shape
        sums = TensorMeta.dense((images, 1, *size), torch.float32, channels_last=False)
        arguments = {
            "pixels": sums.numel,
            "out_size": tuple(size),
            "all_windows": self._whole.windows,
        } | constants(CHANNELS=channels, PARTS=self._channel_tiles, TILE=256)
        results, operands = [self._plan.output(sums)], [self._squares, self._failed, self._output]
        self._add(sum_squares, ceil_div(sums.numel, 256), results, operands, arguments, _Block(8))

    @property
    def _channel_tiles(self) -> int:
        return ceil_div(self._whole.columns, self._output_tile[1])

    @property
    def _grid(self) -> tuple[tuple[int, int, int], ...]:
        return tuple(divisor(ceil_div(size, 4)) for size in self._volume.output().shape[3:])

    def _add_with_prologue(
        self,
        kernel: object,
        programs: int,
        results: Sequence[Buffer | None],
        operands: Sequence[Buffer | None],
        arguments: dict[str, object],
        block: _Block,
    ) -> None:
        prologue, bundle = self._volume.prologue, self._plan.inputs[7:]
        arguments |= {
            "operand_strides": tuple(_strides(buffer.layout) for buffer in bundle) or None,
            "scalars": (prologue and tuple(map(float.fromhex, prologue.scalars))) or None,
        } | constants(PROLOGUE=prologue and source.prologue(prologue.instructions))
        operands = [*operands, *(bundle or [None])]
        self._add(kernel, programs, results, operands, arguments, block, len(bundle))

    def _add(
        self,
        kernel: object,
        programs: int,
        results: Sequence[Buffer | None],
        operands: Sequence[Buffer | None],
        arguments: dict[str, object],
        block: _Block,
        bundled: int = 0,
    ) -> None:
        buffers = *results, *operands
        tensors = tuple(buffer and buffer.layout for buffer in buffers)
        options = {"outputs": len(results), "bundled": bundled, **block._asdict()}
        launch = TritonLaunch(kernel, programs, tensors, arguments, **options)
        self._plan.add(launch, *buffers)


def _tile(channels: int) -> tuple[int, int]:
    across = tile_side(channels, _WARP_ELEMENTS)
    return _WARPS * _WARP_ELEMENTS // across, across


def _input_tile(channels: int, prologue: Prologue | None) -> tuple[tuple[int, int], _Block]:
    """An operand for each pixel is cheap to load only where a tile is one window."""
    tile = _tile(channels)
    if prologue is None:
        return tile, _Block(_WARPS)
    if tile[1] < _WARP_ELEMENTS or all(
        math.prod(each.shape[2:]) == 1 for each in prologue.operands
    ):
        return tile, _Block(2 * _WARPS, _PROLOGUE_REGISTERS)
    across = tile_side(channels, _WARPS * _WARP_ELEMENTS, _WARP_ELEMENTS)
    return (1, across), _Block(across // _WARP_ELEMENTS, _REGISTERS)


def _strides(operand: TensorMeta) -> tuple[object, ...]:
    """A prologue's operand's strides, as `load_at` takes them."""
    given = strides_of(operand, operand.shape[1] > 1 and operand.has_channel_vectors())
    return tuple(
        step if size > 1 else None for size, step in zip(operand.shape, given, strict=True)
    )
