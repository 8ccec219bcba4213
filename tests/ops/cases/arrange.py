"""Padding, repeating, cutting up and assigning."""

import numpy as np

from tests.ops.case import Case, Refusal, booleans, integers, op

X, BORDER = (2, 19, 3, 5), [(0, 0), (0, 0), (2, 1), (0, 3)]


def call(name, x, *args):
    label = f"{name}-{args}".replace(" ", "")
    return Case(label, lambda F, x: getattr(F, name)(x, *args), [x])


def assigned(label, key, values, *more):
    """`key` is a function of the further inputs."""

    def function(F, x, values, *indices):
        y = F.copy(x * x)
        before = F.exp(y)  # whose gradient must still see the old contents
        y[key(*indices)] = values
        return y, before

    return Case(f"assign-{label}", function, [(2, 3, 7, 5), values, *more])


CASES = [
    *(op("pad", X, widths=BORDER, mode=mode) for mode in ("reflect", "replicate", "circular")),
    op("pad", X, widths=BORDER, constant_values=-1.5),
    op("flip", X, axis=(1, -1)),
    op("flip", (3, 4)),
    op("roll", X, shift=(7, -1), axis=(1, 3)),
    op("roll", (3, 4), shift=17),
    op("repeat", (3, 4), repeats=2, axis=0),
    op("repeat", (2, 2), repeats=[0, 3, 1, 2]),
    call("tile", (3, 4), (2, 1, 3)),
    call("split", (2, 6), 3, 1),
    call("split", (7, 2), [2, 3, -1]),
    call("swapaxes", X, 1, -1),
    *(call(name, (2, 4, 5), k) for name in ("tril", "triu") for k in (0, -1)),
    call("triu", booleans(3, 3), 1),
    call("pixel_shuffle", (2, 12, 3, 5), 2),
    assigned("steps", lambda: np.s_[:, 1:, ::2], (4, 1)),
    assigned("last-axis", lambda: np.s_[..., 3], (1, 2, 3, 7)),
    assigned("offset", lambda at: np.s_[:, :, at], (2, 3, 5), np.array(4)),
    assigned("offsets", lambda at: np.s_[:, :, at], (2, 3, 3, 5), np.array([2, -1, 3])),
    assigned("per-row", lambda at: np.s_[[0, 1], :, at], (2, 3, 5), integers(2, high=7)),
    assigned("mask", lambda mask: mask, (), booleans(2, 3)),
    assigned("repeats", lambda at: np.s_[0, 0, at], (4, 5), np.array([2, 5, 2, 2])).but(
        torch="it gives a gradient to values that were overwritten"
    ),
    Case("many-slices", lambda F, x: [sum(x[:, i] * i for i in range(7))], [(3, 7, 2)]),
    Case(
        "many-windows",
        lambda F, x: [sum(x[:, i : i + 5 : 2, i % 2] * i for i in range(6)) + x[0, :3, 0], x],
        [(3, 10, 2)],
    ),
]

REFUSALS = [
    Refusal(op("pad", (3,), widths=[(1, 1)], mode="mean"), "the mode is one of"),
    Refusal(op("pad", (0,), widths=[(1, 1)], mode="edge"), "no element to repeat"),
    Refusal(call("split", (7,), 2), "does not make 2 equal parts"),
    Refusal(call("repeat", (3,), [1, 2]), "1 or 3 counts"),
    Refusal(call("tril", (3,)), "takes matrices"),
    Refusal(call("pixel_shuffle", X, 2), "squares of side 2"),
    Refusal(assigned("misfit", lambda: np.s_[0], (2, 5)), r"\(2, 5\) does not fit \(3, 7, 5\)"),
    Refusal(assigned("beyond", lambda at: np.s_[:, :, at], (), np.array(7)), "index 7 is out of"),
]
