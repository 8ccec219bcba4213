"""The bounds: what rounding can do passes, and little else does."""

import numpy as np
import pytest

from neonish import ops
from neonish.backends import reference
from neonish.checking.reference_check import ReferenceCheck
from neonish.checking.regions import Stored, crop, whole
from neonish.checking.rounding import Arithmetic
from neonish.compiler.fusion import fuse
from neonish.core.dispatch import apply, apply_many
from neonish.core.graph import Value
from neonish.core.layout import CONTIGUOUS, Layout
from neonish.core.op import communicates
from neonish.core.trace import trace
from neonish.optimizers.schedules import Progress
from tests.consistency.planting import to_tf32
from tests.consistency.random_models import random_problem

RNG = np.random.RandomState(0)
POOL = {"kernel_size": (2, 2), "stride": (2, 2), "padding": (0, 0), "dilation": (1, 1)}


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RNG.seed(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


class Trial:
    """`function` as one fused node, whose outputs a test may spoil before they are judged."""

    def __init__(self, backend, function, *inputs):
        graph = trace(backend, function, *inputs).graph
        (self.node,) = fuse(graph, [("fused", graph.nodes)]).nodes
        self.given = dict(zip(graph.inputs, inputs, strict=True))

    def outputs(self, change=lambda x: x):
        return reference.evaluate(self.node, [change(self.given[v]) for v in self.node.inputs])

    def judge(self, *outputs, **arithmetic):
        arrays = self.given | dict(zip(self.node.outputs, outputs, strict=True))
        reference_check = ReferenceCheck(
            self.node, lambda v, r: crop(arrays[v], r), Arithmetic(**arithmetic)
        )
        verdict = reference_check.judge()
        return verdict and verdict.mismatch


def alike(*shape):
    """Rows that have much more in common than not, as the keys of a trained layer do."""
    return 10 * normal(shape[-1]) + normal(*shape)


def repeated(*shape):
    return np.broadcast_to(normal(shape[-1]), shape).copy()


def attention(*x):
    name = "scaled_dot_product_attention" + "_grad" * (len(x) == 4)
    return apply_many(name, *x, scale=0.2, is_causal=False, keep=1.0, heads_first=True)


def scatter(dy, ids):
    return apply_many("take_grad", dy, ids, axis=0, shape=(50, dy.shape[1]), skip=None)


def few_queries(keys, values):
    return normal(1, 1, 8, 16) / 100, keys, values


def flat(op, x_shape, w_shape):
    x, w = np.full(x_shape, 0.7, np.float32), np.full(w_shape, 1e-5, np.float32)
    return lambda x, w: [op(x, w)], x, w


#: Unlike those of noise, the roundings of these sums pile up.
ALIKE_TERMS = {
    "similar keys and values": lambda: (
        attention,
        normal(1, 1, 8, 16),
        *few_queries(alike(1, 1, 1024, 16), alike(1, 1, 1024, 16)),
    ),
    "one token": lambda: (attention, *few_queries(*repeated(2, 1, 1, 8000, 16))),
    "two tokens": lambda: (attention, *few_queries(*np.tile(alike(2, 1, 1, 2, 16), (4000, 1)))),
    "a flat image": lambda: flat(ops.linear, (2, 300_000), (3, 300_000)),
    "a flat row": lambda: flat(ops.matmul, (1, 20_000), (20_000, 3)),
    "one flat filter": lambda: flat(ops.conv2d, (2, 2048, 8, 8), (1, 2048, 3, 3)),
    "many flat filters": lambda: flat(ops.conv_transpose2d, (1, 20_000, 1, 3), (20_000, 1, 1, 1)),
    "padding": lambda: (scatter, repeated(16_000, 8), np.ones(16_000, np.int32)),
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", ALIKE_TERMS)
def test_a_long_sum_of_like_terms_is_within_its_bound(backend, name):
    function, *inputs = ALIKE_TERMS[name]()
    outputs = [y.get() for y in function(*map(backend.array, inputs))]
    trial = Trial(backend, function, *inputs)
    assert trial.judge(*outputs) is None
    assert trial.judge(*(y * np.float32(1.001) for y in outputs))


def passes_when_run(backend, function, *inputs):
    inputs = [x.astype(np.float32) for x in inputs]
    outputs = [y.get() for y in function(*map(backend.array, inputs))]
    return Trial(backend, function, *inputs).judge(*outputs) is None


@pytest.mark.emulated
@pytest.mark.parametrize(("scale", "spread"), [(10, 0), (30, 0), (10, 2), (100, 4)])
def test_a_saturated_softmax_raises_no_alarm(backend, scale, spread):
    for _ in range(30):
        dy, *qkv = normal(4, 1, 1, 6, 8)
        qkv *= scale * np.exp(spread * normal(1, 1, 6, 1))
        assert passes_when_run(backend, attention, *qkv)
        assert passes_when_run(backend, attention, dy / 1e4, *qkv)


@pytest.mark.parametrize("size", [16, 128])
def test_the_bound_of_attention_is_near_1e_5(cpu, size):
    for count in (3, 4):
        trial = Trial(cpu, attention, *normal(count, 2, 2, 50, size) / size**0.25)
        right = trial.outputs()
        assert trial.judge(*right) is None
        for i, y in enumerate(right):
            assert trial.judge(*right[:i], y * np.float32(1 + 2e-5), *right[i + 1 :])


TINY = {
    "linear": (lambda x, w: [ops.linear(x, w / 20)], (4, 3000), (5, 3000)),
    "large weights": (lambda x, w: [ops.linear(x, w * 1e6)], (4, 30), (5, 30)),
    "conv2d": (lambda x, w: [ops.conv2d(x, w / 20, padding=1)], (2, 32, 12, 12), (32, 32, 3, 3)),
    "layer_norm": (lambda x, w: [ops.layer_norm(x, 40, w, w * 0)], (6, 40), (40,)),
    "max_pool_index": (
        lambda x: [apply("max_pool_index", x, ceil_mode=False, **POOL)],
        (2, 3, 8, 8),
    ),
    "choice": (lambda x, y: [ops.where(x > 0, y, -y)], (200,), (200,)),
}


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("scale", [1e-35, 1e-37, 1e-39])
def test_flushed_denormals_raise_no_alarm(backend, name, scale):
    function, first, *others = TINY[name]
    x = np.abs(normal(*first)) * scale
    assert passes_when_run(backend, function, x, *(normal(*shape) for shape in others))


def test_small_numbers_that_are_not_denormal_keep_the_usual_bound(cpu):
    trial = Trial(cpu, ops.linear, normal(4, 300) * np.float32(1e-25), normal(5, 300))
    assert trial.judge(trial.outputs()[0] * np.float32(1 + 2e-5))


def test_a_scattered_sum_of_unlike_terms_keeps_the_usual_bound(cpu):
    trial = Trial(cpu, scatter, 3 + normal(16_000, 8), np.ones(16_000, np.int32))
    assert trial.judge(trial.outputs()[0] * np.float32(1 + 2e-5))


def test_a_long_product_passes_in_float32_and_fails_in_tf32(cpu):
    trial = Trial(cpu, ops.linear, normal(16, 8192), normal(24, 8192))
    x, w = trial.given.values()
    one_by_one = np.cumsum(x[:, None] * w, axis=2, dtype=np.float32)[..., -1]
    assert trial.judge(one_by_one) is None
    assert trial.judge(*trial.outputs(to_tf32)).error_bound == pytest.approx(1e-5)
    assert trial.judge(*trial.outputs(to_tf32), precision="tf32") is None


@pytest.mark.parametrize("tile", [1, 4])
def test_the_bound_of_a_convolution_is_1e_5(cpu, tile):
    trial = Trial(
        cpu, lambda x, w: ops.conv2d(x, w, padding=1), normal(2, 16, 8, 8), normal(16, 16, 3, 3)
    )
    (y,) = trial.outputs()
    assert trial.judge(y + 4e-6 * y.std() * normal(*y.shape), tile=tile) is None
    assert trial.judge(y * np.float32(1 + 1.2e-5), tile=tile).error_bound == pytest.approx(1e-5)
    y[1, 2, 3, 4] += y.std() / 1000
    assert trial.judge(y, tile=tile).index == (1, 2, 3, 4)


def test_only_a_tiled_kernel_may_spread_a_nan_and_only_so_far(cpu):
    x = normal(1, 2, 16, 16)
    x[0, 0, 1, 1] = np.nan
    trial = Trial(cpu, lambda x, w: ops.relu(ops.conv2d(x, w, padding=1)), x, normal(2, 2, 3, 3))
    (y,) = trial.outputs()
    assert trial.judge(np.nan_to_num(y), tile=4).got == 0
    y[..., :4, :4] = np.nan
    assert trial.judge(y, tile=4) is None and trial.judge(y).wrong == 14
    y[..., 15, 15] = np.nan
    assert trial.judge(y, tile=4).wrong == 2


@pytest.mark.parametrize(("precision", "bits"), [("bf16", 8), ("fp16", 11)])
def test_two_percent_shows_in_low_precision(cpu, precision, bits):
    def rounded(x):
        fraction, exponent = np.frexp(x)
        return np.ldexp(np.round(fraction * 2**bits) / 2**bits, exponent)

    trial = Trial(cpu, ops.linear, normal(16, 300), normal(24, 300))
    y = rounded(trial.outputs(rounded)[0])
    assert trial.judge(y, precision=precision) is None
    assert trial.judge(y * 1.02, precision=precision)


def test_tf32_may_truncate_its_operands(cpu):
    def truncated(x):
        return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)

    trial = Trial(cpu, ops.linear, np.abs(normal(16, 4096)), np.abs(normal(24, 4096)))
    (y,) = trial.outputs(truncated)
    assert trial.judge(y, precision="tf32") is None
    assert trial.judge(y * np.float32(0.997), precision="tf32")


def test_a_near_tie_may_go_either_way_but_no_other_choice(cpu):
    def pooled(x, w):
        return apply("max_pool_index", ops.conv2d(x, w), ceil_mode=False, **POOL)

    x = np.float32([[1, 1 + 1e-7, 1, 1.001], [0, 0, 0, 0]])[None, None]
    trial = Trial(cpu, pooled, x, np.float32([[[[0.3]]]]))
    assert trial.judge(np.uint8([[[[0, 1]]]])) is None
    assert trial.judge(np.uint8([[[[1, 0]]]])).index == (0, 0, 0, 1)

    trial = Trial(
        cpu,
        lambda a, b: ops.where(a * 3 - b > 0, 1.0, 5.0),
        np.float32([1 / 3, 1]),
        np.float32([1, 1]),
    )
    assert trial.judge(np.float32([1, 1])) is None and trial.judge(np.float32([5, 1])) is None
    assert trial.judge(np.float32([1, 5])).index == (1,)


def test_one_wrong_element_shows_in_a_large_output(cpu):
    trial = Trial(cpu, lambda w, v: w + 0.9 * v, normal(301, 500), normal(301, 500))
    (y,) = trial.outputs()
    assert trial.judge(y) is None
    y[300, 499] += 1e-4
    assert trial.judge(y).index == (300, 499)


def test_a_variance_must_be_stable(cpu):
    x = normal(64, 3) + 1e4
    trial = Trial(cpu, lambda x: apply_many("batch_moments", x), x)
    mean = x.mean(0)
    assert trial.judge(mean, ((x - mean) ** 2).mean(0)) is None
    assert trial.judge(mean, (x**2).mean(0) - mean**2)


def test_an_overflow_of_float32_is_no_fault(cpu):
    trial = Trial(cpu, lambda x: x * x / x, np.float32([1e30, 2]))
    assert trial.judge(np.float32([np.inf, 2])) is None
    assert trial.judge(np.float32([np.inf, np.inf])).index == (1,)


@pytest.mark.parametrize("seed", range(12))
def test_a_part_is_recomputed_just_as_the_whole(cpu, seed):
    model, data, cost, optimizer = random_problem(seed)
    model.initialize(data)
    program, arrays = model.training_step(cost, optimizer).prepare(next(data.batches()), Progress())
    program.feed(arrays)
    graph = program.traced.graph
    known = reference.interpret(graph.nodes, {v: program.plan.read(v) for v in graph.inputs})
    for node in (node for node in graph.nodes if node.origin.phase != "update"):
        assert not communicates(node)
        parts = {v: tuple(range(size // 2, size) for size in v.shape) for v in node.outputs}
        assert (
            ReferenceCheck(node, lambda v, r: crop(known[v], r), Arithmetic()).judge(parts) is None
        )


@pytest.mark.parametrize(
    "layout", [CONTIGUOUS, Layout("blocked", 4), Layout("channels_last", 8)], ids=str
)
@pytest.mark.parametrize("channels", [range(11), range(5, 7), range(3, 10)])
def test_a_part_is_read_from_any_layout(cpu, layout, channels):
    array = normal(3, 11, 2, 5)
    value = Value(array.shape, array.dtype)
    stored = Stored(cpu, cpu.allocate(value.nbytes(layout)), value, layout)
    cpu.write(stored.buffer, value, array, layout)
    region = (range(1, 2), channels, *whole(value)[2:])
    np.testing.assert_array_equal(stored.read(region), array[1:2, channels])
