"""Layer normalisation: the formulae of `neonish.ops.row_norm`, arranged as three passes."""

from __future__ import annotations

from neonish.backends.mkl.backend import MklBackend
from neonish.backends.mkl.kernels import KERNELS
from neonish.backends.mkl.kernels.rows import from_formula
from neonish.compiler.kernel import Kernel
from neonish.core.graph import Node
from neonish.core.layout import Layouts
from neonish.core.tensor import Tensor
from neonish.ops.elementwise import maximum, rsqrt


@KERNELS.register("layer_norm", "layer_norm_grad")
def layer_norm(backend: MklBackend, node: Node, offered: Layouts) -> Kernel:
    formula = _forward if node.op == "layer_norm" else _gradients
    return from_formula(backend, node, node.inputs[0].shape[-1], formula)


def _mean(x: Tensor) -> Tensor:
    return x.mean(1, keepdims=True)


def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """(d, m, r), such that z = (d - m) * r, by the corrected two-pass algorithm.

    m is the mean of the deviations d: a rounding error, which matters if the mean of x is large.
    """
    d = x - _mean(x)
    m = _mean(d)
    return d, m, rsqrt(maximum(_mean(d * d) - m * m, 0) + eps)


def _forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    d, m, r = _statistics(x, eps)
    return (d - m) * r * weight + bias


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    d, m, r = _statistics(x, eps)
    g, z = dy * weight, (d - m) * r
    mean_g = _mean(g)
    mean_gz = (_mean(g * d) - m * mean_g) * r
    return r * (g - mean_g - z * mean_gz), (dy * z).sum(0, keepdims=True), dy.sum(0, keepdims=True)
