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

_CHEAP, _REARRANGING = ("layer_norm", "gelu"), ("reshape", "transpose")


def recompute_activations(graph: Graph, allowed: Test) -> Graph:
    """Repeat cheap nodes just before the first gradient that reads their results.

    A norm's or a GELU's own gradient needs its input anyway, so this keeps one tensor, not two.
    """
    pauses = any(node.op == "pause" for node in graph.nodes)
    chains = _batch_norm_chains(graph, allowed)
    if _bytes_of(chains, "batch_norm") < (LEAST_PAUSED_BYTES if pauses else LEAST_BYTES):
        chains = {}
    if pauses:
        # The gradients move into the memory that activations leave, and may need all of it.
        others, gradient_bytes = (
            _other_chains(graph, allowed),
            sum(map(Value.nbytes, graph.outputs)),
        )
        if _bytes_of(others, *_CHEAP, "concatenate") >= max(LEAST_PAUSED_BYTES, gradient_bytes):
            chains |= others
    if not chains:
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


def _bytes_of(chains: dict[Value, Node], *ops: str) -> int:
    return sum(y.nbytes() for y, node in chains.items() if node.op in ops)


def _other_chains(graph: Graph, allowed: Test) -> dict[Value, Node]:
    """Layer norms, GELUs and growing concatenations, and the nodes that rearrange their results."""
    consumers = graph.consumers()

    def grows(node: Node) -> bool:
        """As in a DenseNet, whose concatenations share all their parts but the newest."""
        joins = (sum(one.op == node.op for one in consumers[x]) for x in node.inputs[:-1])
        return node.op == "concatenate" and min(joins, default=0) > 1

    chains: dict[Value, Node] = {}
    for node in graph.nodes:
        if node.origin.phase == "fprop" and allowed(node):
            is_first = chains.keys().isdisjoint(node.inputs)
            if (node.op in _CHEAP or grows(node)) if is_first else node.op in _REARRANGING:
                chains[node.output] = node
    return chains


def _batch_norm_chains(graph: Graph, allowed: Test) -> dict[Value, Node]:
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
