import copy
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from neonish import BackendUnavailable, ops
from neonish.backends import BACKENDS, create_backend, current_backend, gen_backend
from neonish.core.layout import Layout

MATRIX = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "array",
    [
        MATRIX.T,
        MATRIX[::-1, ::2],
        MATRIX.astype(">f4"),
        MATRIX.astype(np.float16),
        np.broadcast_to(2.5, (2, 3)),
        np.zeros((0, 3)),
        np.float64(3),
    ],
)
def test_floats_of_any_strides_take_the_backends_type(backend, array):
    got = backend.array(array).get()
    assert got.dtype == np.float32
    np.testing.assert_array_equal(got, np.float32(array), strict=True)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int16, np.int32, np.int64])
def test_integers_stay_integers(backend, dtype):
    array = MATRIX.astype(dtype)
    np.testing.assert_array_equal(backend.array(array).get(), array, strict=True)


def test_data_goes_in_and_out_as_copies(backend):
    source = np.ones(3, np.float32)
    tensor = backend.array(source)
    source[0] = tensor.get()[1] = 7
    assert tensor.get().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x[0],
        lambda x: x.T,
        lambda x: x.reshape(-1),
        lambda x: x.detach(),
        lambda x: ops.concatenate([x]),
        copy.deepcopy,
    ],
)
def test_changing_a_result_leaves_its_source_alone(cpu, derive):
    x = cpu.array(MATRIX)
    derive(x).set(-1)
    np.testing.assert_array_equal(x.get(), MATRIX)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "lt", "ge", "eq", "ne"])
@pytest.mark.parametrize("other", [2, 0.5, np.float64(2), np.arange(1.0, 5)], ids=repr)
def test_operators_follow_numpy_from_either_side(cpu, name, other):
    function, x = getattr(operator, name), cpu.array(MATRIX + 1)
    np.testing.assert_allclose(function(x, other).get(), function(MATRIX + 1, other), 1e-6)
    np.testing.assert_allclose(function(other, x).get(), function(other, MATRIX + 1), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "other", "expected"),
    [
        (np.float32, np.float64(2), np.float32),
        (np.float32, np.ones(1, np.int64), np.float32),
        (np.int32, 2, np.int32),
        (np.int32, 0.5, np.float32),
        (np.int32, np.ones(1, np.int64), np.int64),
        (np.uint8, 300, np.int64),
        (bool, 1, np.int64),
    ],
)
def test_nothing_widens_to_float64_or_wraps_by_accident(cpu, dtype, other, expected):
    result = cpu.ones(1, dtype) * other
    assert result.dtype == expected and result.item() == other


@given(
    array_shapes(min_dims=2, max_dims=5, max_side=9),
    st.sampled_from(["channels_last", "blocked"]),
    st.sampled_from([1, 4, 16]),
)
def test_a_layout_keeps_every_element_and_pads_with_zeros(shape, kind, block):
    layout, array = Layout(kind, block), np.arange(1, np.prod(shape) + 1).reshape(shape)
    stored = layout.pack(array)
    assert stored.shape == layout.stored_shape(shape) and np.count_nonzero(stored) == array.size
    np.testing.assert_array_equal(layout.unpack(stored, shape), array)


def test_backends_live_side_by_side(cpu):
    wide = create_backend("cpu", datatype=np.float64)
    with wide:
        assert ops.exp(1.0).dtype == np.float64
    assert current_backend() is cpu and (wide.ones(1) + 1).backend is wide
    with pytest.raises(ValueError, match="on two backends"):
        cpu.ones(1) + wide.ones(1)


def test_a_backend_that_cannot_start_is_never_swapped(cpu, monkeypatch):
    monkeypatch.setitem(BACKENDS, "gpu", "a_module_that_is_not_there:Backend")
    with pytest.raises(BackendUnavailable, match="gpu"):
        gen_backend("cuda")
    assert current_backend() is cpu


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tpu"}, "no backend 'tpu'; choose one of cpu, mkl, gpu"),
        ({"precision": "bf16"}, "precision on cpu is fp32, not bf16"),
        ({"datatype": np.int32}, "datatype on cpu"),
        ({"threads": 0}, "threads must be"),
        ({"batch_size": 1.5}, "batch_size must be"),
    ],
)
def test_options_are_checked(options, message):
    with pytest.raises(ValueError, match=message):
        gen_backend(**{"backend": "cpu", **options})


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 21])
def test_whole_powers_of_integers_are_exact_integers(backend, exponent):
    x = np.array([-3, 0, 1, 7])
    got = (backend.array(x) ** exponent).get()
    assert got.dtype == x.dtype
    np.testing.assert_array_equal(got, x**exponent)
