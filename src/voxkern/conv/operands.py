"""What both of our backends plan: one channels-last kernel, and the copies around it."""

from collections.abc import Sequence

from voxkern.conv.problem import Problem
from voxkern.permute.plan import copy_launch
from voxkern.runtime.layout import Layout
from voxkern.runtime.pipeline import Buffer, Launch, Pipeline


class Operands:
    """Builds a convolution's pipeline. `input` and `weight` are the 5D buffers to read."""

    def __init__(self, backend: str, problem: Problem) -> None:
        self._output, self._dtype = problem.output(), problem.dtype
        volume = problem.as_volume()
        self._pipeline = Pipeline(backend, volume.input, volume.weight, volume.bias)
        self.input: Buffer = self._pipeline.inputs[0]
        self.weight: Buffer = self._pipeline.inputs[1]

        # On every call: `weight.data += ...` is invisible to any key that a cache could use.
        weight = volume.weight
        usable = weight.aligned and weight.is_dense(channels_last=True)
        if problem.tf32 or weight.dtype != problem.dtype or not usable:
            self.weight = self._copy(self.weight, round_to_tf32=problem.tf32)

    def copy_input(self, border: Sequence[tuple[int, int]] = ((0, 0),) * 3) -> None:
        self.input = self._copy(self.input, border)

    def finish(self, kernel: str, launch: Launch) -> Pipeline:
        """`launch` takes output, input, weight and a contiguous bias.

        Storing channels-first from the kernels measured no faster than a separate pass.
        """
        pipeline = self._pipeline
        pipeline.kernel = kernel
        written = output = pipeline.output(self._output)
        if not output.layout.is_dense(channels_last=True):
            written = pipeline.scratch(
                Layout.dense(self._output.shape, self._dtype, channels_last=True)
            )
        pipeline.add(launch, written, self.input, self.weight, pipeline.inputs[2])
        if written is not output:
            pipeline.add(copy_launch(output.layout, written.layout), output, written)
        return pipeline

    def _copy(
        self,
        source: Buffer,
        border: Sequence[tuple[int, int]] = ((0, 0),) * 3,
        round_to_tf32: bool = False,
    ) -> Buffer:
        """To dense channels-last, in the working type."""
        shape = source.layout.shape
        size = [n + sum(sides) for n, sides in zip(shape[2:], border, strict=True)]
        layout = Layout.dense((*shape[:2], *size), self._dtype, channels_last=True).as_volume()
        target = self._pipeline.scratch(layout)
        launch = copy_launch(layout, source.layout, border=border, round_to_tf32=round_to_tf32)
        self._pipeline.add(launch, target, source)
        return target
