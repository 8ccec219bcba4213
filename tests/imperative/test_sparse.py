"""Row-sparse gradients, and the updates that follow from them."""

import numpy as np
import pytest

from neonish import NumericalError, RowSparse, Trainer, autograd, hybridize, ops
from neonish.backends import create_backend
from neonish.core.optimizer_state import state_of
from neonish.data import ArrayIterator
from neonish.layers import Affine, GeneralizedCost, LookupTable, RecurrentSum
from neonish.models import Model
from neonish.optimizers import Adagrad, Adam, GradientDescentMomentum
from neonish.optimizers.schedules import Progress
from neonish.transforms import CrossEntropyMulti, Softmax

TABLE = np.random.RandomState(0).randn(8, 3).astype(np.float32)
IDS = np.array([[5, 1, 5], [0, 5, 1]], np.int32)


def table(**options):
    layer = LookupTable(8, 3, TABLE, **{"sparse_grad": True, **options})
    layer(IDS)
    return layer


def backward(layer, ids):
    with autograd.record():
        loss = ops.sum(layer(ids) ** 2) / 2
    loss.backward()


@pytest.mark.parametrize("wrap", [lambda f: f, hybridize], ids=["eager", "hybridized"])
def test_the_gradient_has_each_id_once(backend, wrap):
    layer = table(pad_idx=0)
    wrap(backward)(layer, IDS)
    gradient = layer.W.grad
    assert isinstance(gradient, RowSparse) and gradient.indices.tolist() == [1, 5]
    np.testing.assert_allclose(gradient.data, TABLE[[1, 5]] * [[2], [3]], rtol=1e-6)
    np.testing.assert_array_equal(gradient.to_dense().get(), gradient.get())


@pytest.mark.parametrize("wrap", [lambda f: f, hybridize], ids=["eager", "hybridized"])
def test_accumulation(cpu, wrap):
    layer, accumulate = table(), wrap(backward)
    layer.W.attach_grad("add")
    layer.W.grad.set(0)
    trainer = Trainer(layer, GradientDescentMomentum(0, 0))
    for _ in range(3):
        for ids in ([[2, 7]], [[7, 3]], [[3, 3]]):
            accumulate(layer, np.array(ids))
        assert layer.W.grad.indices.tolist() == [2, 3, 7]
        np.testing.assert_allclose(layer.W.grad.data, TABLE[[2, 3, 7]] * [[1], [3], [2]], rtol=1e-6)
        trainer.step()
    assert getattr(accumulate, "trace_count", 0) <= 4


@pytest.mark.parametrize("dense_first", [False, True])
def test_a_table_that_is_also_used_densely_gets_a_dense_gradient(cpu, dense_first):
    layer = table()
    with autograd.record():
        uses = [lambda: layer(np.array([[2]])).sum(), layer.W.sum]
        sum(use() for use in uses[:: -1 if dense_first else 1]).backward()
    assert layer.W.grad.get()[:, 0].tolist() == [1, 1, 2, 1, 1, 1, 1, 1]


OPTIMIZERS = {
    "sgd": lambda **clip: GradientDescentMomentum(0.1, 0.9, wdecay=0.1, **clip),
    "adagrad": lambda **clip: Adagrad(learning_rate=0.1, **clip),
    "adam": lambda **clip: Adam(learning_rate=0.1, **clip),
}
CLIPPING = [{}, {"gradient_clip_norm": 0.5}, {"gradient_clip_value": 0.5, "param_clip_value": 1}]


