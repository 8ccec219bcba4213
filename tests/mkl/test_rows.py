"""Generated kernels that reduce along rows: what is fused, and how accurate it is."""

import numpy as np
import pytest

from neonish import autograd, ops
from neonish.checking.reference_check import ReferenceCheck
from neonish.checking.regions import crop
from neonish.checking.rounding import Arithmetic
from neonish.compiler.function import CompiledFunction
from neonish.compiler.fuse_rows import FUSED_ROWS, fuse_rows
from neonish.core.context import attributed_to
from neonish.core.trace import trace
from tests.mkl.support import start
from tests.ops.cases import rows as chains

TERM = np.float32(0.7)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_gradients(function):
    def both(dy, *inputs):
        for x in inputs:
            x.attach_grad()
        with autograd.record():
            y = function(*inputs)
        return y, *autograd.gradients(y, list(inputs), dy)

    return both


def rms_norm(x, w):
    return ops.rms_norm(x, w.shape, w)


def run(backend, function, *inputs):
    program = CompiledFunction(function, backend).run(*inputs)
    return program.plan, [y.get() for y in program.results]


def kernels(plan):
    return [one.kernel.name for one in plan.launchers if one.calls]


def test_rms_norm_takes_one_kernel_each_way_whatever_its_shape(mkl):
    sources = set()
    for shape in [(4, 6, 40), (2, 300, 7), (3, 2, 5000)]:
        x = normal(*shape)
        plan, _ = run(mkl, with_gradients(rms_norm), x, x, x[0, 0])
        assert kernels(plan) == ["rows", "rows"]
        sources.update(source for one in plan.launchers for source in one.kernel.sources)
    assert len(sources) == 2


@pytest.mark.parametrize("function", [ops.logsumexp, ops.norm, ops.var])
def test_a_composite_reduction_takes_one_kernel(mkl, function):
    assert kernels(run(mkl, lambda x: function(x, axis=-1), normal(5, 40))[0]) == ["rows"]


def test_a_fused_node_names_the_layers_of_its_members(mkl):
    def two_layers(x, w):
        with attributed_to("shift"):
            x = x + 1
        with attributed_to("norm"):
            return rms_norm(x, w)

    (only,) = run(mkl, two_layers, normal(5, 40), normal(40))[0].launchers
    assert only.node.origin.layers == ("shift", "norm")


def test_an_overridden_op_is_left_out(mkl):
    mkl.override("sqrt", lambda x: np.ones_like(x))
    x, w = normal(5, 40), normal(40)
    np.testing.assert_allclose(run(mkl, rms_norm, x, w)[1][0], x * w)


def test_blocked_images_are_not_converted_for_the_sake_of_rows(mkl):
    def excite(x, w):
        y = ops.tanh(ops.conv2d(x, w, padding=1))
        return ops.conv2d(y * ops.sigmoid(y.mean((2, 3), keepdims=True)), w, padding=1)

    def conversions(backend):
        x, w = normal(2, 16, 8, 8), normal(16, 16, 3, 3)
        plan, _ = run(backend, with_gradients(excite), x, x, w)
        return sum(one.node.output.size for one in plan.launchers if one.node.op == "convert")

    fused = conversions(mkl)
    mkl.disabled_passes = {"fuse_rows"}
    assert fused <= conversions(mkl)


def test_a_few_very_long_rows_stay_with_the_kernel_that_shares_them(mkl):
    assert "rows" not in kernels(run(mkl, ops.norm, normal(1 << 17))[0])


def test_long_rows_and_long_columns_of_equal_terms_stay_accurate(mkl):
    _, (sums,) = run(mkl, lambda x: (x * TERM).sum(1), np.ones((64, 100_003), np.float32))
    np.testing.assert_allclose(sums, np.float64(TERM) * 100_003, rtol=5e-6)
    ones = np.ones((300_001, 3), np.float32)
    _, (*_, dw) = run(mkl, with_gradients(rms_norm), ones * TERM, ones, ones[0])
    np.testing.assert_allclose(dw, np.float64(TERM) * len(ones), rtol=5e-6)


def test_a_product_never_exceeds_its_own_maximum(mkl):
    def gaps(x, w):
        y = x * w
        return y - y.max(1, keepdims=True)

    _, (found,) = run(mkl, gaps, normal(20, 50) * 1e20, normal(50))
    assert not found.max(1).any()


def test_threads_change_only_the_rounding_of_column_sums():
    inputs = normal(701, 100), normal(701, 100) + 1, normal(100)
    one, three, again = (
        run(start(threads=threads), with_gradients(rms_norm), *inputs)[1] for threads in (1, 3, 3)
    )
    np.testing.assert_equal(three, again)
    np.testing.assert_equal(three[:2], one[:2])
    np.testing.assert_allclose(three[2], one[2], rtol=1e-5)


