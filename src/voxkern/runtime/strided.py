"""Strides in which an axis may be several runs. Any reshape, repeat or pixel shuffle of a tensor
is then a view of it, and a chain of them costs one copy at most.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self


class AxisRun(NamedTuple):
    size: int
    stride: int  # 0 repeats one element


class Step(NamedTuple):
    """A run that advances one digit of an offset by `distance`: see `Strided.in_digits`."""

    size: int
    digit: int | None  # None repeats one element
    distance: int


class Strided(NamedTuple):
    axes: tuple[
        tuple[AxisRun, ...], ...
    ]  # each axis's runs, innermost first. A unit axis has none.
    offset: int = 0

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        axes = zip(shape, strides, strict=True)
        return cls(
            tuple([(AxisRun(size, step),) if size > 1 else () for size, step in axes]), offset
        )

    @classmethod
    def contiguous(cls, shape: Sequence[int]) -> Self:
        return cls.of(shape, contiguous_strides(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([math.prod([run.size for run in axis]) for axis in self.axes])

    @property
    def runs(self) -> list[AxisRun]:
        return [run for axis in self.axes for run in axis]

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in self.runs)

    @property
    def is_plain(self) -> bool:
        """Whether ordinary strides can express this view."""
        return all(len(axis) <= 1 for axis in self.axes)

    def picked(self, order: Iterable[int]) -> "Strided":
        return self._replace(axes=tuple([self.axes[axis] for axis in order]))

    def through(self, source: "Strided") -> "Strided | None":
        """Compose views: this one indexes `source`'s elements in order, the result its memory.

        None where a run would cross from one of the source's into the next at an odd place.
        """
        runs = merged(run for axis in reversed(source.axes) for run in axis)
        found = self.in_digits([run.size for run in runs])
        if found is None:
            return None
        moved = Strided.from_digits(*found, [run.stride for run in runs])
        return moved._replace(offset=moved.offset + source.offset)

    @classmethod
    def from_digits(
        cls, axes: Sequence[Sequence[Step]], starts: Sequence[int], strides: Sequence[int]
    ) -> Self:
        """Build a view from the result of `in_digits`, with a new stride for each digit."""

        def run_of(step: Step) -> AxisRun:
            return AxisRun(
                step.size, 0 if step.digit is None else step.distance * strides[step.digit]
            )

        offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        return cls(tuple([merged(map(run_of, axis)) for axis in axes]), offset)

    def in_digits(self, bases: Sequence[int]) -> tuple[list[list[Step]], list[int]] | None:
        """Read offsets as numbers whose digits have these bases, the lowest first.

        Gives each axis's steps and the first offset's digits, or None if a digit would carry.
        """
        weights = [math.prod(bases[:digit]) for digit in range(len(bases))]
        starts = [self.offset // weight % base for weight, base in zip(weights, bases, strict=True)]
        highest, axes = list(starts), []
        for axis in self.axes:
            steps = []
            for size, stride in axis:
                if stride == 0:
                    steps.append(Step(size, None, 0))
                while stride and size > 1:
                    digit = sum(weight <= stride for weight in weights) - 1
                    distance, odd = divmod(stride, weights[digit])
                    count = min(size, -(-bases[digit] // distance))
                    highest[digit] += (count - 1) * distance
                    if odd or count == 1 or size % count or highest[digit] >= bases[digit]:
                        return None
                    steps.append(Step(count, digit, distance))
                    size, stride = size // count, stride * count
            axes.append(steps)
        return axes, starts


def merged(runs: Iterable[AxisRun]) -> tuple[AxisRun, ...]:
    """As few runs as visit the same offsets."""
    result: list[AxisRun] = []
    for run in runs:
        if result and result[-1].size * result[-1].stride == run.stride:
            result[-1] = AxisRun(result[-1].size * run.size, result[-1].stride)
        elif run.size > 1:
            result.append(run)
    return tuple(result)


def inner_repeats(strided: Strided) -> list[int]:
    """For each axis, how often each of its several elements comes in a row."""
    return [runs[0].size if len(runs) > 1 and runs[0].stride == 0 else 1 for runs in strided.axes]


def without_repeats(strided: Strided, counts: Sequence[int]) -> Strided:
    """Drop the repeats of each axis whose count is that of `inner_repeats`, and not 1."""
    axes = zip(strided.axes, counts, strict=True)
    return strided._replace(axes=tuple([runs[count > 1 :] for runs, count in axes]))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
