"""Sample and class weights. With a mean of 1, whole weights must act as repeated samples."""

import numpy as np
import pytest

from neonish.data import ArrayIterator, Sequences, Weighted
from neonish.initializers import Constant
from neonish.layers import (
    Affine,
    BranchNode,
    GeneralizedCost,
    GeneralizedCostMask,
    Multicost,
    RecurrentLast,
    Tree,
)
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import (
    Accuracy,
    CrossEntropyBinary,
    CrossEntropyMulti,
    Logistic,
    PrecisionRecall,
    Softmax,
    SumSquared,
    TopKMisclassification,
)
from tests.neon.helpers import assert_close, normal

X, LABELS = normal(8, 3), np.array([0, 1, 2, 0, 0, 0, 1, 0])
WEIGHTS = np.array([3, 0, 1, 2, 0, 1, 4, 1])
REPEATS = np.repeat(np.arange(8), WEIGHTS)
ENTROPY, SQUARES = GeneralizedCost(CrossEntropyMulti()), GeneralizedCost(SumSquared())


def classifier(outputs=3):
    activation = Softmax() if outputs > 1 else Logistic()
    model = Model([Affine(outputs, bias=Constant(0), activation=activation)], (3,))
    model.layers_to_optimize[0].W.set(normal(outputs, 3, seed=1))
    return model


def trained(data, model=None, cost=ENTROPY, **options):
    """The costs of three epochs, and then all weights."""
    model = model or classifier()
    costs = model.fit(data, cost, GradientDescentMomentum(0.1, 0.9), 3, **options).costs
    return np.concatenate([costs, *(w.ravel() for w in model.state_dict().values())])


@pytest.mark.parametrize("batch_size, accumulate", [(8, 1), (3, 3)])
def test_weights_follow_their_samples_through_a_shuffle(backend, batch_size, accumulate):
    data = ArrayIterator(X, LABELS, 3, shuffle=True, batch_size=batch_size)
    found = trained(data, sample_weight=WEIGHTS * 1e-3, accumulate=accumulate)
    assert_close(found, trained((X[REPEATS], LABELS[REPEATS])))


def test_each_way_to_give_weights(cpu):
    expected = trained((X, LABELS), sample_weight=WEIGHTS.tolist())
    assert_close(trained(ArrayIterator(X, LABELS, 3, sample_weight=WEIGHTS, workers=1)), expected)
    assert_close(trained((X, Weighted(LABELS, WEIGHTS))), expected)
    assert_close(trained([(X, Weighted(LABELS, WEIGHTS / WEIGHTS.mean()))]), expected)


@pytest.mark.parametrize(
    "measure", [ENTROPY, TopKMisclassification(2), PrecisionRecall(3)], ids=str
)
def test_eval_counts_a_sample_as_often_as_its_weight(backend, measure):
    model = classifier()
    expected = model.eval((X[REPEATS], LABELS[REPEATS]), measure)
    data = ArrayIterator(X, LABELS, 3, batch_size=4)
    assert_close(model.eval(data, measure, sample_weight=WEIGHTS), expected)
    assert_close(model.eval([(X, Weighted(LABELS, WEIGHTS / 64))], measure), expected)


def test_sequences_take_a_weight_for_each_sample_or_step(backend):
    x, t, lengths = normal(8, 4, 3), normal(8, 4, 3, seed=2), np.array([4, 1, 2, 3, 4, 1, 2, 4])
    repeated = Sequences(x[REPEATS], lengths[REPEATS]), t[REPEATS]

    def stepwise():
        return Model([Affine(3, init=Constant(0.1))], (4, 3))

    for weights in (WEIGHTS, np.tile(WEIGHTS[:, None], 4)):
        found = trained((Sequences(x, lengths), t), stepwise(), SQUARES, sample_weight=weights)
        assert_close(found[3:], trained(repeated, stepwise(), SQUARES)[3:])
        score = stepwise().eval((Sequences(x, lengths), t), SQUARES, sample_weight=weights)
        assert_close(score, stepwise().eval(repeated, SQUARES))


