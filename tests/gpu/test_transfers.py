"""Copies that overlap with kernels must still arrive in order, from memory that is still theirs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neonish.backends.gpu.source import divisor
from neonish.backends.gpu.transfers import BATCHES_AHEAD, SMALL_BYTES, is_pinned, pinned_pool
from neonish.core.graph import Value
from neonish.data import ArrayIterator
from tests.gpu import models
from tests.gpu.emulator.device import HostDevice

LARGE = SMALL_BYTES // 4 + 1  # floats


def feed_many(backend, size, device_id):
    """Feed far ahead of any read, dropping each batch at once, and return what arrived."""
    target, pending = backend.empty(size), []
    for number in range(4 * BATCHES_AHEAD):
        batch = backend.empty_batch((size,), np.float32, device_id)
        batch[...] = number
        backend.feed(target.buffer, target.value, batch)
        if device_id == -1:
            batch[...] = -1  # pageable memory is the caller's again
        del batch
        pending.append(backend.read_later(target))
    return [set(arrived.get().tolist()) for arrived in pending]


@pytest.mark.parametrize("device_id", [None, -1])
@pytest.mark.parametrize("size", [3, LARGE])
def test_batches_arrive_in_order(make_gpu, size, device_id):
    assert feed_many(make_gpu(), size, device_id) == [{i} for i in range(4 * BATCHES_AHEAD)]


def test_a_quick_copy_stream_does_not_overtake_the_steps(make_emulated):
    backend = make_emulated(device=HostDevice(prompt_copies=True))
    assert feed_many(backend, 3, None) == [{i} for i in range(4 * BATCHES_AHEAD)]


@pytest.mark.parametrize("size", [3, LARGE])
def test_a_written_array_may_be_changed_at_once(make_gpu, size):
    backend = make_gpu()
    for array in (np.ones(size, np.float32), backend.empty_batch((size,), np.float32)):
        array[...] = 1
        tensor = backend.array(array)
        array[...] = 2
        assert set(tensor.get().tolist()) == {1}


def test_feed_converts_types_and_strides(make_gpu):
    backend = make_gpu()
    target, array = backend.empty((3, 2)), np.arange(6.0).reshape(2, 3).T
    backend.feed(target.buffer, target.value, array)
    np.testing.assert_array_equal(target.get(), array)


def test_pinned_memory_is_reused_but_not_while_a_view_lives(make_gpu):
    pool = pinned_pool(make_gpu().device)
    view = pool.empty((77, 1000), np.uint8)[5:]
    assert is_pinned(view) and not np.shares_memory(view, pool.empty((77, 1000), np.uint8))
    locked = pool.locked_bytes
    for _ in range(3):
        pool.empty((77, 999), np.uint8)
    assert pool.locked_bytes == locked


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("device_id", "pinned"), [(None, True), (0, True), (-1, False)])
def test_an_iterators_device_id_says_whether_batches_are_pinned(
    make_gpu, device_id, pinned, shuffle
):
    make_gpu()
    x, _ = next(models.images(device_id=device_id, shuffle=shuffle).batches(0))
    assert is_pinned(x) == pinned


def test_an_iterator_can_pin_through_another_card(make_emulated):
    backend = make_emulated(device=HostDevice())
    data = ArrayIterator(np.zeros((4, 5000), np.float32), shuffle=True, device_id=1)
    next(data.batches(0))
    assert pinned_pool(backend.open_device(1)).locked_bytes >= 80_000
    assert pinned_pool(backend.device).locked_bytes == 0


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_divisor_divides(length, number):
    _, multiplier, shift = divisor(length)
    for n in (number, 2**31 - 1, length - 1, length, number // length * length):
        high = n * multiplier >> 32
        assert multiplier < 2**32 > high + n and (high + n) >> shift == n // length


def test_batches_of_many_sizes_keep_few_slots(make_emulated):
    backend = make_emulated(device=HostDevice())
    target = backend.zeros(1 << 16)
    for size in range(1 << 16, 0, -256):
        array = np.full(size, size, np.float32)
        backend.feed(target.buffer, Value(array.shape, array.dtype), array)
    np.testing.assert_array_equal(target.get()[::256], np.arange(256, 1 + (1 << 16), 256))
    assert backend.device.used_bytes < 4 * target.value.nbytes()  # all slots would take 25 times
