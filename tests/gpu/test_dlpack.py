"""Tensors go to other libraries without a copy, and their arrays come in as copies."""

import ctypes
import gc

import numpy as np
import pytest

from neonish import ops
from neonish.compiler.function import CompiledFunction
from neonish.core import dlpack
from neonish.core.layout import Layout
from tests.conftest import start_default

ARRAY = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture(params=["cpu", "mkl"])
def host(request):
    return start_default(request.param)


class Offering:
    """Another library's array, which offers only the attributes that it is given."""

    def __init__(self, **attributes):
        vars(self).update(attributes)


def through_dlpack(tensor):
    return Offering(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)


@pytest.mark.parametrize("array", [ARRAY, ARRAY > 3, np.int64(7), np.zeros((0, 3), np.int32)])
def test_numpy_sees_a_host_tensor_for_as_long_as_it_needs(host, array):
    tensor = host.array(array)
    address, shared = tensor.buffer.address, np.from_dlpack(tensor)
    del tensor
    gc.collect()
    np.testing.assert_array_equal(shared, array, strict=True)
    assert shared.ctypes.data == address or not shared.size


def test_pytorch_shares_a_host_tensor_and_plans_see_its_changes(host):
    torch = pytest.importorskip("torch")
    x, w = np.ones((1, 8, 4, 4), np.float32), host.ones((8, 8, 3, 3))
    convolve = CompiledFunction(lambda x: ops.conv2d(x, w + w), host)
    assert convolve(x).get().max() == pytest.approx(144)
    torch.from_dlpack(w).mul_(0.5)
    assert convolve(x).get().max() == pytest.approx(72)


def test_a_host_array_comes_in_with_any_strides(backend):
    source = ARRAY.astype(np.float64)[:, ::2].T
    tensor = backend.from_dlpack(through_dlpack(source))
    np.testing.assert_array_equal(tensor.get(), source.astype(np.float32), strict=True)
    with pytest.raises(TypeError, match="a list has no __dlpack__"):
        backend.from_dlpack([1, 2])


def test_a_host_backend_neither_offers_nor_takes_memory_on_a_card(host):
    assert not hasattr(host.zeros(2), "__cuda_array_interface__")
    on_card = Offering(__dlpack__=None, __dlpack_device__=lambda: (dlpack.CUDA, 0))
    with pytest.raises(ValueError, match="is on a GPU"):
        host.from_dlpack(on_card)
    with pytest.raises(BufferError):
        host.zeros(2).__dlpack__(dl_device=(dlpack.CUDA, 0))


def test_a_traced_tensor_cannot_be_shared(host):
    with pytest.raises(RuntimeError, match="inside a traced function"):
        CompiledFunction(np.from_dlpack, host)(ARRAY)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_describes_the_tensor_once_its_kernels_are_done(make_emulated, max_version):
    backend = make_emulated(device_id=1)
    tensor = backend.convert(backend.array(ARRAY), Layout("channels_last", 8))
    capsule = tensor.__dlpack__(max_version=max_version)
    found = dlpack.contents(capsule)
    assert (found.device_type, found.device_id) == tensor.__dlpack_device__() == (dlpack.CUDA, 1)
    assert (found.dtype_name, found.shape[:3]) == ("float32", [2, 3, 4])
    assert ctypes.string_at(found.data, ARRAY.nbytes) == ARRAY.tobytes()
    with pytest.raises(ValueError, match="on card 1 and the backend on card 0"):
        make_emulated().from_dlpack(through_dlpack(tensor))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_array_on_the_card_comes_in_by_dlpack(make_gpu, dtype):
    backend = make_gpu(precision="bf16")
    source = backend.array(ARRAY, getattr(pytest.importorskip("ml_dtypes"), dtype, dtype))
    tensor = backend.from_dlpack(through_dlpack(source))
    source.set(0)
    np.testing.assert_array_equal(tensor.get(), ARRAY, strict=True)


def test_the_card_is_current_while_another_library_exports(make_emulated):
    backend, depths = make_emulated(device_id=1), []
    source = backend.array(ARRAY)

    def export(**options):
        depths.append(backend.device.depth)
        return source.__dlpack__(**options)

    backend.from_dlpack(Offering(__dlpack__=export, __dlpack_device__=source.__dlpack_device__))
    assert depths == [1]


def test_an_array_on_the_card_comes_in_by_the_cuda_array_interface(make_gpu):
    backend, expected = make_gpu(), ARRAY[::-1, 1:].T
    source = backend.array(ARRAY)
    described = source.__cuda_array_interface__
    assert described["shape"] == (2, 3, 4) and described["typestr"] == "<f4"
    start = described["data"][0] + expected.ctypes.data - ARRAY.ctypes.data
    view = described | {
        "data": (start, False),
        "shape": expected.shape,
        "strides": expected.strides,
    }
    np.testing.assert_array_equal(backend.array(Offering(__cuda_array_interface__=view)), expected)


@pytest.mark.backends("gpu")
def test_pytorch_on_a_card(make_gpu):
    backend, torch = make_gpu(), pytest.importorskip("torch")
    if not torch.cuda.is_available() or backend.device.architecture == "host":
        pytest.skip("this needs a card, and a PyTorch that can use it")
    tensor = backend.array(ARRAY) * 2
    for shared in (torch.from_dlpack(tensor), torch.as_tensor(tensor, device="cuda")):
        assert shared.data_ptr() == tensor.buffer.address
        np.testing.assert_array_equal(
            backend.array((shared + 1).mT), (2 * ARRAY + 1).swapaxes(1, 2)
        )
