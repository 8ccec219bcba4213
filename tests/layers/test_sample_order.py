"""Which samples meet in a batch, and what one batch leaves to the next."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from neonish.backends import gen_backend
from neonish.data import ArrayIterator, Sequences, Text, as_iterator
from neonish.layers import (
    GRU,
    LSTM,
    Affine,
    BiLSTM,
    GeneralizedCost,
    LookupTable,
    Recurrent,
    RecurrentLast,
)
from neonish.models import Model
from neonish.optimizers import Adam, GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, LogLoss, Softmax, SumSquared
from tests.neon.helpers import assert_close, normal

PROSE = "the quick brown fox jumps over the lazy dog"


def prose(**options):
    return Text(4, "prose", text=PROSE, onehot_input=False, **{"batch_size": 1, **options})


def language_model(kind=LSTM):
    return Model([LookupTable(27, 4, normal(27, 4)), kind(6), Affine(27, activation=Softmax())])


@pytest.mark.parametrize("kind", [Recurrent, LSTM, GRU, BiLSTM])
def test_a_row_does_not_depend_on_other_rows_or_calls(cpu, kind):
    cpu.bsz = 4
    model, x = Model([kind(3), RecurrentLast()]), normal(8, 3, 2)
    model.fit((x, model.get_outputs(x)), GeneralizedCost(SumSquared()), Adam(), 1)
    first = model.get_outputs(x[4:])
    assert_close(model.get_outputs(x[4:]), first)
    assert_close(model.get_outputs(x)[4:], first)
    assert_close(model(x[4:]), first)


def test_state_lasts_for_one_pass_over_a_text(backend):
    model, text = language_model(), prose()
    ids = np.array([[text.token_to_index[letter] for letter in PROSE]])
    whole = model.get_outputs(ids[:, :-1])[0]
    loss = -np.log(whole[np.arange(len(whole)), ids[0, 1:]]).mean()
    for _ in range(2):
        assert_close(model.get_outputs(text).reshape(-1, 27)[: len(whole)], whole)
        assert_close(model.eval(text, LogLoss()), [loss])
        assert_close(model.get_outputs(ids[:, :4])[0], whole[:4])
    still = GradientDescentMomentum(0, 0)
    costs = model.fit(text, GeneralizedCost(CrossEntropyMulti()), still, 2).costs
    assert costs[:11] == costs[11:]
    assert_close(np.average(costs[:11], weights=[4] * 10 + [2]), loss)


def test_threads_do_not_share_the_state_of_their_streams(cpu):
    model = language_model()
    alone = model.get_outputs(prose())
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(model.get_outputs, [prose() for _ in range(12)]):
            assert_close(outputs, alone)


def test_a_bidirectional_layer_does_not_follow_a_stream(cpu):
    model, text = language_model(BiLSTM), prose()
    apart = [model.get_outputs(x) for x, _ in text.batches()]
    assert_close(model.get_outputs(text), np.concatenate(apart))


def first_costs(seed, layers, wrap=tuple):
    gen_backend("cpu", batch_size=1, rng_seed=seed)
    x = np.zeros((8, 1, 1), np.float32)
    data = wrap((x, np.sqrt(2 * np.arange(8.0)).reshape(8, 1, 1)))
    model, still = Model(layers), GradientDescentMomentum(0, 0)
    return np.round(model.fit(data, GeneralizedCost(SumSquared()), still, 2).costs).tolist()


def test_fit_shuffles_plain_arrays_from_the_seed():
    costs = first_costs(0, [GRU(1)])
    assert sorted(costs[:8]) == sorted(costs[8:]) == list(range(8))
    assert list(range(8)) != costs[:8] != costs[8:]
    assert first_costs(0, [GRU(1)]) == costs != first_costs(1, [GRU(1)])


def test_an_array_iterator_and_rows_that_carry_state_keep_their_order():
    in_order = [*range(8)] * 2
    assert first_costs(0, [GRU(1)], lambda xy: ArrayIterator(*xy, make_onehot=False)) == in_order
    assert first_costs(0, [GRU(1, reset_cells=False)]) == in_order


class Sampler:
    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


@pytest.mark.parametrize("nested", [False, True])
def test_the_sampler_of_a_loader_is_told_each_training_epoch(cpu, nested):
    class Loader(list):
        pass

    loader, sampler = Loader([(normal(2, 3), normal(2, 1))]), Sampler()
    loader.batch_sampler = Loader()
    loader.batch_sampler.sampler = sampler
    loader.sampler = None if nested else sampler
    data = as_iterator(loader)
    for epoch in (0, None, 1):
        list(data.batches(epoch))
    assert sampler.epochs == [0, 1]


def test_labels_in_the_padding_are_ignored_and_no_others(cpu):
    ids, lengths = np.array([[1, 2, 3], [4, 0, 0]]), np.array([3, 1])
    labels = np.array([[2, 3, 4], [5, -100, 99]])
    model, data = language_model(), ArrayIterator(ids, labels, 27, lengths=lengths)
    wanted = model.eval([(Sequences(ids, lengths), labels)], LogLoss())
    assert_close(model.eval(data, LogLoss()), wanted)
    assert next(iter(data))[1].get().argmax(-1).tolist() == [[2, 3, 4], [5, 0, 0]]
    with pytest.raises(ValueError, match="label -100 in row 1"):
        ArrayIterator(ids, labels, 27, lengths=[3, 2])


def test_an_iterator_can_be_given_another_backend(cpu):
    data = ArrayIterator(normal(6, 2))
    data.be = other = gen_backend("cpu", batch_size=4)
    assert data.be is other and data.nbatches == 2


def test_ids_in_neons_layout_are_refused(cpu):
    model, ids = Model([LookupTable(9, 2), LSTM(2), RecurrentLast()], (5, 1)), np.arange(5)
    with pytest.raises(ValueError, match=r"\(5, 1\) looks like neon's \(steps, samples\)"):
        model.fprop(ids[:, None], inference=True)
    assert model(ids[None]).shape == (1, 2) and model(ids[:, None, None]).shape == (5, 2)
