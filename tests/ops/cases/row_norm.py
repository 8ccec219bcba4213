import numpy as np

from tests.ops.case import Case, Refusal, normal, op


def affine(x, shape, **options):
    def function(F, x, weight, bias):
        return F.layer_norm(x, shape, weight, bias, **options)

    return Case("layer_norm", function, [x, shape, shape])


def with_nan():
    x = np.random.default_rng(0).normal(size=(3, 20))
    x[1, 17] = np.nan
    return x


CASES = [
    affine((3, 5, 64), (64,)),
    affine((70, 37), (37,), eps=1e-2),
    affine((2, 3, 4, 5), (4, 5)),
    affine((2, 1100), (1100,)),
    op("layer_norm", (7,), normalized_shape=(7,)),
    op("layer_norm", (4, 1), normalized_shape=(1,)),
    affine(normal(6, 300, mean=1e4), (300,)).named("large-mean"),
    affine(with_nan(), (20,)).named("nan").but(not_smooth="NaN"),
]

REFUSALS = [
    Refusal(op("layer_norm", (2, 5), normalized_shape=4), r"does not end in the sizes \(4,\)"),
    Refusal(
        Case("layer_norm", lambda F, x, w: F.layer_norm(x, 5, w), [(2, 5), (4,)]),
        r"weight needs the shape \(5,\)",
    ),
]
