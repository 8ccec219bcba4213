import numpy as np

from neonish.ops.attention import attend
from tests.ops.case import Case, Refusal, booleans, constant, integers, normal, op

NAME = "scaled_dot_product_attention"
SQUARE = [(2, 3, 21, 16)] * 3
OBLONG = [(2, 2, 7, 5), (2, 2, 70, 5), (2, 2, 70, 19)]
OWN_RANDOM_NUMBERS = "PyTorch draws other masks"


def blind_rows():
    """Padding that hides all of one sample, and the first 40 keys of the other."""
    return np.arange(70) >= np.array([70, 40]).reshape(2, 1, 1, 1)


def spoiled(position, value):
    inputs = list(np.random.default_rng(0).normal(size=(3, 1, 2, 40, 4)))
    inputs[position][0, 1, 37, 2] = value
    case = op(NAME, *inputs, is_causal=True).named(f"{value}-in-{'qkv'[position]}")
    return case.but(not_smooth="not finite", torch="its kernels differ in how far NaN spreads")


def heads_inside(F, q, k, v):
    return attend(q, k, v, None, is_causal=True, keep=1, state=None, heads_first=False)


def heads_inside_on_torch(*inputs):
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = (x.transpose(1, 2) for x in inputs)
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


CASES = [
    op(NAME, *SQUARE),
    op(NAME, *[(1, 2, 131, 64)] * 3, is_causal=True),
    op(NAME, *OBLONG, scale=0.3),
    op(NAME, *OBLONG, is_causal=True),
    op(NAME, (1, 1, 50, 3), (1, 1, 9, 3), (1, 1, 9, 1), is_causal=True),
    op(NAME, (1, 1), (1, 1), (1, 1)),
    op(NAME, (2, 5, 130), (2, 6, 130), (2, 6, 200)).named("wide"),
    op(NAME, *OBLONG, booleans(7, 70)).named("boolean"),
    op(NAME, *OBLONG, constant((2, 2, 7, 70))).named("additive"),
    op(NAME, *OBLONG, blind_rows()).named("blind"),
    op(NAME, *SQUARE, (3, 21, 21)).named("learned-mask"),
    op(NAME, (2, 2, 3, 4, 8), (2, 1, 1, 5, 8), (5, 8), booleans(3, 1, 5)).named("broadcast"),
    op(NAME, (1, 4, 5, 8), (1, 2, 6, 8), (1, 2, 6, 8), enable_gqa=True),
    op(NAME, normal(2, 3, 21, 16, spread=30), *SQUARE[1:]).named("sharp"),
    op(NAME, *OBLONG, dropout_p=0.3).but(torch=OWN_RANDOM_NUMBERS),
    op(NAME, *SQUARE, booleans(2, 1, 1, 21), dropout_p=0.5, is_causal=True).but(
        torch=OWN_RANDOM_NUMBERS
    ),
    Case("attention-heads-inside", heads_inside, [(2, 33, 3, 8)] * 3, torch=heads_inside_on_torch),
    *(spoiled(position, np.nan) for position in range(3)),
]

REFUSALS = [
    Refusal(op(NAME, (2, 5, 8), (2, 6, 7), (2, 6, 8)), r"are not \(\.\.\., T, D\)"),
    Refusal(op(NAME, (2, 5, 8), (3, 6, 8), (3, 6, 8)), "do not broadcast"),
    Refusal(op(NAME, *OBLONG, booleans(7, 7)), r"mask \(7, 7\) does not broadcast"),
    Refusal(op(NAME, *OBLONG, integers(7, 70, high=2)), "booleans, or floats", TypeError),
    Refusal(op(NAME, *SQUARE, dropout_p=1.5), "is a probability"),
    Refusal(op(NAME, (4, 5, 8), (3, 6, 8), (3, 6, 8), enable_gqa=True), "3 heads cannot be shared"),
]
