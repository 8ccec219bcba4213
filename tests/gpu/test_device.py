"""`device.py` itself: on a card, or through PyCUDA on the emulator for the driver."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from neonish import BackendUnavailable
from neonish.backends import create_backend
from neonish.backends.gpu.calls import DeviceCall, Function
from neonish.backends.gpu.source import specialise
from tests.conftest import ROOT, start_backend

REVERSE = """
KERNEL reverse(float* x, int count) {
    float* copy = dynamic_shared<float>();
    for (int i = threadIdx.x; i < count; i += blockDim.x) copy[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = copy[count - 1 - i];
}
"""


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.backends("gpu"))])
def gpu(request):
    return start_backend(request.param)


def test_it_describes_itself_and_names_the_cards_that_there_are(gpu):
    assert {"card", "driver", "pycuda", "nvrtc", "cudnn", "memory"} <= gpu.describe().keys()
    with pytest.raises(BackendUnavailable, match="no card 99; device_id is from 0 to"):
        create_backend("gpu", device_id=99)


@pytest.mark.parametrize("pooled", [True, False])
def test_it_goes_on_after_running_out_of_memory(gpu, pooled):
    with pytest.raises(MemoryError, match=r"1,048,576 MiB are needed, and .* MiB are free"):
        gpu.allocate(1 << 40, pooled)
    assert gpu.ones(3).get().tolist() == [1, 1, 1]


def test_a_kernel_gets_more_than_the_default_shared_memory(gpu):
    array = np.arange(15_000, dtype=np.float32)
    x, reverse = gpu.array(array), Function(gpu.device, specialise(REVERSE, "reverse"))
    gpu.sequence([reverse.launch(1, 64, x.buffer, x.size, shared_bytes=array.nbytes)])()
    np.testing.assert_array_equal(x.get(), array[::-1])


def test_the_stream_works_after_a_capture_that_failed(gpu):
    x = gpu.ones(3)
    with pytest.raises(ZeroDivisionError):
        gpu.sequence([gpu.filling(x.buffer), DeviceCall(gpu.device, lambda: 1 / 0, warm=True)])()
    assert x.get().tolist() == [1, 1, 1]


def test_other_threads_can_pin_allocate_and_free(gpu):
    held = [gpu.ones(3), gpu.allocate(10, pooled=False), gpu.read_later(gpu.ones(3))]
    held.append(gpu.device.record(gpu.device.stream))

    def work():
        held.clear()
        batch = gpu.empty_batch((12345,), np.float32)
        batch[...] = 2
        return gpu.array(batch)

    with ThreadPoolExecutor(1) as thread:
        tensor = thread.submit(work).result()
    assert set(tensor.get().tolist()) == {2}


def test_a_capture_does_not_swallow_another_threads_work(gpu):
    x, others = gpu.ones(3), []

    with ThreadPoolExecutor(1) as thread:

        def meanwhile():
            others.append(thread.submit(gpu.filling(x.buffer)))
            wait(others, timeout=0.1)  # in vain, since that has to wait for the capture

        gpu.device.capture(meanwhile)
        others[0].result()
    assert x.get().tolist() == [0, 0, 0]


def test_pycuda_on_the_emulator_for_the_driver():
    if "tests.gpu.emulator.driver" in sys.modules or not importlib.util.find_spec("pycuda"):
        pytest.skip("this needs PyCUDA, which has no wheels, and a process of its own")
    tests = [f"tests/gpu/test_{name}.py" for name in ("device", "transfers", "dlpack", "training")]
    options = "-p", "tests.gpu.emulator.driver", "--backends", "gpu", "-k", "not emulated", "-q"
    command = [sys.executable, "-m", "pytest", *tests, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "PyCUDA" not in done.stderr, done.stdout + done.stderr
