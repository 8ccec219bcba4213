"""Attention to a KV cache, and linear layers with weights in bfloat16 and int8."""

import numpy as np

from neonish.core.dispatch import apply
from neonish.ops.cached_attention import cached_attention
from neonish.ops.quantized import GROUP, ROUND_TO_INT16, dequantize
from tests.ops.case import Case, Refusal, constant, integers, normal


def attention(label, positions, heads=2, group=3, size=8, capacity=20, slots=None, spread=1):
    def in_torch(q, keys, values, *_):
        from torch.nn.functional import scaled_dot_product_attention

        seen = q.new_tensor(np.arange(capacity) <= np.array(positions)[:, None, :, None]).bool()
        keys, values = (x if slots is None else x[slots] for x in (keys, values))
        flat = q.flatten(2, 3).transpose(1, 2)
        y = scaled_dot_product_attention(flat, keys, values, seen, enable_gqa=True)
        return y.transpose(1, 2).reshape(q.shape)

    cache = (len(positions) if slots is None else 3, heads, capacity, size)
    q = normal(*np.shape(positions), heads, group, size, spread=spread)
    inputs = [q, cache, cache, np.array(positions), *([np.array(slots)] if slots else [])]
    name = f"cached_attention-{label}"
    return Case(name, lambda F, *x: cached_attention(*x), inputs, torch=in_torch)


def spoiled(which, positions):
    case = attention(f"nan-in-{which}", positions)
    cache = np.random.default_rng(0).normal(size=case.inputs[1])
    cache[0, 1, np.max(positions), 2] = np.nan
    inputs = list(case.inputs)
    inputs[("q", "keys", "values").index(which)] = cache
    return case.but(inputs=inputs, not_smooth="not finite", torch="NaN spreads differently")


def exact_in_bfloat16(*shape):
    """Multiples of 2 ** -9 below 1 / 4, which have at most 8 bits."""
    return np.random.default_rng(shape).integers(-127, 128, shape) / 512


def bfloat16_layers(rows, depth, *columns):
    """Layers that share their input, of which the first has a bias."""
    weights = [exact_in_bfloat16(n, depth) for n in columns]

    def function(F, x, bias):
        stored = [x.backend.array(w, "bfloat16") for w in weights]
        return [F.linear(x, w, None if i else bias) for i, w in enumerate(stored)]

    def in_torch(x, bias):
        return [x @ x.new_tensor(w.T) + (0 if i else bias) for i, w in enumerate(weights)]

    return Case("linear-bfloat16", function, [(*rows, depth), columns[:1]], torch=in_torch)


def int8_layer(rows, depth, columns):
    scales = exact_in_bfloat16(columns, -(-depth // GROUP))

    def function(F, x, codes):
        return F.linear(x, dequantize(codes, x.backend.array(scales, "bfloat16")))

    def in_torch(x, codes):
        return x @ (codes * x.new_tensor(scales.repeat(GROUP, 1)[:, :depth])).T

    codes = integers(columns, depth, low=-128, high=128, dtype=np.int8)
    return Case("linear-int8", function, [(rows, depth), codes], torch=in_torch)


CASES = [
    attention("one-step", [[13], [0], [19], [-1]]),
    attention("one-step-long", [[290]], heads=1, group=2, size=64, capacity=300),
    attention("one-step-wide", [[6]], heads=1, group=1, size=131, capacity=7),
    attention("one-step-sharp", [[17]], size=5, spread=30),
    attention("second-chunk", [[*range(7, 16), -1, -1]], slots=[2]),
    attention("unequal-rows", [range(17), range(3, 20)], group=1, size=13),
    attention("long", [range(250, 283)], heads=1, group=2, size=32, capacity=283),
    *(spoiled(which, steps) for which in ("keys", "values") for steps in ([[9]], [range(20)])),
    bfloat16_layers((1,), 576, 37, 9, 1),
    bfloat16_layers((7, 1), 141, 5, 6, 7, 8, 9),
    bfloat16_layers((2,), 4200, 11),
    bfloat16_layers((20,), 3, 11, 2),
    int8_layer(1, 576, 67),
    int8_layer(7, 141, 10),
    int8_layer(20, 70, 9),
    Case(
        "round_to_int16",
        lambda F, x: apply(ROUND_TO_INT16, x),
        [constant((3, 70))],
        torch="it has no such op",
    ),
]

_STEP, _INT8 = attention("bad", [[3]]), int8_layer(1, 70, 2)
REFUSALS = [
    Refusal(_STEP.but(inputs=[(1, 1, 3, 2, 8), *_STEP.inputs[1:]]), "do not suit the cache"),
    Refusal(_STEP.but(inputs=[*_STEP.inputs[:3], np.array([3])]), r"need \(1, 1\) positions"),
    Refusal(_INT8.but(inputs=[(1, 9), np.ones((2, 9), np.int8)]), r"need \(2, 1\) scales"),
]
