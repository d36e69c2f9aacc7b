"""Rules that turn the ops before a convolution into its arguments: padding, upsampling, cats."""

from typing import NamedTuple

from voxkern.fusion import gather
from voxkern.fusion.convolution import Target, changed
from voxkern.fusion.gather import ZERO, IndexMap, Table
from voxkern.fusion.graph import IN_A_PASS, Node, cat, narrowed, stamped, written_as

_MAX_PADDING = 64
_MAX_RUNS = 3  # runs of repeats that may move after the convolution: each is a copy of its own


class _Reading(NamedTuple):
    """How a convolution reads one axis of its input."""

    sides: tuple[int, int] = (0, 0)
    mode: str = "constant"
    upsample: int = 1
    repeats: tuple[tuple[int, int], ...] = ()  # applied to the result, in place of the input


def absorb_inputs(target: Target, node: Node) -> Node | None:
    if node.op != "conv":
        return None
    if node.settings.params.transposed:
        return _narrowing_early(node)
    for depth in (16, 1):  # where the whole chain does not fit, its last op may
        reads = gather.trace(node.inputs[0], node.dtype, depth)
        if found := _reading_in_place(target, node, reads):
            break
    conv, readings = found or (node, [])
    conv = _without_idle_taps(target, conv) or conv
    conv = _narrowing_early(_reading_a_cat(target, conv) or conv)
    # Axes whose repeats are one run come last, as they need only a view.
    for axis in sorted(range(len(readings)), key=lambda axis: -len(readings[axis].repeats)):
        if readings[axis].repeats:
            conv = gather.with_repeats(stamped(conv, node.origin), axis, readings[axis].repeats)
    if readings and readings[0].repeats and conv.op == "view":
        # Repeated images have several readers as a rule. A cat of one part is written only once.
        return Node("cat", (conv,), conv.shape, conv.dtype, 0)
    return conv


def _reading_in_place(
    target: Target, node: Node, reads: IndexMap
) -> tuple[Node, list[_Reading]] | None:
    params, box = node.settings.params, reads.box()
    if box is None or reads.source is node.inputs[0]:
        return None
    if reads.table(1) != tuple(range(box.shape[1])):
        return None
    found = [_pointwise_reading(reads.table(0)), _Reading()]
    for axis, taps in enumerate(node.inputs[1].shape[2:]):
        before, after = params.padding[axis]
        table = (ZERO,) * before + reads.table(2 + axis) + (ZERO,) * after
        plain = params.stride[axis] == params.dilation[axis] == 1
        reading = _pointwise_reading(table) if plain and taps == 1 else None
        found.append(reading or _padded_reading(table, folds=plain and taps == 3))
    readings = [reading for reading in found if reading]
    if len(readings) < len(found):
        return None

    sides, modes, upsample, _ = zip(*readings[2:], strict=True)
    if upsample[-1] != upsample[-2] or ("reflect" in modes and max(upsample) > 1):
        return None
    params = params._replace(
        before=tuple([before for before, _ in sides]),
        after=tuple([after for _, after in sides]),
        replicate=tuple([mode != "constant" for mode in modes]),
        reflect=tuple([mode == "reflect" for mode in modes]) if "reflect" in modes else None,
        upsample=upsample,
    )
    shape = [box.shape[i] if readings[i].repeats else size for i, size in enumerate(node.shape)]
    names = ["pad"] * (params.padding != node.settings.params.padding)
    names += ["upsample"] * (params.phases > 1 or tuple(shape) != node.shape)
    conv = changed(node, *names, input=box, params=params, shape=tuple(shape))
    return (conv, readings) if _gains_in_place(target, conv, node) else None


def _gains_in_place(target: Target, fused: Node, plain: Node) -> bool:
    """Where cuDNN suits a layer best, a pass of ours may as well write its input out."""
    lean = _without_idle_taps(target, fused) or fused
    params = lean.settings.params
    if not (params.needs_padded_copy or params.phases > 1):
        return True
    return target.takes(lean) and (target.takes(plain) or target.prefers(lean, plain))


def _pointwise_reading(table: Table) -> _Reading | None:
    """Along an axis with one filter tap, repeating the result is cheaper than the input."""
    runs = gather.repeats_of(table)
    if runs is None or len(runs) > _MAX_RUNS:
        return None
    return _Reading(repeats=tuple(runs) if max(table) + 1 < len(table) else ())


def _padded_reading(table: Table, folds: bool) -> _Reading | None:
    size = max(table) + 1
    for factor in (1, 2) if folds else (1,):
        padding = len(table) - size * factor
        for before in range(padding, -1, -1) if padding <= 2 * _MAX_PADDING else ():
            sides = before, padding - before
            for mode in ("constant", "replicate", "reflect")[: 2 + (max(sides) < size * factor)]:
                positions = gather.padding_positions(size * factor, sides, mode)
                if table == tuple([at // factor for at in positions]):  # ZERO stays
                    return _Reading(sides, mode, factor)
    return None


def _without_idle_taps(target: Target, node: Node) -> Node | None:
    """Drop the depth taps that meet only zero padding, as for a video model on a single frame."""
    params, (input, weight, *_) = node.settings.params, node.inputs
    if len(node.shape) < 5 or node.shape[2] > 1 or params.replicate[0]:
        return None
    first, depth, taps = params.before[0], input.shape[2], weight.shape[2]
    if depth == taps or first + depth > taps or max(params.dilation[0], params.upsample[0]) > 1:
        return None
    params = params._replace(before=(0, *params.before[1:]), after=(0, *params.after[1:]))
    conv = changed(node, weight=narrowed(weight, 2, first, depth), params=params)
    return conv if target.prefers(conv, node) or not all(map(target.takes, (conv, node))) else None


def _reading_a_cat(target: Target, node: Node) -> Node | None:
    """Read a cat in place: of frames, as in a causal layer, or of channels, as in a U-Net."""
    joined = node.inputs[0]
    in_time = joined.op == "cat" and (joined.settings, len(joined.shape)) == (2, 5)
    if not in_time and (joined.op, joined.settings) != ("cat", 1):
        return None
    earlier, last = cat(joined.inputs[:-1], joined.settings), joined.inputs[-1]
    conv = changed(node, "cat", earlier=earlier, input=last, joins_channels=not in_time)
    return conv if target.prefers(conv, node) else None


def _narrowing_early(node: Node) -> Node:
    """Have the input's kernel store the convolution's dtype, and skip a cast that it would undo."""

    def narrow(source: Node | None) -> Node | None:
        if source and source.op == "cast" and source.inputs[0].dtype == node.dtype:
            return source.inputs[0]  # type: ignore[no-any-return]
        if source and (source.op in IN_A_PASS or source.is_resampled()):
            return written_as(source, node.dtype)
        return source

    return changed(node, input=narrow(node.inputs[0]), earlier=narrow(node.inputs[3]))
