"""Fusing the gradient addition of a skip connection, which autograd does in a kernel of its own.

A tensor's later readers take it from the first reader's results. Their gradient then comes back
through that step, whose kernel adds it to its own.
"""

import operator
from collections.abc import Container

from torch import fx


def pass_skips_through(graph: fx.Graph, hidden: set[fx.Node], detached: Container[fx.Node]) -> None:
    outputs = _outputs_reached(graph, detached)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for step in [node for node in graph.nodes if "passes" in node.meta]:
        operands, first = step.meta["passes"]
        passes = []
        for result, operand in enumerate(operands, first):
            source = step.args[operand]
            readers = source.users if isinstance(source, fx.Node) and source in hidden else ()
            later = [reader for reader in readers if positions[reader] > positions[step]]
            # Otherwise a loss could reach this step through the skip alone, which stock's cannot.
            passes.append(bool(later) and all(outputs[each] <= outputs[step] for each in later))
            if passes[-1]:
                with graph.inserting_after(step):
                    alias = graph.call_function(operator.getitem, (step, result))
                hidden.add(alias)
                for reader in later:
                    reader.replace_input_with(source, alias)
        step.kwargs = {"passes": tuple(passes)}


def _outputs_reached(graph: fx.Graph, detached: Container[fx.Node]) -> dict[fx.Node, set[fx.Node]]:
    """For each node, the outputs whose gradients come to it."""
    end = graph.output_node()
    reached: dict[fx.Node, set[fx.Node]] = {end: set()}
    for node in list(graph.nodes)[-2::-1]:
        own = {node} if end in node.users else set()
        is_cut = node in detached or node.target in ("size", getattr)
        reached[node] = set() if is_cut else own.union(*(reached[user] for user in node.users))
    return reached
