"""Every kernel that `mkl` could pick, and what it does when one of its three parts is missing."""

import warnings

import numpy as np
import pytest

from neonish import BackendUnavailable, SlowPathWarning, autograd, ops
from neonish.backends import create_backend, reference, tuning
from neonish.backends.mkl import backend as mkl_backend
from neonish.backends.mkl import dnnl, libraries
from neonish.compiler.kernel import Operands
from neonish.core.layout import CONTIGUOUS
from neonish.core.trace import trace
from tests.mkl.support import assert_close, run_kernel, start


def block(x, w, gamma, beta, dense, bias):
    for tensor in (x, w, gamma, beta, dense):
        tensor.attach_grad()
    with autograd.record():
        y = ops.batch_norm(ops.conv2d(x, w, padding=1), None, None, gamma, beta, training=True)
        y = ops.linear(ops.flatten(ops.avg_pool2d(ops.tanh(y), 2)), dense, bias)
    return y, *autograd.gradients(y, [x, w, gamma, beta, dense], y)


def block_arguments():
    rng = np.random.RandomState(0)
    shapes = (18, 17, 4, 6), (19, 17, 3, 3), (19,), (19,), (70, 19 * 6), (70,)
    return [rng.standard_normal(shape).astype(np.float32) / 4 for shape in shapes]


def test_every_candidate_matches_the_reference():
    backend, arrays = start(), block_arguments()
    traced = trace(backend, block, *arrays)
    known = reference.interpret(
        traced.graph.nodes, dict(zip(traced.arguments, arrays, strict=True))
    )
    names = set()
    for node in traced.graph.nodes:
        inputs = [known[value] for value in node.inputs]
        expected = reference.evaluate(node, inputs, widen=True)
        for kernel in backend.candidates(node, (CONTIGUOUS,) * len(inputs)):
            names.add((node.op, kernel.name.split(":")[0]))
            for got, wanted in zip(
                run_kernel(backend, node, kernel, inputs), expected, strict=True
            ):
                assert_close(got, wanted, f"{node.op} by {kernel.name}")
    if "oneDNN" not in backend.missing:
        assert {op for op, library in names if library == "onednn"} == {
            *("conv2d", "conv_input_grad", "conv_weight_grad", "avg_pool2d", "avg_pool_grad"),
            *("batch_moments", "batch_norm", "batch_norm_param_grads", "linear", "matmul"),
        }


def missing(*args):
    raise libraries.Missing("hidden by the test")


@pytest.fixture
def without(monkeypatch, tmp_path):
    start()
    monkeypatch.setattr(mkl_backend, "_said_missing", set())
    monkeypatch.setattr(libraries, "HAVE_WHEELS", True)

    def hide(*parts):
        if "oneMKL" in parts:
            monkeypatch.setattr(libraries, "load_mkl", missing)
        if "oneDNN" in parts:
            monkeypatch.setattr(dnnl, "load", missing)
        if "the C compiler" in parts:
            monkeypatch.setenv("CC", "no-such-compiler")
            monkeypatch.setenv("NEONISH_CACHE", str(tmp_path))

    return hide


@pytest.mark.parametrize("parts", [("oneMKL",), ("oneMKL", "oneDNN"), ("the C compiler",)])
def test_it_runs_on_the_rest_and_says_so_once(without, parts):
    if "the C compiler" in parts and "oneDNN" in start().missing:
        pytest.skip("without oneDNN, the compiler cannot be spared")
    without(*parts)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        backend = create_backend("mkl")
        create_backend("mkl")
        said = [str(warning.message) for warning in caught]
        with backend:
            got = block(*map(backend.array, block_arguments()))
    assert all(sum(f"runs without {part}" in text for text in said) == 1 for part in parts)
    slow = [warning for warning in caught if warning.category is SlowPathWarning]
    assert bool(slow) == ("the C compiler" in parts)
    with create_backend("cpu", datatype=np.float64) as cpu:
        for ours, wanted in zip(got, block(*map(cpu.array, block_arguments())), strict=True):
            assert_close(ours.get(), wanted.get(), str(parts))


