"""Compute some activations again for the backward pass, instead of keeping them until then."""

from __future__ import annotations

from dataclasses import replace

from neonish.compiler.fusion import Test
from neonish.core.graph import Graph, Node, Value
from neonish.core.op import OPS

#: With fewer bytes of normalised activations than this, the time matters more than the memory.
LEAST_BYTES = 256 << 20
#: A plan that pauses holds its arena beside its caller's memory, once for each call that waits.
LEAST_PAUSED_BYTES = 16 << 20


def recompute_norms(graph: Graph, allowed: Test) -> Graph:
    """Repeat each batch norm and its activation just before the first gradient that reads that.

    The batch norm's own gradient needs its input anyway, so this keeps one image instead of two.
    """
    chains = _chains(graph, allowed)
    least = LEAST_PAUSED_BYTES if any(n.op == "pause" for n in graph.nodes) else LEAST_BYTES
    if sum(y.nbytes() for y, node in chains.items() if node.op == "batch_norm") < least:
        return graph
    # What lies within a chain is never stored, or is left to the fusions to repeat.
    forward = (node for node in graph.nodes if node.origin.phase == "fprop")
    outside = (node for node in forward if chains.keys().isdisjoint(node.outputs))
    stored = {x for node in outside for x in node.inputs if x in chains}
    nodes: list[Node] = []
    again: dict[Value, Value] = {}

    def repeated(y: Value) -> Value:
        if y in chains and y not in again:
            inputs = tuple(map(repeated, chains[y].inputs))
            again[y] = Value(y.shape, y.dtype)
            nodes.append(replace(chains[y], inputs=inputs, outputs=(again[y],)))
        return again.get(y, y)

    for node in graph.nodes:
        if node.origin.phase == "bprop" and node.op != "max_pool_index":  # which fuses forward
            node = node.substitute({x: repeated(x) for x in node.inputs if x in stored})
        nodes.append(node)
    return graph.rewritten(nodes)


def _chains(graph: Graph, allowed: Test) -> dict[Value, Node]:
    """Each batch norm of training, and the elementwise nodes that depend on no other image."""
    chains: dict[Value, Node] = {}
    norms: dict[Value, Value] = {}  # for each value of a chain, the first
    for node in graph.nodes:
        if node.body or node.origin.phase != "fprop" or not allowed(node):
            continue
        if node.op == "batch_norm" and node.attrs["training"] and node.inputs[0] not in chains:
            chains[node.output], norms[node.output] = node, node.output
        elif OPS[node.op].elementwise:
            sources = {norms.get(x) for x in node.inputs if x.shape == node.output.shape}
            if len(sources) == 1 and (norm := sources.pop()):
                chains[node.output], norms[node.output] = node, norm
    return chains
