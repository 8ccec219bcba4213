"""Rotary positions, and attention over a KV cache."""

import numpy as np

from tests.ops.case import Case, Refusal, booleans, integers, op

Q, CACHE = (2, 6, 3, 8), (2, 2, 11, 8)


def turned(x, angles, interleaved=False):
    """In PyTorch, as a product of complex numbers."""
    pairs = angles.shape[-1]
    head = x[..., : 2 * pairs]
    a, b = (head[..., ::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)
    z = (a + 1j * b) * (1j * angles).exp()
    y = x.clone()
    y[..., : 2 * pairs : 2 if interleaved else 1][..., :pairs] = z.real
    y[..., np.s_[1 : 2 * pairs : 2] if interleaved else np.s_[pairs : 2 * pairs]] = z.imag
    return y


def angles(x, positions, base=10000.0, pairs=4):
    return x.new_tensor(np.asarray(positions)[..., None] * base ** -(np.arange(pairs) / pairs))


def cached(label, q=Q, mask=None, **numbers):
    def function(F, q, k, v, *rest):
        given = dict(zip([*numbers, "attn_mask"], rest, strict=False))
        causal = "offset" in given
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True, **given)

    def in_torch(q, k, v, *rest):
        from torch.nn.functional import scaled_dot_product_attention

        keys, queries = np.arange(k.shape[2]), np.arange(q.shape[2])[:, None]
        seen = keys < np.reshape(numbers.get("key_length", 99), (-1, 1, 1, 1))
        seen = seen & (keys <= np.reshape(numbers.get("offset", 99), (-1, 1, 1, 1)) + queries)
        seen = q.new_tensor(seen).bool() & (rest[-1] if mask else True)
        return scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)

    inputs = [q, CACHE, CACHE, *map(np.array, numbers.values()), *([mask] if mask else [])]
    return Case(f"attention-cache-{label}", function, inputs, torch=in_torch)


CASES = [
    op("rotary", Q).but(torch=lambda x: turned(x, angles(x, range(3)))),
    op("rotary", Q, np.array(5), base=100.0, interleaved=True).but(
        torch=lambda x, first: turned(x, angles(x, range(5, 8), 100.0), interleaved=True)
    ),
    op("rotary", Q, integers(2, 6, high=20), axis=1).but(
        torch=lambda x, places: turned(x, angles(x, places[:, :, None]))
    ),
    op("rotary", (5, 7), frequencies=(1, 0.01)).but(
        torch=lambda x: turned(x, angles(x, range(5), pairs=2))
    ),
    Case(
        "rotary-learned-frequencies",
        lambda F, x, rates: F.rotary(x, np.arange(6), axis=1, frequencies=rates),
        [(2, 6, 3, 23), (10,)],
        torch=lambda x, rates: turned(x, x.new_tensor(range(6))[:, None, None] * rates),
    ),
    cached("one-step", q=(2, 6, 1, 8), key_length=4),
    cached("offset", offset=5),
    cached("per-sample", key_length=[11, 3], offset=[8, 1]),
    cached("mask-per-head", mask=booleans(6, 1, 11), key_length=[9, 10]),
    cached("ungrouped", q=(2, 2, 3, 8), offset=[0, 7]),
]

REFUSALS = [
    Refusal(op("rotary", (3, 5)), "even number of features"),
    Refusal(op("rotary", Q, np.arange(4)), r"positions \(4,\) are not"),
    Refusal(cached("long", key_length=12), "key_length 12 .* out of range"),
    Refusal(cached("rows", offset=[1, 2, 3]), "one per sample"),
    Refusal(op("scaled_dot_product_attention", Q, Q, Q, offset=1), "needs is_causal"),
]
