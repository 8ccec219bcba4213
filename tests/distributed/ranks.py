"""What every rank runs for `test_workers.py`: `python -m tests.distributed.ranks BACKEND FOLDER`.

Starting ranks is slow, so one launch makes all the checks. Most do the same thing twice, together
and then `alone()`, and compare. Rank 0 lists those that passed in FOLDER/passed.json.
"""

import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from neonish import NumericalError, RowSparse, Trainer, autograd, hybridize, kvstore, ops
from neonish.backends import gen_backend
from neonish.backends.portable.kernels import collective as mpi_kernels
from neonish.callbacks import SerializeModelCallback
from neonish.core.context import set_default_backend
from neonish.core.optimizer_state import state_of
from neonish.data import ArrayIterator
from neonish.distributed import WorkerError, alone, check_replicas, exchange, shard, whole, world
from neonish.distributed import sync_batch_norm as synchronised
from neonish.initializers import Constant
from neonish.layers import (
    GRU,
    Affine,
    BatchNorm,
    Conv,
    Dropout,
    GeneralizedCost,
    LookupTable,
    Pooling,
    RecurrentSum,
)
from neonish.models import Model
from neonish.ops import collective
from neonish.optimizers import Adam, GradientDescentMomentum
from neonish.optimizers.schedules import Progress
from neonish.transforms import CrossEntropyMulti, Misclassification, Rectlin, Softmax

# Batches of 10, 10, 10, 10 and 1: uneven shares for 3 and 4 ranks, and empty ones at the end.
RNG = np.random.RandomState(0)
IMAGES, LABELS = RNG.randn(41, 1, 6, 6).astype(np.float32), RNG.randint(3, size=41)
IDS, LENGTHS = RNG.randint(13, size=(41, 3)), RNG.randint(1, 4, size=41).astype(np.int32)
COST = GeneralizedCost(CrossEntropyMulti())
CHECKS = {}
SETTINGS = {"backend": "cpu"}


def check(function):
    CHECKS[function.__name__] = function
    return function


def start(seed=0):
    name, options = SETTINGS["backend"], {"rng_seed": seed, "batch_size": 10, "threads": 1}
    if not name.startswith("emulated"):
        return gen_backend(name, **options)
    from tests.distributed.emulated_nccl import backend_on

    backend = backend_on(0 if name == "emulated-one-card" else world().rank, **options)
    set_default_backend(backend)
    return backend


def classifier():
    return Affine(3, bias=Constant(0), activation=Softmax(), name="out")


def convnet(batch_norm=False):
    conv = Conv((3, 3, 4), batch_norm=batch_norm, activation=Rectlin(), name="c")
    return Model([conv, Pooling(2), Dropout(0.75), classifier()])


def bag_of_words(**options):
    table = LookupTable(13, 4, pad_idx=12, name="embed", **options)
    return Model([table, RecurrentSum(), classifier()])


def sgd():
    return GradientDescentMomentum(0.1, 0.9, gradient_clip_norm=0.5)


def weights(model):
    tensors = model.named_tensors()
    return {name: whole(t) for name, t in tensors.items() if not name.endswith("ing_state")}


def like_one_worker(train):
    """`train()` gives (costs, model). Returns the model that was trained together."""
    costs, model = train()
    check_replicas(model)
    found = weights(model)
    with alone():
        wanted_costs, wanted = train()
        np.testing.assert_allclose(costs, wanted_costs, rtol=1e-5, atol=1e-7)
        for name, values in weights(wanted).items():
            np.testing.assert_allclose(found[name], values, atol=1e-5, err_msg=name)
    return model


def fitted(make_model, x, optimizer=sgd, epochs=1, audit=False, **options):
    def train():
        start()
        model, data = make_model(), ArrayIterator(x, LABELS, nclass=3, **options)
        history = model.fit(data, cost=COST, optimizer=optimizer(), num_epochs=epochs, audit=audit)
        return [*history.costs, float(model.total_cost)], model

    return like_one_worker(train)


