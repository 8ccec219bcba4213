"""The rewrites and fusions of `mkl`. Each fusion saves a trip of an image through memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from neonish.backends.codegen.expressions import is_supported
from neonish.backends.mkl import channel_norms, epilogue, gemv_fusion, image_fusions, widening
from neonish.backends.mkl.conv import fusions as conv_fusions
from neonish.backends.mkl.conv import single_pixels
from neonish.backends.mkl.row_reduction import can_be_member
from neonish.compiler import fold_transposes as transposes
from neonish.compiler import fuse_elementwise as elementwise
from neonish.compiler import fuse_norms_and_pools, pool_gradients, recompute
from neonish.compiler import fuse_row_updates as row_updates
from neonish.compiler import fuse_rows as rows
from neonish.compiler import save_slopes as slopes
from neonish.compiler.rows import Rows
from neonish.core.graph import Graph, Node, Value

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend


def passes(backend: MklBackend) -> list[Callable[[Graph], Graph]]:
    def fusible(node: Node) -> bool:
        return not backend.is_overridden(node)

    def fold_transposes(graph: Graph) -> Graph:
        return transposes.fold_transposes(graph, fusible)

    def shrink_pool_gradients(graph: Graph) -> Graph:
        return pool_gradients.shrink_pool_gradients(graph, fusible)

    def recompute_norms(graph: Graph) -> Graph:
        return recompute.recompute_norms(graph, fusible)

    def single_pixels_as_dense(graph: Graph) -> Graph:
        return single_pixels.single_pixels_as_dense(graph, fusible)

    def broadcast_mean_gradients(graph: Graph) -> Graph:
        return single_pixels.broadcast_mean_gradients(graph, fusible)

    def fuse_images(graph: Graph) -> Graph:
        graph = channel_norms.fuse_channel_norms(graph, fusible, backend.lanes)
        return image_fusions.fuse_images(graph, fusible)

    def fuse_convolutions(graph: Graph) -> Graph:
        graph = conv_fusions.fuse_convolutions(graph, fusible, backend.lanes)
        return image_fusions.release_elementwise(graph)

    def fuse_pools(graph: Graph) -> Graph:
        return fuse_norms_and_pools.fuse_pools(graph, fusible)

    def widen_weights_late(graph: Graph) -> Graph:
        return widening.widen_weights_late(graph, fusible)

    def fuse_gemvs(graph: Graph) -> Graph:
        return gemv_fusion.fuse_gemvs(graph, fusible)

    def save_slopes(graph: Graph) -> Graph:
        return slopes.save_slopes(graph, fusible)

    def fuse_dense_layers(graph: Graph) -> Graph:
        return epilogue.fuse_dense_layers(graph, fusible)

    def fuse_rows(graph: Graph) -> Graph:
        images = _images(graph)

        def takes_part(node: Node) -> bool:
            # An optimizer's rule fuses by itself, and `fuse_row_updates` may need it whole.
            is_left = bool(node.body) or node.output in images or node.origin.phase == "update"
            return not is_left and can_be_member(node) and fusible(node)

        return rows.fuse_rows(graph, takes_part)

    def fuse_elementwise(graph: Graph) -> Graph:
        return elementwise.fuse_elementwise(
            graph, lambda node: is_supported(node) and fusible(node), siblings=True
        )

    def fuse_row_updates(graph: Graph) -> Graph:
        return row_updates.fuse_row_updates(graph, fusible)

    rewrites = shrink_pool_gradients, conv_fusions.put_weight_gradients_first, recompute_norms
    fusions = fuse_images, fuse_convolutions, fuse_pools, fuse_rows, fuse_elementwise
    return [
        fold_transposes,
        *rewrites,
        single_pixels_as_dense,
        broadcast_mean_gradients,
        widen_weights_late,
        fuse_gemvs,
        save_slopes,
        *fusions,
        fuse_dense_layers,
        fuse_row_updates,
    ]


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
