"""The numerical rules that every backend follows, with values worked out by hand."""

import itertools
from functools import cache

import numpy as np
import pytest

from neonish import SlowPathWarning, autograd, ops
from neonish.backends.cpu import CpuBackend
from neonish.backends.reference.kernels.random import philox
from neonish.backends.table import KernelTable
from neonish.core.context import attributed_to
from neonish.ops.pool import pooled_sizes
from tests.ops.case import Case, as_random
from tests.ops.cases import CASES
from tests.ops.cases.norm import normalise
from tests.ops.harness import float64_reference, forward, is_float, run_as_plan, run_eagerly, sample


@pytest.fixture(params=[run_eagerly, run_as_plan], ids=["eager", "plan"])
def run(request, backend):
    """(function of ops, arrays) -> its output and the gradients of that output's sum."""

    def run(function, *arrays):
        inputs = [np.asarray(array) for array in arrays]
        case = Case("rule", lambda F, *tensors: function(*tensors), inputs)
        heads = [np.ones_like(head) for head in sample(case).heads]
        return list(request.param(backend, case, inputs, heads).values())

    return run


def starts_with_floats(case):
    kind = as_random(case.inputs[0]) if case.inputs else None
    rng = np.random.default_rng(0)
    return kind and 0 not in kind.shape and is_float(np.asarray(kind.draw(rng, kind.shape)))


@cache
def with_a_nan(case):
    """A case's inputs with one NaN, its heads, and where each output then has NaNs."""
    (first, *others), heads, _ = sample(case)
    inputs = [first.copy(), *others]
    inputs[0].flat[first.size // 2] = np.nan
    with float64_reference() as backend, autograd.train_mode():
        outputs = forward(case, [backend.array(x) for x in inputs])
    return inputs, heads, [np.isnan(output.get()) for output in outputs]


@pytest.mark.parametrize("case", list(filter(starts_with_floats, CASES)), ids=repr)
def test_a_nan_reaches_all_that_depends_on_it(backend, case):
    """A kernel may spread it further, as Winograd does over a tile, but may never lose it."""
    inputs, heads, expected = with_a_nan(case)
    results = run_as_plan(backend, case, inputs, heads)
    for i, is_nan in enumerate(expected):
        assert np.isnan(results[f"output {i}"][is_nan]).all(), f"output {i}"


@pytest.mark.parametrize(
    "function",
    [
        ops.relu,
        ops.leaky_relu,
        ops.elu,
        ops.softplus,
        lambda x: ops.clip(x, 0, 1),
        lambda x: ops.maximum(0, x),
        lambda x: ops.minimum(x, 0),
        lambda x: ops.dropout(x, 1.0),
        lambda x: ops.max_pool2d(x, 2),
        lambda x: ops.softmax(x.reshape(-1)),
        ops.max,
        ops.min,
    ],
)
def test_the_reference_itself_keeps_a_nan(cpu, function):
    assert np.isnan(function(np.array([[[[5, np.nan], [-1, 7]]]])).get()).any()


def test_max_pooling_picks_the_first_maximum_and_never_padding(run):
    y, dx = run(lambda x: ops.max_pool2d(x, 2), [[[[1.0, 4], [4, 4]]]])
    assert (y.item(), dx.ravel().tolist()) == (4, [0, 1, 0, 0])
    y, dx = run(lambda x: ops.max_pool2d(x, 2, padding=1), [[[[-1.0, -2], [-3, -4]]]])
    assert (y.ravel().tolist(), dx.ravel().tolist()) == ([-1, -2, -3, -4], [1, 1, 1, 1])


def test_variance_survives_a_large_mean(run):
    x = np.random.default_rng(0).normal(1e4, 1, (8, 3, 16, 16)).astype(np.float32).astype(float)
    variance, _ = run(lambda x: ops.var(x, (0, 2, 3)), x)
    np.testing.assert_allclose(variance, x.var((0, 2, 3)), rtol=1e-4)
    y, *_ = run(lambda *inputs: normalise(ops, *inputs), x, np.ones(3), np.zeros(3))
    np.testing.assert_allclose(y.std((0, 2, 3)), 1, rtol=1e-3)


def test_variance_survives_a_large_mean_that_a_convolution_made(run):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(4, 16, 8, 8)), rng.normal(size=(16, 16, 3, 3)) / 12

    def block(x, w, bias):
        return ops.batch_norm(ops.conv2d(x, w, bias, padding=1), None, None, training=True)

    y, *_ = run(block, x, w, np.full(16, 1e4))
    np.testing.assert_allclose(y.std((0, 2, 3)), 1, rtol=1e-3)


