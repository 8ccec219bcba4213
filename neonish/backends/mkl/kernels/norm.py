"""Norms of blocked images, and the fused image kernels of which batch norm is a member."""

from __future__ import annotations

import ctypes
import itertools
from dataclasses import replace

import numpy as np

from neonish.backends.mkl import dnnl
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.channel_norms import FUSED_CHANNEL_NORM
from neonish.backends.mkl.dnnl import Arg
from neonish.backends.mkl.dnnl_kernel import dnnl_kernel
from neonish.backends.mkl.image_code import (
    NORMS,
    PARALLEL_ELEMENTS,
    REDUCTIONS,
    ImageCode,
    can_be_member,
)
from neonish.backends.mkl.image_fusions import FUSED_IMAGE
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node
from neonish.core.layout import CONTIGUOUS, Layouts, round_up


@KERNELS.register(*NORMS, *REDUCTIONS, FUSED_IMAGE, rank=-1)
def fused_image(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    require(bool(node.body) or can_be_member(node), "it is not float32, or sums other axes")
    require(node.op != "sum" or offered[0] == backend.blocked, "its input is not blocked")
    code, values = ImageCode(backend, node.members, node.outputs), (*node.inputs, *node.outputs)

    def bind(o: Operands) -> list[Call]:
        return [code.call(dict(zip(values, (*o.inputs, *o.outputs), strict=True)), o.scratch)]

    layouts = [code.layouts.get(value, CONTIGUOUS) for value in values]
    return Kernel(
        "image",
        bind,
        layouts[: len(node.inputs)],
        layouts[len(node.inputs) :],
        code.scratch_bytes,
        in_place=frozenset((node.outputs.index(y), node.inputs.index(x)) for y, x in code.in_place),
        sources=[code.source],
    )


@KERNELS.register(FUSED_CHANNEL_NORM)
def channel_norm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (norm,) = (member for member in node.body if member.op != "transpose")
    transposed = {m.output: m.inputs[0] for m in node.body if m.op == "transpose"}
    names = ("x", "weight", "bias") if norm.op == "layer_norm" else ("dy", "x", "weight")
    operands = {name: transposed.get(x, x) for name, x in zip(names, norm.inputs, strict=True)}
    operands |= zip(("dweight", "dbias"), norm.outputs[1:], strict=False)
    operands |= (("y", y) for y in node.outputs if y.ndim == 4)
    samples, channels, height, width = operands["x"].shape
    parts = backend.threads if operands["x"].size >= PARALLEL_ELEMENTS else 1
    sizes = {"samples": samples, "channels": channels, "pixels": height * width, "parts": parts}
    source, values = backend.source("channel_norm.c"), (*node.inputs, *node.outputs)

    def bind(o: Operands) -> list[Call]:
        buffers = {name: (*o.inputs, *o.outputs)[values.index(x)] for name, x in operands.items()}
        return [backend.call(source, norm.op, scratch=o.scratch, **buffers, **sizes, **norm.attrs)]

    layouts = [backend.blocked if value.ndim == 4 else CONTIGUOUS for value in values]
    written, read = (
        [i for i, x in enumerate(side) if x.ndim == 4] for side in (node.outputs, node.inputs)
    )
    return Kernel(
        "channel_norm",
        bind,
        layouts[: len(node.inputs)],
        layouts[len(node.inputs) :],
        4 * parts * (2 * backend.lanes + 6) * round_up(channels, backend.lanes),
        in_place=frozenset(itertools.product(written, read)),
        sources=[source],
    )


@KERNELS.register("batch_moments", "batch_norm", "batch_norm_param_grads", rank=1)
def dnnl_norm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    """oneDNN's input gradient is not used: it computes its own sums, which ranks cannot share."""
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
    # The scale enters only the unwanted result, so the variance is passed in its place.
    return replace(kernel, bind=lambda o: kernel.bind(o._replace(inputs=[*o.inputs, o.inputs[3]])))
