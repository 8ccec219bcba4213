"""Batch normalisation."""

from hypothesis import strategies as st

from tests.ops.case import Case, Refusal, constant, op, uniform


def normalise(F, x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def in_training(*shape):
    return Case("batch_norm-training", normalise, [shape, shape[1:2], shape[1:2]])


def in_inference(*shape):
    vector = shape[1:2]
    return op("batch_norm", shape, constant(vector), constant(uniform(*vector)), vector, vector)


def running_statistics(F, x):
    mean, var = F.full(x.shape[1], 0.5), F.full(x.shape[1], 2.0)
    return F.batch_norm(x, mean, var, training=True, momentum=0.25), mean, var


def biased_running_statistics(x):
    axes, data = (0, 2, 3), x.detach()
    y = (x - x.mean(axes, True)) / (x.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()
    return y, 0.375 + data.mean(axes) / 4, 1.5 + data.var(axes, correction=0) / 4


CASES = [
    in_training(2, 19, 3, 5),
    in_training(5, 32, 9, 9),
    in_training(9, 1, 1, 1),
    in_training(13, 37),
    in_training(3, 5, 7),
    in_training(2, 3, 2, 3, 4),
    in_inference(2, 19, 3, 5),
    in_inference(1, 37),
    Case(
        "batch_norm-running",
        running_statistics,
        [(2, 19, 3, 5)],
        torch=biased_running_statistics,
        not_smooth="running statistics pass no gradient",
    ),
]

REFUSALS = [
    Refusal(op("batch_norm", (2, 3), (4,), (4,)), r"has 3 channels.* \(4,\)"),
    Refusal(op("batch_norm", (2, 3), running_mean=None, running_var=None), "needs running_mean"),
    Refusal(op("batch_norm", (3,), (3,), (3,)), r"the input is \(N, C, \.\.\.\)"),
]

DRAWN = {
    "batch_norm": st.builds(
        in_training, st.integers(2, 5), st.integers(1, 33), st.integers(2, 7), st.integers(2, 7)
    )
}
