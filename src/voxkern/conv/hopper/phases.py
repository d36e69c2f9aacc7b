"""A strided transposed layer's geometry, for both kernels. im2col_transposed.cu has the picture."""

from typing import NamedTuple

from voxkern.conv.problem import Problem
from voxkern.runtime.layout import ceil_div


class Axis(NamedTuple):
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
        """From the first input pixel that a cell reads to the last."""
        return ceil_div(self.taps - 1 - self.lag, self.stride)


def axes_of(problem: Problem) -> list[Axis]:
    """Depth, height and width, of a problem that is `ordinary`."""
    volume = problem.as_volume()
    window, sizes = volume.window, (volume.weight.shape[2:], volume.output().shape[2:])
    return [
        Axis(stride, taps, *divmod(before, stride), size)
        for stride, before, taps, size in zip(window.spread, window.before, *sizes, strict=True)
    ]
