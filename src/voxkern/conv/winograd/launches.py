"""A Winograd layer's launches, around the GEMMs of whichever kernel computes the products."""

import math
from collections.abc import Callable

import torch

from voxkern.conv.portable import implicit_gemm_plan as direct
from voxkern.conv.problem import Problem
from voxkern.conv.statistics import Partials, add_statistics, stats_scale
from voxkern.conv.winograd.input_transform import transform_input, write_input
from voxkern.conv.winograd.output_transform import sum_squares, transform_output
from voxkern.conv.winograd.slabs import WINDOW_STEP, Products
from voxkern.conv.winograd.steps import TritonStep, add_probes, input_arguments, new_plan
from voxkern.conv.winograd.weight_transform import transform_weight
from voxkern.pointwise.problem import Prologue
from voxkern.runtime.axes import divisor, tile_side
from voxkern.runtime.launch import Launch
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import Multiple, constants, index_type, strides_of

Multiply = Callable[[Products], Launch]  # which takes the products, and then both sets of points

_WARP_ELEMENTS, _WARPS = 128, 4  # of a transform's tile
# On Hopper the transforms hide their loads better with more warps on an SM, though a few registers
# spill. No other GPU is measured, so there they get all that they need.
_REGISTERS, _PROLOGUE_REGISTERS = 168, 96


