"""Chains of elementwise ops and reductions along rows, which a backend may run a row at a time."""

import numpy as np

from tests.ops.case import Case, booleans, constant, normal, op, uniform
from tests.ops.cases.random import OWN_MASKS


def chain(function, *inputs, **traits):
    return Case(function.__name__, function, inputs, **traits)


def total(F, x, axis=-1):
    return F.sum(x, axis, keepdims=True)


def residual_rms_norm(F, x, shortcut, w):
    hidden = x + shortcut
    return hidden, F.rms_norm(hidden, w.shape, w, 1e-5)


def dropout_rms_norm(F, x, w):
    return F.rms_norm(F.dropout(x, 0.25), w.shape, w, 1e-5)


def standardise(F, x, w, b):
    deviations = x - F.mean(x, -1, keepdims=True)
    return deviations * F.rsqrt(F.mean(deviations * deviations, -1, keepdims=True) + 1e-3) * w + b


def masked_softmax(F, scores, is_seen, scale):
    scores = F.where(is_seen, scores * scale, -30.0)
    weights = F.exp(scores - F.detach(F.max(scores, -1, keepdims=True)))
    return weights / total(F, weights)


def rescale_to_range(F, x):
    low, high = F.min(x, -1, keepdims=True), F.max(x, -1, keepdims=True)
    return (x - low) / (high - low)


def cosine(F, a, b):
    return F.sum(a * b, -1) / (F.norm(a, axis=-1) * F.norm(b, axis=-1))


def above_the_mean(F, x):
    is_above = x > F.mean(x, -1, keepdims=True)
    return is_above, F.where(is_above, x, 0.1 * x)


def over_two_axes(F, x, per_channel):
    return x * per_channel / total(F, x * x, (2, 3))


def scale_changes_within_a_row(F, x, per_channel):
    return x * per_channel / total(F, x * x, (1, 2))


def row_totals_as_columns(F, x, v):
    """With as many rows as columns, a value of either kind has the size of the other."""
    return x * F.sum(x * v, -1) * v.reshape(-1, 1)


def column_totals_are_used(F, x):
    y = x / total(F, x * x)
    return y * total(F, y, 0)


def through_a_gemm(F, x, w):
    y = x * total(F, x)
    return y * total(F, F.matmul(y, w) * x)


def sinkhorn(F, x):
    for _ in range(3):
        x = x / total(F, x)
        x = x / total(F, x, 0)
    return x


def mean_square(F, x, t):
    return F.mean((x - t) * (x - t))


def extremes(F, x):
    return F.max(x * 2, -1) + 1, F.min(x * 2, -1) + 1, F.sum(x * 2, -1)


def not_finite(width):
    """What lies beside a row, and is read along with its last vector, must not reach it."""
    x = np.random.default_rng(0).normal(size=(8, width))
    x[1, 0], x[3, -1], x[5, 0], x[7] = np.nan, np.nan, np.inf, -np.inf
    return constant(x)


CASES = [
    *(chain(residual_rms_norm, s, s, s[-1:]) for s in [(2, 9, 37), (300, 64), (3, 2100), (1, 5)]),
    chain(dropout_rms_norm, (5, 43), (43,), torch=OWN_MASKS),
    chain(standardise, normal(35, 70, mean=3), (70,), (70,)),
    chain(masked_softmax, (2, 3, 5, 19), booleans(2, 1, 1, 19), uniform(3, 1, 1)),
    chain(rescale_to_range, (7, 21), kinks=True),
    chain(cosine, (6, 33), (6, 33)),
    chain(above_the_mean, (5, 27)),
    chain(over_two_axes, (2, 3, 4, 5), (3, 1, 1)),
    chain(scale_changes_within_a_row, (2, 3, 5), (3, 1)),
    chain(row_totals_as_columns, (9, 9), (9,)),
    chain(column_totals_are_used, (5, 12)),
    chain(through_a_gemm, (4, 6), (6, 6)),
    chain(sinkhorn, uniform(5, 7)),
    chain(mean_square, (6, 11), (6, 11)),
    *(chain(extremes, not_finite(width), not_smooth="NaN") for width in (3, 70)),
    *(op(name, shape, axis=1) for name in ("softmax", "log_softmax") for shape in [(3, 1), (0, 4)]),
    *(op("layer_norm", shape, normalized_shape=shape[1:]) for shape in [(1, 1), (0, 4)]),
]
