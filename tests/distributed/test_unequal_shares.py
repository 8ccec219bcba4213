"""Ranks with unequal rows give one worker's results. This module is also what each rank runs."""

import sys
from pathlib import Path

import numpy as np

from neonish import Trainer, autograd
from neonish.backends import gen_backend
from neonish.data import ArrayIterator, Sequences, load
from neonish.distributed import alone, shard, world
from neonish.layers import (
    GRU,
    Affine,
    BatchNorm,
    BranchNode,
    GeneralizedCost,
    LookupTable,
    Multicost,
    RecurrentLast,
    Tree,
)
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Softmax, SumSquared
from tests.distributed.jobs import run_ranks
from tests.neon.helpers import assert_close, normal

SQUARES = GeneralizedCost(SumSquared())
LENGTHS = np.array([4, 1, 1, 2, 4, 3])


def sgd():
    return GradientDescentMomentum(0.05, 0.9)


def test_on_two_ranks(tmp_path):
    texts = [
        "so good " * 300 if row == 7 else f"so {['good', 'bad'][row % 2]} {row}"
        for row in range(24)
    ]
    rows = "".join(f"{text},{'ab'[row % 2]}\n" for row, text in enumerate(texts))
    (tmp_path / "texts.csv").write_text(f"text,label\n{rows}")
    ended = run_ranks(2, "-m", __name__, tmp_path)
    assert ended.returncode == 0, ended.stderr[-3000:]


def ragged_multicost():
    node, x, t = BranchNode(), normal(6, 4, 2), normal(6, 2, seed=1)
    model = Model(Tree([[node], [node, RecurrentLast(), Affine(2)]]), (4, 2))
    cost = Multicost([SQUARES, SQUARES], [1, 3])

    def batches(size):
        rows = np.arange(6).reshape(-1, size)
        return [(Sequences(x[r], LENGTHS[r]), [0 * x[r], t[r]]) for r in rows]

    steps, last = model.get_outputs(batches(6))
    real = np.arange(4) < LENGTHS[:, None]
    expected = (steps[real] ** 2).sum(-1).mean() / 2 + 3 * ((last - t) ** 2).sum(-1).mean() / 2
    return model, cost, batches, expected


def test_a_multicost_does_not_depend_on_the_batches(backend):
    model, cost, batches, expected = ragged_multicost()
    for size in (1, 2, 6):
        assert_close(model.eval(batches(size), cost), [expected])


def a_multicost_does_not_depend_on_the_ranks(folder):
    model, cost, batches, expected = ragged_multicost()
    assert_close(model.eval(batches(3), cost), [expected])
    assert_close(model.fit(batches(6), cost, sgd(), 1).costs, [expected])


def samples_weigh_equally_in_running_means(folder):
    x, steps = normal(7, 2) + 3, Sequences(normal(6, 4, 2) + 3, LENGTHS)

    def running_mean(data):
        model = Model([norm := BatchNorm(rho=0.5)])
        model.fit(data, SQUARES, sgd(), 2)
        return norm.gmean.get()

    for data in (ArrayIterator(x, batch_size=3), [(steps, steps.values)]):
        together = running_mean(data)
        with alone():
            assert_close(together, running_mean(data))


def a_loop_of_your_own_saves_carried_state(folder):
    x, model = normal(3, 2, 2), Model([GRU(2, reset_cells=False)])
    trainer = Trainer(model.parameters(), sgd())
    with autograd.record():
        loss = SQUARES(model(shard(x)), shard(x))
    loss.backward()
    trainer.step()
    if world().rank == 0:
        model.save_params(folder / "carried.h5")
    world().barrier()
    with autograd.record():
        assert_close(Model(folder / "carried.h5")(shard(x)).get(), model(shard(x)).get())


def a_long_text_widens_the_batch_of_every_rank(folder):
    def costs():
        gen_backend("cpu", batch_size=4, rng_seed=0)
        data = load(folder / "texts.csv", validation=0)
        layers = LookupTable(data.vocabulary_size, 2), BatchNorm(sync=True), RecurrentLast()
        model = Model([*layers, Affine(2, activation=Softmax())])
        return model.fit(data.train, GeneralizedCost(CrossEntropyMulti()), sgd(), 2).costs

    together = costs()
    with alone():
        assert_close(together, costs())


if __name__ == "__main__":
    gen_backend("cpu", rng_seed=0)
    for case in (
        a_multicost_does_not_depend_on_the_ranks,
        samples_weigh_equally_in_running_means,
        a_loop_of_your_own_saves_carried_state,
        a_long_text_widens_the_batch_of_every_rank,
    ):
        case(Path(sys.argv[1]))
