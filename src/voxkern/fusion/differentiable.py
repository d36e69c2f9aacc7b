"""The rules for a graph that autograd is to differentiate.

They are the inference rules, where our ops have a backward pass for the result. What they decide
depends on no size and on no backend. So the graph holds for every size that Dynamo allows, and a
checkpoint's recomputation saves the same tensors as its first pass did.
"""

from collections.abc import Callable
from functools import partial

from voxkern.fusion import after_conv, after_norm
from voxkern.fusion.before_conv import absorb_inputs
from voxkern.fusion.convolution import Target, operand
from voxkern.fusion.graph import Graph, Node, repeated
from voxkern.fusion.spelling import simplify_arithmetic
from voxkern.runtime.activation import IDENTITY
from voxkern.runtime.specs import GpuSpec
from voxkern.runtime.strided import Strided

_PART_BYTES = 32  # a cat is read in place if each part has whole wgmma K steps in a pixel


def rewrite(graph: Graph, gpu: GpuSpec, needs_gradients: bool) -> None:
    target = (_WithGradients if needs_gradients else _OurOps)(gpu, "auto")
    rules = [
        partial(simplify_arithmetic, graph),
        partial(after_norm.absorb_readers, graph),
        partial(absorb_inputs, target),
        partial(after_conv.absorb_readers, graph, target),
    ]
    for rule in rules:
        graph.rewrite(partial(_unless_it_counts_pixels, graph, rule))
    after_norm.narrow_results(graph)


class _OurOps(Target):
    """A target that fuses whatever `conv.forward` takes and Hopper's kernels usually run."""

    def takes(self, node: Node) -> bool:
        conv, params = node.settings, node.settings.params
        if conv.shuffle or conv.rms_norm or operand(node, "gain"):
            return False
        earlier = operand(node, "earlier")
        reads_in_place = earlier or any(params.replicate) or params.phases > 1
        if reads_in_place and max(*params.stride, *params.dilation, params.groups) > 1:
            return False
        if earlier and conv.joins_channels:
            channels = (part.shape[1] for part in (earlier, node.inputs[0]))
            if any(count * node.dtype.itemsize % _PART_BYTES for count in channels):
                return False
        return True

    def prefers(self, fused: Node, plain: Node, passes: float = 1) -> bool:
        return self.takes(fused)


class _WithGradients(_OurOps):
    def takes(self, node: Node) -> bool:
        """Fuse no activation, as its gradient needs the activation's input."""
        return super().takes(node) and node.settings.activation == IDENTITY


def _unless_it_counts_pixels(
    graph: Graph, rule: Callable[[Node], Node | None], node: Node
) -> Node | None:
    """Apply a rule, unless it makes a slice or a reshape that holds only for the present sizes."""
    found = rule(node)
    waiting = [found] if found else []
    while waiting:
        new = waiting.pop()
        if new.op == "view" and not (only_moves_unit_axes(new) or only_upsamples(new)):
            return None
        waiting += [source for source in new.inputs if source and not graph.readers[source]]
    return found


def only_moves_unit_axes(view: Node) -> bool:
    sizes = [[size for size in node.shape if size > 1] for node in (view, view.inputs[0])]
    return sizes[0] == sizes[1] and bool(view.settings == Strided.contiguous(view.shape))


def only_upsamples(view: Node) -> bool:
    source = view.inputs[0]
    if len(view.shape) != len(source.shape) or len(view.shape) not in (4, 5):
        return False
    upsampled = repeated(source, [1, 1, *repeats_of(view)[2:]])
    same = upsampled.op == "view" and upsampled.inputs[0] is source
    return same and bool(upsampled.settings == view.settings)


def repeats_of(view: Node) -> list[int]:
    """How often each axis of a view repeats an element. The view may also move unit axes, as views
    that pass `only_moves_unit_axes` and `only_upsamples` merge into one.
    """
    return [runs[0].size if runs and runs[0].stride == 0 else 1 for runs in view.settings.axes]


def bias_cancels(graph: Graph, conv: Node, norm: Node) -> bool:
    """Whether this norm, which reads the convolution, takes each channel's own mean out again."""
    kind, momentum, _ = norm.settings
    each_channel = kind.op in ("batch_norm", "instance_norm") or kind.groups == conv.shape[1]
    linear = graph.is_sole(conv, "conv") and conv.settings.activation == IDENTITY
    return bool(linear and each_channel and momentum is not None and kind.op != "rms_norm")
