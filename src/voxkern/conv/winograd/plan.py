"""A Winograd layer's launches, around the GEMMs of whichever kernel computes the products."""

import math
from collections.abc import Callable

import torch

from voxkern.conv.operands import KernelOperands
from voxkern.conv.portable import implicit_gemm_plan as direct
from voxkern.conv.problem import Problem
from voxkern.conv.winograd import transforms
from voxkern.conv.winograd.slabs import Products, largest_slab
from voxkern.runtime.axes import divisor, tile_side
from voxkern.runtime.launch import Launch
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import Multiple, TritonLaunch, constants, index_type, strides_of

Multiply = Callable[[Products], Launch]  # which takes the products, and then both sets of points

_SPARE_BYTES = 255 * 2**20  # beyond a copy of each operand. The last MiB is for scales and gaps.
_MAX_SLAB_BYTES = 2**31  # larger slabs gain nothing, and would need 64-bit offsets
_TILE_ELEMENTS, _WARPS = 512, 4


def unsupported(problem: Problem, gpu: GpuSpec) -> str | None:
    """`check_algorithm` has made sure of the type, the filter and its steps."""
    if problem.gain or problem.shuffle or problem.rms_norm or problem.joins_channels:
        return "fuses no gain, shuffle, RMS norm or cat of channels"
    if reason := direct.unsupported(problem, gpu):
        return reason
    if _slab(problem) is None:
        return "needs too much scratch memory for even one window of every plane"
    return None


def slabs(problem: Problem) -> tuple[Products, int]:
    """The largest slab of a supported problem, and how many slabs there are."""
    slab = _slab(problem)
    assert slab
    return slab, math.prod(Products.of(problem.as_volume()).slab_counts(slab))


def launches(
    backend: str, kernel: str, problem: Problem, gpu: GpuSpec, multiply: Multiply
) -> LaunchPlan:
    operands, (slab, _) = _operands(backend, problem), slabs(problem)
    volume = operands.problem._replace(weight=operands.weight.layout, channels_last=True)
    return operands.finish(f"winograd {kernel}", _Planner(volume, slab, multiply).plan(gpu))


def _operands(backend: str, problem: Problem) -> KernelOperands:
    return KernelOperands(backend, problem, reads_vectors=direct.has_vectors(problem))


def _slab(problem: Problem) -> Products | None:
    """The points may take the scratch memory that copies of the operands have left."""
    tensors = *filter(None, problem.operands), problem.output()
    copies = sum(tensor.numel for tensor in tensors) * problem.dtype.itemsize
    budget = _SPARE_BYTES + copies - _operands("triton", problem).scratch_bytes
    return largest_slab(Products.of(problem.as_volume()), min(budget, _MAX_SLAB_BYTES))


def _flat(count: int, dtype: torch.dtype) -> TensorMeta:
    return TensorMeta((count,), (1,), dtype)


