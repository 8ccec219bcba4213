"""Group the linear layers of a few rows that read their weights in place: see `c/gemv.c`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from neonish.backends.mkl.widening import is_widening
from neonish.compiler.fusion import Test, fuse
from neonish.core.dtypes import FLOAT32
from neonish.core.graph import Graph, Node, Value
from neonish.ops.cached_attention import CACHED_ATTENTION
from neonish.ops.quantized import DEQUANTIZE, ROUND_TO_INT16

#: Linear layers with one input, each after the widening of its weights if it has one. With int8
#: weights, that input is first rounded.
FUSED_GEMV = "fused_gemv"
MOST_MATRICES = 4  # gemv.c's
MOST_ROWS = 12  # with more, widening the weights for the GEMM pays (measured on Zen 3)


def fuse_gemvs(graph: Graph, fusible: Test) -> Graph:
    """Weights in bfloat16 always take part, and those in float32 or int8 only in generation.

    Elsewhere float32 weights are often in the cache, and int8 keeps its exact activations.
    """
    is_generating = any(node.op == CACHED_ATTENTION for node in graph.nodes)
    given, producers, consumers = set(graph.inputs), graph.producers(), graph.consumers()
    siblings: defaultdict[Hashable, list[list[Node]]] = defaultdict(list)
    for node in filter(_has_few_rows, graph.nodes):
        x, weight, *bias = node.inputs
        widening = producers.get(weight)
        if widening and not (is_widening(widening) and given.issuperset(widening.inputs)):
            continue
        chain, kind = ([widening, node], widening.op) if widening else ([node], None)
        is_private = not widening or (consumers[weight] == [node] and weight not in graph.results)
        if (is_generating or kind == "cast") and is_private and all(map(fusible, chain)):
            is_independent = given.issuperset(bias)  # no sibling makes it
            siblings[(x, kind, node.origin) if is_independent else node].append(chain)

    groups = []
    replaced: dict[Node, list[Node]] = {}
    for chains in siblings.values():
        for i in range(0, len(chains), MOST_MATRICES):
            members = [member for chain in chains[i : i + MOST_MATRICES] for member in chain]
            if members[0].op == DEQUANTIZE:
                x = members[1].inputs[0]
                rounded = Value(x.shape, x.dtype)
                rounding = Node(ROUND_TO_INT16, (x,), (rounded,), origin=members[1].origin)
                replaced |= {member: [member.substitute({x: rounded})] for member in members}
                replaced[members[0]].insert(0, rounding)
                members = [new for member in members for new in replaced[member]]
            groups.append((FUSED_GEMV, members))
    return fuse(graph.rewritten(n for old in graph.nodes for n in replaced.get(old, [old])), groups)


def _has_few_rows(node: Node) -> bool:
    if node.op != "linear" or not all(v.size and v.dtype == FLOAT32 for v in node.inputs):
        return False
    return node.inputs[0].size <= MOST_ROWS * node.inputs[0].shape[-1]