def test_costs_have_no_cap(run):
    cost, gradient = run(ops.cross_entropy, [[1000.0, 0]], [1])
    assert (cost, gradient.tolist()) == (1000, [[1, -1]])
    y, gradient = run(ops.softplus, [1000.0])
    assert (y, gradient) == (1000, 1)


def test_targets_that_are_all_ignored_cost_nothing(run):
    cost, gradient = run(ops.cross_entropy, np.ones((2, 3)), [-100, -100])
    assert cost == 0 and not gradient.any()


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint8, np.uint64])
def test_the_minimum_of_integers_holds_at_the_ends_of_their_range(cpu, dtype):
    x = np.array([1, np.iinfo(dtype).max, np.iinfo(dtype).min, 2], dtype)
    assert (ops.min(x).item(), ops.argmin(x).item()) == (x.min(), 2)
    assert ops.min(x).dtype == dtype


def test_an_empty_batch_leaves_the_running_statistics_alone(cpu):
    mean, var = cpu.zeros(2), cpu.ones(2)
    ops.batch_norm(np.ones((0, 2)), mean, var, training=True)
    assert (mean.get().tolist(), var.get().tolist()) == ([0, 0], [1, 1])


def test_repeated_ids_add_their_gradients(run):
    _, gradient = run(ops.embedding, [2, 0, 2, 2], np.ones((3, 1)))
    assert gradient.ravel().tolist() == [1, 0, 3]


def test_float32_means_float32(run):
    """1 + 2^-20 is exact in float32, and is 1 in TF32, bf16 and fp16."""
    fine = 1 + 2.0**-20
    y, *_ = run(ops.linear, np.full((32, 32), fine), np.eye(32))
    assert (y == fine).all()
    y, *_ = run(ops.conv2d, np.full((2, 32, 4, 4), fine), np.eye(32)[..., None, None])
    assert (y == fine).all()


@pytest.mark.parametrize("case", [case for case in CASES if case.kinks], ids=repr)
def test_the_same_seed_gives_the_same_bits(make_backend, case):
    inputs, heads, _ = sample(case)
    first, second = (
        run_as_plan(make_backend(deterministic=True), case, inputs, heads) for _ in "ab"
    )
    np.testing.assert_equal(first, second)


def test_philox_gives_the_published_answer():
    """The known-answer vector of Random123 whose counter and key are digits of pi."""
    counter = np.array([[0x243F6A88], [0x85A308D3], [0x13198A2E], [0x03707344]], np.uint64)
    words = philox(list(counter), (0xA4093822, 0x299F31D0))
    assert [word.item() for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_a_mask_does_not_depend_on_how_the_batch_is_split(make_backend):
    def mask(first_row, rows):
        backend = make_backend()
        backend.first_row.set(first_row)
        with autograd.train_mode():
            return ops.dropout(backend.ones((rows, 1001)), 0.25).get()

    whole = mask(0, 5)
    np.testing.assert_array_equal(mask(3, 2), whole[3:])
    assert np.mean(whole == 0) == pytest.approx(0.25, abs=0.02)


def test_a_fallback_to_the_reference_warns_once():
    class WithoutKernels(CpuBackend):
        kernels = KernelTable("neonish.backends.reference.kernels")  # which register nothing here

    x = WithoutKernels().ones((2, 3))
    message = r"relu in layer 'c1', on float32\[2, 3\], is slow .* NumPy reference"
    with pytest.warns(SlowPathWarning, match=message) as caught, attributed_to("c1"):
        ops.relu(ops.relu(x))
    assert len(caught) == 1


def test_a_pooling_is_refused_exactly_if_a_window_is_all_padding():
    for size, taps, step, margin, gap in itertools.product(*[range(1, 5)] * 3, range(6), (1, 2, 5)):
        starts = range(-margin, size + margin - gap * (taps - 1), step)
        sound = starts and all(any(0 <= s + t * gap < size for t in range(taps)) for s in starts)
        window = (size,), (taps,), (step,), (margin,), False, (gap,)
        if sound:
            assert pooled_sizes(*window) == (len(starts),)
        else:
            with pytest.raises(ValueError, match="window"):
                pooled_sizes(*window)


def test_the_size_of_a_huge_pooling_takes_no_memory():
    assert pooled_sizes((2**50,), (2,), (2,), (0,), False) == (2**49,)
