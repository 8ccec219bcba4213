"""Move work from the large side of a max pooling's gradient to the small side."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.graph import Graph, Node, Value
from neonish.ops.pool import MAX_POOLS


def shrink_pool_gradients(graph: Graph, rewritable: Callable[[Node], bool]) -> Graph:
    """Unpooling only moves each gradient to the place of its maximum, and fills in zeros. So:

    - a ReLU's mask can be applied before it, since the maxima are the pooled image itself;
    - the sums over each channel are the same before it.

    Then the image that was pooled is not needed in the backward pass, and need not be stored.
    """
    producers, consumers = graph.producers(), graph.consumers()

    def pooled_image(image: Value, index: Value) -> Value | None:
        finder = producers.get(index)
        if not finder or finder.op != "max_pool_index" or finder.inputs[0] is not image:
            return None
        pools = (n for n in consumers[image] if n.op in MAX_POOLS and n.attrs == finder.attrs)
        return next((pool.output for pool in pools if rewritable(pool)), None)

    nodes = []
    for node in graph.nodes:
        unpool = producers.get(node.inputs[0]) if node.inputs else None
        if unpool and unpool.op == "max_pool_grad" and rewritable(unpool) and rewritable(node):
            dy, index = unpool.inputs
            if node.op == "relu_grad" and (pooled := pooled_image(node.inputs[1], index)):
                masked = Value(dy.shape, dy.dtype)
                nodes.append(replace(node, inputs=(dy, pooled), outputs=(masked,)))
                node = replace(unpool, inputs=(masked, index), outputs=node.outputs)
                producers[node.output] = node
            elif node.op == "sum" and node.attrs["axis"] == (0, *range(2, dy.ndim)):
                node = replace(node, inputs=(dy,))
        nodes.append(node)
    return drop_dead_nodes(graph.rewritten(nodes))
