"""Passes that remove work."""

from __future__ import annotations

from collections.abc import Hashable

from neonish.core.graph import Graph, Node, Value
from neonish.core.op import communicates


def drop_dead_nodes(graph: Graph) -> Graph:
    """Remove the nodes that no result depends on."""
    needed = set(graph.results)
    kept = []
    for node in reversed(graph.nodes):
        if communicates(node) or needed.intersection(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return graph.rewritten(reversed(kept))


def merge_repeats(graph: Graph) -> Graph:
    """Compute only once what a layer computes twice from the same inputs, in the same phase."""
    first: dict[Hashable, Node] = {}
    renamed: dict[Value, Value] = {}
    kept = []
    for node in graph.nodes:
        node = node.substitute(renamed)
        earlier = first.setdefault((node.signature(), node.inputs, node.origin), node)
        if earlier is node or communicates(node):
            kept.append(node)
        else:
            renamed.update(zip(node.outputs, earlier.outputs, strict=True))
    return graph.rewritten(kept, renamed)
