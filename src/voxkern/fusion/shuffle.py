"""The rule that has a convolution store its result where a pixel shuffle would move it."""

import itertools
import math
from collections.abc import Sequence

from voxkern.fusion.convolution import PER_FILTER, Target, changed, operand
from voxkern.fusion.graph import Graph, Node, view
from voxkern.runtime.strided import AxisRun, Step, Strided, contiguous_strides, merged

_MIN_CHANNELS = 8  # the kernels store a result's channels in multiples of this
_MAX_FACTOR = 8  # a longer run of filters is more likely a head of attention


def with_shuffle(graph: Graph, target: Target, node: Node) -> Node | None:
    """Fuse any view that puts output channels between neighbouring pixels. Models order those
    channels in many ways, so the weight is viewed in the order that the kernels take.
    """
    conv, rank = node.inputs[0], len(node.inputs[0].shape)
    if not graph.is_sole(conv, "conv") or not _can_shuffle(conv):
        return None
    found = node.settings.in_digits(conv.shape[::-1])
    if found is None or math.prod(node.shape) != math.prod(conv.shape):
        return None
    (axes, starts), filter_digit = found, rank - 2
    between = {
        outer.digit: inner
        for inner, outer in itertools.pairwise(step for steps in axes[::-1] for step in steps)
        if inner.digit == filter_digit
        and inner.size <= _MAX_FACTOR
        and outer.digit in range(filter_digit)
    }
    moved = [between.get(digit, Step(1, filter_digit, 0)) for digit in range(filter_digit)]
    steps = [step for steps in (*axes[1:2], *axes[:1], *axes[2:]) for step in steps]
    kept = [step for step in steps if step.digit == filter_digit and step not in moved]
    order, channels = [*kept, *moved], math.prod(step.size for step in kept)
    if not between or channels % _MIN_CHANNELS or any(starts) or not _is_whole(order, conv):
        return None

    factors = tuple([step.size for step in reversed(moved)])
    shape = conv.shape[0], channels, *map(int.__mul__, conv.shape[2:], factors)
    reordered = {
        name: _reordered(values, order) for name in PER_FILTER if (values := operand(conv, name))
    }
    fused = changed(conv, "shuffle", shape=shape, shuffle=factors, **reordered)
    if not target.prefers(fused, conv):
        return None
    result = view(fused, _same_view(axes, kept, moved, shape))
    graph.readers[fused] += result is not fused  # so that a residual can still join it
    return result


def _can_shuffle(conv: Node) -> bool:
    settings, params = conv.settings, conv.settings.params
    untransposed = params.groups == params.phases == 1 and not params.transposed
    return untransposed and not (operand(conv, "residual") or settings.rms_norm or settings.shuffle)


def _is_whole(order: Sequence[Step], conv: Node) -> bool:
    """Whether these steps visit each filter once."""
    runs = sorted((AxisRun(step.size, step.distance) for step in order), key=lambda run: run.stride)
    return merged(runs) == (AxisRun(conv.shape[1], 1),)


def _reordered(values: Node, order: Sequence[Step]) -> Node:
    each = math.prod(values.shape[1:])
    filters = merged(AxisRun(step.size, step.distance * each) for step in order)
    return view(values, Strided((filters, *Strided.contiguous(values.shape).axes[1:])))


def _same_view(
    axes: Sequence[Sequence[Step]],
    kept: Sequence[Step],
    moved: Sequence[Step],
    shape: Sequence[int],
) -> Strided:
    """Turn the view `axes` of the unshuffled result into the same view of the shuffled one."""
    *spatial, channel, image = contiguous_strides(shape)[::-1]
    places = dict(zip(moved, spatial, strict=True))
    for step in kept:
        places[step], channel = channel, channel * step.size
    strides = [*(stride * step.size for step, stride in zip(moved, spatial, strict=True)), 0, image]

    def run_of(step: Step) -> AxisRun:
        if step.digit is None:
            return AxisRun(step.size, 0)
        return AxisRun(step.size, places.get(step, step.distance * strides[step.digit]))

    return Strided(tuple([merged(map(run_of, steps)) for steps in axes]))
