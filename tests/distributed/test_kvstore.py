"""The store in one process. `ranks.py` has it on several."""

import numpy as np
import pytest

from neonish import BackendUnavailable, RowSparse, kvstore
from neonish.ops import collective
from neonish.optimizers import GradientDescentMomentum
from tests.conftest import start_backend

SHAPE = 5, 2


def rows(ids, value=1):
    return RowSparse(ids, np.full((len(ids), 2), value), SHAPE)


@pytest.fixture(params=["local", "dist_sync"])
def store(request, cpu):
    made = kvstore.create(request.param)
    made.init([3, "table"], [cpu.ones(SHAPE), rows([1], 7)])
    return made


def test_a_push_replaces_the_value_with_a_sum(store, cpu):
    pushed, outs = cpu.ones(SHAPE), [cpu.zeros(SHAPE), cpu.zeros(SHAPE)]
    store.push(3, [pushed, pushed * 2, rows([4])])
    pushed.set(100)
    store.pull(3, out=outs)
    assert [out.get()[:, 0].tolist() for out in outs] == [[3, 3, 3, 3, 4]] * 2


def test_pull_skips_sparse_keys_unless_told_not_to(store, cpu):
    dense, sparse = cpu.zeros(SHAPE), rows([])
    store.push("table", [rows([0, 2]), rows([2])])
    store.pull("table", out=[dense, sparse])
    assert not dense.get().any() and not sparse.indices.size
    store.pull("table", out=[dense, sparse], ignore_sparse=False)
    assert (sparse.indices.tolist(), sparse.data[:, 0].tolist()) == ([0, 2], [1, 2])
    assert dense.get()[:, 0].tolist() == [1, 0, 2, 0, 0]


def test_row_sparse_pull(store, cpu):
    dense, sparse = cpu.ones(SHAPE) * 9, rows([])
    store.row_sparse_pull("table", out=[sparse, dense], row_ids=[cpu.array([4, 1, 4]), [0, 1]])
    assert (sparse.indices.tolist(), sparse.data[:, 0].tolist()) == ([1, 4], [7, 0])
    assert dense.get()[:, 0].tolist() == [0, 7, 9, 9, 9]
    store.row_sparse_pull(3, out=sparse, row_ids=cpu.array([2]))
    assert sparse.get()[:, 0].tolist() == [0, 0, 1, 0, 0]
    store.pull(3, out=sparse, ignore_sparse=False)
    assert sparse.indices.tolist() == [0, 1, 2, 3, 4]


def test_with_an_optimizer_pushes_are_gradients(store, cpu):
    out = cpu.zeros(SHAPE)
    store.set_optimizer(GradientDescentMomentum(1, 0.5))
    for ids in ([1], [1, 3]):
        store.push("table", rows(ids))
    store.pull("table", out, ignore_sparse=False)
    assert out.get()[:, 0].tolist() == [0, 7 - 1 - 1.5, 0, -1, 0]


def test_pushes_travel_by_priority(store, cpu):
    order = []
    store.init("other", cpu.zeros(SHAPE))
    summed = store._summed
    store._summed = lambda key, value: (order.append(key), summed(key, value))[1]
    for key, priority in ((3, -1), ("table", 5), ("other", 0)):
        store.push(key, rows([0]), priority)
    store.pull(3, cpu.zeros(SHAPE), priority=2)
    assert order == ["table", 3, "other"]


def test_mistakes_are_named(store, cpu):
    for call, message in [
        (lambda: store.push("w", cpu.zeros(SHAPE)), "no key 'w'"),
        (lambda: store.push(3, cpu.zeros(2)), r"has the shape \(5, 2\), not \(2,\)"),
        (lambda: store.init(3, cpu.zeros(2)), "more than one value"),
        (lambda: store.row_sparse_pull(3, rows([]), row_ids=[5]), "row 5 .* out of range"),
        (lambda: kvstore.create("dist_async"), "no kvstore 'dist_async'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(BackendUnavailable, match="needs the gpu backend"):
        kvstore.create("nccl")


@pytest.mark.backends("gpu")
def test_nccl_with_one_rank_on_a_real_card():
    with start_backend("gpu") as backend, collective.routed("nccl"):
        x = backend.array([[1.0, 2.0]])
        assert collective.all_reduce(x, x * 2)[1].get().tolist() == [[2, 4]]
        assert collective.reduce_scatter(collective.all_gather(x)).get().tolist() == [[1, 2]]
