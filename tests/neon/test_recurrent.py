from dataclasses import dataclass

import numpy as np
import pytest

from neonish import SlowPathWarning, autograd, ops
from neonish.core.context import stateless
from neonish.core.sequences import Sequences
from neonish.data import ArrayIterator
from neonish.initializers import Constant, Gaussian, IdentityInit
from neonish.layers import (
    GRU,
    LSTM,
    Affine,
    BatchNorm,
    BiLSTM,
    BiRNN,
    DeepBiLSTM,
    DeepBiRNN,
    GeneralizedCost,
    LookupTable,
    MergeMultistream,
    Recurrent,
    RecurrentLast,
    RecurrentMean,
    RecurrentSum,
    Seq2Seq,
    Sequential,
    SkipNode,
)
from neonish.models import Model
from neonish.optimizers import Adam, GradientDescentMomentum
from neonish.transforms import (
    Accuracy,
    CrossEntropyMulti,
    Identity,
    LogLoss,
    PrecisionRecall,
    Rectlinclip,
    Softmax,
    SumSquared,
)
from neonish.util.persist import load_obj
from tests.neon.helpers import GOLDEN, assert_close, gradients, normal

ONE_WAY = {
    "rnn": lambda **k: Recurrent(5, **k),
    "lstm": lambda **k: LSTM(5, **k),
    "gru": lambda **k: GRU(5, **k),
    "gru_reset_after": lambda **k: GRU(5, reset_after=True, **k),
}
LAYERS = {**ONE_WAY, "birnn": lambda **k: BiRNN(5, **k), "bilstm": lambda **k: BiLSTM(5, **k)}
LENGTHS = np.array([4, 1, 0, 3])


def padded(x, filler=np.nan):
    x = x.copy()
    x[np.arange(x.shape[1]) >= LENGTHS[:, None]] = filler
    return Sequences(x, LENGTHS)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("summary", [RecurrentLast, RecurrentMean, RecurrentSum])
