"""Our kernels against float64: a part of the op suite, and what it takes a large tensor to reach.

`pytest tests/ops --backends gpu-emulated` runs the whole suite on the emulator.
"""

from unittest import mock

import numpy as np
import pytest

from neonish import SlowPathWarning, ops
from neonish.backends.gpu import reduction
from neonish.backends.gpu.calls import Function
from neonish.backends.gpu.source import specialise
from neonish.backends.gpu.walks import CHANNELS_LAST
from neonish.compiler.function import CompiledFunction
from neonish.core.dispatch import apply_many
from neonish.core.layout import CONTIGUOUS, Layout
from tests.gpu import survey
from tests.gpu.emulator.device import HostDevice
from tests.ops.case import Case, integers, normal, op, uniform
from tests.ops.harness import check, run_as_plan

LARGE = [
    op("sum", (9000,)),
    op("sum", (600, 3, 37), axis=(0, 2)),
    op("sum", (700, 45), axis=0),
    op("sum", (1100, 44), axis=0),
    op("sum", (9001,)),
    op("max", (2, 9000), axis=1),
    op("argmax", (2, 20000), axis=1),
    op("argmax", (1100, 44), axis=0),
    op("softmax", (3, 2500)),
    op("transpose", (2, 33, 70), axes=(0, 2, 1)),
    Case(
        "batch_norm",
        lambda F, x, w: F.batch_norm(x, None, None, w, training=True),
        [normal(8, 9, 12, 13, mean=30), uniform(9)],
    ),
]
GEMMS = [
    op("conv1d", (2, 3, 9), (4, 3, 2), (4,), dilation=2),
    op("conv2d", (2, 6, 7, 8), (9, 2, 3, 2), (9,), stride=(2, 1), padding=1, groups=3),
    op("conv3d", (1, 2, 4, 5, 6), (3, 2, 2, 3, 1), stride=(1, 2, 2), padding=(0, 1, 0)),
    op("conv_transpose2d", (2, 3, 4, 4), (3, 5, 3, 3), stride=2, padding=1, output_padding=1),
    op("matmul", (2, 3, 4), (2, 4, 5)),
    op("linear", (2, 3, 4), (5, 4), (5,)),
]


def test_op_cases_that_have_every_op_and_kernel_between_them(make_emulated):
    def features(nodes):
        chosen = [(node, kernels[0]) for node, kernels in nodes]
        names = {source.name for source in survey.sources_of(kernel for _, kernel in chosen)}
        return names | {member.op for node, _ in chosen for member in node.members}

    cases = survey.covering({c: features(n) for c, n in survey.kernels_of_cases().items()})
    assert len(cases) > 20
    needed = [kernels[0] for case in cases for _, kernels in survey.kernels_of_cases()[case]]
    make_emulated().build(needed)  # all in one run of the compiler
    for case in cases:
        check(make_emulated(), case, run_as_plan)


@pytest.mark.parametrize("case", LARGE, ids=repr)
def test_work_that_spans_blocks(make_gpu, case):
    check(make_gpu(), case, layout=CHANNELS_LAST)


def outlier_first(x):
    x[0, :, 0, 0] = 3000
    return x


@pytest.mark.parametrize(
    "arrange",
    [lambda x: 0 * x + np.float32(0.1), lambda x: x / 100 + 1000, outlier_first],
    ids=["constant", "far from zero", "an outlier first"],
)
def test_long_sums_in_float32_stay_accurate(make_gpu, arrange):
    """With one part, as if the card were full, each thread has all the terms that it ever gets."""
    backend = make_gpu()
    x = arrange(np.random.default_rng(0).standard_normal((8, 3, 128, 512), np.float32))
    x = backend.convert(backend.array(x), CHANNELS_LAST)

    def sums():
        mean, var = apply_many("batch_moments", x)
        return mean, var, *apply_many("batch_norm_param_grads", x, x, mean, var, eps=0.0)

    with mock.patch.object(reduction, "SATURATING_BLOCKS", 1):
        mean, var, _, total = (result.get() for result in sums())
    exact = x.get().astype(np.float64)
    np.testing.assert_allclose(mean, exact.mean((0, 2, 3)), 1e-6, 1e-6 * exact.std())
    np.testing.assert_allclose(var, exact.var((0, 2, 3)), 1e-5, 1e-6 * exact.std() * exact.mean())
    np.testing.assert_allclose(total, exact.sum((0, 2, 3)), 1e-6, 1e-7 * np.abs(exact).sum())


