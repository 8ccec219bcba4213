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

MOST_CLASSES = 1 << 30  # cross_entropy.c counts them in ints


@KERNELS.register("softmax", "log_softmax")
def softmax(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (x,), source = node.inputs, backend.source("softmax.c")
    require(x.dtype == np.float32, "it is not float32")
    arguments = around(x, node.attrs["axis"]) | {"logarithm": node.op == "log_softmax"}

    def bind(o: Operands) -> list[Call]:
        return [backend.call(source, "softmax", x=o.inputs[0], y=o.outputs[0], **arguments)]

    return Kernel("softmax", bind, sources=[source])


@KERNELS.register("cross_entropy", "cross_entropy_grad")
def cross_entropy(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (x, labels, *_), ignore = node.inputs, node.attrs["ignore_index"]
    require(x.dtype == np.float32, "it is not float32")
    require(x.shape[-1] <= MOST_CLASSES, "it has more than 2^30 classes")
    source = backend.source("cross_entropy.c", INDEX=C_TYPES[labels.dtype.name])
    sizes = {"rows": labels.size, "length": x.shape[-1], "ignore": -1 if ignore is None else ignore}

    def bind(o: Operands) -> list[Call]:
        inputs = dict(zip(("x", "labels", "dy"), o.inputs, strict=False))
        return [backend.call(source, node.op, y=o.outputs[0], **inputs, **sizes)]

    return Kernel(node.op, bind, sources=[source])
