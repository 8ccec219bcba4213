"""The weight gradient of any convolution, for sums that are too long for oneDNN's."""

from __future__ import annotations

import math

import numpy as np

from neonish.backends.mkl import machine
from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.conv_dnnl import CHANNELS_LAST
from neonish.backends.mkl.kernels.pool import as_3d
from neonish.backends.mkl.long_sums import parts_for
from neonish.backends.mkl.microkernel import DEPTH_STEP, microkernel_source, panel_vectors
from neonish.backends.table import require
from neonish.compiler.kernel import Call, Kernel, Operands
from neonish.core.graph import Node, Value
from neonish.core.layout import Layout, Layouts, Shape, ceil_div, round_up
from neonish.ops.conv import conv_values

LEAST_CHUNK_ROWS = 96  # each chunk gathers dy anew, which takes as long as multiplying a few rows


@KERNELS.register("conv_weight_grad", rank=6)
def general_weight_gradient(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    (x, w, dy), attrs, lanes = conv_values(node), node.attrs, backend.lanes
    require(x.dtype == np.float32, "it is not float32")
    require(x.size and w.size and dy.size, "it is empty")
    loops, microkernel = backend.source("conv_general.c"), microkernel_source(backend, True)

    fitting = lanes // max(w.shape[1], w.shape[0] // attrs["groups"])
    bundled = max(n for n in range(1, max(fitting, 1) + 1) if attrs["groups"] % n == 0)
    groups = attrs["groups"] // bundled
    channels, filters = x.shape[1] // groups, dy.shape[1] // groups
    x_layout, x_strides = _layout(backend, x, channels, offered[0])
    dy_layout, dy_strides = _layout(backend, dy, filters, offered[1])
    size, taps, dilation = as_3d(x.shape[2:]), as_3d(w.shape[2:]), as_3d(attrs["dilation"])
    pieces = _pieces(taps, dilation, size, x_strides, channels, lanes)

    rows, vectors = math.prod(taps) * channels, ceil_div(filters, lanes)
    row_bytes = 4 * (DEPTH_STEP + vectors * lanes)  # its windows and its sums share a quarter of L2
    chunk_rows = max(machine.l2_bytes() // 4 // row_bytes, LEAST_CHUNK_ROWS)
    chunks = min(ceil_div(rows, chunk_rows), len(pieces) - 1)
    steps, tasks = ceil_div(dy.size // dy.shape[1], DEPTH_STEP), groups * chunks
    wanted = (
        1 if tasks >= 8 * backend.threads else backend.threads // math.gcd(backend.threads, tasks)
    )
    parts = parts_for(steps, min(wanted, steps), steps)

    first_rows = pieces[np.arange(chunks + 1) * (len(pieces) - 1) // chunks, 1]
    window_vectors = ceil_div(int(np.diff(first_rows).max()), lanes) + 1 | 1  # odd: all cache sets
    workspace_vectors = DEPTH_STEP * (panel_vectors(backend) + window_vectors)
    workspace_bytes = 4 * lanes * backend.threads * workspace_vectors
    partial_bytes = 4 * lanes * parts * groups * rows * vectors
    arguments = {
        "pieces": pieces.ctypes.data,
        "x_strides": x_strides[:3],
        "dy_strides": dy_strides,
        "size": size,
        "out_size": as_3d(dy.shape[2:]),
        "stride": as_3d(attrs["stride"]),
        "padding": as_3d(attrs["padding"], 0),
        "samples": x.shape[0],
        "groups": groups,
        "bundled": bundled,
        "channels": channels,
        "filters": filters,
        "taps": math.prod(taps),
        "piece_count": len(pieces) - 1,
        "chunks": chunks,
        "parts": parts,
        "window_floats": window_vectors * lanes,
        "workspace_vectors": workspace_vectors,
    }

    def bind(o: Operands) -> list[Call]:
        pointers = {
            **dict(zip(("x", "dy", "dw"), (*o.inputs, *o.outputs), strict=True)),
            "workspace": o.scratch,
            "partial": o.scratch.part(workspace_bytes, partial_bytes),
            "multiply": backend.symbol(microkernel, "multiply"),
        }
        return [backend.call(loops, "weight_gradient", pieces, **pointers, **arguments)]

    return Kernel(
        "im2col",
        bind,
        [x_layout, dy_layout],
        scratch_bytes=workspace_bytes + partial_bytes,
        sources=[loops, microkernel],
    )


def _layout(backend: MklBackend, image: Value, width: int, offered: Layout) -> tuple[Layout, Shape]:
    """A layout in which a group of `width` channels can be read in vectors, and its strides: to
    the next sample, group, pixel and vector."""
    channels, pixels, lanes = image.shape[1], math.prod(image.shape[2:]), backend.lanes
    aligned = width % lanes == 0 or (width == channels and offered == backend.blocked)
    if offered == CHANNELS_LAST or not aligned:
        return CHANNELS_LAST, (channels * pixels, width, channels, lanes)
    sample = round_up(channels, lanes) * pixels
    return backend.blocked, (sample, width * pixels, lanes, lanes * pixels)


def _pieces(
    taps: Shape, dilation: Shape, size: Shape, strides: Shape, channels: int, lanes: int
) -> np.ndarray:
    """The `pieces` of conv_general.c."""
    *tap, vector = np.indices((*taps, ceil_div(channels, lanes))).reshape(4, -1)
    at = [place * step for place, step in zip(tap, dilation, strict=True)]
    offset = ((at[0] * size[1] + at[1]) * size[2] + at[2]) * strides[2] + vector * strides[3]
    row = np.ravel_multi_index(tap, taps) * channels + vector * lanes
    end = [0, math.prod(taps) * channels, 0, 0, 0]
    return np.ascontiguousarray(np.vstack([np.column_stack([offset, row, *at]), end]), np.int64)
