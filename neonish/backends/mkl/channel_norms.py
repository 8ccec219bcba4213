"""Keep an image blocked through a layer norm over its channels, as in ConvNeXt."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from neonish.backends.mkl.long_sums import LONGEST_CHAIN
from neonish.compiler.fusion import Test, fused_node
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.graph import Graph, Node, Value

#: A transposition of each image to channels last, `layer_norm` or its gradient, and one back.
FUSED_CHANNEL_NORM = "fused_channel_norm"

_IMAGE_INPUTS = {"layer_norm": 1, "layer_norm_grad": 2}
_TO_LAST, _BACK = (0, 2, 3, 1), (0, 3, 1, 2)


def fuse_channel_norms(graph: Graph, fusible: Test, lanes: int) -> Graph:
    """Each fused node has its own copies of the transpositions before it."""
    norms = [node for node in graph.nodes if node.op in _IMAGE_INPUTS and node.output.ndim == 4]
    if not norms:
        return graph
    producers, consumers, results = graph.producers(), graph.consumers(), set(graph.results)

    def transposes(node: Node | None, axes: tuple[int, ...]) -> bool:
        return bool(
            node and node.op == "transpose" and node.attrs["axes"] == axes and fusible(node)
        )

    replaced: dict[Node, Node | None] = {}
    for norm in norms:
        y, images = norm.output, norm.inputs[: _IMAGE_INPUTS[norm.op]]
        if (
            fusible(norm)
            and y.dtype == np.float32
            and y.size
            and y.shape[-1] <= LONGEST_CHAIN * lanes
            and all(transposes(producers.get(x), _TO_LAST) for x in images)
            and y not in results
            and len(consumers[y]) <= 1
            and all(transposes(reader, _BACK) for reader in consumers[y])
        ):
            own = {x: Value(x.shape, x.dtype) for x in images}
            before = [
                replace(producers[x], outputs=(new,), origin=norm.origin) for x, new in own.items()
            ]
            outputs = {*norm.outputs[1:], *(reader.output for reader in consumers[y])}
            body = [*before, norm.substitute(own), *consumers[y]]
            replaced[norm] = fused_node(FUSED_CHANNEL_NORM, body, outputs.__contains__)
            replaced.update(dict.fromkeys(consumers[y]))
    nodes = filter(None, (replaced.get(node, node) for node in graph.nodes))
    return drop_dead_nodes(graph.rewritten(nodes))
