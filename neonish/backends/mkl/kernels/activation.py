"""Softmax and cross-entropy. The other activations are elementwise."""

from __future__ import annotations

import numpy as np

from neonish.backends.codegen.expressions import C_TYPES
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.reduce import around
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts

MOST_CLASSES = 1 << 30  # softmax.c counts them in ints


@KERNELS.register("softmax", "log_softmax", "cross_entropy", "cross_entropy_grad")
def softmax(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    x = node.inputs[0]
    require(x.dtype == np.float32, "it is not float32")
    labelled = node.op.startswith("cross_entropy")
    entry = node.op if labelled else "softmax"
    source = backend.source(
        "softmax.c", INDEX=C_TYPES[node.inputs[1].dtype.name] if labelled else "int"
    )
    require(not labelled or x.shape[-1] <= MOST_CLASSES, "it has more than 2^30 classes")
    ignore = node.attrs.get("ignore_index")
    arguments = around(x, node.attrs.get("axis", x.ndim - 1))
    arguments.update(logarithm=node.op == "log_softmax", ignore=-1 if ignore is None else ignore)

    def bind(o: Operands) -> list[Call]:
        inputs = dict(zip(("x", "labels", "dy"), o.inputs, strict=False))
        return [backend.call(source, entry, y=o.outputs[0], **inputs, **arguments)]

    return Kernel(entry, bind, sources=[source])