@pytest.mark.parametrize("case", GEMMS, ids=repr)
def test_our_own_products(make_emulated, case):
    device = HostDevice()
    for library in device.libraries.values():
        library.refuses = True
    with pytest.warns(SlowPathWarning, match="naive CUDA kernel"):
        check(make_emulated(device=device), case)


def test_repeated_ids_add_up_in_deterministic_mode(make_gpu):
    check(make_gpu(deterministic=True), op("embedding", integers(4, 50, high=11), (11, 3)))


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 5), (2, 35, 6, 7), (1, 8, 40)])
def test_conversions_move_every_element_and_zero_the_padding(make_gpu, shape):
    backend, array = make_gpu(), np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    tensor = backend.array(array)
    for layout in (CHANNELS_LAST, Layout("channels_last"), CONTIGUOUS):
        tensor = backend.convert(tensor, layout)
        stored = backend.empty(layout.stored_shape(shape))
        backend.copy(stored.buffer, tensor.buffer, stored.value.nbytes())
        np.testing.assert_array_equal(stored.get(), layout.pack(array))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_16_bit_floats_round_as_numpy_does(make_gpu, name):
    dtype = np.dtype(getattr(pytest.importorskip("ml_dtypes"), name, name))
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11]
    x = np.array(
        [*ties, 0.1, -0.0, 1e-7, 65519, 65520, 3.4e38, -np.inf, np.nan, np.nan], np.float32
    )
    x.view(np.uint32)[-1] = 0x7FFFFFFF  # a NaN that rounding up would turn into -0
    there_and_back = CompiledFunction(lambda x: x.astype(dtype).astype(np.float32), make_gpu())
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(there_and_back(x).get(), x.astype(dtype).astype(np.float32))


def test_all_finite_looks_at_every_one_of_many_tensors(make_gpu):
    backend = make_gpu()
    tensors = [backend.zeros(size) for size in (*[1] * 130, 5000)]
    assert ops.all_finite(*tensors).item()
    tensors[-1].set(np.where(np.arange(5000) == 4999, np.inf, 0))
    assert not ops.all_finite(*tensors).item()


def run_on_emulator(backend, body):
    """Launch a kernel with 64 threads and a tensor of as many floats, and return that."""
    source, y = specialise(f"KERNEL probe(float* y) {{\n{body}\n}}", "probe"), backend.zeros(64)
    Function(backend.device, source).launch(1, 64, y.buffer)()
    return y.get()


def test_the_emulator_shows_a_missing_barrier(make_emulated):
    backend = make_emulated(device=HostDevice())
    body = "const int t = threadIdx.x; y[t] = t + 1; %s if (t == 0) y[0] = y[63];"
    assert {run_on_emulator(backend, body % "__syncthreads();")[0] for _ in "ab"} == {64}
    assert {run_on_emulator(backend, body % "")[0] for _ in "ab"} == {0, 64}


def test_the_emulator_shows_a_stray_write_and_a_deadlock(make_emulated):
    backend = make_emulated(device=HostDevice())
    run_on_emulator(backend, "y[threadIdx.x + 1] = 0;")
    with pytest.raises(AssertionError, match="a write outside a buffer"):
        backend.synchronize()
    with pytest.raises(AssertionError, match="wait at different barriers"):
        run_on_emulator(backend, "if (threadIdx.x % 2) __syncwarp(); else __syncthreads();")
