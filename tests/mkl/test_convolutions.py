"""Every convolution method, whether or not the cost model would pick it for the shape."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from neonish import autograd, ops
from neonish.backends import reference
from neonish.backends.mkl import machine
from neonish.backends.mkl.conv import schedule, winograd
from neonish.backends.mkl.conv.fusions import FUSED_CONV
from neonish.backends.mkl.conv.grouped import grouped_method
from neonish.backends.mkl.conv.methods import direct_method, winograd_methods
from neonish.backends.mkl.conv.planar import planar_methods
from neonish.backends.mkl.conv.problem import CONV_OPS, prologue_of, read
from neonish.backends.mkl.conv.sparse import sparse_methods, sparse_planar_methods
from neonish.backends.mkl.kernels.conv import convolution, target_of
from neonish.backends.mkl.microkernel import widest_sparse_panel
from neonish.checking.audit import run_audited
from neonish.compiler.function import CompiledFunction
from neonish.compiler.plan import optimise
from neonish.core.trace import trace
from tests.mkl.support import assert_close, run_kernel, start

# N, C, H, W, K, taps (a side, or both), options
SHAPES = {
    "3x3-padded": (3, 19, 13, 11, 37, 3, {"padding": 1}),
    "3x3-many-channels": (1, 300, 7, 8, 70, 3, {}),
    "3x3-large": (2, 5, 37, 50, 3, 3, {"padding": (0, 2)}),
    "4x4-valid": (2, 9, 14, 17, 5, 4, {}),
    "5x5-over-padded": (2, 17, 6, 9, 18, 5, {"padding": (5, 2)}),
    "2x2": (2, 9, 7, 10, 5, 2, {"padding": 1}),
    "7x7": (1, 9, 12, 11, 5, 7, {"padding": 3}),
    "1x7": (2, 17, 6, 19, 18, (1, 7), {"padding": (0, 3), "dilation": (2, 1)}),
    "3x1": (3, 9, 13, 5, 20, (3, 1), {"padding": 1}),
    "5x3-dilated": (2, 9, 23, 16, 17, (5, 3), {"padding": (4, 1), "dilation": (3, 2)}),
    "3x3-strided": (3, 19, 21, 18, 17, 3, {"stride": 2, "padding": (1, 0)}),
    "5x3-strided": (2, 9, 22, 17, 10, (5, 3), {"stride": (3, 1), "padding": (0, 4)}),
    "stride-4": (2, 3, 23, 90, 5, 11, {"stride": 4}),
    "first-layer": (3, 3, 21, 38, 20, 7, {"stride": 2, "padding": 3}),
    "first-layer-oblong": (2, 2, 17, 30, 50, (6, 2), {"stride": (1, 3), "padding": (3, 9)}),
    "first-layer-patches": (7, 3, 12, 20, 9, 4, {"stride": 4}),
    "grey": (5, 1, 14, 19, 21, 3, {"dilation": (2, 1)}),
    "strided-dilated": (2, 18, 12, 15, 33, 3, {"stride": (3, 2), "dilation": (1, 2), "padding": 2}),
    "1x1": (5, 70, 7, 7, 130, 1, {}),
    "1x1-strided": (2, 20, 9, 8, 17, 1, {"stride": 2}),
    "depthwise": (3, 19, 37, 21, 19, 3, {"groups": 19, "padding": 1}),
    "depthwise-strided": (2, 35, 14, 41, 35, 5, {"groups": 35, "stride": 2, "padding": (2, 6)}),
    "depthwise-tiny": (21, 9, 4, 5, 9, 7, {"groups": 9, "padding": 3}),
    "depthwise-wide": (2, 9, 3, 31, 9, (1, 12), {"groups": 9, "stride": (1, 2)}),
    "depthwise-1x1": (2, 5, 12, 7, 5, 1, {"groups": 5}),
    "pairs": (1, 22, 30, 15, 22, 4, {"groups": 11, "stride": (3, 1), "dilation": (2, 3)}),
    "fours-1x1-strided": (2, 20, 9, 8, 20, 1, {"groups": 5, "stride": 2}),
    "fours": (6, 36, 9, 10, 36, 3, {"groups": 9, "padding": 1}),
}
TAILS = {
    "none": lambda y: y,
    "relu-pool": lambda y: ops.max_pool2d(ops.relu(y), 2),
}


def filter_shape(shape):
    _, c, _, _, k, taps, options = shape
    return k, c // options.get("groups", 1), *np.broadcast_to(taps, 2).tolist()


def methods_for(backend, problem):
    target = target_of(backend)
    if problem.groups > 1:
        return [grouped_method(problem, target)]
    methods = [direct_method(problem, False, backend.lanes), *winograd_methods(problem)]
    methods += sparse_methods(problem, target)
    widest = widest_sparse_panel(backend.lanes)
    methods.append(replace(methods[0], name="direct:nonzeros", sparse_panel=widest))
    if problem.channels <= 8 and not problem.transposed:
        methods.append(direct_method(problem, True, backend.lanes))
        methods += *planar_methods(problem), *sparse_planar_methods(problem, target)
    return methods


def convolution_nodes(backend, shape, tail):
    n, c, h, w, k, _, options = shape

    def step(x, weight, bias):
        for tensor in (x, weight):
            tensor.attach_grad()
        with autograd.record():
            y = tail(ops.conv2d(x, weight, bias, **options))
        return y, autograd.gradients(y, [x, weight], y)

    arrays = (np.empty(s, np.float32) for s in ((n, c, h, w), filter_shape(shape), (k,)))
    graph = optimise(trace(backend, step, *arrays).graph, backend)
    nodes = [node for node in graph.nodes if node.op in (*CONV_OPS, FUSED_CONV)]
    assert len(nodes) == 3
    return nodes


def check_methods(backend, shape, tail, wanted=lambda method: True):
    rng = np.random.RandomState(0)
    for node in convolution_nodes(backend, shape, tail):
        problem = read(node)[0]
        inputs = [
            rng.standard_normal(v.shape) if v.dtype.kind == "f" else rng.randint(4, size=v.shape)
            for v in node.inputs
        ]
        inputs = [array.astype(v.dtype) for array, v in zip(inputs, node.inputs, strict=True)]
        inputs[0] *= rng.rand(*inputs[0].shape) < 0.6  # zeros, as after a ReLU
        expected = reference.evaluate(node, inputs, widen=True)[0]
        for method in filter(wanted, methods_for(backend, problem)):
            got = run_kernel(backend, node, convolution(backend, node, method), inputs)[0]
            assert_close(got, expected, f"{problem.op} by {method.name}")


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_method_matches_the_reference(shape, tail, monkeypatch):
    if tail == "none":  # small shapes would seldom get the divisions of large ones
        monkeypatch.setattr(schedule, "MOST_SHARED_TILES", 0)
        monkeypatch.setattr(schedule._Planner, "_packing_late", lambda *parts: (np.inf, None))
    check_methods(start(), SHAPES[shape], TAILS[tail])


def one_tile_size(method):
    tiles = "F(4x4,3x3)", "F(1x2,1x7)", "F(4x1,3x1)", "F(3x5,5x3)"
    return "winograd" not in method.name or any(tile in method.name for tile in tiles)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(
    "shape", ["3x3-padded", "3x3-many-channels", "first-layer", "1x1", "depthwise", "pairs"]
)
def test_any_number_of_threads(shape, threads):
    check_methods(start(threads=threads), SHAPES[shape], TAILS["relu-pool"], one_tile_size)


@pytest.mark.parametrize("isa", ["avx2", "baseline"])
@pytest.mark.parametrize("shape", ["3x3-padded", "first-layer", "grey", "strided-dilated", "pairs"])
def test_narrower_vectors(shape, isa, monkeypatch):
    check_methods(start(isa, monkeypatch), SHAPES[shape], TAILS["relu-pool"], one_tile_size)


@pytest.mark.parametrize(("vectors", "stride"), [(0.5, 1), (1, 1), (2, 1), (2, 2)])
def test_a_group_may_be_a_part_of_a_vector_or_several(vectors, stride):
    backend = start()
    channels, options = int(3 * vectors * backend.lanes), {"groups": 3, "stride": stride}
    check_methods(backend, (2, channels, 8, 9, channels, 3, options), TAILS["none"])


@pytest.mark.parametrize("shape", ["3x3-many-channels", "1x1", "strided-dilated"])
def test_a_tiny_cache_splits_the_work_further(shape, monkeypatch):
    monkeypatch.setattr(machine, "l2_bytes", lambda: 32 * 1024)
    check_methods(start(), SHAPES[shape], TAILS["none"], one_tile_size)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_filters_for_few_tiles_are_transformed_a_chunk_at_a_time(threads, monkeypatch):
    monkeypatch.setattr(machine, "l2_bytes", lambda: 256 * 1024)
    monkeypatch.setattr(schedule, "L3_SHARE_BYTES", 256 * 1024)
    backend, shape = start(threads=threads), (2, 150, 7, 7, 203, 3, {"padding": 1})
    for node in convolution_nodes(backend, shape, TAILS["none"]):
        problem = read(node)[0]
        method = next(filter(one_tile_size, winograd_methods(problem)))
        division = schedule.schedule(problem, method, target_of(backend)).arguments
        assert division["shared_at" if problem.is_weight_grad else "filters_at"]
        frozen = convolution(backend, replace(node, attrs={}), method)
        assert problem.is_weight_grad or frozen.packing
    check_methods(backend, shape, TAILS["none"], lambda method: "F(4x4" in method.name)


def nodes_with_prologues(backend, shape):
    n, c, h, w, *_, options = shape

    def normed(image):
        return ops.batch_norm(image, None, None, training=True)

    def step(x, residual, weight):
        weight.attach_grad()
        x.attach_grad()
        with autograd.record():
            y = normed(ops.conv2d(ops.relu(normed(x) + residual), weight, **options))
        return y, autograd.gradients(y, [x, weight], y)

    image, filters = np.empty((n, c, h, w), np.float32), np.empty(filter_shape(shape), np.float32)
    graph = optimise(trace(backend, step, image, image, filters).graph, backend)
    nodes = [node for node in graph.nodes if node.op == FUSED_CONV and prologue_of(node)]
    assert len(nodes) == 2
    return nodes


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_convolution_makes_each_row_of_its_input_in_time(shape, threads, monkeypatch):
    monkeypatch.setattr(schedule, "MOST_SITES", 1)  # so that each band is a unit
    monkeypatch.setattr(schedule, "UNIT_TILES", 1)
    if threads != 2:
        monkeypatch.setattr(schedule, "MOST_SHARED_TILES", 0)
    backend, rng = start(threads=threads), np.random.RandomState(0)
    for node in nodes_with_prologues(backend, SHAPES[shape]):
        problem = read(node)[0]
        inputs = [
            rng.uniform(-1 if v.ndim > 1 else 0.5, 1, v.shape).astype("f") for v in node.inputs
        ]
        expected = reference.evaluate(node, inputs, widen=True)
        methods = [method for method in methods_for(backend, problem) if not method.planar]
        for method in filter(one_tile_size, methods):
            got = run_kernel(backend, node, convolution(backend, node, method), inputs)
            for ours, theirs in zip(got, expected, strict=True):
                assert_close(ours, theirs, f"{problem.op} by {method.name}")


def test_the_zeros_of_a_relu_are_skipped_but_a_nan_that_meets_them_is_not(monkeypatch):
    def step(x, weight, dy):
        weight.attach_grad()
        with autograd.record():
            y = ops.conv2d(ops.relu(x), weight)
        return y, *autograd.gradients(y, [weight], dy)

    rng = np.random.default_rng(0)
    x, dy = (rng.standard_normal((2, n, 9, 9), "f4") for n in (150, 200))
    weight = rng.standard_normal((200, 150, 1, 1), "f4")
    weight[7, 99], dy[1, 30, 2, 2] = np.nan, np.nan
    program = CompiledFunction(step, start("avx2", monkeypatch)).run(x, weight, dy)
    assert [one.kernel.name for one in program.plan.launchers].count("direct:nonzeros") == 2
    rectified = np.maximum(x, 0, dtype=np.float64)
    y = np.einsum("nchw,kc->nkhw", rectified, weight[:, :, 0, 0])
    dw = np.einsum("nchw,nkhw->kc", rectified, dy)[:, :, None, None]
    for got, expected in zip(program.results, (y, dw), strict=True):
        np.testing.assert_allclose(got.get(), expected, atol=1e-4)


def is_sparse(method):
    return method.name.startswith("sparse")


def test_a_pooled_gradient_may_be_as_wide_as_16_bit_offsets_reach():
    backend = start()
    widest = (1 << 15) // (4 * backend.lanes) - 4
    for width, has_method in (widest, True), (widest + 2, False):
        shape = (1, 9, 4, width, 5, 3, {"padding": 1})
        nodes = convolution_nodes(backend, shape, TAILS["relu-pool"])
        (problem,) = (p for p, *_ in map(read, nodes) if p.is_weight_grad)
        assert any(sparse_methods(problem, target_of(backend))) == has_method
        check_methods(backend, shape, TAILS["relu-pool"], is_sparse)


def test_a_nan_that_meets_only_the_zeros_of_a_pooled_gradient_is_not_skipped():
    backend, tried = start(), 0
    for node in convolution_nodes(backend, SHAPES["3x3-large"], TAILS["relu-pool"]):
        problem, pointers, _ = read(node)
        dense = pointers["x" if problem.is_weight_grad else "w"]
        inputs = [np.zeros(v.shape, v.dtype) for v in node.inputs]
        inputs[node.inputs.index(dense)][-1, -1, 1, 1] = np.inf
        expected = np.isnan(reference.evaluate(node, inputs, widen=True)[0])
        for method in filter(is_sparse, methods_for(backend, problem)):
            got = run_kernel(backend, node, convolution(backend, node, method), inputs)[0]
            assert expected.any() and np.isnan(got[expected]).all()
            tried += 1
    assert tried == 3


@pytest.mark.parametrize("taps", [3, 5])
def test_lone_spikes_in_a_strided_winograd_tile_stay_inside_the_audits_bounds(taps, monkeypatch):
    def step(x, weight, dy):
        x.attach_grad()
        weight.attach_grad()
        with autograd.record():
            y = ops.conv2d(x, weight, stride=2, padding=taps // 2)
        return y, *autograd.gradients(y, [x, weight], dy)

    rng = np.random.default_rng(0)
    x, dy = (rng.standard_normal((8, 32, n, n), "f4") for n in (48, 24))
    for image in (x, dy):
        image *= np.where(rng.random((8, 1, *image.shape[2:])) < 0.005, 1e3, 1e-3)
    weight = rng.standard_normal((32, 32, taps, taps), "f4")
    backend = start("avx2", monkeypatch, threads=2)
    program, arrays = CompiledFunction(step, backend).prepare(x, weight, dy)
    assert sum("winograd" in one.kernel.name for one in program.plan.launchers) == 3
    run_audited(program, arrays)


def test_a_wrong_transform_is_noticed():
    backend = start()
    node = convolution_nodes(backend, SHAPES["3x3-padded"], TAILS["none"])[0]
    method = next(m for m in winograd_methods(read(node)[0]) if one_tile_size(m))
    shifted = replace(method, arguments=method.arguments | {"left": 0})
    inputs = [np.random.RandomState(0).rand(*v.shape).astype(np.float32) for v in node.inputs]
    got = run_kernel(backend, node, convolution(backend, node, shifted), inputs)[0]
    with pytest.raises(AssertionError):
        assert_close(got, reference.evaluate(node, inputs, widen=True)[0], "shifted")


@pytest.mark.parametrize("points", winograd.POINTS)
@pytest.mark.parametrize(("taps", "stride"), [(2, 1), (3, 1), (3, 2), (4, 2), (6, 2), (5, 3)])
def test_the_transforms_are_exact_in_rational_numbers(points, taps, stride):
    tile = points - len(range(0, taps, stride)) + 1
    a, g, b_transposed = (np.array(matrix) for matrix in winograd.matrices(tile, taps, stride))
    d = np.array([Fraction(i * i - 3) for i in range(len(b_transposed))])
    f = np.array([Fraction(7 - 5 * i * i) for i in range(taps)])
    expected = [d[i * stride : i * stride + taps] @ f for i in range(tile)]
    assert list(a.T @ ((g @ f) * (b_transposed @ d))) == expected
