"""Many shapes of one function: its plans stay, and share their memory."""

import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest

from neonish import autograd, hybridize, ops
from neonish.compiler.function import CompiledFunction


def held_memory(backend):
    """A function that says how many bytes of plans' memory are alive."""
    allocate, alive = backend.allocate, []

    def noting(nbytes, pooled=True):
        buffer = allocate(nbytes, pooled)
        if not pooled:
            alive.append((weakref.ref(buffer), nbytes))
        return buffer

    def held():
        gc.collect()
        return sum(nbytes for buffer, nbytes in alive if buffer())

    backend.allocate = noting
    return held


def test_forty_lengths_are_planned_once_and_take_the_memory_of_the_longest(backend):
    held, w = held_memory(backend), backend.array(np.eye(64) * 2)
    function = CompiledFunction(lambda x: ops.relu(x @ ops.transpose(w * 3)), backend)
    for _ in range(2):
        for length in range(1, 41):
            x = np.random.default_rng(length).random((length, 64), np.float32)
            np.testing.assert_allclose(function(x).get(), 6 * x, rtol=1e-6)
    assert function.trace_count == 40
    plans = [function.prepare(np.ones((n, 64), np.float32))[0].plan for n in range(1, 41)]
    # The constants are 3, w * 3 and its transpose.
    assert held() <= max(plan.arena_bytes for plan in plans) + 4 + 2 * w.value.nbytes()


def test_constants_that_plans_share_follow_the_weights(backend):
    w = backend.ones((17, 33, 3, 3))
    function = CompiledFunction(lambda x: ops.conv2d(x, w * 2), backend)
    for value in (1, -3):
        w.set(value)
        for rows in (1, 2, 5, 1):
            y = function(np.ones((rows, 33, 6, 6), np.float32)).get()
            np.testing.assert_allclose(y, 2 * 33 * 9 * value, rtol=1e-5)


def test_paused_calls_share_arenas_and_give_back_those_that_they_no_longer_need(cpu):
    held, w = held_memory(cpu), cpu.array(2.0)
    w.attach_grad()
    cell = hybridize(lambda h: ops.tanh(h * w))

    def step(calls, size):
        with autograd.record():
            h = cpu.ones(size)
            for _ in range(calls):
                h = cell(h)
        h.backward()

    step(1, 4096)
    one = held()
    for size in range(4000, 4020):
        step(1, size)
    assert held() < 1.1 * one
    step(20, 4096)
    assert held() > 15 * one
    for _ in range(10):
        step(1, 4096)
    assert held() < 3 * one


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_another_threads_call_can_call_too(cpu):
    function = CompiledFunction(ops.negative, cpu)
    entered, forked = threading.Event(), threading.Event()

    def hold():
        with function.lock:
            entered.set()
            forked.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(int(-float(function(np.array(7.0)))))
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
