"""Fuse each convolution with an epilogue, a 2x2 pooling or its gradient, and a prologue.

The body of a fused convolution is in this order: prologue, unpooling, convolution, epilogue,
pooling with its index, ReLU. Each fusion moves a node only past others that are independent of it,
so none makes a cycle.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from neonish.backends.mkl.conv.problem import GRADIENTS, convolution_of, has_own_kernel, prologue_of
from neonish.backends.mkl.image_code import REDUCTIONS, image_shape, sums_each_plane
from neonish.backends.mkl.image_fusions import FUSED_IMAGE
from neonish.compiler.fuse_norms_and_pools import index_of
from neonish.compiler.fusion import Matcher, Test, fuse, in_running_order
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.graph import Graph, Node, Value
from neonish.ops.conv import conv_values

FUSED_CONV = "fused_conv"

_POOL_2X2 = {
    "kernel_size": (2, 2),
    "stride": (2, 2),
    "padding": (0, 0),
    "dilation": (1, 1),
    "ceil_mode": False,
}


def fuse_convolutions(graph: Graph, fusible: Test, lanes: int) -> Graph:
    """Runs after `fuse_images`, whose nodes become the epilogues and the prologues."""

    def takes_part(node: Node) -> bool:
        return node.op == FUSED_CONV or (has_own_kernel(node, lanes) and fusible(node))

    if not any(map(takes_part, graph.nodes)):
        return graph
    graph = _unpool_for_each_convolution(graph, lanes)
    graph = _fused(graph, _epilogues(graph, takes_part))
    graph = _fused(graph, _poolings(graph, takes_part, fusible))
    graph = _fused(graph, _prologues(graph, takes_part))
    zeros = _shares_of_zeros(graph)
    trained = {_filters(m) for n in graph.nodes for m in n.members if m.op == "conv_weight_grad"}
    return graph.rewritten(
        _with_hints(n, zeros, trained) if takes_part(n) else n for n in graph.nodes
    )


def put_weight_gradients_first(graph: Graph) -> Graph:
    """Run each before its input gradient, which is then the last to read x and can overwrite it."""
    consumers = graph.consumers()
    order: dict[Node, None] = {}
    for node in graph.nodes:
        if node.op == "conv_input_grad":
            siblings = (n for n in consumers[node.inputs[0]] if n.op == "conv_weight_grad")
            order.update(dict.fromkeys(siblings))
        order[node] = None
    return graph.rewritten(in_running_order(order))


def _fused(graph: Graph, chains: Iterable[Sequence[Node]]) -> Graph:
    """Each chain as one node. A body holds only table ops, so fused members are flattened."""

    def flattened(node: Node) -> Node:
        return replace(node, body=tuple(m for part in node.body for m in part.members))

    graph = fuse(graph, [(FUSED_CONV, chain) for chain in chains if len(chain) > 1])
    return graph.rewritten(flattened(n) if n.op == FUSED_CONV else n for n in graph.nodes)


def _epilogues(graph: Graph, takes_part: Test) -> Iterable[Sequence[Node]]:
    """Pair each convolution with a fused image node that reads it.

    Either that node is the only reader, and the convolution moves down to it, or it needs no later
    value, and moves up.
    """
    consumers, taken = graph.consumers(), set()
    made_at = {value: i for i, node in enumerate(graph.nodes) for value in node.outputs}
    for conv in reversed(graph.nodes):  # if one node reads several, the last is fused
        if not takes_part(conv) or conv.op == "conv_weight_grad":
            continue
        y = conv.output
        for reader in consumers[y]:
            if (
                reader.op == FUSED_IMAGE
                and reader not in taken
                and (image_shape(reader.body[-1]), reader.origin.phase)
                == (y.shape, conv.origin.phase)
                and not any(map(sums_each_plane, reader.body))
                and (
                    len(consumers[y]) == 1
                    or all(made_at.get(x, -1) <= made_at[y] for x in reader.inputs)
                )
            ):
                taken.add(reader)
                yield conv, reader
                break


def _is_2x2(pool: Node) -> bool:
    return _POOL_2X2.items() <= pool.attrs.items()


def _poolings(graph: Graph, takes_part: Test, fusible: Test) -> Iterable[Sequence[Node]]:
    """Pair a gradient with the unpooling before it, and a convolution with the pooling after it."""
    match = Matcher(graph, lambda node: node.op == FUSED_IMAGE or fusible(node))
    for node in filter(takes_part, graph.nodes):
        conv, image = convolution_of(node), node.output
        if conv.op in GRADIENTS:
            dy = conv.inputs[conv.op == "conv_weight_grad"]
            if sum(member.inputs.count(dy) for member in node.members) == 1:
                yield *match.private_source(dy, "max_pool_grad", _is_2x2), node
            continue
        others = {x for member in node.members[1:] for x in member.inputs}.intersection(node.inputs)
        if (
            conv.op == "conv2d"
            and node.outputs == (node.members[-1].output,)
            and all(value.shape != image.shape for value in others)
            and image.shape == conv.output.shape
            and match.is_read_only_by(image, "max_pool2d", "max_pool_index")
            and (pool := match.reader(image, "max_pool2d", _is_2x2))
        ):
            relu = match.follower(
                pool[0], FUSED_IMAGE, lambda n: [m.op for m in n.body] == ["relu"]
            )
            yield node, *pool, *index_of(match, pool[0]), *relu


def _prologues(graph: Graph, takes_part: Test) -> Iterable[Sequence[Node]]:
    """Fuse the producer of a convolution's x, or a weight gradient's dy, into that first reader.

    The image is still stored, but is in the cache for this first reader.
    """
    consumers = graph.consumers()
    position = {node: i for i, node in enumerate(graph.nodes)}
    for source in graph.nodes:
        if source.op != FUSED_IMAGE or any(member.op in REDUCTIONS for member in source.body):
            continue
        readers = (reader for y in source.outputs for reader in consumers[y])
        node = min(readers, key=position.__getitem__, default=source)
        if not takes_part(node) or node.origin.phase != source.origin.phase:
            continue
        conv = convolution_of(node)
        image = conv.inputs[conv.op == "conv_weight_grad"]
        read = [x for member in node.members for x in member.inputs if x in source.outputs]
        is_pooled = any(member.op.startswith("max_pool") for member in node.members)
        if conv.op in ("conv2d", "conv_weight_grad") and read == [image] and not is_pooled:
            yield source, node


def _shares_of_zeros(graph: Graph) -> dict[Value, float]:
    """The expected share of zeros in each value that has those of a ReLU.

    It is a half, and less after each identity shortcut, which adds what is never negative. As in a
    random walk that is held above zero, it falls with the root of the number of ReLUs.
    """
    relus: dict[Value, int] = {}  # how many lie behind a ReLU's result, or behind a sum with one
    zeros: dict[Value, float] = {}
    for member in (member for node in graph.nodes for member in node.members):
        behind = max((relus.get(x, 0) for x in member.inputs), default=0)
        if member.op == "add":
            relus[member.output] = behind
        elif member.op == "relu":
            relus[member.output] = behind + 1
            zeros[member.output] = 0.5 / math.sqrt(behind + 1)
        elif member.op == "relu_grad":
            zeros[member.output] = 0.5
        elif member.op in ("multiply", "dropout"):
            zeros[member.output] = max(zeros.get(x, 0) for x in member.inputs)
    return zeros


def _filters(conv: Node) -> Hashable:
    """A key that is equal for a convolution and its gradients."""
    return conv.origin.layers, conv_values(conv)[1].shape


def _with_hints(node: Node, zeros: dict[Value, float], trained: set[Hashable]) -> Node:
    """Add the hints that affect the choice of a method, and make a prologue's result an output."""
    conv = convolution_of(node)
    hints = {"x_zeros": zeros.get(conv.inputs[0], 0), "is_trained": _filters(conv) in trained}
    if any(hints.values()):
        node = replace(node, op=FUSED_CONV, attrs=hints, body=node.members)
    made = (x for member in prologue_of(node) for x in member.outputs if x in conv.inputs)
    outputs = tuple(dict.fromkeys((*node.outputs, *made)))
    return node if outputs == node.outputs else replace(node, outputs=outputs)


def _unpool_for_each_convolution(graph: Graph, lanes: int) -> Graph:
    """Give both gradients of a convolution their own copy of the unpooling that they read."""
    producers, consumers = graph.producers(), graph.consumers()
    nodes = []
    for node in graph.nodes:
        if has_own_kernel(node, lanes) and node.op in GRADIENTS:
            dy = node.inputs[node.op == "conv_weight_grad"]
            unpool = producers.get(dy)
            if (
                unpool
                and unpool.op == "max_pool_grad"
                and _is_2x2(unpool)
                and all(n.op in GRADIENTS and has_own_kernel(n, lanes) for n in consumers[dy])
            ):
                nodes.append(replace(unpool, outputs=(Value(dy.shape, dy.dtype),)))
                node = node.substitute({dy: nodes[-1].output})
        nodes.append(node)
    return drop_dead_nodes(graph.rewritten(nodes))
