"""GEMMs, convolutions, norms and pooling."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from neonish import ops
from neonish.core.context import scoped
from neonish.core.dispatch import apply, apply_many
from neonish.core.dtypes import is_float
from neonish.core.tensor import Tensor
from neonish.pytorch.table.entries import (
    TABLE,
    Ints,
    add_all,
    replaced,
    require,
    times,
    translates,
)

_LEAST_PATCH = 64  # pixels. Smaller windows are left to the convolutions, which copy nothing


def _addmm(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    require(is_float(x.dtype), "integers")
    product = times(a @ b, alpha)
    return product + (times(x, beta) if beta else replaced(x, 0))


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
    is_dense = groups == 1 and not any(padding) and set(dilation) == {1} and not transposed
    if is_dense and _takes_patches(x, weight.shape[2:], stride):
        return _embed_patches(x, weight, bias)
    if not transposed:
        return getattr(ops, f"conv{ndim}d")(x, weight, bias, stride, padding, dilation, groups)
    if ndim == 1:
        window = (1, *stride), (0, *padding), (1, *dilation), True, (0, *output_padding)
        return _convolution(x[:, :, None], weight[:, :, None], bias, *window, groups)[:, :, 0]
    convolve = getattr(ops, f"conv_transpose{ndim}d")
    return convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)


def _takes_patches(x: Tensor, window: Ints, stride: Ints) -> bool:
    """True if large windows tile the images exactly, as in a vision transformer."""
    is_large = x.ndim == 4 and x.size > 0 and math.prod(window) >= _LEAST_PATCH
    is_tiled = is_large and tuple(window) == tuple(stride) and not np.mod(x.shape[2:], window).any()
    return is_tiled and is_float(x.dtype)


def _embed_patches(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Such a convolution is one GEMM."""
    (count, channels, height, width), (tall, wide) = x.shape, weight.shape[2:]
    rows, columns = height // tall, width // wide
    patches = x.reshape(count, channels, rows, tall, columns, wide).transpose(0, 2, 4, 1, 3, 5)
    y = ops.linear(patches.reshape(count, rows, columns, -1), ops.flatten(weight), bias)
    return y.transpose(0, 3, 1, 2)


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


add_all(
    {
        "linear": ops.linear,
        "matmul mm bmm mv dot vdot": ops.matmul,
        "addmm baddbmm addmv": _addmm,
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
