"""Root-mean-square normalisation (Zhang and Sennrich, 2019)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neonish.core.dispatch import apply
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import rsqrt
from neonish.ops.operands import Operand, floats
from neonish.ops.row_norm import as_rows
from neonish.ops.rules import composite, over_features


@composite("rms_norm", keeps_steps=over_features)
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def rms_norm(
    input: Operand,
    normalized_shape: int | Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Tensor:
    """weight * input / sqrt(mean(input ** 2) + eps), over the last axes.

    Those have the sizes `normalized_shape`, as does `weight`. By default `eps` is float32's.
    """
    (x,) = floats(input)
    eps = float(np.finfo(np.float32).eps if eps is None else eps)
    operands = as_rows("rms_norm", x, normalized_shape, weight=weight)
    return apply("rms_norm", *operands, eps=eps).reshape(x.shape)
