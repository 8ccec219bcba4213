"""The rewrites and fusions of `mkl`. Each fusion saves a trip of an image through memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neonish.backends.codegen.expressions import is_supported
from neonish.backends.mkl import image_fusions
from neonish.backends.mkl.channel_norms import fuse_channel_norms
from neonish.backends.mkl.conv import fusions as conv_fusions
from neonish.backends.mkl.conv.single_pixels import broadcast_mean_gradients, single_pixels_as_dense
from neonish.backends.mkl.epilogue import fuse_dense_layers
from neonish.backends.mkl.gemv_fusion import fuse_gemvs
from neonish.backends.mkl.row_reduction import can_be_member
from neonish.backends.mkl.widening import widen_weights_late
from neonish.compiler import fuse_rows as rows
from neonish.compiler.fold_transposes import fold_transposes
from neonish.compiler.fuse_copies import fuse_copies
from neonish.compiler.fuse_elementwise import fuse_elementwise
from neonish.compiler.fuse_norms_and_pools import fuse_pools
from neonish.compiler.fuse_row_updates import fuse_row_updates
from neonish.compiler.fusion import Test
from neonish.compiler.passes import Pass, configured
from neonish.compiler.pool_gradients import shrink_pool_gradients
from neonish.compiler.recompute import recompute_activations
from neonish.compiler.rows import Rows
from neonish.compiler.save_slopes import save_slopes
from neonish.core.graph import Graph, Node, Value

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend


def passes(backend: MklBackend) -> list[Pass]:
    def fusible(node: Node) -> bool:
        return not backend.is_overridden(node)

    def is_elementwise(node: Node) -> bool:
        return is_supported(node) and fusible(node)

    return [
        configured(fold_transposes, fusible),
        configured(shrink_pool_gradients, fusible),
        conv_fusions.put_weight_gradients_first,
        configured(recompute_activations, fusible),
        configured(single_pixels_as_dense, fusible),
        configured(broadcast_mean_gradients, fusible),
        configured(widen_weights_late, fusible),
        configured(fuse_gemvs, fusible),
        configured(save_slopes, fusible),
        configured(fuse_images, fusible, backend.lanes),
        configured(fuse_convolutions, fusible, backend.lanes),
        configured(fuse_pools, fusible),
        configured(fuse_rows, fusible),
        configured(fuse_elementwise, is_elementwise, siblings=True),
        configured(fuse_dense_layers, fusible),
        configured(fuse_row_updates, fusible),
        configured(fuse_copies, fusible),
    ]


def fuse_images(graph: Graph, fusible: Test, lanes: int) -> Graph:
    return image_fusions.fuse_images(fuse_channel_norms(graph, fusible, lanes), fusible)


def fuse_convolutions(graph: Graph, fusible: Test, lanes: int) -> Graph:
    return image_fusions.release_elementwise(conv_fusions.fuse_convolutions(graph, fusible, lanes))


def fuse_rows(graph: Graph, fusible: Test) -> Graph:
    images = _images(graph)

    def takes_part(node: Node) -> bool:
        # An optimizer's rule fuses by itself, and `fuse_row_updates` may need it whole.
        is_left = bool(node.body) or node.output in images or node.origin.phase == "update"
        return not is_left and can_be_member(node) and fusible(node)

    return rows.fuse_rows(graph, takes_part)


def _images(graph: Graph) -> set[Value]:
    """The values that are best left in the blocked layout, which has no contiguous rows.

    A value is left out if it has one blocked input and all its readers need it contiguous, since
    converting that input costs no more.
    """
    images: set[Value] = set()
    consumers = graph.consumers()
    for node in graph.nodes:
        if not image_fusions.makes_images(node):
            sources = images.intersection(node.inputs)
            if not sources or _needs_contiguous(node):
                continue
            readers = (reader for y in node.outputs for reader in consumers[y])
            if len(sources) == 1 and all(map(_needs_contiguous, readers)):
                continue
        images.update(value for value in node.outputs if value.ndim > 2)
    return images


def _needs_contiguous(node: Node) -> bool:
    return node.op in ("reshape", "transpose") or Rows.of(node) is not None
