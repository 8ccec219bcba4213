"""The backend's graph passes, in order."""

from __future__ import annotations

from dataclasses import replace

from neonish.backends.base import Backend
from neonish.backends.codegen.expressions import is_supported
from neonish.backends.gpu.filters import FUSED_CONVERSION, pack_filters
from neonish.backends.gpu.source import CUDA_TYPES
from neonish.compiler.carry_copies import FUSED_UPDATE, carry_copies
from neonish.compiler.fuse_elementwise import fuse_elementwise
from neonish.compiler.fuse_horizontally import fuse_horizontally
from neonish.compiler.fuse_norms_and_pools import fuse_norms, fuse_pools
from neonish.compiler.fusion import Matcher, Test, fuse
from neonish.compiler.lower_precision import lower_precision
from neonish.compiler.passes import Pass, configured
from neonish.compiler.pool_gradients import shrink_pool_gradients
from neonish.core.dtypes import half_type
from neonish.core.graph import Graph, Node, Value
from neonish.ops.conv import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS

FUSED_PARAM_GRADS = "fused_param_grads"


def in_order(backend: Backend) -> list[Pass]:
    def rewritable(node: Node) -> bool:
        return not backend.is_overridden(node)

    def fusible(node: Node) -> bool:
        return rewritable(node) and is_supported(node, CUDA_TYPES)

    def shares_a_launch(node: Node) -> bool:
        is_flat = node.op in ("convert", FUSED_CONVERSION, FUSED_UPDATE) or fusible(node)
        return is_flat and rewritable(node) and node.output.size > 0

    dtype = half_type(backend.precision)
    # If the user has overridden `add`, biases must not be routed through that override.
    splits = [] if "add" in backend.overrides else [configured(split_biases, rewritable)]
    return [
        *splits,
        configured(shrink_pool_gradients, rewritable),
        *([] if dtype is None else [configured(lower_precision, dtype, rewritable)]),
        configured(pack_filters, rewritable),
        configured(fuse_pools, rewritable),
        configured(fuse_norms, rewritable),
        configured(fuse_param_grads, rewritable),
        configured(fuse_elementwise, fusible),
        configured(carry_copies, rewritable),
        configured(fuse_horizontally, shares_a_launch),
    ]


def split_biases(graph: Graph, rewritable: Test) -> Graph:
    """Split the bias of a GEMM or convolution off as an `add`, to be fused with the activation.

    The libraries' own fused ReLUs are not used, because they may not propagate NaN.
    """
    nodes = []
    for node in graph.nodes:
        biased = node.op in ("linear", *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
        if not (biased and len(node.inputs) == 3 and rewritable(node)):
            nodes.append(node)
            continue
        y, bias = node.output, node.inputs[2]
        unbiased = Value(y.shape, y.dtype)
        nodes.append(replace(node, inputs=node.inputs[:2], outputs=(unbiased,)))
        if node.op != "linear":
            column = Value(bias.shape + (1,) * (y.ndim - 2), bias.dtype)
            nodes.append(Node("reshape", (bias,), (column,), {"shape": column.shape}, node.origin))
            bias = column
        nodes.append(Node("add", (unbiased, bias), (y,), origin=node.origin))
    return graph.rewritten(nodes)


def fuse_param_grads(graph: Graph, rewritable: Test) -> Graph:
    """Fuse the division of batch norm's two gradient sums by their count into the reduction."""
    matcher = Matcher(graph, rewritable)

    def division_of(total: Value, sums: Node) -> list[Node]:
        def fits(node: Node) -> bool:
            return node.origin == sums.origin and not node.inputs[1].shape

        return matcher.reader(total, "divide", fits)

    groups = []
    for sums in matcher.all("batch_norm_param_grads"):
        divisions = [node for total in sums.outputs for node in division_of(total, sums)]
        if len(divisions) == 2 and divisions[0].inputs[1] is divisions[1].inputs[1]:
            groups.append((FUSED_PARAM_GRADS, [sums, *divisions]))
    return fuse(graph, groups)
