"""ATen's ops, in terms of ours.

A translation takes every argument of the op's schema, in that order, so none can be dropped. It
raises `Unsupported` for a value that it does not honour. Its results are cast to the types that
PyTorch gives, and it may give None for one that is seldom used.

An op that is not here is expanded, if PyTorch itself defines it by other ops or if it is among
`DECOMPOSED`. What depends on no input, such as `arange`, is evaluated as the graph is captured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from neonish import ops
from neonish.compiler.kernel import Unsupported
from neonish.core.context import current_backend, scoped
from neonish.core.dispatch import apply, apply_many
from neonish.core.dtypes import BOOL, is_float
from neonish.core.tensor import Tensor
from neonish.ops.along_axis import pick_along
from neonish.ops.indexing import require_all, require_in_range, take_known
from neonish.ops.movement import narrow
from neonish.ops.operands import promote
from neonish.ops.random import draw

Translation = Callable[..., Any]
Ints = Sequence[int]

TABLE: dict[Any, Translation] = {}
_EXACT_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64")
}


def overloads(names: str) -> list[Any]:
    """ATen's ops by name, such as "relu add.Tensor"."""
    parts = (name.partition(".") for name in names.split())
    return [
        getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts
    ]


def our_dtype(dtype: torch.dtype, is_constant: bool = False) -> np.dtype:
    if dtype == torch.float32 or (is_constant and dtype == torch.float64):
        return current_backend().dtype
    require(dtype in _EXACT_TYPES, f"tensors of {dtype}")
    return _EXACT_TYPES[dtype]


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unsupported(f"there is no translation for {otherwise}")


def translates(names: str) -> Callable[[Translation], Translation]:
    def add(function: Translation) -> Translation:
        TABLE.update(dict.fromkeys(overloads(names), function))
        return function

    return add


def _add_all(translations: dict[str, Translation]) -> None:
    for names, function in translations.items():
        translates(names)(function)


