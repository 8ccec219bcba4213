"""Max and average pooling over the spatial axes of (N, C, *spatial)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.dtypes import INT32
from neonish.core.graph import Value
from neonish.core.layout import Shape, ceil_div
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.along_axis import pick_along
from neonish.ops.conv import Ints
from neonish.ops.indexing import take_rows
from neonish.ops.operands import Operand, floats, per_axis, refuse
from neonish.ops.rules import require, require_floats, require_sizes

MAX_POOLS = ("max_pool2d", "max_pool3d")
AVG_POOLS = ("avg_pool2d", "avg_pool3d")


def pooled_sizes(
    sizes: Shape,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    dilation: Shape | None = None,
    **divisor: Any,
) -> Shape:
    """The number of windows along each spatial axis."""
    counts = []
    axes = zip(sizes, kernel_size, stride, padding, dilation or (1,) * len(sizes), strict=True)
    for size, taps, step, margin, gap in axes:
        room = size + 2 * margin - gap * (taps - 1) - 1
        count = (ceil_div(room, step) if ceil_mode else room // step) + 1
        if ceil_mode and (count - 1) * step >= size + margin:
            count -= 1
        if count < 1:
            raise ValueError(f"the window {kernel_size} does not fit into the input's {sizes}")
        starts = range(-margin, count * step - margin, step)
        if starts[-1] >= size or gap * (taps - 1) < margin or _straddles(starts, gap, size):
            raise ValueError(f"with padding {padding}, a {kernel_size} window would be all padding")
        counts.append(count)
    return tuple(counts)


def _straddles(starts: range, gap: int, size: int) -> bool:
    """True if the dilation lets a window skip the whole axis between two of its cells."""
    # Later ones repeat.
    in_padding = range(starts.start, min(starts.stop, 0), starts.step)[: size + 1]
    return gap > size and any(start % gap >= size for start in in_padding)


def _infer_pool(x: Value, **attrs: Any) -> Value:
    require_floats(x)
    require(x.ndim in (4, 5), f"the input needs 2 or 3 spatial axes, not the shape {x.shape}")
    for name in attrs.keys() & {"kernel_size", "stride", "padding", "dilation"}:
        require_sizes(name, attrs[name], x.ndim - 2, least=0 if name == "padding" else 1)
    require(attrs.get("divisor_override") != 0, "divisor_override cannot be 0")
    return Value((*x.shape[:2], *pooled_sizes(x.shape[2:], **attrs)), x.dtype)


def _infer_index(x: Value, **attrs: Any) -> Value:
    dtype = np.dtype(np.uint8) if math.prod(attrs["kernel_size"]) <= 256 else INT32
    return Value(_infer_pool(x, **attrs).shape, dtype)


def _infer_grad(dy: Value, *index: Value, shape: Shape, **attrs: Any) -> Value:
    return Value(shape, dy.dtype)


def _max_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    (x,) = saved.inputs
    index = apply("max_pool_index", x, **saved.attrs)
    return [apply("max_pool_grad", dy, index, shape=x.shape, **saved.attrs)]


def _avg_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    return [apply("avg_pool_grad", dy, shape=saved.inputs[0].shape, **saved.attrs)]


def _max_grad_gradient(saved: Saved, ddx: Tensor) -> Sequence[Gradient]:
    """Each window takes `ddx` from where its maximum was."""
    index, attrs, sizes = saved.inputs[1], saved.attrs, ddx.shape[2:]
    strides = np.array([math.prod(sizes[i + 1 :]) for i in range(len(sizes))])

    def offsets(counts: Shape, steps: Shape) -> Any:
        return np.tensordot(strides * steps, np.indices(counts), 1)

    corners = offsets(index.shape[2:], attrs["stride"]) - strides @ attrs["padding"]
    cells = ddx.backend.array(offsets(attrs["kernel_size"], attrs["dilation"]).ravel())
    positions = take_rows(cells, index.astype(INT32)) + corners
    maps = ddx.shape[:2]
    picked = pick_along(ddx.reshape(*maps, -1), positions.reshape(*maps, -1), 2)
    return [picked.reshape(index.shape)]


def _avg_grad_gradient(saved: Saved, ddx: Tensor) -> Sequence[Gradient]:
    attrs = {name: value for name, value in saved.attrs.items() if name != "shape"}
    return [apply(AVG_POOLS[ddx.ndim - 4], ddx, **attrs)]


for _name in MAX_POOLS:
    define(_name, _infer_pool, _max_gradient, rounding="exact", autocast="follows")
for _name in AVG_POOLS:
    define(_name, _infer_pool, _avg_gradient, rounding="sum", autocast="follows")
# (x) -> which cell of each window, counted in row order, holds its first NaN or else first maximum.
# An op of its own, so that inference has none; in training it is fused with the pooling.
define("max_pool_index", _infer_index, rounding="exact", autocast="reads")
# (dy, index)
define(
    "max_pool_grad",
    _infer_grad,
    _max_grad_gradient,
    rounding="sum",
    autocast="follows",
    in_inference=False,
)
# (dy)
define(
    "avg_pool_grad",
    _infer_grad,
    _avg_grad_gradient,
    rounding="sum",
    autocast="follows",
    in_inference=False,
)


def _pool(
    op: str, ndim: int, x: Operand, size: Ints, stride: Ints | None, padding: Ints, **attrs: Any
) -> Tensor:
    (x,) = floats(x)
    if x.ndim == ndim + 1:  # one sample, without a batch axis
        return _pool(op, ndim, x[None], size, stride, padding, **attrs)[0]
    if x.ndim != ndim + 2:
        raise refuse(op, f"the input needs {ndim + 2} axes, not the shape {x.shape}")
    if "dilation" in attrs:
        attrs["dilation"] = per_axis(op, "dilation", attrs["dilation"], ndim, least=1)
    return apply(
        op,
        x,
        kernel_size=per_axis(op, "kernel_size", size, ndim, least=1),
        stride=per_axis(op, "stride", size if stride is None else stride, ndim, least=1),
        padding=per_axis(op, "padding", padding, ndim, least=0),
        **attrs,
    )


# fmt: off
def max_pool2d(input: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0,
               dilation: Ints = 1, ceil_mode: bool = False) -> Tensor:
    """The maximum of each window of (N, C, H, W). The first one in row order gets the gradient."""
    return _pool("max_pool2d", 2, input, kernel_size, stride, padding,
                 dilation=dilation, ceil_mode=ceil_mode)


def max_pool3d(input: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0,
               dilation: Ints = 1, ceil_mode: bool = False) -> Tensor:
    """`max_pool2d` for (N, C, D, H, W)."""
    return _pool("max_pool3d", 3, input, kernel_size, stride, padding,
                 dilation=dilation, ceil_mode=ceil_mode)


def avg_pool2d(input: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0,
               ceil_mode: bool = False, count_include_pad: bool = True,
               divisor_override: int | None = None) -> Tensor:
    """The mean of each window of (N, C, H, W)."""
    return _pool("avg_pool2d", 2, input, kernel_size, stride, padding, ceil_mode=ceil_mode,
                 count_include_pad=count_include_pad, divisor_override=divisor_override)


def avg_pool3d(input: Operand, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0,
               ceil_mode: bool = False, count_include_pad: bool = True,
               divisor_override: int | None = None) -> Tensor:
    """`avg_pool2d` for (N, C, D, H, W)."""
    return _pool("avg_pool3d", 3, input, kernel_size, stride, padding, ceil_mode=ceil_mode,
                 count_include_pad=count_include_pad, divisor_override=divisor_override)
# fmt: on
