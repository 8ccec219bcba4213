"""Our own GEMMs, in every orientation and with what is fused into them."""

import itertools

import numpy as np
import pytest

from neonish import autograd, ops
from neonish.backends import reference
from neonish.backends.mkl import machine
from neonish.backends.mkl.epilogue import FUSED_DENSE
from neonish.compiler.function import CompiledFunction
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS
from tests.conftest import start_backend
from tests.mkl.support import assert_close, run_kernel, start

OURS = ("blocked_gemm", "dot_products")
SIZES = [(1, 1, 1), (3, 37, 70), (7, 700, 90), (64, 101, 600), (131, 10, 37), (150, 203, 530)]
SIZES += [(21, 40, 2051)]  # so deep that threads share the depth
SIZES += [(67, 29, 520), (301, 5, 256)]  # dot products with many rows


def value(*shape):
    return Value(shape, np.dtype(np.float32))


def gemm_nodes(M, N, K):
    for ta, tb in itertools.product((False, True), repeat=2):
        a, b = value(K, M) if ta else value(M, K), value(N, K) if tb else value(K, N)
        gemm = Node("matmul", (a, b), (value(M, N),), {"transpose_a": ta, "transpose_b": tb})
        yield gemm
        gate = value(M, N)
        gated = Node("relu_grad", (gemm.output, gate), (value(M, N),))
        yield Node(FUSED_DENSE, (a, b, gate), gated.outputs, body=(gemm, gated))
    x, weights, bias = value(M, K), value(N, K), value(N)
    yield Node("linear", (x, weights, bias), (value(M, N),))
    linear = Node("linear", (x, weights), (value(M, N),))
    add = Node("add", (bias, linear.output), (value(M, N),))
    relu = Node("relu", add.outputs, (value(M, N),))
    yield Node(FUSED_DENSE, (x, weights, bias), relu.outputs, body=(linear, add, relu))
    # The GEMM's own result is kept, beside a boolean and a float that depend on a row's number.
    per_row, flags = value(M, 1), Value((M, N), np.dtype(bool))
    scaled = Node("multiply", (linear.output, per_row), (value(M, N),))
    less = Node("less", (per_row, scaled.output), (flags,))
    results = flags, linear.output, scaled.output
    yield Node(FUSED_DENSE, (x, weights, per_row), results, body=(linear, scaled, less))


@pytest.mark.parametrize(
    ("isa", "threads", "l2_kb"),
    [(None, 1, 128), (None, 2, 1024), (None, 16, 1024), ("avx2", 3, 128)],
)
def test_gemms_match_the_reference(isa, threads, l2_kb, monkeypatch):
    backend, rng = start(isa, monkeypatch, threads=threads), np.random.default_rng(0)
    monkeypatch.setattr(machine, "l2_bytes", lambda: l2_kb * 1024)  # a small one makes many blocks
    for node in (node for sizes in SIZES for node in gemm_nodes(*sizes)):
        arrays = [rng.standard_normal(x.shape, np.float32) for x in node.inputs]
        kernel = next(k for k in backend.candidates(node, (CONTIGUOUS,) * 3) if k.name in OURS)
        known = {x: array.astype(np.float64) for x, array in zip(node.inputs, arrays, strict=True)}
        expected = reference.interpret(node.members, known)
        for y, got in zip(node.outputs, run_kernel(backend, node, kernel, arrays), strict=True):
            assert_close(1.0 * got, expected[y], f"{node.members[0]} by {kernel.name}", 1e-6)


