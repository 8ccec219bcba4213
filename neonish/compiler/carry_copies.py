"""Let the update of a weight also write its 16-bit copy, so that the next step need not cast it."""

from __future__ import annotations

from dataclasses import replace

from neonish.compiler.fuse_elementwise import FUSED_ELEMENTWISE
from neonish.compiler.fusion import Test, fused_node
from neonish.core.dtypes import FLOAT32
from neonish.core.graph import Graph, Node, Value

#: Elementwise members, and perhaps after them a cast and a change of layout of one of the outputs
FUSED_UPDATE = "fused_update"
COPYING_OPS = "cast", "convert"


def carry_copies(graph: Graph, rewritable: Test) -> Graph:
    """Repeat the cast of each weight on its next value, in the kernel that computes that.

    The two copies are entered in `Graph.carried`. The first cast stays in the graph: a plan runs it
    only after somebody else has written the weight.
    """
    casts: dict[Value, Node] = {}  # by the weight's next value
    for node in graph.nodes:
        is_copy = node.members[0].op == "cast" and all(m.op in COPYING_OPS for m in node.members)
        is_half = [value.dtype.itemsize for value in node.outputs] == [2]
        if is_copy and is_half and rewritable(node) and node.inputs[0] in graph.updates:
            casts.setdefault(graph.updates[node.inputs[0]], node)

    nodes, carried = [], {}
    for node in graph.nodes:
        is_update = node.op == FUSED_ELEMENTWISE and node.origin.phase == "update"
        if is_update and all(value.dtype == FLOAT32 for value in node.outputs):
            body, outputs = list(node.body), set(node.outputs)
            if copy := next((value for value in node.outputs if value in casts), None):
                cast = casts[copy]
                for member in cast.members:
                    source, copy = copy, Value(copy.shape, member.output.dtype)
                    body.append(
                        replace(member, inputs=(source,), outputs=(copy,), origin=node.origin)
                    )
                carried[cast.output] = copy
                outputs.add(copy)
            node = fused_node(FUSED_UPDATE, body, outputs.__contains__)
        nodes.append(node)
    return replace(graph.rewritten(nodes), carried=carried) if carried else graph
