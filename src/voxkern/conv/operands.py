"""The copies around a channels-last convolution kernel, for the CUDA and the Triton backend."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from voxkern.conv.fold import fold_launch
from voxkern.conv.problem import Problem, is_ready
from voxkern.conv.split_k import add_split_k
from voxkern.permute.plan import copy_launch
from voxkern.runtime.launch import Launch
from voxkern.runtime.launch_plan import Buffer, LaunchPlan
from voxkern.runtime.tensor_meta import VECTOR_BYTES, TensorMeta, ceil_div

# Scratch memory may exceed a copy of each operand by 256 MiB. A copy's alignment gaps and border
# take this much at most, and less beside split-K's partial results.
MAX_GAP_BYTES, MAX_GAP_BYTES_BESIDE_SPLITS = 192 * 2**20, 128 * 2**20


def channels_last_copy(
    plan: LaunchPlan,
    source: Buffer,
    dtype: torch.dtype,
    vector: int = 1,
    border: Sequence[tuple[int, int]] = ((0, 0),) * 3,
    round_to_tf32: bool = False,
) -> Buffer:
    """Copy a volume to scratch memory, channels-last, with each pixel at a multiple of `vector`."""
    shape = source.layout.shape
    size = [n + sum(sides) for n, sides in zip(shape[2:], border, strict=True)]
    pitch = ceil_div(shape[1], vector) * vector
    layout = TensorMeta.dense((shape[0], pitch, *size), dtype, channels_last=True)
    layout = layout._replace(shape=(*shape[:2], *size)).as_volume()
    target = plan.scratch(layout)
    launch = copy_launch(layout, source.layout, border=border, round_to_tf32=round_to_tf32)
    plan.add(launch, target, source)
    return target


def in_channel_vectors(plan: LaunchPlan, source: Buffer) -> Buffer:
    """The volume itself if TMA can read it, or else a copy that it can."""
    if source.layout.has_channel_vectors():
        return source
    return channels_last_copy(plan, source, source.layout.dtype, source.layout.vector)


def gap_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    """TMA needs each pixel aligned, so a copy of other channel counts has gaps."""
    images, channels, *size = shape
    return images * math.prod(size) * (-channels * dtype.itemsize % VECTOR_BYTES)


def after_flipping(problem: Problem, rest: LaunchPlan) -> LaunchPlan:
    """Rearrange a transposed problem's weight, and run the ordinary convolution that is left."""
    if not problem.params.transposed:
        return rest
    plan = LaunchPlan(rest.backend, *problem.operands)
    input, weight, *others = plan.inputs
    flipped = plan.scratch(problem.untransposed().weight)
    plan.add(_flipping_launch(flipped.layout, problem), flipped, weight)
    plan.include(rest, input, flipped, *others)
    plan.kernel = rest.kernel
    return plan


