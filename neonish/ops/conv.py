"""Convolution. Inputs are (N, C, *spatial) and filters (K, C / groups, *window).

A convolution is a matmul y = W cols(x), where cols (im2col) lays out every window of x as a column.
Then dW = dy cols(x)^T, and dx = cols^T(W^T dy), where cols^T (col2im) adds each column back to its
window. A transposed convolution computes the same as dx, so three ops cover the forward and
backward passes of both.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from neonish.core.dispatch import apply
from neonish.core.graph import Node, Value
from neonish.core.layout import Shape
from neonish.core.op import Gradient, Saved, define
from neonish.core.tensor import Tensor
from neonish.ops.arrange import pad
from neonish.ops.operands import Operand, floats, per_axis, refuse
from neonish.ops.rules import require_floats, require_sizes

Ints = int | Sequence[int]

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED_CONVOLUTIONS = ("conv_transpose2d", "conv_transpose3d")


def _check_bias(bias: Value | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"{channels} output channels need as many biases, not {bias.shape}")


def _check_channels(x: Value, taken: int) -> None:
    if x.shape[1] != taken:
        raise ValueError(
            f"the filter takes {taken} channels but the input {x.shape} has {x.shape[1]}; "
            "check the axis order (N, C, H, W)"
        )


def convolved_sizes(
    sizes: Shape, taps: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Shape:
    axes = zip(sizes, taps, stride, padding, dilation, strict=True)
    return tuple((size + 2 * p - d * (r - 1) - 1) // s + 1 for size, r, s, p, d in axes)


def restored_sizes(
    sizes: Shape, taps: Shape, stride: Shape, padding: Shape, dilation: Shape, output_padding: Shape
) -> Shape:
    """The output sizes of a transposed convolution."""
    axes = zip(sizes, taps, stride, padding, dilation, output_padding, strict=True)
    return tuple(
        (size - 1) * s - 2 * p + d * (r - 1) + 1 + extra for size, r, s, p, d, extra in axes
    )


def _check_operands(
    ndim: int, x: Value, w: Value, bias: Value | None, groups: int, window: dict[str, Shape]
) -> None:
    require_floats(x, w, bias)
    if not x.ndim == w.ndim == ndim + 2:
        raise ValueError(f"the input {x.shape} and the filter {w.shape} need {ndim + 2} axes each")
    if not w.size:
        raise ValueError(f"the filter {w.shape} is empty")
    if type(groups) is not int or groups < 1 or w.shape[0] % groups:
        raise ValueError(f"the filter {w.shape} cannot be split into {groups} groups")
    for name, sizes in window.items():
        require_sizes(name, sizes, ndim, least=0 if "padding" in name else 1)


def _infer_conv(
    ndim: int, x: Value, w: Value, bias: Value | None = None, *, groups: int, **window: Shape
) -> Value:
    _check_operands(ndim, x, w, bias, groups, window)
    _check_channels(x, w.shape[1] * groups)
    _check_bias(bias, w.shape[0])
    sizes = convolved_sizes(x.shape[2:], w.shape[2:], **window)
    if min(sizes) < 1:
        raise ValueError(
            f"the {w.shape[2:]} filter (dilation {window['dilation']}) does not fit into the input "
            f"{x.shape} with padding {window['padding']}"
        )
    return Value((x.shape[0], w.shape[0], *sizes), x.dtype)


def _infer_transposed(
    ndim: int, x: Value, w: Value, bias: Value | None = None, *, groups: int, **window: Shape
) -> Value:
    _check_operands(ndim, x, w, bias, groups, window)
    _check_channels(x, w.shape[0])
    _check_bias(bias, w.shape[1] * groups)
    if any(map(operator.ge, window["output_padding"], window["stride"])):
        raise ValueError(f"the op's output_padding is less than the stride {window['stride']}")
    sizes = restored_sizes(x.shape[2:], w.shape[2:], **window)
    if min(sizes) < 1:
        raise ValueError(f"padding {window['padding']} leaves nothing of the input {x.shape}")
    return Value((x.shape[0], w.shape[1] * groups, *sizes), x.dtype)


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum((0, *range(2, dy.ndim)))


def _conv_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    x, w = saved.inputs[:2]
    return [
        lambda: apply("conv_input_grad", dy, w, shape=x.shape, **saved.attrs),
        lambda: apply("conv_weight_grad", x, dy, shape=w.shape, **saved.attrs),
        lambda: _bias_gradient(dy),
    ]


def _transposed_gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    x, w = saved.inputs[:2]
    attrs = {name: value for name, value in saved.attrs.items() if name != "output_padding"}
    return [
        lambda: apply(CONVOLUTIONS[x.ndim - 3], dy, w, **attrs),
        lambda: apply("conv_weight_grad", dy, x, shape=w.shape, **attrs),
        lambda: _bias_gradient(dy),
    ]


def _window(saved: Saved) -> dict[str, Any]:
    return {name: value for name, value in saved.attrs.items() if name != "shape"}


# <dy, conv(x, w)> is linear in each of the three, and each op is its gradient for one of them.
def _input_grad_gradient(saved: Saved, ddx: Tensor) -> Sequence[Gradient]:
    dy, w = saved.inputs
    return [
        lambda: apply(CONVOLUTIONS[w.ndim - 3], ddx, w, **_window(saved)),
        lambda: apply("conv_weight_grad", ddx, dy, shape=w.shape, **_window(saved)),
    ]


def _weight_grad_gradient(saved: Saved, ddw: Tensor) -> Sequence[Gradient]:
    x, dy = saved.inputs
    return [
        lambda: apply("conv_input_grad", dy, ddw, shape=x.shape, **_window(saved)),
        lambda: apply(CONVOLUTIONS[x.ndim - 3], x, ddw, **_window(saved)),
    ]


def conv_values(node: Node) -> tuple[Value, Value, Value]:
    """The (x, w, y) of the convolution that a node of this family is a part of."""
    first, second = node.inputs[:2]
    if node.op in CONVOLUTIONS:
        return first, second, node.output
    if node.op == "conv_weight_grad":
        return first, node.output, second
    return node.output, second, first


def _flops(node: Node) -> int:
    _, w, y = conv_values(node)
    return 2 * y.size * math.prod(w.shape[1:])


def _infer_grad(first: Value, second: Value, shape: Shape, **attrs: Any) -> Value:
    return Value(shape, first.dtype)


for _ndim, _name in enumerate(CONVOLUTIONS, start=1):
    define(
        _name,
        partial(_infer_conv, _ndim),
        _conv_gradient,
        flops=_flops,
        rounding="sum",
        autocast="gemm",
    )
for _ndim, _name in enumerate(TRANSPOSED_CONVOLUTIONS, start=2):
    define(
        _name,
        partial(_infer_transposed, _ndim),
        _transposed_gradient,
        flops=_flops,
        rounding="sum",
        autocast="gemm",
    )
# (dy, w)
define(
    "conv_input_grad",
    _infer_grad,
    _input_grad_gradient,
    flops=_flops,
    rounding="sum",
    autocast="gemm",
    in_inference=False,
)
# (x, dy)
define(
    "conv_weight_grad",
    _infer_grad,
    _weight_grad_gradient,
    flops=_flops,
    rounding="sum",
    autocast="gemm",
    in_inference=False,
)


def _convolve(op: str, ndim: int, operands: list[Tensor], groups: int, **window: Any) -> Tensor:
    x, w, *bias = operands
    if x.ndim == ndim + 1 and w.ndim == ndim + 2:  # one sample, without a batch axis
        return _convolve(op, ndim, [x[None], w, *bias], groups, **window)[0]
    if x.ndim != ndim + 2 or w.ndim != ndim + 2:
        raise refuse(op, f"the input {x.shape} and the filter {w.shape} need {ndim + 2} axes each")
    padding = window.pop("padding")
    attrs = {
        name: per_axis(op, name, value, ndim, least=0 if name == "output_padding" else 1)
        for name, value in window.items()
    }
    if isinstance(padding, str) and op in CONVOLUTIONS:
        x, padding = _named_padding(op, padding, x, w, **attrs)
    if op in TRANSPOSED_CONVOLUTIONS:
        x, attrs["output_padding"] = _within_a_stride(op, x, **attrs)
    attrs["padding"] = per_axis(op, "padding", padding, ndim, least=0)
    return apply(op, x, w, *bias, groups=int(groups), **attrs)


def _within_a_stride(
    op: str, x: Tensor, stride: Shape, dilation: Shape, output_padding: Shape
) -> tuple[Tensor, Shape]:
    """Replace whole strides of `output_padding`, which no kernel accepts, by padding `x`."""
    if any(map(operator.ge, output_padding, map(max, stride, dilation))):
        limits = f"the stride {stride} or the dilation {dilation}"
        raise refuse(op, f"output_padding must be less than {limits}, not {output_padding}")
    strides, rest = zip(*map(divmod, output_padding, stride), strict=True)
    return pad(x, [(0, 0), (0, 0), *((0, count) for count in strides)]), rest


def _named_padding(
    op: str, name: str, x: Tensor, w: Tensor, stride: Shape, dilation: Shape
) -> tuple[Tensor, Ints]:
    if name == "valid":
        return x, 0
    if name != "same" or max(stride) > 1:
        raise refuse(op, f"padding is numbers, 'valid', or with stride 1 'same', not {name!r}")
    totals = [step * (taps - 1) for taps, step in zip(w.shape[2:], dilation, strict=True)]
    return pad(x, [(0, 0), (0, 0), *((0, total % 2) for total in totals)]), [t // 2 for t in totals]


# fmt: off
def conv1d(input: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1,
           padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1) -> Tensor:
    """Cross-correlate (N, C, L) with filters (K, C / groups, R)."""
    return _convolve("conv1d", 1, floats(input, weight, bias), groups,
                     stride=stride, padding=padding, dilation=dilation)


def conv2d(input: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1,
           padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1) -> Tensor:
    """Cross-correlate (N, C, H, W) with filters (K, C / groups, R, S)."""
    return _convolve("conv2d", 2, floats(input, weight, bias), groups,
                     stride=stride, padding=padding, dilation=dilation)


def conv3d(input: Operand, weight: Operand, bias: Operand | None = None, stride: Ints = 1,
           padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1) -> Tensor:
    """Cross-correlate (N, C, D, H, W) with filters (K, C / groups, T, R, S)."""
    return _convolve("conv3d", 3, floats(input, weight, bias), groups,
                     stride=stride, padding=padding, dilation=dilation)


def conv_transpose2d(input: Operand, weight: Operand, bias: Operand | None = None,
                     stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
                     groups: int = 1, dilation: Ints = 1) -> Tensor:
    """The transpose of `conv2d`, for (N, C, H, W) and filters (C, K / groups, R, S)."""
    return _convolve("conv_transpose2d", 2, floats(input, weight, bias), groups, stride=stride,
                     padding=padding, dilation=dilation, output_padding=output_padding)


def conv_transpose3d(input: Operand, weight: Operand, bias: Operand | None = None,
                     stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
                     groups: int = 1, dilation: Ints = 1) -> Tensor:
    """The transpose of `conv3d`, for (N, C, D, H, W) and filters (C, K / groups, T, R, S)."""
    return _convolve("conv_transpose3d", 3, floats(input, weight, bias), groups, stride=stride,
                     padding=padding, dilation=dilation, output_padding=output_padding)
# fmt: on
