"""The rewrites and fusions of `mkl`. Each fusion saves a trip of an image through memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from neonish.backends.codegen.expressions import is_supported
from neonish.backends.mkl import epilogue, widening
from neonish.backends.mkl.conv.problem import GRADIENTS, is_ours, prologue_of, read
from neonish.backends.mkl.row_sweep import can_be_member
from neonish.compiler import fuse_elementwise as elementwise
from neonish.compiler import fuse_norms_and_pools, pool_gradients, recompute
from neonish.compiler import fuse_row_updates as row_updates
from neonish.compiler import fuse_rows as rows
from neonish.compiler import save_slopes as slopes
from neonish.compiler.fuse_norms_and_pools import index_of, with_residual
from neonish.compiler.fusion import Matcher, fuse, in_running_order
from neonish.compiler.rows import Rows
from neonish.compiler.simplify import drop_dead_nodes
from neonish.core.graph import Graph, Node, Value

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend

FUSED_CONV = "fused_conv"  # see `_forward_chain` and `_backward_chain`

_MAKE_IMAGES = ("conv", "batch_norm", "max_pool", "avg_pool")  # how the ops' names begin
_PLAIN_2X2 = {
    "kernel_size": (2, 2),
    "stride": (2, 2),
    "padding": (0, 0),
    "dilation": (1, 1),
    "ceil_mode": False,
}


def passes(backend: MklBackend) -> list[Callable[[Graph], Graph]]:
    def fusible(node: Node) -> bool:
        return not backend.is_overridden(node)

    def shrink_pool_gradients(graph: Graph) -> Graph:
        return pool_gradients.shrink_pool_gradients(graph, fusible)

    def recompute_norms(graph: Graph) -> Graph:
        return recompute.recompute_norms(graph, fusible)

    def fuse_convolutions(graph: Graph) -> Graph:
        graph = _unpool_for_each_convolution(graph, backend.lanes)
        match = Matcher(graph, fusible)
        chains = [
            (_backward_chain if node.op in GRADIENTS else _forward_chain)(match, node)
            for node in graph.nodes
            if is_ours(node, backend.lanes) and fusible(node)
        ]
        chains = _with_prologues(graph, match, chains)
        graph = fuse(graph, [(FUSED_CONV, chain) for chain in chains if len(chain) > 1])
        return graph.rewritten(
            _with_all_it_stores(node) if node.op == FUSED_CONV else node for node in graph.nodes
        )

    def fuse_norms(graph: Graph) -> Graph:
        return fuse_norms_and_pools.fuse_norms(graph, fusible)

    def fuse_pools(graph: Graph) -> Graph:
        return fuse_norms_and_pools.fuse_pools(graph, fusible)

    def widen_weights_late(graph: Graph) -> Graph:
        return widening.widen_weights_late(graph, fusible)

    def save_slopes(graph: Graph) -> Graph:
        images = _images(graph)
        return slopes.save_slopes(graph, lambda node: fusible(node) and node.output not in images)

    def fuse_dense_layers(graph: Graph) -> Graph:
        return epilogue.fuse_dense_layers(graph, fusible)

    def fuse_rows(graph: Graph) -> Graph:
        images = _images(graph)

        def takes_part(node: Node) -> bool:
            # An optimizer's rule is one sweep already, which `fuse_row_updates` may need whole.
            is_left = node.output in images or node.origin.phase == "update"
            return not is_left and can_be_member(node) and fusible(node)

        return rows.fuse_rows(graph, takes_part)

    def fuse_elementwise(graph: Graph) -> Graph:
        return elementwise.fuse_elementwise(
            graph, lambda node: is_supported(node) and fusible(node), siblings=True
        )

    def fuse_row_updates(graph: Graph) -> Graph:
        return row_updates.fuse_row_updates(graph, fusible)

    rewrites = shrink_pool_gradients, put_weight_gradients_first, recompute_norms
    fusions = fuse_convolutions, fuse_norms, fuse_pools, fuse_rows, fuse_elementwise
    return [
        *rewrites,
        widen_weights_late,
        save_slopes,
        *fusions,
        fuse_dense_layers,
        fuse_row_updates,
    ]


def _images(graph: Graph) -> set[Value]:
    """The values that are best left in the blocked layout, which has no contiguous rows.

    One that would be converted at once is not, if converting its one blocked source does as well.
    """
    images: set[Value] = set()
    consumers = graph.consumers()
    for node in graph.nodes:
        if not any(member.op.startswith(_MAKE_IMAGES) for member in node.members):
            sources = images.intersection(node.inputs)
            if not sources or _needs_plain(node):
                continue
            readers = (reader for y in node.outputs for reader in consumers[y])
            if len(sources) == 1 and all(map(_needs_plain, readers)):
                continue
        images.update(value for value in node.outputs if value.ndim > 2)
    return images


def _needs_plain(node: Node) -> bool:
    return node.op in ("reshape", "transpose") or Rows.of(node) is not None


def _is_2x2(pool: Node) -> bool:
    return _PLAIN_2X2.items() <= pool.attrs.items()


def _forward_chain(match: Matcher, conv: Node) -> list[Node]:
    """A convolution with its batch statistics, or else with those of these that follow it:
    batch norm with known statistics, a residual, ReLU, 2x2 max pooling with its index, ReLU."""
    if moments := match.reader(conv.output, "batch_moments"):
        return [conv, *moments]
    chain = with_residual(match, [conv, *match.follower(conv, "batch_norm")], "relu")
    image = chain[-1].output
    can_pool = conv.op == "conv2d" and all(node.op != "add" for node in chain)
    if not (can_pool and match.is_read_only_by(image, "max_pool2d", "max_pool_index")):
        return chain
    if not (pool := match.reader(image, "max_pool2d", _is_2x2)):
        return chain
    rectified = [] if chain[-1].op == "relu" else match.follower(pool[0], "relu")
    return [*chain, *pool, *index_of(match, pool[0]), *rectified]


def _backward_chain(match: Matcher, gradient: Node) -> list[Node]:
    """A gradient of a convolution, with the unpooling before it. An input gradient also takes the
    addition and the ReLU gradient after it, and the sums for a bias or a batch norm."""
    dy = gradient.inputs[gradient.op == "conv_weight_grad"]
    unpool = match.private_source(dy, "max_pool_grad", _is_2x2)
    if gradient.op == "conv_weight_grad":
        return [*unpool, gradient]
    chain = with_residual(match, [*unpool, gradient], "relu_grad")
    dx = chain[-1].output
    sums = match.reader(
        dx, "batch_norm_param_grads", lambda n: n.inputs[0] is dx and n.inputs[1] is not dx
    )
    all_but_channels = (0, *range(2, dx.ndim))
    return chain + (sums or match.reader(dx, "sum", lambda n: n.attrs["axis"] == all_but_channels))


def _with_prologues(graph: Graph, match: Matcher, chains: list[list[Node]]) -> list[list[Node]]:
    """In training, let a convolution make its x from a batch norm and what follows that, and a
    weight gradient its dy. The image is still stored, but is in the cache for this first reader.
    """
    consumers, prologues = graph.consumers(), {}
    position = {node: i for i, node in enumerate(graph.nodes)}
    for norm in match.all("batch_norm", lambda node: node.attrs["training"]):
        members = with_residual(match, [norm], "relu")
        prologues["conv2d", members[-1].output] = members
    for gradient in match.all("batch_norm_input_grad"):
        prologues["conv_weight_grad", gradient.output] = [gradient]

    def prologue(first: Node, *epilogue: Node) -> list[Node]:
        image = first.inputs[first.op == "conv_weight_grad"]
        fits = len(consumers[image]) > 1 and all(node.op == "batch_moments" for node in epilogue)
        if not fits or (first.op, image) not in prologues or feeds_another_operand(first, image):
            return []
        return prologues.pop((first.op, image))

    def feeds_another_operand(conv: Node, image: Value) -> bool:
        """Is another operand, such as a dynamic filter, computed from the image?"""
        derived = {image}
        for node in graph.nodes[position[consumers[image][0]] : position[conv]]:
            if not derived.isdisjoint(node.inputs):
                derived.update(node.outputs)
        return sum(value in derived for value in conv.inputs) > 1

    return [prologue(*chain) + chain for chain in chains]


def _with_all_it_stores(node: Node) -> Node:
    """The kernel stores its images and statistics even if nothing outside it reads them, as when
    an input gradient is needed only for the sums that follow it. So they are outputs, too."""
    stored = [*read(node)[1].values(), *(last.output for last in prologue_of(node)[-1:])]
    unread = (value for value in stored if value not in node.inputs)
    return replace(node, outputs=tuple(dict.fromkeys((*node.outputs, *unread))))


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


def _unpool_for_each_convolution(graph: Graph, lanes: int) -> Graph:
    """Give both gradients of a convolution their own copy of the unpooling that they read."""
    makers, consumers = graph.producers(), graph.consumers()
    nodes = []
    for node in graph.nodes:
        if is_ours(node, lanes) and node.op in GRADIENTS:
            dy = node.inputs[node.op == "conv_weight_grad"]
            unpool = makers.get(dy)
            if (
                unpool
                and unpool.op == "max_pool_grad"
                and _is_2x2(unpool)
                and all(n.op in GRADIENTS and is_ours(n, lanes) for n in consumers[dy])
            ):
                nodes.append(replace(unpool, outputs=(Value(dy.shape, dy.dtype),)))
                node = node.substitute({dy: nodes[-1].output})
        nodes.append(node)
    return drop_dead_nodes(graph.rewritten(nodes))
