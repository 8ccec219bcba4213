import numpy as np

from tests.ops.case import Case, Refusal, constant, normal, op, uniform


def affine(x, shape, **options):
    def function(F, x, weight, bias):
        return F.layer_norm(x, shape, weight, bias, **options)

    return Case("layer_norm", function, [x, shape, shape])


def instance_norm(F, x, weight, bias):
    running = F.zeros_like(F.detach(bias)), F.ones_like(F.detach(bias))
    return F.instance_norm(x, *running, weight, bias), running[0]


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
    Case("rms_norm", lambda F, x, w: F.rms_norm(x, (37,), w, 1e-6), [(3, 5, 37), (37,)]),
    Case("rms_norm", lambda F, x, w: F.rms_norm(x, (4, 5), w, 0.1), [(2, 3, 4, 5), (4, 5)]),
    op("rms_norm", (2, 1100), normalized_shape=(1100,), eps=1e-5),
    Case("group_norm", lambda F, x, *v: F.group_norm(x, 3, *v), [(2, 18, 3, 5), (18,), (18,)]),
    op("group_norm", (3, 8), num_groups=2, eps=1e-2),
    op("instance_norm", (2, 19, 3, 5)),
    Case(
        "instance_norm-affine", instance_norm, [(2, 3, 7), (3,), (3,)], not_smooth="a running mean"
    ),
    Case(
        "instance_norm-running",
        lambda F, x, mean, var: F.instance_norm(x, mean, var, use_input_stats=False),
        [(2, 3, 7), constant((3,)), constant(uniform(3))],
    ),
]

REFUSALS = [
    Refusal(op("rms_norm", (2, 5), normalized_shape=4), r"rms_norm: .* does not end in the sizes"),
    Refusal(op("group_norm", (2, 5, 3), num_groups=2), "do not make 2 groups"),
    Refusal(op("instance_norm", (2, 5, 1)), "more than one element"),
    Refusal(op("layer_norm", (2, 5), normalized_shape=4), r"does not end in the sizes \(4,\)"),
    Refusal(
        Case("layer_norm", lambda F, x, w: F.layer_norm(x, 5, w), [(2, 5), (4,)]),
        r"weight needs the shape \(5,\)",
    ),
]