def test_on_demand_a_library_is_looked_for_when_a_kernel_needs_it(without):
    without("oneDNN")
    backend = create_backend("mkl", on_demand=True)
    with backend, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ops.conv3d(backend.ones((1, 2, 3, 3, 3)), backend.ones((2, 2, 2, 2, 2)))
    assert any("runs without oneDNN" in str(warning.message) for warning in caught)


def test_on_arm_only_the_op_that_needs_a_library_warns(without, monkeypatch):
    without("oneMKL", "oneDNN")
    monkeypatch.setattr(libraries, "HAVE_WHEELS", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with create_backend("mkl") as backend:
            ops.conv3d(backend.ones((1, 2, 3, 3, 3)), backend.ones((2, 2, 2, 2, 2)))
    (only,) = caught
    assert only.category is SlowPathWarning and "oneDNN is missing" in str(only.message)


def test_it_is_refused_with_neither_a_compiler_nor_onednn(without):
    without("oneDNN", "the C compiler")
    with pytest.raises(BackendUnavailable, match=r"needs a C compiler or oneDNN.*install gcc"):
        create_backend("mkl")


def test_an_old_onemkl_is_refused_by_name(monkeypatch):
    if "oneMKL" in start().missing:
        pytest.skip("oneMKL is not installed")
    monkeypatch.setattr("mkl.get_version", lambda: {"MajorVersion": 2018, "UpdateVersion": 1})
    with pytest.raises(BackendUnavailable, match=r"oneMKL 2018\.1 .* too old.*prepare_mkl"):
        libraries.load_mkl.__wrapped__(None)


@pytest.mark.parametrize("path", ["libm.so.6", "/no/such/libdnnl.so"])
def test_a_wrong_library_is_refused_by_name(monkeypatch, path):
    monkeypatch.setenv("NEONISH_DNNL", path)
    with pytest.raises(BackendUnavailable, match=path):
        dnnl.Dnnl(None)


def test_tuning_takes_the_fastest_kernel_and_remembers_it(monkeypatch, tmp_path):
    def record_in_tmp(name, identity, make):
        path = tmp_path / str(hash(identity))
        return path if path.exists() else (make(path), path)[1]

    monkeypatch.setattr(tuning, "cached_file", record_in_tmp)
    x, w = block_arguments()[:2]
    first, second = start(tune=True), start(tune=True)
    (node,) = trace(first, ops.conv2d, x, w).graph.nodes
    rivals = [
        k.name for k in first.candidates(node, (CONTIGUOUS, CONTIGUOUS)) if not k.slow_because
    ]
    timed = first.time_ms
    monkeypatch.setattr(first, "time_ms", lambda groups: np.arange(len(timed(groups)), 0, -1))
    monkeypatch.setattr(second, "time_ms", None)
    assert len(rivals) > 1
    assert [be.kernel_for(node, (CONTIGUOUS, CONTIGUOUS)).name for be in (first, second)] == [
        rivals[-1]
    ] * 2


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2}, {"groups": 2}], ids=str)
def test_kernels_with_one_format_can_use_each_others_packed_weights(options):
    backend, rng, packings = start(threads=2), np.random.default_rng(0), {}
    w = rng.standard_normal((32, 32 // options.get("groups", 1), 3, 3), "f4")
    weights, shared = backend.array(w), 0
    for samples in (1, 2, 9):
        x = rng.standard_normal((samples, 32, 8, 8), "f4")
        (node,) = trace(backend, lambda x, w: ops.conv2d(x, w, **options), x, w).graph.nodes
        for kernel in backend.candidates(node, (CONTIGUOUS, CONTIGUOUS)):
            if packing := kernel.packing:
                scratch, packed = (
                    backend.zeros(size, np.uint8) for size in (kernel.scratch_bytes, packing.nbytes)
                )
                unused = scratch.buffer
                operands = Operands(
                    [unused, weights.buffer], [unused], unused, unused, packed.buffer
                )
                backend.launch(packing.bind(operands))
                shared += packing.format in packings
                first = packings.setdefault(packing.format, packed.get())
                np.testing.assert_array_equal(packed.get(), first, kernel.name)
    assert shared or "oneDNN" in backend.missing