class _Planner:
    """For a 3D problem whose operands need no more copies."""

    def __init__(self, volume: Problem, slab: Products, multiply: Multiply) -> None:
        self._volume, self._slab, self._multiply = volume, slab, multiply
        self._plan = plan = LaunchPlan("", *volume.operands, None, None)  # no gain or shift
        self._input, self._weight, self._bias, self._earlier, self._residual = plan.inputs[:5]
        self._output = plan.output(volume.output().as_volume())
        points = (plan.scratch(_flat(size, torch.float16)) for size in slab.sizes)
        self._input_points, self._weight_points, self._products = points
        self._filter_scales = plan.scratch(_flat(slab.filters, torch.float32))
        self._input_scales = plan.scratch(_flat(2, torch.float32))
        self._failed = plan.scratch(_flat(1, torch.int32))

    def plan(self, gpu: GpuSpec) -> LaunchPlan:
        whole, slab, plan = Products.of(self._volume), self._slab, self._plan
        for first_window in range(0, whole.windows, slab.windows):
            windows = min(slab.windows, whole.windows - first_window)
            for first_filter in range(0, whole.filters, slab.filters):
                filters = min(slab.filters, whole.filters - first_filter)
                part = slab._replace(windows=windows, filters=filters)
                if first_window == 0 or filters < whole.filters:
                    self._transform_weight(part, first_filter, samples=not plan.steps)
                if first_filter == 0:
                    self._transform_input(part, first_window)
                points = self._input_points, self._weight_points
                plan.add(self._multiply(part), self._products, *points)
                self._transform_output(part, first_window, first_filter)

        tile = direct.choose_tile(self._volume, gpu)
        again = direct.launch(self._volume, self._volume.weight, tile, only_if=self._failed.layout)
        plan.add(again, self._output, *plan.inputs, None, self._failed)  # no folded filters' scales
        return plan

    def _transform_weight(self, part: Products, first_filter: int, *, samples: bool) -> None:
        input, (_, channels, *size) = self._volume.input, self._volume.weight.shape
        terms = channels * math.prod(size)
        weight = self._weight.part(_flat(part.filters * terms, input.dtype), first_filter * terms)
        arguments = {
            "filters": part.filters,
            "in_shape": (input.shape[0], *input.shape[2:]),
            "input_strides": input.strides,
        } | constants(DEPTH=part.depth, CHANNELS=channels, PITCH=part.in_channels, TILE=1024)
        results = self._weight_points, self._filter_scales, self._input_scales, self._failed
        programs = part.filters + samples
        self._add(transforms.transform_weight, programs, results, (weight, self._input), arguments)

    def _transform_input(self, part: Products, first_window: int) -> None:
        volume, vectors = self._volume, direct.has_vectors(self._volume)
        params, earlier = volume.params, volume.earlier
        # A last window may reach three pixels past the padding.
        padded = [size + 3 for size in direct.padded_size(volume.joined_shape, params)]
        spans = direct.input_spans(volume, padded)
        programs, arguments = self._walk(part, part.in_rows, part.in_channels, first_window, spans)
        arguments |= {
            "in_size": volume.joined_shape[2:],
            "before": (params.before[0] - part.before, *params.before[1:]),
            "input_strides": strides_of(volume.input, vectors),
            "earlier_strides": earlier and strides_of(earlier, vectors),
            "earlier_size": earlier and volume.earlier_size,
        } | constants(
            CHANNELS=volume.input.shape[1],
            PITCH=part.in_channels,
            REPLICATE=params.replicate,
            REFLECT=params.reflect or (False,) * 3,
        )
        operands = self._input, self._earlier, self._input_scales
        self._add(transforms.transform_input, programs, (self._input_points,), operands, arguments)

    def _transform_output(self, part: Products, first_window: int, first_filter: int) -> None:
        def from_first(buffer: Buffer | None) -> Buffer | None:
            if buffer is None:
                return None
            layout = buffer.layout
            return buffer.part(_flat(layout.numel - first_filter, layout.dtype), first_filter)

        output, activation = self._output.layout, self._volume.activation
        programs, arguments = self._walk(
            part, part.out_rows, part.columns, first_window, [output.span]
        )
        arguments |= {
            "out_size": output.shape[2:],
            "channels": Multiple(part.filters, math.gcd(output.shape[1], 8)),
            "pitch": Multiple(part.columns, 8),
            "slope": activation.slope,
        } | constants(OUT_CHANNELS=output.shape[1], ACTIVATION=activation.name)
        results = from_first(self._output), self._failed
        scales = self._filter_scales, self._input_scales
        added = from_first(self._bias), from_first(self._residual)
        operands = self._products, *scales, *added
        self._add(transforms.transform_output, programs, results, operands, arguments)

    def _walk(
        self, part: Products, rows: int, channels: int, first_window: int, spans: list[int]
    ) -> tuple[int, dict[str, object]]:
        """The programs of a transform of windows, and the arguments that place their tiles."""
        across = tile_side(channels, 128)
        tile = _TILE_ELEMENTS // across, across
        arguments = {
            "rows": rows,
            "first_window": first_window,
            "windows": divisor(part.windows),
            "grid": tuple(divisor(ceil_div(size, 4)) for size in self._output.layout.shape[3:]),
        } | constants(TILE=tile, INDEX=index_type(*spans, first_window + part.windows))
        return ceil_div(rows, tile[0]) * ceil_div(channels, across), arguments

    def _add(
        self,
        kernel: object,
        programs: int,
        results: tuple[Buffer | None, ...],
        operands: tuple[Buffer | None, ...],
        arguments: dict[str, object],
    ) -> None:
        buffers = *results, *operands
        tensors = tuple(buffer and buffer.layout for buffer in buffers)
        launch = TritonLaunch(kernel, programs, tensors, arguments, _WARPS, outputs=len(results))
        self._plan.add(launch, *buffers)
