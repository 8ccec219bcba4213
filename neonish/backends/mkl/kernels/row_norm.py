"""Layer normalisation."""

from __future__ import annotations

import math

import numpy as np

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import Layouts

_FIELDS = {
    "layer_norm": ("x", "weight", "bias", "y"),
    "layer_norm_grad": ("dy", "x", "weight", "dx", "dweight", "dbias"),
}


@KERNELS.register(*_FIELDS)
def layer_norm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    x, source, parts = node.inputs[0], backend.source("row_norm.c"), backend.threads
    require(x.dtype == np.float32, "it is not float32")
    width = x.shape[-1]
    sizes = {"rows": math.prod(x.shape[:-1]) if width else 0, "width": width, "parts": parts}

    def bind(o: Operands) -> list[Call]:
        buffers = dict(zip(_FIELDS[node.op], (*o.inputs, *o.outputs), strict=True))
        return [backend.call(source, node.op, partial=o.scratch, **buffers, **sizes, **node.attrs)]

    scratch_bytes = parts * 2 * width * 8 if node.op == "layer_norm_grad" else 0
    return Kernel(node.op, bind, scratch_bytes=scratch_bytes, sources=[source])
