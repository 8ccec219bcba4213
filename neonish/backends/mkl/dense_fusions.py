"""Fuse a dense layer's product with what follows it, while its result is still in the cache."""

from __future__ import annotations

import numpy as np

from neonish.compiler.fusion import Matcher, Test, fuse
from neonish.core.graph import Graph, Node

#: `linear` with a bias or a ReLU or both, or a `matmul` with the gradient of a ReLU.
FUSED_DENSE = "fused_dense"
LEAST_GRADIENT_ROWS = 16  # with fewer, packing the weights costs more than the fusion saves


def fuse_dense_layers(graph: Graph, fusible: Test) -> Graph:
    match = Matcher(graph, fusible)
    chains = (
        (_forward_chain if node.op == "linear" else _backward_chain)(match, node)
        for node in graph.nodes
        if node.op in ("linear", "matmul") and _is_plain_work(node) and fusible(node)
    )
    return fuse(graph, [(FUSED_DENSE, chain) for chain in chains if len(chain) > 1])


def _is_plain_work(node: Node) -> bool:
    return all(value.dtype == np.float32 and value.size for value in node.inputs)


def _forward_chain(match: Matcher, linear: Node) -> list[Node]:
    y = linear.output

    def adds_a_bias(add: Node) -> bool:
        shapes = [value.shape for value in add.inputs if value is not y]
        return len(linear.inputs) == 2 and shapes == [y.shape[-1:]] and _is_plain_work(add)

    chain = [linear, *match.follower(linear, "add", adds_a_bias)]
    return chain + match.follower(chain[-1], "relu")


def _backward_chain(match: Matcher, product: Node) -> list[Node]:
    dy = product.output

    def gates_it(gradient: Node) -> bool:
        gate = gradient.inputs[1]
        return gate is not dy and gate.shape == dy.shape and _is_plain_work(gradient)

    if dy.ndim != 2 or dy.shape[0] < LEAST_GRADIENT_ROWS:
        return [product]
    return [product, *match.follower(product, "relu_grad", gates_it)]
