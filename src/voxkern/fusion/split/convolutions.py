"""A convolution of a band. Its neighbours send the rows that it cannot compute."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from voxkern.fusion.convolution import OPERANDS, Target
from voxkern.fusion.graph import Node, Patches, resized
from voxkern.fusion.split.bands import MARGIN, Bands, common, contains, scaled
from voxkern.fusion.split.parts import Rank, RankPart, sliced
from voxkern.runtime.tensor_meta import ceil_div

_RESIDUAL = OPERANDS.index("residual")


class _Window(NamedTuple):
    """How a filter moves over the rows."""

    size: int  # of the input
    reach: int
    stride: int
    before: int
    upsample: int
    reflects: bool

    def span(self, outputs: range) -> range:
        """What these outputs read, in rows of the upsampled input. Padding lies beyond its ends."""
        first = outputs.start * self.stride - self.before
        return range(first, first + (len(outputs) - 1) * self.stride + self.reach)

    def needs(self, outputs: range) -> range:
        """The rows of the input that these outputs need: one at least."""
        span, size = self.span(outputs), self.size * self.upsample
        first, end = span.start, span.stop
        if self.reflects:
            first, end = min(first, 2 * size - 1 - end), max(end, 1 - first)
        first, end = min(max(first, 0), size - 1), max(min(end, size), 1)
        return range(first // self.upsample, ceil_div(end, self.upsample))

    def fitted(self, outputs: range, inputs: range) -> tuple[range, tuple[int, int]]:
        """The outputs of these inputs, and their padding. No kernel crops, so there may be more."""
        span = self.span(outputs)
        before = inputs.start * self.upsample - span.start
        after = span.stop - inputs.stop * self.upsample
        early, late = ceil_div(max(-before, 0), self.stride), max(-after, 0) // self.stride
        more = range(outputs.start - early, outputs.stop + late)
        return more, (before + early * self.stride, max(after, 0))

    def suffices(self, inputs: range, outputs: range, owned: range) -> bool:
        """Whether the inputs give all `outputs`, and the `owned` ones rightly."""
        if not contains(inputs, self.needs(owned)):
            return False
        padding = max(self.fitted(outputs, inputs)[1])
        return not self.reflects or padding < len(inputs) * self.upsample

    def right(self, outputs: range, inputs: range) -> range:
        """Those of the outputs that read no padding in place of another rank's rows."""
        rows = [row for row in outputs if contains(inputs, self.needs(range(row, row + 1)))]
        return range(rows[0], rows[-1] + 1)


def split_convolution(
    rank: Rank, target: Target, node: Node, operands: Sequence[RankPart | None], squares: bool
) -> list[RankPart]:
    """The result's part, and with `squares`, that of its sums of squares."""
    if node.settings.params.transposed:
        return [_transposed(rank, node, operands)]
    return _BandConvolution(rank, node, operands, squares).parts(target)