def test_a_result_may_overwrite_a_spent_input(mkl):
    x, w = normal(9, 300), normal(300, 300)
    plan, (y,) = run(mkl, lambda x, w: rms_norm(x @ w, w[0]) @ w, x, w)
    (fused,) = (one.operands for one in plan.launchers if one.node.op == FUSED_ROWS)
    assert fused.outputs[0].address == fused.inputs[0].address
    hidden = x @ w
    expected = hidden / np.sqrt(np.mean(hidden**2, 1, keepdims=True)) * w[0] @ w
    np.testing.assert_allclose(y, expected, atol=1e-3)


def judged(plan, inputs, spoil=1):
    """The checker's verdict on each fused node of a plan."""
    plan.feed(inputs)
    for one in plan.launchers:
        arrays = {x: plan.read(x).copy() for x in one.node.inputs}
        one()
        arrays |= {y: plan.read(y) * y.dtype.type(spoil) for y in one.node.outputs}
        if one.node.op == FUSED_ROWS:
            yield ReferenceCheck(
                one.node, lambda v, r, a=arrays: crop(a[v], r), Arithmetic()
            ).judge()


CHECKED = {
    "rms_norm": rms_norm,
    "standardise": lambda x, w: chains.standardise(ops, x, w, w),
    "log_softmax": lambda x, w: x * w - ops.logsumexp(x * w, -1, keepdims=True),
    "entropy": lambda x, w: (
        x * ops.exp(x * w - ops.logsumexp(x * w, -1, keepdims=True)).sum(1, True)
    ),
    "range": lambda x, w: chains.rescale_to_range(ops, x * w),
}


@pytest.mark.parametrize("name", CHECKED)
@pytest.mark.parametrize("shape", [(40, 30), (3, 5000)])
def test_the_checker_passes_rounding_and_finds_a_small_fault(mkl, name, shape):
    function, x, w = with_gradients(CHECKED[name]), normal(*shape), normal(shape[-1])
    plan, _ = run(mkl, function, x[::-1].copy(), x, w)
    assert next(judged(plan, [x[::-1].copy(), x, w], spoil=1 + 1e-4))
    for mean in (0, 30, 1e4):
        for dy, weight in ((x[::-1].copy(), w), (np.ones_like(x), np.ones_like(w))):
            verdicts = list(judged(plan, [dy, x + np.float32(mean), weight]))
            assert verdicts and not any(verdicts), mean


def random_function(seed):
    """A tangle of what can share rows and what cannot, on a square so that sizes mislead."""
    steps = [
        lambda x, a, b, keep: a * b,
        lambda x, a, b, keep: a - b + x,
        lambda x, a, b, keep: (a + x).mean(0, keepdims=keep),
        lambda x, a, b, keep: (a * x).max(1, keepdims=keep),
        lambda x, a, b, keep: (a + x).T,
    ]

    def function(x, v):
        rng, values = np.random.default_rng(seed), [x, v]
        for _ in range(14):
            a, b = (values[-1 - rng.integers(min(len(values), 5))] for _ in "ab")
            values.append(steps[rng.integers(len(steps))](x, a, b, rng.random() < 0.6))
        return values[2::3] + values[-1:]

    return function


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_keep_their_results(mkl, seed):
    inputs, function = (normal(5, 5), normal(5)), random_function(seed)
    expected = function(*map(mkl.array, inputs))
    for got, wanted in zip(run(mkl, function, *inputs)[1], expected, strict=True):
        np.testing.assert_allclose(got, wanted.get(), rtol=1e-4, atol=1e-5)


def test_groups_never_make_a_cycle(mkl):
    for seed in range(200):
        graph = trace(mkl, random_function(seed), normal(5, 5), normal(5)).graph
        known = set(graph.inputs)
        for node in fuse_rows(graph, lambda node: True).nodes:
            assert known.issuperset(node.inputs)
            known.update(node.outputs)


def launches(backend, monkeypatch):
    """The nodes and kernels of the eager calls from now on."""
    seen, launch = [], backend.eager_audit.launch

    def watched(node, kernel, operands):
        seen.append((node, kernel))
        launch(node, kernel, operands)

    monkeypatch.setattr(backend.eager_audit, "launch", watched)
    return seen


def test_an_eager_composite_is_fused_too_unless_its_kernel_is_banned(mkl, monkeypatch):
    def call():
        inputs = map(mkl.array, (normal(5, 40) + 1, normal(5, 40), normal(40)))
        return [y.get() for y in with_gradients(rms_norm)(*inputs)]

    seen = launches(mkl, monkeypatch)
    fused = call()
    computing = [(node, kernel) for node, kernel in seen if node.op not in ("reshape", "full")]
    assert [kernel.name for _, kernel in computing] == ["rows", "rows"]
    for node, kernel in computing:
        mkl.ban(node, kernel)
    seen.clear()
    for got, expected in zip(call(), fused, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    assert all(kernel.name != "rows" for _, kernel in seen)


def test_the_results_of_two_eager_calls_are_told_apart(mkl):
    w = mkl.array(normal(40))
    a, b = (rms_norm(mkl.array(normal(5, 40) + shift), w) for shift in (0, 1))
    np.testing.assert_array_equal((a - b).get(), a.get() - b.get())
