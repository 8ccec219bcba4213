"""Softmax and cross-entropy. The other activations are elementwise."""

from __future__ import annotations

import numpy as np

from neonish.backends.codegen.expressions import C_TYPES
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.reduce import around
from neonish.backends.mkl.kernels.rows import from_formula
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import exp, log

MOST_CLASSES = 1 << 30  # cross_entropy.c counts them in ints


@KERNELS.register("softmax", "log_softmax")
def softmax(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (x,), logarithm = node.inputs, node.op == "log_softmax"
    arguments = around(x, node.attrs["axis"]) | {"logarithm": logarithm}
    if arguments["inner"] == 1:
        formula = _log_softmax if logarithm else _softmax
        return from_formula(backend, node, arguments["length"], formula)
    require(x.dtype == np.float32, "it is not float32")
    source = backend.source("softmax.c")

    def bind(o: Operands) -> list[Call]:
        return [backend.call(source, "softmax", x=o.inputs[0], y=o.outputs[0], **arguments)]

    return Kernel("softmax", bind, sources=[source])


def _softmax(x: Tensor, axis: int) -> Tensor:
    weights = exp(x - x.max(1, keepdims=True))
    return weights * (1 / weights.sum(1, keepdims=True))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    gaps = x - x.max(1, keepdims=True)
    return gaps - log(exp(gaps).sum(1, keepdims=True))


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

    in_place = frozenset([(0, 0)] if node.op == "cross_entropy_grad" else [])
    return Kernel(node.op, bind, in_place=in_place, sources=[source])
