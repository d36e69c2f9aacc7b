"""A strided transposed layer's geometry, for both kernels. im2col_transposed.cu has the picture."""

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
        """From the first input pixel that a cell reads to the last."""
        return ceil_div(self.taps - 1 - self.lag, self.stride)


def axes_of(problem: Problem) -> list[PhasedAxis]:
    """Depth, height and width, of a problem that is `untransposed`."""
    volume = problem.as_volume()
    params, sizes = volume.params, (volume.weight.shape[2:], volume.output().shape[2:])
    return [
        PhasedAxis(stride, taps, *divmod(before, stride), size)
        for stride, before, taps, size in zip(
            params.in_dilation, params.before, *sizes, strict=True
        )
    ]
