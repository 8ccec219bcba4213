"""The layouts that cuDNN's convolutions take, and the pass that packs filters into theirs."""

from __future__ import annotations

import math
from dataclasses import replace

from neonish.backends.gpu.source import MAX_ELEMENTS
from neonish.backends.gpu.walks import CHANNELS_LAST
from neonish.compiler.fusion import Matcher, Test, fuse
from neonish.core.graph import Graph, Node, Value
from neonish.core.layout import CONTIGUOUS, Layout
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, conv_values

FUSED_CONVERSION = "fused_conversion"  # a change of layout, with a cast before or after it
_READ_FILTERS = {*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, "conv_input_grad"}


def image_layout(node: Node) -> Layout:
    """Channels last. Grouped convolutions get no channel padding, which would shift the groups."""
    x, _, y = conv_values(node)
    whole = x.shape[1] % CHANNELS_LAST.block == 0 == y.shape[1] % CHANNELS_LAST.block
    return CHANNELS_LAST if whole or node.attrs["groups"] == 1 else Layout("channels_last")


def filter_layout(node: Node) -> Layout:
    return Layout("filters", CHANNELS_LAST.block if node.attrs["groups"] == 1 else 1)


def filters_fit(node: Node) -> bool:
    """True if a convolution's padded filters have at most `MAX_ELEMENTS` elements."""
    return math.prod(filter_layout(node).stored_shape(conv_values(node)[1].shape)) <= MAX_ELEMENTS


def pack_filters(graph: Graph, rewritable: Test) -> Graph:
    """Convert each filter once for both passes, and each gradient back, together with its cast.

    Kernel selection would insert these conversions too, but it runs after fusion.
    """
    nodes: list[Node] = []
    packed: dict[tuple[Value, Layout], Value] = {}
    for node in graph.nodes:
        if node.op in _READ_FILTERS and rewritable(node) and filters_fit(node):
            x, w, *bias = node.inputs
            if (key := (w, filter_layout(node))) not in packed:
                packed[key] = Value(w.shape, w.dtype)
                nodes.append(Node("convert", (w,), (packed[key],), {"layout": key[1]}, node.origin))
            nodes.append(replace(node, inputs=(x, packed[key], *bias)))
        elif node.op == "conv_weight_grad" and rewritable(node):
            made = (Value(node.output.shape, node.output.dtype),)
            nodes.append(replace(node, outputs=made))
            nodes.append(Node("convert", made, node.outputs, {"layout": CONTIGUOUS}, node.origin))
        else:
            nodes.append(node)

    graph = graph.rewritten(nodes)
    matcher = Matcher(graph, rewritable)

    def cast_of(conversion: Node) -> list[Node]:
        if conversion.attrs["layout"] == CONTIGUOUS:
            return matcher.follower(conversion, "cast")
        return matcher.private_source(conversion.inputs[0], "cast")

    pairs = ([node, *cast_of(node)] for node in matcher.all("convert"))
    return fuse(graph, [(FUSED_CONVERSION, pair) for pair in pairs if len(pair) == 2])