def _as(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None else x.astype(our_dtype(dtype))


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


# Elementwise


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return ops.divide(a, b)
    a, b = promote(a, b, at_least="int")
    if not is_float(a.dtype):
        require_all("div", b != 0, "an integer is divided by zero")
        return a // b if rounding_mode == "floor" else apply("quotient", a, b)
    # With a gradient of zero, and not with none.
    return ops.floor(a / b) * 0 + a // b if rounding_mode == "floor" else _truncate(a / b)


def _truncate(x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _power(a: Any, b: Any) -> Tensor:
    if isinstance(b, Tensor) or not is_float(a.dtype):
        is_whole = not is_float(promote(a, b)[0].dtype)
        require(not is_whole or (type(b) is int and b >= 0), "powers of integers")
        return ops.power(a, b)
    if b in (1, 2, 3, 4):
        return reduce(ops.multiply, [a] * int(b))
    return ops.sqrt(a) if b == 0.5 else ops.rsqrt(a) if b == -0.5 else ops.power(a, float(b))


def _whole_or(function: Translation) -> Translation:
    return lambda x: function(x) if is_float(x.dtype) else x


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    below = ops.expm1(_times(ops.where(x > 0, 0, x), input_scale))
    return ops.where(x > 0, _times(x, scale), _times(below, alpha * scale))


def _hardtanh(x: Tensor, low: float | None, high: float | None) -> Tensor:
    x = x if low is None else ops.where(x <= low, low, x)
    return x if high is None else ops.where(x >= high, high, x)


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    """At a bound, `x` gets all of the gradient until PyTorch 2.13, and from 2.14 half or none."""
    bounds = [bound for bound in (low, high) if bound is not None]
    require(all(isinstance(b, Tensor) or not math.isnan(b) for b in bounds), "a bound of NaN")
    if not isinstance(bounds[0], Tensor):
        return (ops.clip if torch.__version__ < "2.14" else _hardtanh)(x, low, high)
    y = x if low is None else ops.maximum(x, low)
    y = y if high is None else ops.minimum(y, high)
    if torch.__version__ < "2.14":
        return ops.where(ops.isnan(y), y, ops.clip(x, low, high))
    return y if len(bounds) == 1 else ops.where(low == high, ops.clip(x, low, high), y)


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return ops.where(x > 0, x, x * weight)


def _nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not is_float(x.dtype):
        return x
    most = float(np.finfo(np.float32).max)
    x = ops.where(ops.isnan(x), nan or 0, x)
    x = ops.where(x == math.inf, most if high is None else high, x)
    return ops.where(x == -math.inf, -most if low is None else low, x)


def _filled(x: Tensor, value: Any) -> Tensor:
    """`value`, in the type of `x`."""
    return value.astype(x.dtype) if isinstance(value, Tensor) else ops.full((), value, x.dtype)


def _replaced(x: Tensor, value: Any) -> Tensor:
    """`value`, in the shape and type of `x`, whose gradient is then zero and not none."""
    new = _filled(x, value)
    return ops.where(True, new, x) if x.requires_grad else ops.broadcast_to(new, x.shape)


def _to_copy(
    x: Tensor, dtype: Any, layout: Any, device: Any, pinned: Any, non_blocking: bool, order: Any
) -> Tensor:
    """Capturing has seen to it that the result is dense and on the CPU, and keeps its strides."""
    return _as(x, dtype)


_NAMESAKES = (
    "abs cos erf exp expm1 log log1p rsqrt sin sqrt isnan sign maximum minimum bitwise_not "
    "logical_not gelu hardsigmoid hardswish leaky_relu mish sigmoid silu softplus tanh"
)
_add_all({name: getattr(ops, name) for name in _NAMESAKES.split()})
_add_all(
    {
        "add.Tensor add.Scalar": lambda a, b, alpha: ops.add(a, _times(b, alpha)),
        "sub.Tensor sub.Scalar": lambda a, b, alpha: ops.subtract(a, _times(b, alpha)),
        "rsub.Tensor rsub.Scalar": lambda a, b, alpha: ops.subtract(b, _times(a, alpha)),
        "mul.Tensor mul.Scalar": ops.multiply,
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "floor_divide": lambda a, b: ops.detach(_divide(a, b, "floor")),
        "remainder.Tensor remainder.Scalar": ops.remainder,
        "fmod.Tensor fmod.Scalar": lambda a, b: apply("fmod", *promote(a, b, at_least="int")),
        "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
        "neg": ops.negative,
        "reciprocal": lambda x: 1 / x,
        "log2": lambda x: ops.log(x) / math.log(2),
        "log10": lambda x: ops.log(x) / math.log(10),
        "floor": _whole_or(ops.floor),
        "ceil": _whole_or(ops.ceil),
        "round": _whole_or(ops.rint),
        "trunc": _whole_or(_truncate),
        "eq.Tensor eq.Scalar": ops.equal,
        "ne.Tensor ne.Scalar": ops.not_equal,
        "lt.Tensor lt.Scalar": ops.less,
        "le.Tensor le.Scalar": ops.less_equal,
        "gt.Tensor gt.Scalar": ops.greater,
        "ge.Tensor ge.Scalar": ops.greater_equal,
        "isinf": lambda x: ops.abs(x) == math.inf,
        "logical_and": ops.logical_and,
        "logical_or": ops.logical_or,
        "logical_xor": lambda a, b: a.astype(BOOL) != b.astype(BOOL),
        "bitwise_and.Tensor bitwise_and.Scalar": ops.bitwise_and,
        "bitwise_or.Tensor bitwise_or.Scalar": ops.bitwise_or,
        "bitwise_xor.Tensor bitwise_xor.Scalar": ops.bitwise_xor,
        "where.self": ops.where,
        "masked_fill.Scalar masked_fill.Tensor": (
            lambda x, mask, value: ops.where(mask, _filled(x, value), x)
        ),
        "fill.Scalar fill.Tensor": _replaced,
        "zero": lambda x: _replaced(x, 0),
        "copy": lambda x, source, non_blocking: _replaced(x, source),
        "clamp clamp.Tensor": _clamp,
        "clamp_min clamp_min.Tensor": lambda x, low: _clamp(x, low, None),
        "clamp_max clamp_max.Tensor": lambda x, high: _clamp(x, None, high),
        "nan_to_num": _nan_to_num,
        "relu": lambda x: ops.relu(x) if is_float(x.dtype) else ops.maximum(x, 0),
        "hardtanh": _hardtanh,
        "threshold": lambda x, threshold, value: ops.where(x <= threshold, _filled(x, value), x),
        "elu": _elu,
        "_prelu_kernel": _prelu,
        "_to_copy": _to_copy,
        "clone": lambda x, memory_format: x,
        "alias": lambda x: x,
        "detach": ops.detach,
    }
)


@translates("_assert_async.msg")
def _assert(holds: Tensor, message: str) -> list[Tensor]:
    require_all("assert", holds.reshape(()) != 0, message)
    return []


# Reductions. To PyTorch a scalar has the axis 0, and an empty list names all the axes.


def _axes(x: Tensor, dims: int | Ints | None) -> Any:
    return dims if x.ndim and (isinstance(dims, int) or dims) else None


def _reduction(function: Translation) -> Translation:
    def translation(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return function(_as(x, dtype), _axes(x, dims), keepdim)

    return translation


def _any_or_all(function: Translation) -> Translation:
    return lambda x, dims=None, keepdim=False: function(x, dims if x.ndim else None, keepdim)


def _extreme(find: Translation, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The first maximum or minimum, which alone gets the gradient, and its position."""
    rows = x if x.ndim else x.reshape(1)
    positions = find(rows, dim, True)
    found = pick_along(rows, positions, dim), positions
    return [y if keepdim and x.ndim else y.squeeze(dim) for y in found]


@translates("var.correction")
def _var(x: Tensor, dims: Any, correction: float | None, keepdim: bool) -> Tensor:
    biased = ops.var(x, _axes(x, dims), keepdim)
    count = x.size // max(biased.size, 1)
    freedom = count - (1 if correction is None else correction)
    require(freedom > 0, "a variance without a degree of freedom")
    return _times(biased, count / freedom)


@translates("std.correction")
def _std(x: Tensor, dims: Any, correction: float | None, keepdim: bool) -> Tensor:
    var = _var(x, dims, correction, keepdim)
    return ops.where(var == 0, 0, ops.sqrt(ops.where(var == 0, 1, var)))  # with no gradient at 0


@translates("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dims: Any, keepdim: bool, dtype: Any) -> Tensor:
    require(order in (1, 2, math.inf), f"the order {order}")
    x, axes = _as(x, dtype), _axes(x, dims)
    if order == 2:
        return ops.norm(x, None, axes, keepdim)
    return (ops.sum if order == 1 else ops.max)(abs(x), axes, keepdim)


def _along(function: Translation) -> Translation:
    return lambda x, dim, dtype: function(_as(x, dtype).reshape(x.shape or 1), dim).reshape(x.shape)


@translates("sort.stable")
def _sort(x: Tensor, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    require(stable, "stable=False, whose order of ties is PyTorch's own")
    rows = x.reshape(x.shape or 1)
    order = ops.argsort(rows, dim, descending=descending)
    return [y.reshape(x.shape) for y in (pick_along(rows, order, dim), order)]


_add_all(
    {
        "sum": lambda x, dtype: ops.sum(_as(x, dtype)),
        "mean": lambda x, dtype: ops.mean(_as(x, dtype)),
        "sum.dim_IntList": _reduction(ops.sum),
        "mean.dim": _reduction(ops.mean),
        "max amax": _reduction(ops.max),
        "min amin": _reduction(ops.min),
        "argmax": _reduction(ops.argmax),
        "argmin": _reduction(ops.argmin),
        "logsumexp": _reduction(ops.logsumexp),
        "any any.dim any.dims": _any_or_all(ops.any),
        "all all.dim all.dims": _any_or_all(ops.all),
        "max.dim": partial(_extreme, ops.argmax),
        "min.dim": partial(_extreme, ops.argmin),
        "var_mean.correction": lambda x, dims, correction, keepdim: (
            _var(x, dims, correction, keepdim),
            ops.mean(x, _axes(x, dims), keepdim),
        ),
        "std_mean.correction": lambda x, dims, correction, keepdim: (
            _std(x, dims, correction, keepdim),
            ops.mean(x, _axes(x, dims), keepdim),
        ),
        "softmax.int": _along(ops.softmax),
        "log_softmax.int": _along(ops.log_softmax),
        "cumsum": _along(ops.cumsum),
    }
)


# Shapes and indexing


def _at(x: Tensor, dim: int, entry: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), entry)


def _squeeze(x: Tensor, dims: int | Ints | None = None) -> Tensor:
    named = range(x.ndim) if dims is None else np.atleast_1d(dims) % max(x.ndim, 1)
    return x.reshape([size for i, size in enumerate(x.shape) if size != 1 or i not in named])


def _expand(x: Tensor, sizes: Ints, implicit: bool) -> Tensor:
    old = (1,) * (len(sizes) - x.ndim) + x.shape
    return ops.broadcast_to(x, [a if b == -1 else b for a, b in zip(old, sizes, strict=True)])


def _split(x: Tensor, sizes: int | Ints, dim: int) -> list[Tensor]:
    if isinstance(sizes, int):
        return ops.split(x, list(range(sizes, x.shape[dim], sizes or 1)), dim)
    return ops.split(x, np.cumsum(sizes)[:-1].tolist(), dim)


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    parts = [x for x in promote(*parts) if x.shape != (0,)] or parts[:1]  # such a one fits any
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, dim)


@translates("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    require(x.ndim, "a scalar")
    dim %= x.ndim
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    windows = take_known(x, starts[:, None] + np.arange(size), dim)
    return windows.transpose([*(i for i in range(windows.ndim) if i != dim + 1), dim + 1])


def _pad(mode: str, x: Tensor, pad: Ints, value: float = 0) -> Tensor:
    """PyTorch lists the last axis first, and crops where a width is negative."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    y = ops.pad(x, widths, mode, np.asarray(value).astype(x.dtype).item())
    return y[
        tuple(slice(-min(a, 0), n + min(b, 0)) for (a, b), n in zip(pairs, y.shape, strict=True))
    ]


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    are_masks = (index is not None and index.dtype in (BOOL, np.uint8) for index in indices)
    require(not any(are_masks), "a mask as an index")
    return tuple(slice(None) if index is None else index for index in indices)


def _assigned(x: Tensor, key: Any, values: Any) -> Tensor:
    y = ops.copy(x)
    ops.assign(y, values, key)
    return y


@translates("index_put")
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    *before, last = indices
    is_mask = last is not None and last.dtype == BOOL and all(one is None for one in before)
    if is_mask and values.size == 1:
        mask = last.reshape(last.shape + (1,) * (x.ndim - len(before) - last.ndim))
        value = values.reshape(())
        return ops.where(mask, x + value if accumulate else value, x)
    # At a repeated position, PyTorch gives a gradient also to the values that were overwritten.
    require(accumulate or not values.requires_grad, "assigning values that need a gradient")
    if not accumulate:
        return _assigned(x, _key(indices), values)
    places = x.backend.array(np.arange(x.size).reshape(x.shape))[_key(indices)]
    terms = ops.broadcast_to(values, places.shape)
    return ops.scatter_add(x.ravel(), 0, places.ravel(), terms.ravel()).reshape(x.shape)


def _positions(op: str, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index`, which here may not count from the end."""
    require(x.ndim, "a scalar")
    require_in_range(op, "index", index, x.shape[dim])
    return index


@translates("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    require(not sparse_grad, "sparse_grad=True")
    return ops.gather(x, dim, _positions("gather", x, dim, index))


@translates("embedding")
def _embedding(table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Any:
    require(not by_frequency, "scale_grad_by_freq=True")
    require(not sparse, "sparse=True")
    return ops.embedding(ids, table, None if padding < 0 else padding)


@translates("one_hot")
def _one_hot(labels: Tensor, classes: int) -> Tensor:
    require(classes > 0, "counting the classes")
    return ops.one_hot(labels, classes)


def _triangle(function: Translation) -> Translation:
    return lambda x, diagonal: function(x, max(-(2**30), min(diagonal, 2**30)))


_add_all(
    {
        "reshape _unsafe_view": ops.reshape,
        "permute": lambda x, dims: x.transpose(list(dims)) if x.ndim else x,
        "transpose.int": lambda x, a, b: ops.swapaxes(x, a, b) if x.ndim else x,
        "t": ops.transpose,
        "unsqueeze": ops.expand_dims,
        "squeeze squeeze.dim squeeze.dims": _squeeze,
        "expand": _expand,
        "slice.Tensor": lambda x, dim, start, end, step: x[_at(x, dim, slice(start, end, step))],
        "select.int": lambda x, dim, index: x[_at(x, dim, index)],
        "split.Tensor split_with_sizes unsafe_split.Tensor": _split,
        "unbind.int": lambda x, dim: [
            narrow(x, dim % x.ndim, i, 1).squeeze(dim) for i in range(x.shape[dim])
        ],
        "cat": _cat,
        "stack": ops.stack,
        "repeat": ops.tile,
        "flip": lambda x, dims: ops.flip(x, dims) if x.ndim and dims else x,
        "roll": lambda x, shifts, dims: ops.roll(x, shifts, dims or None),
        "tril": _triangle(ops.tril),
        "triu": _triangle(ops.triu),
        "pixel_shuffle": ops.pixel_shuffle,
        "constant_pad_nd": partial(_pad, "constant"),
        "reflection_pad1d reflection_pad2d reflection_pad3d": partial(_pad, "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": partial(_pad, "edge"),
        "index.Tensor": lambda x, indices: x[_key(indices)],
        "take": ops.take,
        "index_select": lambda x, dim, index: ops.take(
            x, _positions("index_select", x, dim, index).ravel(), dim
        ),
        "scatter_add": lambda x, dim, index, source: ops.scatter_add(
            x, dim, _positions("scatter_add", x, dim, index), source
        ),
    }
)


# Layers


def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    require(is_float(x.dtype), "integers")
    product = _times(a @ b, alpha)
    return product + (_times(x, beta) if beta else _replaced(x, 0))


@translates("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    ndim = weight.ndim - 2
    if not transposed:
        return getattr(ops, f"conv{ndim}d")(x, weight, bias, stride, padding, dilation, groups)
    if ndim == 1:
        window = (1, *stride), (0, *padding), (1, *dilation), True, (0, *output_padding)
        return _convolution(x[:, :, None], weight[:, :, None], bias, *window, groups)[:, :, 0]
    convolve = getattr(ops, f"conv_transpose{ndim}d")
    return convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)


def batch_norm_with_update(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float
) -> tuple[Any, Any, Any]:
    """PyTorch's batch norm in training, which here returns the running statistics that it sets."""
    mean, var = mean.detach().clone(), var.detach().clone()
    return torch.batch_norm(x, weight, bias, mean, var, True, momentum, eps, False), mean, var


def _batch_norm_with_update(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    count = x.size // x.shape[1]
    require(count > 1, "the statistics of a single value")
    weight = ops.ones_like(mean) if weight is None else weight
    bias = ops.zeros_like(mean) if bias is None else bias
    own_mean, own_var = apply_many("batch_moments", x)
    y = apply("batch_norm", x, own_mean, own_var, weight, bias, eps=float(eps), training=True)
    with scoped(recording=False):
        mean = mean * (1 - momentum) + own_mean * momentum
        return y, mean, var * (1 - momentum) + own_var * (momentum * count / (count - 1))


TABLE[batch_norm_with_update] = _batch_norm_with_update


@translates("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    require(not training or (mean is None and var is None), "one running statistic alone")
    return ops.batch_norm(x, mean, var, weight, bias, training, momentum, eps)


@translates("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Any, bias: Any, eps: float, cudnn_enabled: bool
) -> Tensor:
    """An image's statistics come from sums over its planes, which keep a convolution's layout."""
    if x.ndim != 4 or not x.size:
        return ops.group_norm(x, groups, weight, bias, eps)
    planes = (*x.shape[:2], 1, 1)

    def group_mean(image: Tensor) -> Tensor:
        sums = image.sum((2, 3), keepdims=True).reshape(len(x), groups, -1)
        means = sums.sum(2, keepdims=True) / (x.size // (len(x) * groups))
        return ops.broadcast_to(means, sums.shape).reshape(planes)

    centred = x - group_mean(x)
    scale = ops.rsqrt(group_mean(centred * centred) + eps)
    y = centred * (scale if weight is None else scale * weight.reshape(-1, 1, 1))
    return y if bias is None else y + bias.reshape(-1, 1, 1)


def _max_pool(ndim: int, x: Tensor, size: Ints, stride: Ints, *window: Any) -> Tensor:
    return getattr(ops, f"max_pool{ndim}d")(x, size, stride or None, *window)


@translates("max_pool1d")
def _max_pool1d(
    x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Tensor:
    window = (1, *size), (1, *(stride or size)), (0, *padding), (1, *dilation)
    return ops.max_pool2d(x[..., None, :], *window, ceil_mode)[..., 0, :]


def _avg_pool(ndim: int, x: Tensor, size: Ints, stride: Ints, *window: Any) -> Tensor:
    return getattr(ops, f"avg_pool{ndim}d")(x, size, stride or None, *window)


@translates("adaptive_max_pool2d")
def _adaptive_max_pool(x: Tensor, counts: Ints) -> tuple[Tensor, None]:
    require(all(counts) and not np.mod(x.shape[-2:], counts).any(), "windows of unequal sizes")
    return ops.max_pool2d(x, np.floor_divide(x.shape[-2:], counts).tolist()), None


def _resize(mode: str, x: Tensor, size: Ints | None, *rest: Any) -> Tensor:
    *corners, factors = rest
    require(is_float(x.dtype) or not corners, "interpolating integers")
    return ops.interpolate(x, size, factors, mode, *corners)


@translates("cross_entropy_loss")
def _cross_entropy(
    x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    kind = ("none", "mean", "sum")[reduction]
    if kind != "mean" or is_float(target.dtype):
        return ops.cross_entropy(x, target, weight, ignored, kind, smoothing)
    counted = target != ignored  # if none is, the mean is NaN
    shares = counted if weight is None else counted * weight[ops.where(counted, target, 0)]
    return ops.cross_entropy(x, target, weight, ignored, "sum", smoothing) / shares.sum()


_add_all(
    {
        "linear": ops.linear,
        "matmul mm bmm mv dot": ops.matmul,
        "addmm baddbmm addmv": _add_product,
        "layer_norm": lambda x, shape, weight, bias, eps, cudnn_enabled: ops.layer_norm(
            x, shape, weight, bias, eps
        ),
        "rms_norm": ops.rms_norm,
        "scaled_dot_product_attention": ops.scaled_dot_product_attention,
        "max_pool2d": partial(_max_pool, 2),
        "max_pool3d": partial(_max_pool, 3),
        "avg_pool2d": partial(_avg_pool, 2),
        "avg_pool3d": partial(_avg_pool, 3),
        "adaptive_avg_pool2d": ops.adaptive_avg_pool2d,
        "adaptive_avg_pool3d": ops.adaptive_avg_pool3d,
        "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": (
            partial(_resize, "nearest")
        ),
        "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec": (
            partial(_resize, "nearest-exact")
        ),
        "upsample_linear1d.vec": partial(_resize, "linear"),
        "upsample_bilinear2d.vec": partial(_resize, "bilinear"),
        "upsample_trilinear3d.vec": partial(_resize, "trilinear"),
        "upsample_bicubic2d.vec": partial(_resize, "bicubic"),
    }
)


# Noise


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    require(train and 0 < p < 1 and x.size, "dropout that draws nothing")
    return ops.dropout(x, p)


def _bernoulli(x: Tensor, p: float, generator: Any) -> Tensor:
    require(generator is None, "a generator of its own")
    return draw("random_mask", x.backend.random_state, x.shape, threshold=round(p * 2**32))


def _bernoulli_of_each(p: Tensor, generator: Any) -> Tensor:
    require(generator is None, "a generator of its own")
    return _replaced(p, ops.bernoulli(p))


def _noise(function: Translation, x: Tensor, scale: float, shift: float, generator: Any) -> Tensor:
    require(generator is None, "a generator of its own")
    return _replaced(x, function(x.shape) * scale + shift)


_RANDOM: dict[str, Translation] = {
    "dropout": _dropout,
    "bernoulli.p": _bernoulli,
    "bernoulli": _bernoulli_of_each,
    "uniform": lambda x, low, high, generator: _noise(ops.rand, x, high - low, low, generator),
    "normal_functional": lambda x, mean, std, generator: _noise(ops.randn, x, std, mean, generator),
    "rand": lambda shape, dtype, layout, device, pinned: ops.rand(shape),
    "randn": lambda shape, dtype, layout, device, pinned: ops.randn(shape),
    "rand_like": lambda x, dtype, layout, device, pinned, order: ops.rand(x.shape),
    "randn_like": lambda x, dtype, layout, device, pinned, order: ops.randn(x.shape),
}
_add_all(_RANDOM)


def draws(op: Any, arguments: Sequence[Any]) -> bool:
    """Does the translation of this call take random numbers?"""
    if op is torch.ops.aten.scaled_dot_product_attention.default:
        return arguments[4] > 0
    return op in RANDOM


RANDOM = frozenset(overloads(" ".join(_RANDOM)))

#: Ops for which `torch._decomp` has a formula whose gradient is PyTorch's too.
DECOMPOSED = frozenset(
    overloads(
        "addcmul addcdiv lerp.Scalar lerp.Tensor glu celu im2col pixel_unshuffle channel_shuffle "
        "mse_loss smooth_l1_loss huber_loss nll_loss_forward nll_loss2d_forward "
        "_weight_norm_interface"
    )
)
