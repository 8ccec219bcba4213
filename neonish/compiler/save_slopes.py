"""Compute GELU's derivative in the forward pass, where the two share nearly all their work."""

from __future__ import annotations

from dataclasses import replace

from neonish.compiler.fusion import Test
from neonish.core.graph import Graph, Node, Value


def save_slopes(graph: Graph, allowed: Test) -> Graph:
    """Turn `gelu_grad(dy, x)` into `dy * slope`, with `slope = gelu_grad(1, x)` beside `gelu(x)`.

    The slope is kept for the backward pass in the place of x, so this takes no more memory.
    """
    consumers = graph.consumers()
    replaced: dict[Node, list[Node]] = {}
    for gelu in graph.nodes:
        if gelu.op != "gelu":
            continue
        x = gelu.inputs[0]
        *forward, gradient = consumers[x]  # a GELU that is recomputed is there twice
        if forward[-1:] != [gelu] or any(node.op != "gelu" for node in forward):
            continue
        if gradient.op != "gelu_grad" or gradient.inputs[0] is x or gradient.attrs != gelu.attrs:
            continue
        if allowed(gelu) and allowed(gradient):
            one, slope = Value((), x.dtype), Value(x.shape, x.dtype)
            constant = {"shape": (), "value": 1.0, "dtype": x.dtype.name}
            replaced[gelu] = [
                gelu,
                Node("full", (), (one,), constant, gelu.origin),
                Node("gelu_grad", (one, x), (slope,), gelu.attrs, gelu.origin),
            ]
            factors = gradient.inputs[0], slope
            replaced[gradient] = [replace(gradient, op="multiply", inputs=factors, attrs={})]
    return graph.rewritten(new for node in graph.nodes for new in replaced.get(node, [node]))