def _flipping_launch(target: TensorMeta, problem: Problem) -> Launch:
    """Copies a transposed convolution's weight to that of the ordinary one that equals it."""
    out_channels, in_channels, *size = target.shape
    weight, groups = problem.weight, problem.params.groups
    shape = (groups, out_channels // groups, in_channels, *size)
    written = (target.strides[0] * shape[1], *target.strides)
    in_step, out_step, *steps = weight.strides
    read = (in_step * in_channels, out_step, in_step, *steps)
    source = weight._replace(shape=shape, strides=read)
    destination, axes = TensorMeta(shape, written, target.dtype), range(3, len(shape))
    return copy_launch(destination, source, flipped=axes, round_to_tf32=problem.tf32)


class KernelOperands:
    """Builds a convolution's launch plan. The plan's inputs are `Problem.operands`."""

    def __init__(
        self,
        backend: str,
        problem: Problem,
        *,
        pads_channels: bool = False,  # pad a copied input's or weight's channels to 16 bytes
        repacks_weight: bool = True,
        reads_vectors: bool = True,  # the input's channels must be whole, aligned vectors
        reads_any_input: bool = False,  # the kernel takes any type and strides, so needs no copy
        needs_border: bool = False,  # the padding of rows and columns is written out in a copy
    ) -> None:
        self._vector = VECTOR_BYTES // problem.dtype.itemsize if pads_channels else 1
        self._output, self._dtype = problem.shuffled_output(), problem.dtype
        self._volume = volume = problem.as_volume()
        self._plan = plan = LaunchPlan(backend, *volume.operands)
        self._input, self.weight, self._bias, self._earlier, self.residual = plan.inputs[:5]
        self._gain, self._shift = [*plan.inputs[5:], None, None][:2]
        self.of_prologue = plan.inputs[7:]
        self.scales: Buffer | None = None  # of folded filters

        if repacks_weight:
            self._repack_weight()
        if volume.residual and not self._is_dense(volume.residual):
            self.residual = channels_last_copy(plan, self.residual, self._dtype)
        if needs_border:
            self._copy_with_border()
        elif not reads_any_input:
            self._input = self._readable(self._input, reads_vectors)
            self._earlier = self._earlier and self._readable(self._earlier, reads_vectors)

    def _repack_weight(self) -> None:
        """This runs on every call: no cache key could see `weight.data += ...`."""
        volume, plan, weight = self._volume, self._plan, self._volume.weight
        must_round = volume.tf32 and not volume.is_weight_rounded
        if volume.params.phases > 1:
            launch, source = fold_launch(volume), self.weight
            self.weight, self.scales = (plan.scratch(out) for out in launch.tensors[:2] if out)
            plan.add(launch, self.weight, self.scales, source)
        elif must_round or weight.shape[1] % self._vector or not self._is_dense(weight):
            self.weight = self._copy(self.weight, round_to_tf32=must_round)

    @property
    def channels_last_output(self) -> TensorMeta:
        return TensorMeta.dense(self._output.shape, self._dtype, channels_last=True)

    @property
    def problem(self) -> Problem:
        """The 3D problem, with the input, earlier planes and residual that the kernel reads."""
        return self._volume._replace(
            input=self._input.layout,
            earlier=self._earlier and self._earlier.layout,
            residual=self.residual and self.residual.layout,
        )

    @property
    def scratch_bytes(self) -> int:
        """What the copies take, with any of the output."""
        is_in_place = self._output.is_dense(channels_last=True)
        return self._plan.scratch_bytes + self._output.nbytes * (not is_in_place)

    def scratch(self, layout: TensorMeta) -> Buffer:
        return self._plan.scratch(layout)

    def _readable(self, source: Buffer, in_vectors: bool) -> Buffer:
        fits = source.layout.has_channel_vectors() or not in_vectors
        return source if fits and source.layout.dtype == self._dtype else self._copy(source)

    def _copy_with_border(self) -> None:
        """Write out the replicate padding of rows and columns."""
        params = self._volume.params
        written = (False, *params.replicate[1:])
        axes = list(zip(params.padding, written, strict=True))
        border = [sides if is_written else (0, 0) for sides, is_written in axes]
        before, after = zip(*((0, 0) if done else sides for sides, done in axes), strict=True)
        replicate = (params.replicate[0], False, False)
        params = params._replace(before=before, after=after, replicate=replicate)
        self._volume = self._volume._replace(params=params)
        self._input = self._copy(self._input, border=border)
        self._earlier = self._earlier and self._copy(self._earlier, border=border)

    def finish(
        self,
        kernel: str,
        launch: Launch | LaunchPlan,
        *more: Buffer | None,
        fused: bool = True,
        writes_any_layout: bool = False,
        splits: int = 1,
    ) -> LaunchPlan:
        """Add the kernel's launch, and any copy to the output's layout, and return the plan.

        `launch` takes output, input, weight, a contiguous bias, if `fused` the earlier planes, the
        residual, the gain and the shift, and then `more`. A plan may have further outputs. Storing
        many channels in NCDHW from the kernels measured no faster than the separate copy.
        """
        plan = self._plan
        plan.kernel = kernel
        written = output = plan.output(self._output)
        if not (writes_any_layout or output.layout.is_dense(channels_last=True)):
            written = plan.scratch(self.channels_last_output)
        others = (self._earlier, self.residual, self._gain, self._shift) if fused else ()
        operands = self._input, self.weight, self._bias, *others, *more
        if isinstance(launch, LaunchPlan):
            further = map(plan.output, launch.outputs[1:])
            plan.include(launch, *operands, outputs=[written, *further])
        elif splits > 1:
            flat = TensorMeta.dense((1, self._output.numel), self._dtype, channels_last=False)
            add_split_k(plan, written.part(flat, 0), splits, launch, *operands)
        else:
            plan.add(launch, written, *operands)
        if written is not output:
            plan.add(copy_launch(output.layout, written.layout), output, written)
        return plan

    def _is_dense(self, layout: TensorMeta) -> bool:
        return layout.aligned and is_ready(layout, self._dtype)

    def _copy(self, source: Buffer, **options: Any) -> Buffer:
        return channels_last_copy(self._plan, source, self._dtype, self._vector, **options)
