"""Rewrites for images of a single pixel, as after a global pooling or in squeeze-and-excite."""

from __future__ import annotations

import math

from neonish.backends.mkl.conv.problem import GRADIENTS
from neonish.compiler.fusion import Test
from neonish.core.graph import Graph, Node, Value
from neonish.core.layout import Shape
from neonish.core.op import OPS
from neonish.ops.conv import conv_values


def single_pixels_as_dense(graph: Graph, allowed: Test) -> Graph:
    """With so few rows, a dense GEMM reads the weights in place, where a convolution packs them."""

    def is_dense(node: Node) -> bool:
        if node.op not in ("conv2d", *GRADIENTS) or not allowed(node):
            return False
        is_whole = node.attrs["groups"] == 1 and not any(node.attrs["padding"])
        return is_whole and all(value.shape[2:] == (1, 1) for value in conv_values(node))

    return graph.rewritten(new for n in graph.nodes for new in (_dense(n) if is_dense(n) else [n]))


def _dense(conv: Node) -> list[Node]:
    def reshape(x: Value, shape: Shape, y: Value | None = None) -> Node:
        return Node("reshape", (x,), (y or Value(shape, x.dtype),), {"shape": shape}, conv.origin)

    views, y = [reshape(x, x.shape[:2]) for x in conv.inputs[:2]], conv.output
    first, second = (view.output for view in views)
    result = Value(y.shape[:2], y.dtype)
    if conv.op == "conv2d":
        gemm = Node("linear", (first, second, *conv.inputs[2:]), (result,), {}, conv.origin)
    else:
        is_weight_grad = conv.op == "conv_weight_grad"
        factors = (second, first) if is_weight_grad else (first, second)
        attrs = {"transpose_a": is_weight_grad, "transpose_b": False}
        gemm = Node("matmul", factors, (result,), attrs, conv.origin)
    return [*views, gemm, reshape(result, y.shape, y)]


def broadcast_mean_gradients(graph: Graph, allowed: Test) -> Graph:
    """A global average's gradient is a broadcast, which its elementwise reader need not store."""
    consumers = graph.consumers()

    def is_global(node: Node) -> bool:
        if node.op != "avg_pool_grad" or not allowed(node):
            return False
        is_whole = node.attrs["kernel_size"] == node.output.shape[2:] and not any(
            node.attrs["padding"]
        )
        readers = consumers[node.output]
        return is_whole and all(
            not reader.body and OPS[reader.op].elementwise for reader in readers
        )

    return graph.rewritten(
        new for n in graph.nodes for new in (_spread(n) if is_global(n) else [n])
    )


def _spread(gradient: Node) -> list[Node]:
    (dy,), dx, origin = gradient.inputs, gradient.output, gradient.origin
    count = gradient.attrs["divisor_override"] or math.prod(dx.shape[2:])
    divisor, share = Value((), dy.dtype), Value(dy.shape, dy.dtype)
    constant = {"shape": (), "value": float(count), "dtype": dy.dtype.name}
    return [
        Node("full", (), (divisor,), constant, origin),
        Node("divide", (dy, divisor), (share,), {}, origin),
        Node("broadcast_to", (share,), (dx,), {"shape": dx.shape}, origin),
    ]
