"""Keep weights that are stored in bfloat16 or int8 in that type until the moment they are used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from neonish.compiler.fusion import Test, fuse
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.dtypes import FLOAT32, is_bfloat16
from neonish.core.graph import Graph, Node, Value
from neonish.ops.quantized import DEQUANTIZE

#: Linear layers with one input of a few rows, each after the widening of its weights.
FUSED_GEMV = "fused_gemv"
MOST_MATRICES = 4  # widening.c's
MOST_ROWS = 12  # with more, widening the weights for the GEMM pays (measured on Zen 3)


def is_widening(node: Node) -> bool:
    """Does it make float32 rows of bfloat16, or of int8 with scales in bfloat16?"""
    if node.op not in ("cast", DEQUANTIZE):
        return False
    return node.output.dtype == FLOAT32 and is_bfloat16(node.inputs[-1].dtype)


def widen_weights_late(graph: Graph, fusible: Test) -> Graph:
    """Give each reader of widened weights a widening of its own, and fuse those of a GEMV.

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
    siblings: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        own = {
            v: replace(widenings[v], outputs=(Value(v.shape, v.dtype),))
            for v in node.inputs
            if v in widenings
        }
        reader = node.substitute({v: widening.output for v, widening in own.items()})
        nodes += [*own.values(), reader]
        if _is_gemv(node) and list(own) == [node.inputs[1]] and fusible(node):
            widening = own[node.inputs[1]]
            is_independent = given.issuperset(node.inputs[2:])  # no sibling makes its bias
            key = (node.inputs[0], widening.op, node.origin) if is_independent else node
            siblings[key] += [widening, reader]
    groups = [
        (FUSED_GEMV, members[i : i + 2 * MOST_MATRICES])
        for members in siblings.values()
        for i in range(0, len(members), 2 * MOST_MATRICES)
    ]
    return fuse(drop_dead_nodes(graph.rewritten(nodes)), groups)


def _is_gemv(node: Node) -> bool:
    if node.op != "linear" or not all(value.size for value in node.inputs):
        return False
    return node.inputs[0].size <= MOST_ROWS * node.inputs[0].shape[-1]
