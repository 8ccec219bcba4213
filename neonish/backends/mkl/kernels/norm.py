"""Batch normalisation."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neonish.backends.mkl import dnnl
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.dnnl import Arg
from neonish.backends.mkl.dnnl_kernel import dnnl_kernel
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.fuse_norms_and_pools import FUSED_NORM
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import PLAIN, Layout, Layouts, ceil_div

_FIELDS = {  # of norm.c, for each op's inputs and outputs
    "batch_moments": (("x",), ("mean", "var")),
    "batch_norm": (("x", "mean", "var", "weight", "bias"), ("y",)),
    "batch_norm_param_grads": (("dy", "x", "mean", "var"), ("dweight", "dbias")),
    "batch_norm_input_grad": (("dy", "x", "mean", "var", "weight", "dweight", "dbias"), ("y",)),
}


def sums_bytes(backend: MklBackend, channels: int) -> int:
    """Room for the `sums` of statistics.h: each thread's, for each block of channels."""
    return backend.threads * ceil_div(channels, backend.lanes) * (16 * backend.lanes + 64)


def read_norm(
    backend: MklBackend, members: Sequence[Node]
) -> tuple[dict[str, Value], dict[str, Any]]:
    """The value behind each of norm.c's pointers, and its other arguments."""
    main, *followers = members
    x = main.inputs[0]
    require(x.dtype == np.float32, "it is not float32")
    input_names, output_names = _FIELDS[main.op]
    pointers = dict(zip(input_names, main.inputs, strict=True))
    pointers.update(zip(output_names, members[-1].outputs, strict=True))
    for follower in followers:
        if follower.op == "add":
            (pointers["residual"],) = (v for v in follower.inputs if v is not main.output)
    return pointers, {
        "samples": x.shape[0],
        "channels": x.shape[1],
        "pixels": math.prod(x.shape[2:]),
        "parts": backend.threads if x.size >= 1 << 14 else 1,
        "relu": members[-1].op == "relu",
        "eps": main.attrs.get("eps", 0.0),
    }


@KERNELS.register(*_FIELDS, FUSED_NORM)
def blocked_norm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    main, (pointers, arguments) = node.members[0], read_norm(backend, node.members)
    x, source = main.inputs[0], backend.source("norm.c")
    values = (*node.inputs, *node.outputs)
    positions = {name: values.index(value) for name, value in pointers.items()}

    def bind(o: Operands) -> list[Call]:
        buffers = {name: (*o.inputs, *o.outputs)[i] for name, i in positions.items()}
        return [backend.call(source, main.op, partial=o.scratch, **buffers, **arguments)]

    def layouts(values: Sequence[Value]) -> list[Layout]:
        return [backend.blocked if value.ndim > 1 else PLAIN for value in values]

    images = (i for i, value in enumerate(node.inputs) if value.shape == node.output.shape)
    in_place = frozenset((0, i) for i in images if "y" in pointers)
    scratch_bytes = sums_bytes(backend, x.shape[1])
    return Kernel(
        main.op,
        bind,
        layouts(node.inputs),
        layouts(node.outputs),
        scratch_bytes,
        in_place=in_place,
        sources=[source],
    )


@KERNELS.register("batch_moments", "batch_norm", "batch_norm_param_grads", rank=1)
def dnnl_norm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """oneDNN's input gradient takes its own sums, which workers could not share. It is not used."""
    library, x, layout = backend.need_dnnl(), node.inputs[0], offered[0]
    require(x.dtype == np.float32 and x.size and 2 < x.ndim <= 5, "oneDNN lacks its shape or type")
    image, eps = library.describe(x.shape, layout), ctypes.c_float(node.attrs.get("eps", 1e-5))
    statistics, affine = [Arg.MEAN, Arg.VARIANCE], dnnl.USE_SCALE | dnnl.USE_SHIFT

    def forward(flags: int) -> dnnl.Primitive:
        return library.primitive(
            "batch_normalization_forward", dnnl.FORWARD_TRAINING, image, image, eps, flags
        )

    if node.op == "batch_moments":
        return dnnl_kernel(forward(0), [Arg.SRC], statistics, [layout], unwanted=Arg.DST)
    if node.op == "batch_norm":
        inputs = [Arg.SRC, *statistics, Arg.SCALE, Arg.SHIFT]
        return dnnl_kernel(
            forward(affine | dnnl.USE_GLOBAL_STATS), inputs, [Arg.DST], [layout], [layout]
        )
    backward = library.primitive(
        "batch_normalization_backward",
        dnnl.BACKWARD,
        image,
        image,
        image,
        eps,
        affine,
        forward(affine).descriptor,
    )
    inputs, outputs = (
        [Arg.DIFF_DST, Arg.SRC, *statistics, Arg.SCALE],
        [Arg.DIFF_SCALE, Arg.DIFF_SHIFT],
    )
    kernel = dnnl_kernel(backward, inputs, outputs, [layout] * 2, unwanted=Arg.DIFF_SRC)
    # The scale enters only the unwanted result, so the variance can stand in for it.
    return replace(kernel, bind=lambda o: kernel.bind(o._replace(inputs=[*o.inputs, o.inputs[3]])))
