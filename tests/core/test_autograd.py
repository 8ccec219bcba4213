import gc
import threading
import weakref

import numpy as np
import pytest

from neonish import autograd, ops


def leaf(backend, values, mode="write"):
    tensor = backend.array(np.array(values, float))
    tensor.attach_grad(mode)
    return tensor


def test_gradients_of_all_paths_add_up(backend):
    x = leaf(backend, [1, 2])
    with autograd.record():
        shared = x * 3
        y = shared * shared + shared + x
    y.backward()
    assert x.grad.get().tolist() == [22, 40]  # 18x + 4


@pytest.mark.parametrize(("mode", "expected"), [("write", [2, 4]), ("add", [6, 12])])
def test_backward_overwrites_unless_told_to_add(backend, mode, expected):
    x = leaf(backend, [1, 2], mode)
    for _ in range(3):
        with autograd.record():
            y = x * x
        y.backward()
    assert x.grad.get().tolist() == expected


def test_a_head_gradient_is_used_and_checked(cpu):
    x = leaf(cpu, [1, 2])
    with autograd.record():
        y = x * x
    with pytest.raises(ValueError, match=r"shape \(3,\), the tensor \(2,\)"):
        y.backward(np.ones(3))
    y.backward([10, -1])
    assert x.grad.get().tolist() == [20, -4]


def test_two_leaves_never_share_a_gradients_memory(backend):
    a, b = leaf(backend, [1]), leaf(backend, [2])
    with autograd.record():
        y = a + b
    y.backward()
    a.grad.set(5)
    assert b.grad.item() == 1


def test_what_was_not_recorded_cannot_be_differentiated(cpu):
    with pytest.raises(RuntimeError, match=r"autograd\.record"):
        (leaf(cpu, [1]) * 2).backward()


def test_pause_hides_a_part(cpu):
    x = leaf(cpu, [3])
    with autograd.record():
        with autograd.pause():
            fixed = x * x
        y = fixed * x
    y.backward()
    assert x.grad.item() == 9


def test_a_second_backward_needs_retain_graph(cpu):
    x = leaf(cpu, [3])
    with autograd.record():
        y = ops.exp(x)
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()


@pytest.mark.parametrize("overwrite", [lambda x: x.set(0), lambda x: x.__setitem__(0, x[1])])
def test_overwriting_a_saved_tensor_is_an_error(cpu, overwrite):
    x, other = leaf(cpu, [1, 2]), cpu.array([3.0, 4])
    with autograd.record():
        y = x * other
    overwrite(other)
    with pytest.raises(RuntimeError, match="overwritten between forward and backward"):
        y.backward()


def test_frozen_and_unreached_leaves_get_none(cpu):
    used, frozen, unused = (leaf(cpu, [2]) for _ in range(3))
    frozen.frozen = True
    with autograd.record():
        y = used * frozen
    gradient, *others = autograd.gradients(y, [used, frozen, unused])
    assert gradient.item() == 2 and others == [None, None]


def test_activations_are_freed_without_the_garbage_collector(cpu):
    x = leaf(cpu, np.ones(4))
    gc.disable()
    try:
        with autograd.record():
            hidden = ops.sigmoid(x)
            y = ops.sum(hidden * hidden)
        memory = weakref.ref(hidden.buffer.owner._block)
        del hidden
        assert memory() is not None
        y.backward()
        assert memory() is None
    finally:
        gc.enable()


def test_a_long_chain_does_not_overflow_the_stack(cpu):
    x = y = leaf(cpu, [1])
    with autograd.record():
        for _ in range(1500):
            y = -y
    y.backward()
    assert x.grad.item() == 1


def test_modes_nest_and_survive_errors():
    def modes():
        return autograd.is_recording(), autograd.is_training()

    with pytest.raises(ZeroDivisionError), autograd.record():
        assert modes() == (True, True)
        with autograd.predict_mode():
            assert modes() == (True, False)
        with autograd.pause(train_mode=True):
            assert modes() == (False, True)
        raise ZeroDivisionError
    assert modes() == (False, False)


def test_each_thread_has_its_own_mode():
    seen = []
    with autograd.record():
        thread = threading.Thread(target=lambda: seen.append(autograd.is_recording()))
        thread.start()
        thread.join()
    assert seen == [False]
