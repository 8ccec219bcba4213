"""Random words, from which noise is made."""

from __future__ import annotations

import math

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts


@KERNELS.register("random_bits")
def random_bits(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    source, y = backend.source("random_bits.c"), node.output
    sizes = {"size": y.size, "row_size": math.prod(y.shape[1:])}

    def bind(o: Operands) -> list[Call]:
        buffers = {"state": o.inputs[0], "first_row": o.inputs[1], "bits": o.outputs[0]}
        return [backend.call(source, "random_bits", **buffers, **sizes)]

    return Kernel("philox", bind, sources=[source])
