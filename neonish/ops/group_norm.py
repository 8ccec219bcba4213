"""Normalisation of (N, C, *spatial), with statistics for each sample and group of channels."""

from __future__ import annotations

import math
import operator

from neonish.core.context import scoped
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import broadcast_to
from neonish.ops.norm import batch_norm, track
from neonish.ops.operands import Operand, as_tensor, floats, refuse
from neonish.ops.row_norm import layer_norm


def group_norm(
    input: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """weight * (input - mean) / sqrt(var + eps) + bias, over each of `num_groups` channel groups.

    `weight` and `bias` have one number for each channel. The variance is biased.
    """
    (x,) = floats(input)
    return _normalised("group_norm", x, operator.index(num_groups), weight, bias, eps)


def instance_norm(
    input: Operand,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`group_norm` with a group for each channel.

    The running tensors, if given, move towards the samples' mean statistics by the fraction
    `momentum`. They are used in place of the input's statistics if `use_input_stats` is false. As
    in `batch_norm`, and unlike in PyTorch, the running variance is the biased one.
    """
    (x,) = floats(input)
    if math.prod(x.shape[2:]) < 2 and use_input_stats:
        raise refuse("instance_norm", f"a channel of {x.shape} needs more than one element")
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    axes = range(2, x.ndim)
    with scoped(recording=False):
        for running, statistic in ((running_mean, x.mean), (running_var, x.var)):
            if running is not None and x.size:
                track(running, statistic(axes).mean(0), momentum)
    return _normalised("instance_norm", x, x.shape[1], weight, bias, eps)


def _normalised(
    op: str, x: Tensor, groups: int, weight: Operand | None, bias: Operand | None, eps: float
) -> Tensor:
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise refuse(op, f"the channels of {x.shape}, (N, C, ...), do not make {groups} groups")

    def per_channel(name: str, given: Operand) -> Tensor:
        vector = as_tensor(given, x.backend, x.dtype)
        if vector.shape != x.shape[1:2]:
            raise refuse(op, f"the {name} needs the shape {x.shape[1:2]}, not {vector.shape}")
        # Broadcast over the samples first, so that the gradient starts with a row sum, which fuses.
        ones = (1,) * (x.ndim - 2)
        vector = vector.reshape(-1, *ones)
        return broadcast_to(vector, (*x.shape[:2], *ones)) if ones else vector

    size = math.prod(x.shape[1:]) // groups
    y = layer_norm(x.reshape(len(x), groups, size), size, eps=eps).reshape(x.shape)
    y = y if weight is None else y * per_channel("weight", weight)
    return y if bias is None else y + per_channel("bias", bias)