def test_weights_go_with_masks_and_several_outputs(cpu):
    x, mask, last = normal(8, 4, 2), normal(8, 4, seed=1) > 0, normal(8, 2, seed=2)
    node = BranchNode()
    model = Model(Tree([[node], [node, RecurrentLast(), Affine(2)]]), (4, 2))
    model.cost = cost = Multicost([GeneralizedCostMask(SumSquared()), SQUARES], [1, 3])
    weighted = [(x, Weighted([[2 * x, mask], last], WEIGHTS))]
    repeated = [(x[REPEATS], [[2 * x[REPEATS], mask[REPEATS]], last[REPEATS]])]
    for measure in (cost, SumSquared()):
        assert_close(model.eval(weighted, measure), model.eval(repeated, measure))


@pytest.mark.parametrize("outputs", [1, 3])
def test_balanced_classes_count_alike(backend, outputs):
    labels = LABELS if outputs > 1 else np.minimum(LABELS, 1)
    cost = ENTROPY if outputs > 1 else GeneralizedCost(CrossEntropyBinary())
    totals = np.bincount(labels, WEIGHTS)

    def fitted(**options):
        return trained((X, labels), classifier(outputs), cost, **options)

    found = fitted(class_weight="balanced", sample_weight=WEIGHTS)
    assert_close(found, fitted(sample_weight=WEIGHTS / totals[labels]))
    assert cost.costfunc.class_weights is None


def test_balancing_counts_one_hot_rows_and_no_padding(cpu):
    def weights(data, shape):
        model = Model([Affine(2, activation=Softmax())], shape)
        model.fit(data, ENTROPY, GradientDescentMomentum(0.1, 0), 1, class_weight="balanced")
        return model.cost.costfunc.class_weights

    steps, labels = Sequences(normal(2, 3, 1), np.array([3, 1])), np.array([[0, 0, 0], [1, 1, 1]])
    assert_close(weights((steps, labels), (3, 1)), [2 / 3, 2])
    assert_close(weights([(steps, labels)], (3, 1)), [2 / 3, 2])
    assert_close(weights([(X[:4], np.eye(2)[[0, 0, 1, 0]])], (3,)), [2 / 3, 2])


def test_class_weights_by_name_survive_a_checkpoint(cpu, tmp_path):
    model = classifier()
    model.metadata["classes"] = ["cat", "dog", "owl"]
    trained((X, LABELS), model, class_weight={"owl": 5})
    model.save_params(tmp_path / "run.h5")
    assert Model(tmp_path / "run.h5").cost.costfunc.class_weights == {2: 5}
    with pytest.raises(ValueError, match="'eel', which is none of the model's classes"):
        trained((X, LABELS), model, class_weight={"eel": 5})


@pytest.mark.parametrize(
    "options, message",
    [
        ({"sample_weight": np.ones(7)}, r"8 samples, but sample weights of \(7,\)"),
        ({"sample_weight": -WEIGHTS}, "row 0 is -3.0"),
        ({"sample_weight": np.where(WEIGHTS, 1, np.nan)}, "row 1 is nan"),
        ({"sample_weight": 0 * WEIGHTS}, "all 8 sample weights are zero"),
        ({"sample_weight": np.ones((8, 3))}, "do not fit rows"),
        ({"sample_weight": WEIGHTS, "cost": GeneralizedCost(lambda y, t: y.mean())}, "not a mean"),
        ({"class_weight": "balance"}, "'balanced', a dict or a list"),
        ({"class_weight": "balanced", "cost": SQUARES}, "needs a GeneralizedCost of CrossEnt"),
    ],
)
def test_bad_weights_are_refused(cpu, options, message):
    with pytest.raises(ValueError, match=message):
        trained((X, LABELS), **options)


def test_an_iterable_brings_its_own_weights(cpu):
    with pytest.raises(TypeError, match=r"\(x, Weighted\(t, weights\)\)"):
        trained([(X, LABELS)], sample_weight=WEIGHTS)
    with pytest.raises(ValueError, match="weight is negative or NaN in row 0"):
        classifier().eval([(X, Weighted(LABELS, -WEIGHTS))], Accuracy())