def looped(make_model, x, optimizer=sgd, wrap=lambda step: step, **options):
    def train():
        start()
        model = make_model()
        trainer = Trainer(model.parameters(), optimizer(), **options)

        @wrap
        def step(x, t):
            with autograd.record():
                loss = COST(model(x), t) * len(t)
            loss.backward()
            trainer.step(len(t))
            return loss

        losses = [
            float(step(*shard((x[i:j], LABELS[i:j])))) for i, j in ((0, 9), (9, 19), (19, 28))
        ]
        return np.sum(world().all_gather(losses), axis=0), model

    return like_one_worker(train)


@check
def fit_with_dropout_and_shuffling(folder):
    fitted(convnet, IMAGES, epochs=2, audit=True, shuffle=True)


@check
def fit_with_synchronised_batch_norm(folder):
    fitted(lambda: synchronised(convnet(batch_norm=True)), IMAGES)


@check
def plain_batch_norm_keeps_the_replicas_equal(folder):
    start()
    model = Model([BatchNorm(rho=0, name="bn"), classifier()])
    x = IMAGES.reshape(41, -1)
    model.fit(
        ArrayIterator(x[:10], LABELS[:10], nclass=3), cost=COST, optimizer=sgd(), num_epochs=1
    )
    np.testing.assert_allclose(model.state_dict()["bn.gmean"], x[:10].mean(0), atol=1e-6)


@check
def buckets_leave_during_the_backward_pass(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "BUCKET_BYTES", 150)
        patch.setattr(mpi_kernels, "cores_of_this_rank", lambda: 1)
        with mock.patch.object(world(), "in_background", wraps=world().in_background) as overlap:
            fitted(convnet, IMAGES)
            assert not overlap.called  # on one host, whose cores are all busy
            patch.setattr(world(), "local_size", 1)
            model = fitted(convnet, IMAGES)
            assert overlap.called
        step = model.training_step(COST, model.optimizer)
        program, _ = step.prepare((IMAGES[:10], LABELS[:10].astype(np.int32)), Progress())
    nodes = [one.node for one in program.plan.launchers]
    first_bucket = next(i for i, node in enumerate(nodes) if node.op == "all_reduce_start")
    assert nodes[first_bucket].attrs["background"]
    assert any("c" in n.origin.layers and n.origin.phase == "bprop" for n in nodes[first_bucket:])
    starts = (one.operands for one in program.plan.launchers if one.node.op == "all_reduce_start")
    alone = [operands for operands in starts if len(operands.inputs) == 1]
    assert alone and all(one.inputs[0].address == one.outputs[0].address for one in alone)


@check
def fit_with_padded_sequences_and_carried_state(folder):
    def recurrent():
        layers = [LookupTable(13, 4), BatchNorm(sync=True), GRU(4), RecurrentSum(), classifier()]
        return Model(layers)

    fitted(recurrent, IDS, epochs=2, lengths=LENGTHS)


@check
def carried_state_resumes_on_any_number_of_workers(folder):
    start()
    model = Model([LookupTable(13, 4), GRU(4, reset_cells=False), RecurrentSum(), classifier()])
    data, path = ArrayIterator(IDS, LABELS, nclass=3), folder / "carried.h5"
    model.fit(data, COST, Adam(), 1)
    model.save_params(path)
    world().barrier()
    wanted = model.fit(data, num_epochs=2).costs
    assert Model(path).fit(data, num_epochs=2).costs == wanted
    with alone():
        np.testing.assert_allclose(Model(path).fit(data, num_epochs=2).costs, wanted, rtol=1e-5)

    saver = SerializeModelCallback(path := folder / "midway.h5", minibatch_freq=[0])
    saver.on_epoch_end = saver.on_train_end = lambda *args: None
    wanted = model.fit(data, num_epochs=3, callbacks=[saver]).costs
    world().barrier()
    assert Model(path).fit(data, num_epochs=3).costs == wanted[1:]


@check
def fit_with_sparse_gradients(folder):
    fitted(lambda: bag_of_words(sparse_grad=True), IDS)


