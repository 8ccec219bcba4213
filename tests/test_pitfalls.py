"""Habits from other libraries, which must give the right result or else be told of."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from neonish import NumericalError, autograd, ops, unchecked
from neonish.callbacks import Callbacks
from neonish.data import ArrayIterator, Sequences
from neonish.initializers import Constant
from neonish.layers import (
    Activation,
    Affine,
    BranchNode,
    Conv,
    Deconv,
    GeneralizedCost,
    Layer,
    Linear,
    MergeSum,
    SkipNode,
    Tree,
)
from neonish.models import Model
from neonish.optimizers import Adam, MultiOptimizer
from neonish.transforms import (
    Accuracy,
    Identity,
    Logistic,
    LogLoss,
    Misclassification,
    PrecisionRecall,
    SumSquared,
    TopKMisclassification,
)
from tests.runs import small


def unchanged():
    return Model([Activation(Identity())])


def test_a_single_output_is_scored_as_the_probability_of_class_one(cpu):
    logits, labels = np.array([[2.0], [-1], [3], [-2], [-200]]), np.array([1, 0, 0, 0, 1])
    model = Model([Activation(Logistic())])
    loss = np.logaddexp(0, logits[:, 0] * (1 - 2 * labels)).mean()
    for data in ((logits, labels), (logits, labels.astype(float))):
        assert float(model.eval(data, Accuracy())) == pytest.approx(0.6)
        assert float(model.eval(data, LogLoss())) == pytest.approx(loss)
        assert model.eval(data, TopKMisclassification(2)).tolist() == pytest.approx([loss, 0.4, 0])
        scores = model.eval(data, PrecisionRecall(1, binarize=True))
        assert scores.tolist() == pytest.approx([0.5, 0.5], abs=1e-5)
        report = model.classification_report(data)
        assert report.confusion.tolist() == [[2, 1], [1, 1]] and report.error() == 0.4
    probabilities = model.get_outputs(logits)
    assert float(unchanged().eval((probabilities, labels), Accuracy())) == pytest.approx(0.6)


def test_a_row_with_a_nan_is_never_right(backend):
    nan = np.nan
    outputs = np.array([[nan, nan, nan], [1, 0, nan], [0.3, 0.7, 0], [0.7, 0.3, 0]])
    data, model = (outputs, np.zeros(4, int)), unchanged()
    with unchecked():
        assert float(model.eval(data, Misclassification())) == 0.75
        assert model.eval(data, TopKMisclassification(2))[1:].tolist() == [0.75, 0.5]
        report = model.classification_report(data)
    assert [report.error(1), report.error(2)] == [0.75, 0.5]


@pytest.mark.parametrize(("kind", "size"), [(Affine, 2), (Conv, (1, 1, 2)), (Deconv, (1, 1, 2))])
def test_bias_false_is_none_and_true_starts_at_zero(cpu, kind, size):
    def vectors(**options):
        state = Model([kind(size, **options)], (1, 2, 2)).state_dict()
        return [array.tolist() for array in state.values() if array.ndim == 1]

    assert vectors(bias=False) == []
    assert vectors(bias=True) == vectors(bias=0) == [[0, 0]]
    assert vectors(bias=False, batch_norm=True) == vectors(batch_norm=True)


def test_state_that_is_rebound_in_forward_is_told_the_remedy(cpu):
    class Total(Layer):
        def build(self, in_shape):
            self.total = self.be.zeros(in_shape)

        def forward(self, x):
            self.total = self.total + x.sum(0)
            return x

    with pytest.raises(RuntimeError, match=r"'Total_0'.*\.set\("):
        Model([Total()], (3,)).get_outputs(np.ones((2, 3)))


@pytest.mark.filterwarnings("error")
def test_an_update_in_place_reaches_its_parameter_or_is_refused(cpu):
    w = held = cpu.array([1.0, 2.0])
    w.attach_grad()
    with autograd.record(), pytest.raises(RuntimeError, match=r"inside autograd\.record"):
        w += w
    w -= 1
    assert held.get().tolist() == [0, 1]


def test_a_deep_copy_of_a_trained_model_goes_on_by_itself(backend):
    model, x = small.model(), small.arrays()[0]
    small.fit(model, 1)
    outputs = model.get_outputs(x)
    twin = copy.deepcopy(model)
    costs = small.fit(twin, 2).costs
    np.testing.assert_array_equal(model.get_outputs(x), outputs)
    assert small.fit(model, 2).costs == costs
    assert small.everything(twin) == small.everything(model)


def test_metadata_that_cannot_be_saved_is_refused_before_training(cpu, tmp_path):
    model = small.linear()
    model.metadata["classes"] = {"a", "b"}
    with pytest.raises(TypeError, match="what JSON can"):
        small.fit(model, 1, Callbacks(model, save_path=tmp_path / "run.h5"))
    assert model.step_index == 0


def test_the_report_scores_the_rows_that_the_metrics_do(cpu):
    rng = np.random.RandomState(0)
    x, labels, lengths = rng.randn(6, 4, 3), rng.randint(3, size=(6, 4)), rng.randint(1, 4, 6)
    real = np.arange(4) < lengths[:, None]
    wrong = x.argmax(-1) != labels
    node = BranchNode()
    tree = Model(Tree([[node, Activation(Identity())], [node, Linear(2)]]))
    for model, data, expected in [
        (unchanged(), ArrayIterator(x, labels, 3, lengths=lengths), wrong[real]),
        (unchanged(), [(x, Sequences(np.where(real, labels, -1), lengths))], wrong[real]),
        (unchanged(), [(x, (labels, real))], wrong[real]),
        (tree, [(x, labels)], wrong),
    ]:
        report = model.classification_report(data)
        assert (report.support.sum(), report.error()) == (expected.size, expected.mean())
        assert float(model.eval(data, Misclassification())) == pytest.approx(expected.mean())


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_change_to_a_list_of_layers_is_seen_by_the_plans(cpu, hybridized):
    def doubling():
        return Activation(lambda x: 2 * x)

    merge = MergeSum([SkipNode()])
    model = Model([merge]).hybridize(hybridized)
    layers = model.layers.layers
    for change, factor in [
        (lambda: None, 1),
        (lambda: layers.append(doubling()), 2),
        (lambda: merge.layers.extend([SkipNode(), SkipNode()]), 6),
        (lambda: layers.__setitem__(0, doubling()), 4),
        (layers.pop, 2),
    ]:
        change()
        x = np.ones((1, 1))
        assert (model(x).get() if hybridized else model.get_outputs(x)).item() == factor


def test_threads_that_share_a_model_get_their_own_outputs(backend):
    model = Model([Linear(1, Constant(1))], (1,)).hybridize()

    def mean_output(y, t):
        return y.mean()

    def is_served_right(value):
        x = np.full((2, 1), value, np.float32)
        outputs = [model.get_outputs(x), model(x).get(), model.eval(x, mean_output)]
        return all((output == value).all() for output in outputs)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(is_served_right, range(200)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("target", [-3, 2**32 + 2])
def test_whole_numbers_that_cannot_be_labels_are_targets_as_they_are(cpu, target):
    data = np.zeros((2, 1)), np.array([target, 1])
    cost = unchanged().eval(data, GeneralizedCost(SumSquared()))
    assert float(cost) == pytest.approx((target**2 + 1) / 4)
    with pytest.raises(ValueError, match=f"label {target} in row 0"):
        Model([Linear(3)]).eval(data, Accuracy())


def test_a_logarithm_of_raw_scores_asks_for_a_softmax(backend):
    data = np.random.RandomState(0).randn(8, 4), np.arange(8) % 3
    cost = GeneralizedCost(lambda y, t: -(t * ops.log(y)).sum(-1))
    with pytest.raises(NumericalError, match=r"logarithm.*Softmax\(\)") as caught:
        Model([Affine(3)]).fit(data, cost, Adam(), 1)
    assert "learning rate" not in str(caught.value)


def test_an_optimizer_for_a_layer_that_is_not_there_is_told_of(cpu):
    model = Model([Affine(3, bias=True, name="out")])
    optimizer = MultiOptimizer(dict.fromkeys(["default", "out", "Bias", "uot"], Adam()))
    with pytest.raises(ValueError, match=r"is called 'uot'.*Linear, default, out"):
        model.fit((np.ones((4, 2)), np.ones((4, 3))), GeneralizedCost(SumSquared()), optimizer, 1)


def test_a_scalar_tensor_is_formatted_as_its_number(cpu):
    cost, count = cpu.array(1 / 3), cpu.array([1200])
    assert f"{cost:.2f} {count:,} {cost}" == f"0.33 1,200 {cost!r}"
