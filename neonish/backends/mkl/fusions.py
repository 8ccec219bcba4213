"""The rewrites and fusions of `mkl`, in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from neonish.backends.codegen.expressions import is_supported
from neonish.compiler import fuse_elementwise as elementwise
from neonish.core.graph import Graph, Node

if TYPE_CHECKING:
    from neonish.backends.mkl.backend import MklBackend


def passes(backend: MklBackend) -> list[Callable[[Graph], Graph]]:
    def generated(node: Node) -> bool:
        return is_supported(node) and not backend.is_overridden(node)

    def fuse_elementwise(graph: Graph) -> Graph:
        return elementwise.fuse_elementwise(graph, generated)

    return [fuse_elementwise]