class SlabPlanner:
    """For a 3D problem whose operands need no more copies. A rerun may overwrite a copied input."""

    def __init__(
        self, volume: Problem, slab: Products, multiply: Multiply, copied: bool, gpu: GpuSpec
    ) -> None:
        self._volume, self._slab, self._multiply = volume, slab, multiply
        self._is_input_copied, self._gpu = copied, gpu
        self._whole = whole = Products.of(volume)
        self._plan = plan = new_plan(volume)
        self._input, self._weight, self._bias, self._earlier = plan.inputs[:4]
        self._output = plan.output(volume.shuffled_output().as_volume())
        self._filter_scales = plan.scratch(TensorMeta.flat(slab.filters, torch.float32))
        self._input_scales = plan.scratch(TensorMeta.flat(2, torch.float32))
        self._failed = plan.scratch(TensorMeta.flat(1, torch.int32))
        self._probes = add_probes(plan, volume)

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

    def plan(self) -> LaunchPlan:
        """The slabs, the rerun and the statistics use the same scratch memory in turn."""
        plan, volume, failed = self._plan, self._volume, self._failed
        with plan.temporary_scratch():
            self._add_slabs()
        with plan.temporary_scratch():
            input = self._write_input() if volume.prologue else self._input
            plain = volume._replace(input=input.layout, prologue=None)
            tile = direct.choose_tile(plain, self._gpu)
            again = direct.launch(plain, volume.weight, tile, only_if=failed.layout)
            plan.add(again, self._output, input, *plan.inputs[1:7], None, failed)
        if self._written:
            add_statistics(plan, self._written, self._partials, volume, (failed, self._output))
        if self._squares:
            self._sum_squares()
        return plan

    def _capped(self, registers: int | None) -> int | None:
        return registers if self._gpu.cuda_backend == "hopper" else None

    def _add_slabs(self) -> None:
        whole, slab, plan = self._whole, self._slab, self._plan
        input_points, weight_points, products = map(plan.scratch, slab.layouts)
        for first_window in range(0, whole.windows, slab.windows):
            windows = min(slab.windows, whole.windows - first_window)
            for first_filter in range(0, whole.filters, slab.filters):
                filters = min(slab.filters, whole.filters - first_filter)
                part = slab._replace(windows=windows, filters=filters)
                if first_window == 0 or filters < whole.filters:
                    is_first = first_window == first_filter == 0
                    self._transform_weight(weight_points, part, first_filter, is_first)
                if first_filter == 0:
                    self._transform_input(input_points, part, first_window)
                plan.add(self._multiply(part), products, input_points, weight_points)
                self._transform_output(products, part, first_window, first_filter)

    def _transform_weight(
        self, points: Buffer, part: Products, first_filter: int, reads_probes: bool
    ) -> None:
        _, channels, *size = self._volume.weight.shape
        terms = channels * math.prod(size)
        layout = TensorMeta.flat(part.filters * terms, self._volume.dtype)
        arguments: dict[str, object] = {"filters": part.filters}
        arguments |= constants(
            DEPTH=part.depth, CHANNELS=channels, PITCH=part.in_channels, TILE=1024
        )
        results = points, self._filter_scales, self._input_scales, self._failed
        operands = self._weight.part(layout, first_filter * terms), self._probes
        programs = part.filters + reads_probes
        step = TritonStep(transform_weight, programs, results, operands, arguments, _WARPS)
        step.add_to(self._plan)

    def _transform_input(self, points: Buffer, part: Products, first_window: int) -> None:
        volume, params = self._volume, self._volume.params
        # A last window may reach three pixels past the padding.
        padded = [size + 3 for size in direct.padded_size(volume.joined_shape, params)]
        spans = direct.input_spans(volume, padded)
        spans += (buffer.layout.span for buffer in self._plan.inputs[7:])
        tile, warps, registers = _input_tile(part.in_channels, volume.prologue)
        arguments = input_arguments(volume) | {
            "rows": part.in_rows,
            "first_window": first_window,
            "windows": divisor(part.windows),
            "grid": self._grid,
            "before": (params.before[0] - part.before, *params.before[1:]),
        }
        arguments |= constants(
            CHANNELS=volume.weight.shape[1],
            PITCH=part.in_channels,
            REFLECT=params.reflect or (False,) * 3,
            TILE=tile,
            INDEX=index_type(*spans, self._whole.windows),
        )
        programs = ceil_div(part.in_rows, tile[0]) * ceil_div(part.in_channels, tile[1])
        operands = self._input, self._earlier, self._input_scales
        step = TritonStep(
            transform_input,
            programs,
            [points],
            operands,
            arguments,
            warps,
            self._capped(registers),
        )
        step.add_with_prologue(self._plan, volume)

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
        programs = part.out_planes * tiles
        step = TritonStep(
            transform_output,
            programs,
            results,
            operands,
            arguments,
            _WARPS,
            self._capped(_REGISTERS),
        )
        step.add_to(self._plan)

    def _write_input(self) -> Buffer:
        input = self._volume.input
        images, channels, *size = input.shape
        layout = TensorMeta.dense(input.shape, input.dtype, channels_last=True).as_volume()
        written = self._input if self._is_input_copied else self._plan.scratch(layout)
        arguments = {
            "pixels": images * math.prod(size),
            "in_size": tuple(size),
            "input_strides": strides_of(input, direct.has_vectors(self._volume)),
        } | constants(CHANNELS=channels, TILE=(16, 128))
        operands = self._failed, self._input
        step = TritonStep(write_input, 4 * self._gpu.sms, [written], operands, arguments, warps=8)
        step.add_with_prologue(self._plan, self._volume)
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
        step = TritonStep(
            sum_squares, ceil_div(sums.numel, 256), results, operands, arguments, warps=8
        )
        step.add_to(self._plan)

    @property
    def _channel_tiles(self) -> int:
        return ceil_div(self._whole.columns, self._output_tile[1])

    @property
    def _grid(self) -> tuple[tuple[int, int, int], ...]:
        return tuple(divisor(ceil_div(size, 4)) for size in self._volume.output().shape[3:])


def _tile(channels: int) -> tuple[int, int]:
    across = tile_side(max(channels, 16), _WARP_ELEMENTS)  # `pixel_squares` takes 16 lanes
    return _WARPS * _WARP_ELEMENTS // across, across


def _input_tile(
    channels: int, prologue: Prologue | None
) -> tuple[tuple[int, int], int, int | None]:
    """With its warps and registers. An operand for each pixel loads cheaply only in one window."""
    tile = _tile(channels)
    if prologue is None:
        return tile, _WARPS, None
    has_pixels = any(math.prod(each.shape[2:]) > 1 for each in prologue.operands)
    if tile[1] < _WARP_ELEMENTS or not has_pixels:
        return tile, 2 * _WARPS, _PROLOGUE_REGISTERS
    across = tile_side(channels, _WARPS * _WARP_ELEMENTS, _WARP_ELEMENTS)
    return (1, across), across // _WARP_ELEMENTS, _REGISTERS
