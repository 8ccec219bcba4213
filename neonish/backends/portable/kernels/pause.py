"""A pause computes nothing: the host reads its inputs and writes its outputs."""

from __future__ import annotations

from neonish.backends.base import Backend
from neonish.backends.portable import KERNELS
from neonish.compiler.kernel import Kernel
from neonish.core.graph import Node
from neonish.core.layout import Layout


@KERNELS.register("pause")
def pause(backend: Backend, node: Node, offered: tuple[Layout, ...]) -> Kernel:
    return Kernel("pause", lambda operands: [])
