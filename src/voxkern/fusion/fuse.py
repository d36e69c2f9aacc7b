"""The fusion rules for inference, in the order that they apply."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from voxkern.fusion.after_conv import absorb_readers, release_bias
from voxkern.fusion.before_conv import absorb_inputs
from voxkern.fusion.convolution import Target
from voxkern.fusion.graph import Graph
from voxkern.fusion.lowering import Lowering
from voxkern.fusion.movement import share_views, simplify_movement
from voxkern.fusion.passes import split_norms
from voxkern.fusion.program import Program, Stored
from voxkern.fusion.prologue import absorb_passes
from voxkern.fusion.spelling import permute_last, simplify_arithmetic
from voxkern.fusion.split.rewrite import split
from voxkern.runtime.device import describe
from voxkern.runtime.link import Seat
from voxkern.runtime.tensor_meta import TensorMeta


def fuse(
    graph: Graph,
    inputs: Sequence[Stored],
    visible: Sequence[TensorMeta | None],
    device: torch.device,
    backend: str,
    seat: Seat | None = None,
) -> Program:
    """Plan a graph. `visible` has a layout for each output that the model gets, or else None.

    With a `seat`, it plans that rank's share.
    """
    target = Target(describe(device), backend)
    graph.rewrite(partial(simplify_movement, graph))
    graph.rewrite(permute_last)
    graph.rewrite(partial(simplify_arithmetic, graph))
    graph.rewrite(partial(share_views, {}))
    graph.rewrite(partial(absorb_inputs, target))
    graph.rewrite(partial(absorb_readers, graph, target))
    graph.rewrite(partial(release_bias, target))
    graph.rewrite(split_norms)
    absorb_passes(graph, target)
    if seat is None:
        return Lowering(graph, inputs, visible, target, device).program()
    whole = repr([(node.op, node.shape, node.origin) for node in graph.nodes()])
    graph, bands = split(graph, inputs, visible, target, seat)
    program = Lowering(graph, inputs, visible, target, device).program()
    pairs = zip(program.outputs, bands, strict=True)
    outputs = tuple((at, stored._replace(bands=own)) for (at, stored), own in pairs)
    return replace(program, outputs=outputs, shared=hashlib.sha256(whole.encode()).digest())
