"""Synchronised batch norm, with the global batch's statistics. See `neonish.ops.norm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from neonish import ops
from neonish.core.context import scoped
from neonish.core.dispatch import apply, apply_many
from neonish.core.op import Gradient, Saved
from neonish.core.tensor import Tensor
from neonish.distributed.batches import counted, is_idle
from neonish.ops.collective import all_gather, all_reduce
from neonish.ops.custom import record_call
from neonish.workers import world

if TYPE_CHECKING:
    from neonish.layers import Layer


def sync_batch_norm(net: Layer, on: bool = True) -> Layer:
    """Have every `BatchNorm` in `net` take its statistics over all ranks. Returns `net`."""
    for layer in net.walk():
        if hasattr(layer, "sync"):
            layer.sync = on
    return net


def total(x: Tensor) -> Tensor:
    """The sum of `x` over the ranks that have samples. Gradients flow through it."""
    if world().size == 1:
        return x
    return all_gather(ops.where(not is_idle(), x, 0)).sum(0)


def normalise(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The normalised `x`, and each channel's mean, variance and count of values over all ranks."""
    with scoped(recording=False):
        mean, var, count = _global_moments(x)
        y = apply("batch_norm", x, mean, var, weight, bias, eps=float(eps), training=True)
    record_call("batch_norm", _gradient, [x, weight, bias, mean, var, count], [y], eps=float(eps))
    return y, mean, var, count


def _global_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Combine the ranks' means and variances. Sums of squares would cancel at a large mean."""
    channels = x.shape[1]
    own = [*apply_many("batch_moments", x), ops.full(channels, x.size // channels, x.dtype)]
    gathered = all_gather(counted(ops.stack(own)))
    means, variances, counts = (gathered[:, i] for i in range(3))
    count = counts.sum(0)
    mean = (means * (counts / count)).sum(0)
    return mean, ((variances + (means - mean) ** 2) * (counts / count)).sum(0), count


def _gradient(saved: Saved, dy: Tensor) -> Sequence[Gradient]:
    x, weight, _, mean, var, count = saved.inputs
    eps = saved.attrs["eps"]
    own = apply_many("batch_norm_param_grads", dy, x, mean, var, eps=eps)

    def input_gradient() -> Tensor:
        dweight, dbias = all_reduce(*map(counted, own))
        if is_idle():
            return dy * 0
        inputs = dy, x, mean, var, weight, dweight / count, dbias / count
        return apply("batch_norm_input_grad", *inputs, eps=eps)

    return [input_gradient, *own]