def rows_before_shuffle(node: Node) -> int:
    return int(node.shape[-2] // (node.settings.shuffle or (1, 1))[-2])


class _BandConvolution:
    def __init__(
        self, rank: Rank, node: Node, operands: Sequence[RankPart | None], squares: bool
    ) -> None:
        self._rank, self._node, self._squares = rank, node, squares
        self._axis = axis = len(node.shape) - 2
        self._window = window = _window_of(node)
        self._shuffle = node.shape[axis] // (size := rows_before_shuffle(node))
        # The input, its earlier frames or channels, and what a prologue has for each pixel.
        self._by_rows = {
            position: part
            for position, (source, part) in enumerate(zip(node.inputs, operands, strict=True))
            if part and _has_the_inputs_rows(node, position, source)
        }
        outputs, owned = (Bands.even(axis, size, rank.seat.ranks, m).rows for m in (MARGIN, 0))
        needed = list(map(window.needs, outputs))
        held = (rank.held(part, axis) for part in self._by_rows.values())
        inputs = list(map(common, needed, *held))
        if not all(map(window.suffices, inputs, outputs, owned)):
            inputs = needed  # as for a large filter, at the cost of a copy
        self._inputs = inputs
        self._outputs = [window.fitted(*pair)[0] for pair in zip(outputs, inputs, strict=True)]
        self._operands = [part and self._local(at, part) for at, part in enumerate(operands)]

    def parts(self, target: Target) -> list[RankPart]:
        rank, axis, outputs = self._rank, self._axis, self._outputs
        bands = Bands(axis, scaled(outputs, self._shuffle))
        right = Bands(axis, scaled(map(self._window.right, outputs, self._inputs), self._shuffle))
        first = bands.rows[rank.index].start
        values = self._computed(outputs[rank.index], self._inputs[rank.index])
        transfers = list(right.transfers(bands.rows))

        def of_the_band(rows: range) -> list[Node]:
            return [sliced(value, axis, first, rows) for value in values]

        sent = [each.rows for each in transfers if each.source == rank.index]
        strips = {rows: self._strip(rows) for rows in sent}
        overlaps = self._is_worth_overlapping(target, values[0], [strips[rows][0] for rows in sent])
        sending = rank.send(
            transfers, axis, values, strips.__getitem__ if overlaps else of_the_band
        )
        rank.sequence += values
        if not (pieces := rank.receive(sending)):
            return [RankPart(value, bands) for value in values]
        patches = Patches(axis, tuple(row - first for row in pieces))
        return [
            RankPart(Node("patch", (value, *own), value.shape, value.dtype, patches), bands)
            for value, *own in zip(values, *pieces.values(), strict=True)
        ]

    def _is_worth_overlapping(self, target: Target, band: Node, sent: Sequence[Node]) -> bool:
        """Whether to compute the rows to send first, and again with the band while they travel.

        Each strip is a launch with too few tiles, and a fast link takes less time than that.
        """
        convs = [strip.inputs[0] if strip.op == "view" else strip for strip in sent]
        size = sum(strip.nbytes for strip in sent)
        saved = min(self._rank.seat.microseconds(size), target.microseconds(band))
        return sum(map(target.microseconds, convs)) < saved

    def _strip(self, rows: range) -> list[Node]:
        """These rows of the results, from a convolution of their own."""
        outputs = range(rows.start // self._shuffle, ceil_div(rows.stop, self._shuffle))
        inputs = self._window.needs(outputs)
        first = self._window.fitted(outputs, inputs)[0].start * self._shuffle
        return [sliced(value, self._axis, first, rows) for value in self._computed(outputs, inputs)]

    def _local(self, position: int, part: RankPart) -> Node:
        if position in self._by_rows:
            return self._rank.rows(part, self._axis, self._inputs)
        if position == _RESIDUAL:
            return self._rank.rows(part, self._axis, scaled(self._outputs, self._shuffle))
        return self._rank.whole(part)

    def _computed(self, outputs: range, inputs: range) -> list[Node]:
        node, axis, index = self._node, self._axis, self._rank.index
        outputs, (before, after) = self._window.fitted(outputs, inputs)
        (written,) = scaled([outputs], self._shuffle)
        operands = list(self._operands)
        for position, operand in enumerate(operands):
            if operand and position in self._by_rows:
                operands[position] = sliced(operand, axis, self._inputs[index].start, inputs)
            elif operand and position == _RESIDUAL:
                first = self._outputs[index].start * self._shuffle
                operands[position] = sliced(operand, axis, first, written)
        params = node.settings.params
        params = params._replace(
            before=resized(params.before, axis - 2, before),
            after=resized(params.after, axis - 2, after),
        )
        shape, settings = (
            resized(node.shape, axis, len(written)),
            node.settings._replace(params=params),
        )
        conv = replace(node, inputs=operands, shape=shape, settings=settings)
        squares = Node("squares", (conv,), resized(shape, 1, 1), torch.float32, None, node.origin)
        return [conv, squares][: 1 + self._squares]


def _window_of(node: Node) -> _Window:
    params, (input, weight, *_) = node.settings.params, node.inputs
    reach = params.dilation[-2] * (weight.shape[-2] - 1) + 1
    moves = params.stride[-2], params.before[-2], params.upsample[-2]
    return _Window(input.shape[-2], reach, *moves, params.modes[-2] == "reflect")


def _has_the_inputs_rows(node: Node, position: int, source: Node) -> bool:
    if position < len(OPERANDS):
        return OPERANDS[position] in ("input", "earlier")
    return bool(source.shape[-2] == node.inputs[0].shape[-2])


def _transposed(rank: Rank, node: Node, operands: Sequence[RankPart | None]) -> RankPart:
    """PyTorch pads these only evenly, so a band keeps the layer's padding, and drops wrong rows."""
    axis, window = len(node.shape) - 2, _window_of(node)
    step = node.settings.params.in_dilation[-2]
    extra = node.shape[axis] - window.size * step  # any band has so many more outputs

    def needs(outputs: range) -> range:
        span = window.span(outputs)
        first = min(ceil_div(span.start, step), outputs.start // step, window.size - 1)
        end = max(ceil_div(span.stop, step), ceil_div(outputs.stop - extra, step), first + 1, 1)
        return range(max(first, 0), min(end, window.size))

    bands = Bands.even(axis, node.shape[axis], rank.seat.ranks)
    inputs = list(map(needs, bands.rows))
    (input, *others), mine = operands, inputs[rank.index]
    assert input
    local = [rank.rows(input, axis, inputs), *(part and rank.whole(part) for part in others)]
    conv = replace(node, inputs=local, shape=resized(node.shape, axis, len(mine) * step + extra))
    return RankPart(sliced(conv, axis, mine.start * step, bands.rows[rank.index]), bands)
