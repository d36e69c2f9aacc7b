"""Correcting the cost model by what `voxkern tune` has measured on the nearest kind of layer.

A kind says nothing of padding, layouts or fusions. So all variants of a layer that the fusion
rules compare get the same factors, and the model still prices what differs between them.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from voxkern.conv.problem import Problem, WgradProblem
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.tuned_file import WRONG

# A measurement serves layers with up to so many times more, or fewer, than it had.
_CHANNELS_REACH, _PIXELS_REACH = 2, 6
_KEY = re.compile(r"(.+): (\w+) {0}>{0} at {0} pixels".format(r"([1-9][0-9]{0,18})"))
_OTHER_16_BITS = {"float16": "bfloat16", "bfloat16": "float16"}


class LayerKind(NamedTuple):
    family: str  # the pass, the filter and whatever else makes a kernel run other code
    precision: str
    in_channels: int
    out_channels: int
    pixels: int  # of the output, in all images

    @classmethod
    def of(cls, problem: Problem | WgradProblem) -> "LayerKind":
        if isinstance(problem, WgradProblem):
            name, weight, output = "wgrad", problem.weight, problem.gradient
            last = problem.input.looks_channels_last()
        else:
            name, last = "dgrad" if problem.is_dgrad else "forward", problem.is_channels_last
            weight, output = problem.untransposed().weight, problem.output()
        params, (outputs, group_inputs, *taps) = problem.params, weight.shape
        inputs, words = group_inputs * params.groups, [name, "x".join(map(str, taps))]
        for field in ("stride", "dilation", "in_dilation"):
            if max(steps := getattr(params, field)) > 1:
                words.append(f"{field} {'x'.join(map(str, steps))}")
        if params.groups > 1:  # PyTorch's kernel for them depends on the layout
            words += [f"groups of {group_inputs}>{outputs // params.groups}"]
            words += ["contiguous"] * (not last)
        words += ["ragged input"] * (inputs % 8 > 0) + ["ragged output"] * (outputs % 8 > 0)
        precision = "tf32" if problem.tf32 else str(problem.dtype).removeprefix("torch.")
        return cls(" ".join(words), precision, inputs, outputs, output.numel // outputs)

    def __str__(self) -> str:
        """Its key in `GpuSpec.tuned`."""
        return "{}: {} {}>{} at {} pixels".format(*self)


class Correction(NamedTuple):
    factors: Mapping[str, float]  # by kernel
    is_own: bool = False  # they were measured on this very layer, if at another size

    def factor(self, kernel: str, margin: float) -> float:
        """What to multiply a modelled time by, for a kernel that must otherwise win by `margin`.

        One that was not timed gets the worst of the others' factors. So it wins only where it would
        with no tuning at all.
        """
        if kernel in self.factors:
            return self.factors[kernel] * (1 if self.is_own else margin)
        return margin * max((each for each in self.factors.values() if each < WRONG), default=1)


UNTUNED = Correction({})


def correction_for(problem: Problem | WgradProblem, gpu: GpuSpec) -> Correction:
    if not gpu.tuned:
        return UNTUNED
    kind = LayerKind.of(problem)
    precisions = [kind.precision, _OTHER_16_BITS.get(kind.precision)]
    if kind.precision == "bfloat16" and getattr(problem, "algorithm", "direct") != "direct":
        precisions.pop()  # no layer in float16 has timed Winograd

    near = []
    for other in _families(gpu).get(kind.family, ()):
        *channels, pixels = (max(a / b, b / a) for a, b in zip(kind[2:], other[2:], strict=True))
        is_in_reach = max(channels) <= _CHANNELS_REACH and pixels <= _PIXELS_REACH
        if is_in_reach and other.precision in precisions:
            near.append((math.prod(channels), other.precision != kind.precision, pixels, other))
    if not near:
        return UNTUNED
    nearest = min(near)[-1]
    return Correction(gpu.tuned[str(nearest)], is_own=nearest[:4] == kind[:4])


@functools.lru_cache(maxsize=16)
def _families(gpu: GpuSpec) -> Mapping[str, list[LayerKind]]:
    families = defaultdict(list)
    for key in gpu.tuned:
        if found := _KEY.fullmatch(key):
            families[found[1]].append(LayerKind(found[1], found[2], *map(int, found.groups()[2:])))
    return families
