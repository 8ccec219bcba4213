"""Compute some activations again for the backward pass, instead of keeping them until then."""

from __future__ import annotations

from dataclasses import replace

from neonish.compiler.fusion import Matcher, Test
from neonish.core.graph import Graph, Node, Value

#: With fewer bytes of normalised activations than this, the time matters more than the memory.
LEAST_BYTES = 256 << 20


def recompute_norms(graph: Graph, allowed: Test) -> Graph:
    """Repeat each batch norm and its ReLU just before the first gradient that reads their result.

    The batch norm's own gradient needs its input anyway, so this keeps one image instead of two.
    """
    match = Matcher(graph, allowed)
    norms = match.all("batch_norm", lambda norm: norm.attrs["training"])
    if sum(norm.output.nbytes() for norm in norms) < LEAST_BYTES:
        return graph
    pairs = {relu.output: (norm, relu) for norm in norms for relu in match.follower(norm, "relu")}
    nodes: list[Node] = []
    again: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.origin.phase == "bprop" and node.op != "max_pool_index":  # which fuses forward
            for value in node.inputs:
                if value in pairs and value not in again:
                    nodes += _repeated(*pairs[value])
                    again[value] = nodes[-1].output
            node = node.substitute(again)
        nodes.append(node)
    return graph.rewritten(nodes)


def _repeated(norm: Node, relu: Node) -> list[Node]:
    normed, rectified = (Value(node.output.shape, node.output.dtype) for node in (norm, relu))
    return [replace(norm, outputs=(normed,)), replace(relu, inputs=(normed,), outputs=(rectified,))]