@pytest.mark.parametrize("clip", CLIPPING, ids=["unclipped", "norm", "value"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rows_in_the_batch_follow_the_dense_rule_and_the_others_rest(cpu, name, clip):
    sparse, dense = table(), table(sparse_grad=False)
    trainers = {layer: Trainer(layer, OPTIMIZERS[name](**clip)) for layer in (sparse, dense)}
    for _ in range(3):
        for layer, trainer in trainers.items():
            backward(layer, IDS)
            trainer.step()
    read, unread = [0, 1, 5], [2, 3, 4, 6, 7]
    np.testing.assert_allclose(sparse.W.get()[read], dense.W.get()[read], rtol=1e-5)
    np.testing.assert_array_equal(sparse.W.get()[unread], TABLE[unread])

    before = sparse.W.get()
    backward(sparse, np.array([[7]]))
    trainers[sparse].step()
    assert (sparse.W.get() != before).any(axis=1).tolist() == [False] * 7 + [True]


def test_a_fused_update_on_mkl_matches_the_reference(mkl):
    def train(backend):
        with backend:
            layer = LookupTable(
                3000, 21, np.linspace(-1, 1, 63000).reshape(-1, 21), sparse_grad=True
            )
            trainer = Trainer(layer, Adam(learning_rate=0.1, gradient_clip_norm=1))
            step = hybridize(lambda ids: (backward(layer, ids), trainer.step()))
            for seed in range(3):
                step(np.random.RandomState(seed).randint(3000, size=(41, 50)))
            before = layer.W.get()
            with pytest.raises(ValueError, match="id 3000"):
                step(np.arange(951, 3001).reshape(41, 50))
            np.testing.assert_array_equal(layer.W.get(), before)
        return before

    np.testing.assert_allclose(train(mkl), train(create_backend("cpu")), atol=1e-5)


def classifier(sparse):
    embed = LookupTable(8, 3, TABLE, sparse_grad=sparse)
    return embed, Model([embed, RecurrentSum(), Affine(2, TABLE[:2], activation=Softmax())])


def test_fit_matches_the_dense_path_and_never_reads_the_whole_table(backend):
    data = ArrayIterator(IDS, [0, 1], nclass=2, batch_size=2)
    cost, optimizer = GeneralizedCost(CrossEntropyMulti()), Adagrad(learning_rate=0.1)
    (_, dense), (embed, sparse) = classifier(False), classifier(True)
    costs = [
        m.fit(data, cost=cost, optimizer=optimizer, num_epochs=3, audit=1).costs
        for m in (dense, sparse)
    ]
    np.testing.assert_allclose(*costs, rtol=1e-5)

    program, _ = sparse.training_step(cost, optimizer).prepare(next(data.batches()), Progress())
    writers = [one for one in program.plan.launchers if one.node.outputs[0].shape == TABLE.shape]
    assert {one.node.members[-1].op for one in writers} == {"put_rows"}
    written = [buffer.address for one in writers for buffer in one.operands.outputs]
    tables = embed.W, *state_of(embed.W).values()
    assert sorted(written) == sorted(table.buffer.address for table in tables)
    assert embed.W._grad is None


def test_a_refused_step_changes_no_row(cpu):
    embed, model = classifier(True)
    data = ArrayIterator(IDS, [[0, 1], [np.nan, 0]], make_onehot=False)
    with pytest.raises(NumericalError):
        model.fit(data, cost=GeneralizedCost(CrossEntropyMulti()), optimizer=Adam(), num_epochs=1)
    np.testing.assert_array_equal(embed.W.get(), TABLE)
    assert not state_of(embed.W)["m"].get().any()


def test_a_sharded_table_never_overrides_the_choice_of_update(cpu):
    sharded, sgd = LookupTable(8, 3, sparse_weight=True, name="big"), OPTIMIZERS["sgd"]()
    with pytest.raises(ValueError, match=r"'big' has sparse_weight=True.*not False"):
        Trainer(sharded.parameters(), sgd, update_on_kvstore=False)
    sharded(IDS)
    with pytest.raises(ValueError, match="not False"):
        Trainer([sharded.W], sgd, update_on_kvstore=False)
    assert Trainer(sharded, sgd).update_on_kvstore is True
    for asked, chosen in [(None, False), (False, False), (True, True)]:
        assert Trainer(table(), sgd, update_on_kvstore=asked).update_on_kvstore is chosen


def test_making_a_row_sparse_tensor(cpu):
    made = RowSparse([3, 1, 3], np.ones((3, 2)), (4, 2))
    assert (made + made * 2).get()[:, 0].tolist() == [0, 3, 0, 6]
    assert not RowSparse([], [], (4, 2)).get().any()
    with pytest.raises(ValueError, match=r"id 4 .* out of range"):
        RowSparse([4], np.ones((1, 2)), (4, 2))
    with pytest.raises(ValueError, match="do not fit"):
        RowSparse([1], np.ones((1, 3)), (4, 2))
