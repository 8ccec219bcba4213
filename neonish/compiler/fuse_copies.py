"""Fuse slices, transposes and joins of one tensor that move whole rows, so that it is copied once.

Swin's cyclic shift and partition into windows, for example, are five copies in a row.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from neonish.compiler.fusion import Test, fuse
from neonish.core.graph import Graph, Node, Value

#: It has one input and one output, and each row of that, of `row_length`, is a row of the input.
FUSED_COPY = "fused_copy"
_SHORTEST_ROW = 32


def fuse_copies(graph: Graph, fusible: Test) -> Graph:
    producers, consumers, results = graph.producers(), graph.consumers(), set(graph.results)
    movers = {node for node in graph.nodes if _moves_rows(node) and fusible(node)}

    def group_ending_at(last: Node) -> list[Node]:
        """Grow it backwards through values that nobody else reads, as far as it has one source."""
        members, sources, group = [last], dict.fromkeys(last.inputs), []

        def is_private(x: Value) -> bool:
            is_inner = x not in results and all(reader in members for reader in consumers[x])
            return is_inner and producers.get(x) in movers

        while x := next(filter(is_private, sources), None):
            members.append(producers[x])
            del sources[x]
            sources |= dict.fromkeys(producers[x].inputs)
            is_wide = row_length(members) >= _SHORTEST_ROW
            if len(sources) == 1 and producers[x].op != "reshape" and is_wide:
                group = list(members)
        return group

    groups = []
    for node in reversed(graph.nodes):
        if node in movers and node.op != "reshape" and (group := group_ending_at(node)):
            movers.difference_update(group)
            groups.append((FUSED_COPY, group))
    return fuse(graph, groups)


def _moves_rows(node: Node) -> bool:
    if node.op not in ("reshape", "transpose", "slice", "concatenate"):
        return False
    if not all(x.ndim and x.size for x in (*node.inputs, node.output)):
        return False
    last = node.output.ndim - 1
    return node.attrs.get("axes", [last])[-1] == last and node.attrs.get("step", [1])[-1] == 1


def row_length(members: Iterable[Node]) -> int:
    """The most neighbouring elements that these nodes always keep together."""
    bounds: list[int] = []
    for node in members:
        bounds += [x.shape[-1] for x in (*node.inputs, node.output)]
        bounds += node.attrs.get("start", ())[-1:]
    return math.gcd(*bounds)