def test_a_padded_batch_equals_its_rows_alone(cpu, kind, summary):
    net, x = Sequential([LAYERS[kind](reset_cells=True), summary()]), normal(4, 4, 3)

    def alone():
        return ops.concatenate([net(x[i : i + 1, :n]) for i, n in enumerate(LENGTHS) if n])

    together = net(padded(x)).get()
    assert_close(together[LENGTHS > 0], alone())
    assert not together[LENGTHS == 0].any()
    pairs = gradients(net, lambda: net(padded(x)) ** 2), gradients(net, lambda: alone() ** 2)
    for got, wanted in zip(*pairs, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("kind", LAYERS)
def test_an_activation_of_the_users_is_unrolled_to_the_same_result(cpu, kind):
    x = padded(normal(4, 4, 3))

    def results(activation):
        cpu.rng.seed(0)
        layer = LAYERS[kind](activation=activation, reset_cells=True, name="memory")
        return [layer(x), *gradients(layer, lambda: layer(x) ** 2)]

    with pytest.warns(SlowPathWarning, match="layer 'memory' is slow.* <lambda> .* step by step"):
        unrolled = results(lambda a: ops.tanh(a))
    for got, wanted in zip(unrolled, results(None), strict=True):
        assert_close(got, wanted)


def test_a_clipped_rectifier_is_not_taken_for_a_plain_one(cpu):
    layer = Recurrent(1, Constant(1), activation=Rectlinclip(xcut=2.5))
    with pytest.warns(SlowPathWarning, match=r"Rectlinclip\(xcut=2.5\)"):
        assert_close(layer(np.ones((1, 4, 1))).get().ravel(), [1, 2, 2.5, 2.5])


def test_an_activation_need_not_be_hashable(cpu):
    @dataclass
    class Scaled:
        factor: float

        def __call__(self, x):
            return x * self.factor

    with pytest.warns(SlowPathWarning):
        assert Recurrent(1, Constant(1), activation=Scaled(2))(np.ones((1, 1, 1))).item() == 2


def test_lengths_mask_costs_and_metrics_in_fit_and_eval(backend):
    ids, labels = np.random.RandomState(0).randint(3, size=(2, 4, 4))
    model = Model([LookupTable(3, 2), LSTM(4, reset_cells=True), Affine(3, activation=Softmax())])
    batches = [(padded(ids, -1), padded(labels, -1).values)]
    real = np.arange(4) < LENGTHS[:, None]
    y, t = model.get_outputs(batches)[real], labels[real]
    loss = -np.log(y[np.arange(len(t)), t]).mean()
    assert_close(model.eval(batches, LogLoss()), [loss])
    assert_close(model.eval(batches, Accuracy()), [(y.argmax(1) == t).mean()])
    assert_close(model.eval(batches, PrecisionRecall(3)), PrecisionRecall(3)(y, t))
    history = model.fit(batches, GeneralizedCost(CrossEntropyMulti()), Adam(), 1)
    assert_close(history.costs, [loss])


def test_a_batch_of_empty_sequences_costs_nothing(cpu):
    layer, cost = GRU(2), GeneralizedCost(SumSquared())
    x = Sequences(normal(2, 3, 2), np.zeros(2, int))
    assert float(cost(layer(x), normal(2, 3, 2))) == 0
    assert not any(g.any() for g in gradients(layer, lambda: cost(layer(x), normal(2, 3, 2))))


@pytest.mark.parametrize(
    "lengths, message",
    [([1, 4], "length 4 in row 1"), ([1], "N integer lengths"), ([1.0, 2.0], "integer")],
)
def test_bad_lengths_are_named(cpu, lengths, message):
    with pytest.raises(ValueError, match=message):
        GRU(2)(Sequences(normal(2, 3, 2), np.array(lengths)))


def test_batch_norm_leaves_padding_out_of_its_statistics(cpu):
    x, real = normal(4, 4, 3), np.arange(4) < LENGTHS[:, None]
    masked, plain = BatchNorm(), BatchNorm()
    with autograd.train_mode():
        assert_close(masked(padded(x)).get()[real], plain(x[real]))
    assert_close(masked.gvar, plain.gvar)


def test_joining_in_time_closes_the_gaps(cpu):
    a, b = normal(4, 4, 2), normal(4, 4, 2, seed=1)
    y = MergeMultistream([SkipNode(), SkipNode()], "recurrent")([padded(a), padded(b)])
    assert y.lengths.get().tolist() == (2 * LENGTHS).tolist()
    for row, n in enumerate(LENGTHS):
        assert_close(y.get()[row, : 2 * n], np.vstack([a[row, :n], b[row, :n]]))


@pytest.mark.parametrize("kind", ONE_WAY)
def test_state_carries_from_batch_to_batch(backend, kind):
    model, x = Model([ONE_WAY[kind](reset_cells=False)]), normal(3, 6, 2)
    with stateless():
        whole = model(x).get()
    assert_close(model.get_outputs(x[:2, :2]), whole[:2, :2])
    assert_close(model.get_outputs(x[:1, 2:4]), whole[:1, 2:4])  # row 1 waits
    grown = np.stack([x[0, 4:6], x[1, 2:4], x[2, 0:2]])
    assert_close(model.get_outputs(grown), [whole[0, 4:6], whole[1, 2:4], whole[2, 0:2]])
    model.reset_state()
    assert_close(model.get_outputs(x), whole)


def test_training_and_inference_carry_their_own_state(backend):
    model = Model([LSTM(3, reset_cells=False)])
    x, t = normal(2, 4, 2), normal(2, 4, 3, seed=1)
    with stateless():
        whole = model(x).get()
    cost, still = GeneralizedCost(SumSquared()), GradientDescentMomentum(0, 0)
    first = model.fit([(x[:, :2], t[:, :2])], cost, still, 1)
    assert_close(model.get_outputs(x), whole)
    second = model.fit([(x[:, 2:], t[:, 2:])], cost, still, 2)
    errors = ((whole - t) ** 2).sum(-1) / 2
    assert_close(first.costs + second.costs, [errors[:, :2].mean(), errors[:, 2:].mean()])


def test_the_carried_state_enters_the_gradient(cpu):
    layer = Recurrent(1, Constant(0.5), activation=Identity(), reset_cells=False)
    with autograd.train_mode():
        layer(np.full((1, 1, 1), 6.0))
    assert_close(gradients(layer, lambda: layer(np.zeros((1, 1, 1))))[1], [[3]])


def test_deep_layers_split_or_sum_their_directions(cpu):
    split, summed = (
        Sequential(DeepBiLSTM(3, depth=2)),
        Sequential(DeepBiRNN(3, depth=2, bi_sum=True)),
    )
    assert split(normal(2, 4, 5)).shape == (2, 4, 6)
    assert summed(normal(2, 4, 5)).shape == (2, 4, 3)
    second, x = split.layers[1], normal(2, 4, 6)
    with stateless():
        changed = second(x).get() != second(x * [1, 1, 1, 2, 2, 2]).get()
    assert changed[..., 3:].all() and not changed[..., :3].any()


def test_an_image_is_read_column_by_column(cpu):
    layer, x = GRU(3, reset_cells=True), normal(2, 2, 3, 4)
    assert_close(layer(x), layer(x.reshape(2, 6, 4).transpose(0, 2, 1)))


def test_gate_blocks_are_initialized_one_by_one(cpu):
    layer = LSTM(3, Gaussian(), IdentityInit())
    layer(normal(1, 2, 4))
    assert_close(layer.W_recur, np.vstack([np.eye(3)] * 4))
    assert not layer.W_recur.frozen


def test_neons_packed_matrix_can_be_read_and_written(cpu):
    layer = GRU(2)
    layer(normal(1, 2, 4))
    layer.W[:] = np.arange(42).reshape(7, 6)
    assert_close(layer.W_input, np.arange(24).reshape(6, 4))
    assert_close(layer.W_recur, np.arange(24, 36).reshape(6, 2))
    assert_close(layer.W.get()[-1], layer.b)


def reversal(samples=32, steps=3, tokens=4):
    x = np.random.RandomState(0).randint(1, tokens, (samples, steps))
    t = x[:, ::-1]
    return x, np.pad(t, [(0, 0), (1, 0)])[:, :-1], t


def test_seq2seq_learns_to_reverse_and_generates_without_the_target(backend):
    x, z, t = reversal()
    encoder = [LookupTable(4, 8, Gaussian()), GRU(24, reset_cells=True)]
    decoder = [LookupTable(4, 8, Gaussian()), GRU(24), Affine(4, activation=Softmax())]
    model = Model(Seq2Seq([encoder, decoder]))
    data = ArrayIterator([x, z], t, nclass=4)
    model.fit(data, GeneralizedCost(CrossEntropyMulti()), Adam(learning_rate=0.03), 60)
    assert (model.get_outputs(x).argmax(-1) == t).all()
    assert float(model.eval(ArrayIterator([x, 0 * z], t, nclass=4), Accuracy())) == 1


def test_seq2seq_hands_over_h_and_not_c_and_feeds_outputs_back(cpu):
    first, second, decoder = LSTM(3), GRU(2), LSTM(3, reset_cells=False)
    net, x = Seq2Seq([[first, second], [decoder]], decoder_connections=[0]), normal(2, 4, 3)
    generated = net(x).get()
    z = np.pad(generated, [(0, 0), (1, 0), (0, 0)])[:, :-1]
    with autograd.train_mode():
        assert_close(net([x, z]), generated)
    decoder.inference_state = cpu.array(np.hstack([first(x).get()[:, -1], np.zeros((2, 3))]))
    assert_close(decoder(z), generated)


def test_seq2seq_refuses_what_does_not_fit(cpu):
    with pytest.raises(ValueError, match="has 4 units, and cannot start from the 3"):
        Seq2Seq([[GRU(3)], [GRU(4)]])
    with pytest.raises(ValueError, match="get_prev_target"), autograd.record():
        Seq2Seq([[GRU(3)], [GRU(3)]])(normal(1, 2, 3))


def test_a_seq2seq_that_neon_saved_loads(cpu):
    path = GOLDEN / "seq2seq_by_neon.prm"
    model, entries = Model(path), load_obj(path)["model"]["config"]["layers"]
    encoder, decoder = (half.layers for half in model.layers.layers)
    assert (len(encoder), len(decoder)) == (1, 4)
    for layer, entry in zip([*encoder, *decoder[:2]], entries, strict=False):
        assert_close(layer.W, entry["params"]["W"])
    assert_close(model.get_outputs(normal(2, 6, 3)).sum(-1), np.ones((2, 6)))
