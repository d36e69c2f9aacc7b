"""A strided transposed layer's cells and phases. im2col_transposed.cu has the picture."""

from typing import NamedTuple

from voxkern.conv.problem import Problem
from voxkern.runtime.tensor_meta import ceil_div


class PhasedAxis(NamedTuple):
    stride: int
    taps: int
    padding: int  # before the input, in its own pixels
    lag: int  # the rest of that padding, in the output's pixels
    size: int  # of the output

    @property
    def cells(self) -> int:
        return ceil_div(self.size, self.stride)

    @property
    def reach(self) -> int:
        """The distance from the first input pixel that a cell reads to the last."""
        return ceil_div(self.taps - 1 - self.lag, self.stride)


def axes_of(problem: Problem) -> list[PhasedAxis]:
    """The depth, height and width axes of a problem whose weight is already flipped."""
    volume = problem.as_volume()
    sizes = volume.weight.shape[2:], volume.output().shape[2:]
    axes = zip(volume.params.in_dilation, volume.params.before, *sizes, strict=True)
    return [PhasedAxis(step, taps, *divmod(pad, step), size) for step, pad, taps, size in axes]
