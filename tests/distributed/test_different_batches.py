"""Ranks whose data differ lose no sample. This module is also what each rank runs."""

import numpy as np
import pytest

from neonish.data import ArrayIterator
from neonish.distributed import WorkerError, alone, world
from neonish.layers import Affine
from neonish.models import Model
from neonish.transforms import Misclassification, Softmax
from tests.distributed.jobs import run_ranks
from tests.distributed.ranks import COST, IMAGES, LABELS, convnet, sgd, start, weights


def test_on_two_ranks():
    ended = run_ranks(2, "-m", __name__)
    assert ended.returncode == 0, ended.stderr[-3000:]


def batches_that_differ_at_any_step_are_refused():
    start()
    own = np.roll(np.arange(20), world().rank)
    same_at_first = [(IMAGES[20:30], LABELS[20:30]), (IMAGES[own], LABELS[own])]
    for data in (
        same_at_first,
        [(IMAGES[: 9 + world().rank], LABELS[: 9 + world().rank])],
        ArrayIterator(IMAGES[own], LABELS[own], nclass=3),
        ArrayIterator(IMAGES, LABELS, nclass=3, shuffle=True, seed=world().rank),
    ):
        with pytest.raises(WorkerError, match="differs from that on rank 0"):
            convnet().fit(data, cost=COST, optimizer=sgd(), num_epochs=1)
    with pytest.raises(WorkerError, match="differs from that on rank 0"):
        convnet().eval(same_at_first, Misclassification())


def each_rank_keeps_the_rows_that_a_distributed_sampler_gives_it():
    class DistributedSampler(list):  # as much of PyTorch's as is asked for
        num_replicas, rank = world().size, world().rank

    class Loader(list):
        sampler = DistributedSampler(range(8))

    def trained(data):
        start()
        model = Model([Affine(3, activation=Softmax())])
        model.fit(data, cost=COST, optimizer=sgd(), num_epochs=1)
        return weights(model)

    batches = np.arange(8 * world().size).reshape(2, world().size, 4)
    together = trained(Loader((IMAGES[rows], LABELS[rows]) for rows in batches[:, world().rank]))
    with alone():
        expected = trained([(IMAGES[rows], LABELS[rows]) for rows in batches.reshape(2, -1)])
    for name, array in expected.items():
        np.testing.assert_allclose(together[name], array, atol=1e-6)


if __name__ == "__main__":
    batches_that_differ_at_any_step_are_refused()
    each_rank_keeps_the_rows_that_a_distributed_sampler_gives_it()