@pytest.mark.parametrize(
    ("sizes", "name"),
    [
        ((8, 900, 77), "dot_products"),
        ((67, 29, 520), "dot_products"),
        ((67, 29, 521), "blocked_gemm"),
        ((67, 290, 520), "blocked_gemm"),
    ],
)
def test_few_rows_or_few_deep_columns_are_not_packed(sizes, name, monkeypatch):
    linear = next(node for node in gemm_nodes(*sizes) if node.op == "linear")
    backend = start("avx2", monkeypatch, threads=2)
    assert backend.kernel_for(linear, (CONTIGUOUS,) * 3).name == name


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("flags", [(False, False), (True, False), (False, True)])
def test_the_zeros_of_a_are_skipped_and_still_meet_a_nan(threads, flags, monkeypatch):
    transpose_a, transpose_b = flags
    backend, rng = start("avx2", monkeypatch, threads=threads), np.random.default_rng(0)
    monkeypatch.setattr(machine, "l2_bytes", lambda: 256 * 1024)
    M, N, K = 301, 424, 330
    a = np.maximum(rng.standard_normal((K, M) if transpose_a else (M, K), np.float32) - 0.5, 0)
    b, residual = rng.standard_normal((K, N), np.float32), rng.standard_normal((M, N), np.float32)
    b[5, 7] = np.nan
    arrays = [a, b.T.copy() if transpose_b else b, residual]
    inputs = tuple(value(*x.shape) for x in arrays)
    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    gemm = Node("matmul", inputs[:2], (value(M, N),), attrs)
    add = Node("add", (gemm.output, inputs[2]), (value(M, N),))
    node = Node(FUSED_DENSE, inputs, add.outputs, body=(gemm, add))
    kernel = backend.kernel_for(node, (CONTIGUOUS,) * 3)
    assert "sparse_microkernel.c" in [source.file for source in kernel.sources]
    (got,) = run_kernel(backend, node, kernel, arrays)
    expected = (a.T if transpose_a else a).astype(np.float64) @ b + residual
    assert np.isnan(got[:, 7]).all()
    assert_close(np.delete(got, 7, 1), np.delete(expected, 7, 1), "a sparse GEMM", 1e-6)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_nan_reaches_its_own_row_and_no_other(mkl, rows):
    x, weights = np.ones((rows, 21), np.float32), np.ones((19, 21), np.float32)
    x[1, 0] = np.nan
    y = CompiledFunction(lambda x, w: ops.relu(ops.linear(x, w)), mkl)(x, weights).get()
    assert np.isnan(y[1]).all()
    assert (np.delete(y, 1, axis=0) == 21).all()


def test_a_dense_layer_takes_its_bias_and_its_relu_along(mkl):
    first, second = mkl.ones((5, 3)), mkl.ones((2, 5))
    first.attach_grad()

    def gradient(x, bias):
        with autograd.record():
            y = ops.linear(ops.relu(ops.linear(x, first) + bias), second)
        return autograd.gradients(y, [first])

    program = CompiledFunction(gradient, mkl).run(np.ones((16, 3)), np.ones(5))
    chains = [tuple(member.op for member in one.node.members) for one in program.plan.launchers]
    assert {("linear", "add", "relu"), ("matmul", "relu_grad")} <= set(chains)
    np.testing.assert_array_equal(program.results[0].get(), np.full((5, 3), 32))


def test_a_transformers_mlp_has_its_gelu_and_its_residual_as_epilogues(mkl):
    rng = np.random.default_rng(0)
    x, up, down = (rng.standard_normal(s, np.float32) for s in [(3, 7, 20), (50, 20), (20, 50)])

    def step(x, up, down):
        x.attach_grad()
        with autograd.record():
            y = x + ops.linear(ops.gelu(ops.linear(x, up)), down)
        return [y, *autograd.gradients(y, [x])]

    program = CompiledFunction(step, mkl).run(x, up, down)
    chains = ["+".join(member.op for member in one.node.members) for one in program.plan.launchers]
    assert chains == [
        *("linear+gelu+full+gelu_grad", "linear+add"),
        *("full", "matmul+reshape+multiply", "matmul+reshape+add"),
    ]
    with start_backend("cpu") as cpu:
        expected = step(*map(cpu.array, (x, up, down)))
    for got, wanted in zip(program.results, expected, strict=True):
        assert_close(got.get(), wanted.get(), "the block")