@check
def fit_with_a_sharded_table(folder):
    model = fitted(lambda: bag_of_words(sparse_weight=True), IDS)
    table = model.named_tensors()["embed.W"]
    assert table.shape == state_of(table)["velocity"].shape == (-(-13 // world().size), 4)
    model.save_params(folder / "sharded.h5")
    world().barrier()
    with alone():
        wanted = Model(folder / "sharded.h5").get_outputs(IDS[:3])
    np.testing.assert_allclose(model.get_outputs(IDS[:3]), wanted, atol=1e-6)


@check
def metrics_count_each_sample_once(folder):
    start()
    model, data = convnet(), ArrayIterator(IMAGES, LABELS, nclass=3)
    wrong = model.get_outputs(data).argmax(1) != LABELS
    assert float(model.eval(data, Misclassification())) == pytest.approx(wrong.mean())


@check
def checkpoints_resume_on_another_number_of_workers(folder):
    def train(path, epochs):
        start()
        model = Model(path) if path.exists() else bag_of_words(sparse_weight=True)
        world().barrier()
        data = ArrayIterator(IDS, LABELS, nclass=3, shuffle=True)
        costs = model.fit(data, cost=COST, optimizer=Adam(), num_epochs=epochs).costs
        model.save_params(path)
        world().barrier()
        return costs

    costs = train(folder / "relay.h5", 1)
    if world().rank == 0:
        with alone():
            costs += train(folder / "relay.h5", 2)
    costs = world().broadcast(costs) + train(folder / "relay.h5", 3)
    with_rank = folder / f"alone{world().rank}.h5"
    with alone():
        np.testing.assert_allclose(costs, train(with_rank, 3), rtol=1e-5)


@check
def trainer_eager_and_hybridized(folder):
    looped(lambda: synchronised(convnet(batch_norm=True)), IMAGES)
    looped(convnet, IMAGES, wrap=hybridize, kvstore="dist_sync")
    looped(lambda: bag_of_words(sparse_grad=True), IDS, wrap=hybridize, update_on_kvstore=False)


@check
def trainer_with_sharded_updates(folder):
    model = looped(lambda: bag_of_words(sparse_grad=True), IDS, update_on_kvstore=True)
    for param in model.parameters():
        assert len(state_of(param)["velocity"]) == -(-len(param) // world().size)
    model.save_params(folder / "state.h5")
    world().barrier()
    for saved, param in zip(
        Model(folder / "state.h5").parameters(), model.parameters(), strict=True
    ):
        velocity = whole(state_of(param)["velocity"])
        np.testing.assert_array_equal(state_of(saved)["velocity"].get(), velocity)
    model.fit(ArrayIterator(IDS, LABELS, nclass=3), cost=COST, optimizer=sgd(), num_epochs=1)

    looped(convnet, IMAGES, Adam, hybridize, update_on_kvstore=True)
    looped(lambda: bag_of_words(sparse_weight=True).hybridize(), IDS, Adam)


@check
def ranks_may_take_different_branches(folder):
    backend, rank = start(), world().rank
    a, b, unused = params = [backend.array([1.0]) for _ in range(3)]
    for param in params:
        param.attach_grad()
    trainer = Trainer(params, GradientDescentMomentum(1, 0, wdecay=1))
    if rank < 2:
        with autograd.record():
            ops.sum((a, b)[rank] * (2 + 2 * rank)).backward()
    trainer.step(1 if rank < 2 else 0)
    assert [param.item() for param in (a, b, unused)] == [-1, -2, 1]


@check
def the_kvstore_sums_over_workers(folder):
    backend, store = start(), kvstore.create("dist_sync")
    rank, size = store.rank, store.num_workers
    dense, rows = backend.zeros(2), RowSparse([], [], (9, 2))
    store.init(["w", "rows"], [backend.array([7.0 + rank] * 2), rows])
    store.pull("w", dense)
    assert dense.get().tolist() == [7, 7]

    store.push("w", backend.ones(2))
    store.push("rows", RowSparse([8, *range(rank)], np.ones((1 + rank, 2)), (9, 2)), priority=1)
    store.pull(["w", "rows"], [dense, rows], ignore_sparse=False)
    assert dense.get().tolist() == [size, size]
    assert rows.indices.tolist() == [*range(size - 1), 8]
    assert rows.data[:, 0].tolist() == [*range(size - 1, 0, -1), size]

    store.set_optimizer(GradientDescentMomentum(1, 0.5))
    for _ in range(2):
        store.push(["w", "rows"], [backend.ones(2), RowSparse([8], np.ones((1, 2)), (9, 2))])
    store.pull("w", dense)
    store.row_sparse_pull("rows", rows, row_ids=[8, 5 + rank % 2])
    assert dense.get().tolist() == [-1.5 * size] * 2
    assert rows.data[:, 0].tolist() == [0, -1.5 * size]


@check
def a_bad_sample_on_one_rank_stops_all(folder):
    start()
    images = IMAGES[:10].copy()
    images[9] = np.nan
    model = convnet()
    model.initialize(images.shape[1:])
    before = weights(model)
    with pytest.raises(NumericalError, match="row 9"):
        data = ArrayIterator(images, LABELS[:10], nclass=3)
        model.fit(data, cost=COST, optimizer=sgd(), num_epochs=1)
    np.testing.assert_equal(weights(model), before)


@check
def different_starts_are_evened_out_and_drift_is_detected(folder):
    start(seed=world().rank)
    model, data, optimizer = convnet(), ArrayIterator(IMAGES[:10], LABELS[:10], nclass=3), sgd()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(data, cost=COST, optimizer=optimizer, num_epochs=1)
    assert world().rank or "began with different values of 'c.W'" in str(caught[0].message)
    if world().rank == 1:
        weight = model.named_tensors()["out.W"]
        weight.set(weight * 1.0001)
    with pytest.raises(WorkerError, match=r"drifted apart: 'out\.W' on rank 1 differs"):
        model.fit(data, cost=COST, optimizer=optimizer, num_epochs=2)


@check
def collectives_in_a_plan(folder):
    backend, rank, size = start(), world().rank, world().size

    @hybridize
    def exchanged(x):
        parts = [x * 2, x[0]]
        bucket, lone = collective.start_all_reduce(parts), collective.start_all_reduce([x])
        gathered = collective.all_gather(x) + collective.finish_all_reduce(lone, [x])[0]
        return *collective.finish_all_reduce(bucket, parts), gathered, collective.reduce_scatter(x)

    for step in range(3):  # on a card: run directly, captured, and replayed
        xs = np.random.RandomState(step).randint(9, size=(size, size, 3)).astype(np.float32)
        found = [result.get() for result in exchanged(backend.array(xs[rank]))]
        np.testing.assert_equal(
            found, [2 * xs.sum(0), xs.sum(0)[0], xs + xs.sum(0), xs.sum(0)[rank]]
        )
    if SETTINGS["backend"].startswith("emulated"):
        by_nccl = 0 if SETTINGS["backend"] == "emulated-one-card" else 12
        assert len(backend.device.libraries["nccl"].calls) == by_nccl


@check
def large_tensors_are_summed_in_shared_memory(folder):
    """In several pieces, the last of which has fewer elements than there are ranks."""
    backend, workers = start(), world()
    shared = workers._shared_window
    for dtype in (np.float32, np.int64):
        count = 2 * workers.size * shared._slot_bytes // np.dtype(dtype).itemsize + 1
        xs = np.random.RandomState(0).randint(1000, size=(workers.size, count)).astype(dtype)
        with mock.patch.object(shared, "all_reduce", wraps=shared.all_reduce) as used:
            (total,) = collective.all_reduce(backend.array(xs[workers.rank], dtype))
        assert used.called
        np.testing.assert_array_equal(total.get(), xs.sum(0))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (total,) = collective.all_reduce(backend.array(np.full(1 << 19, 3e38), np.float32))
    assert np.isposinf(total.get()).all()


@check
def ranks_that_are_out_of_step_are_told(folder):
    with pytest.raises(WorkerError, match="rank 0 is at 'barrier' and rank 1 at 'broadcast'"):
        world().broadcast(1) if world().rank else world().barrier()


@check
def ranks_share_their_host_and_their_default_seed(folder):
    workers = world()
    assert (workers.local_rank, workers.local_size) == (workers.rank, workers.size)
    assert len(set(workers.all_gather(gen_backend("cpu").rng_seed))) == 1


def main(backend, folder, *names):
    """A failure raises on its rank, which ends the job. The file has what passed before."""
    SETTINGS["backend"], folder, passed = backend, Path(folder), []
    for name in names or CHECKS:
        CHECKS[name](folder)
        world().barrier()
        passed.append(name)
        if world().rank == 0:
            (folder / "passed.json").write_text(json.dumps(passed))


if __name__ == "__main__":
    main(*sys.argv[1:])
