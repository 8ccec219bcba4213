"""Keep weights that are stored in bfloat16 or int8 in that type until the moment they are used."""

from __future__ import annotations

from dataclasses import replace

from neonish.compiler.fusion import Test
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.dtypes import FLOAT32, is_bfloat16
from neonish.core.graph import Graph, Node, Value
from neonish.ops.quantized import DEQUANTIZE


def is_widening(node: Node) -> bool:
    """True if the node converts bfloat16, or int8 with bfloat16 scales, to float32."""
    if node.op not in ("cast", DEQUANTIZE):
        return False
    return node.output.dtype == FLOAT32 and is_bfloat16(node.inputs[-1].dtype)


def widen_weights_late(graph: Graph, fusible: Test) -> Graph:
    """Give each reader of widened weights a widening of its own, right before it.

    So the float32 form of at most one matrix exists at a time, also in a backward pass.
    """
    given = set(graph.inputs)
    widenings = {
        node.output: node
        for node in graph.nodes
        if is_widening(node) and given.issuperset(node.inputs) and fusible(node)
    }
    if not widenings:
        return graph
    nodes: list[Node] = []
    for node in graph.nodes:
        own = {
            v: replace(widenings[v], outputs=(Value(v.shape, v.dtype),))
            for v in node.inputs
            if v in widenings
        }
        nodes += [*own.values(), node.substitute({v: copy.output for v, copy in own.items()})]
    return drop_dead_nodes(graph.rewritten(nodes))
