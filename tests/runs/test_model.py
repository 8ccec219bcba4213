import numpy as np
import pytest

from neonish import ops
from neonish.layers import Affine, Conv, GeneralizedCost, Layer, Pooling
from neonish.models import Model, freeze
from neonish.optimizers import Adam
from neonish.training.classification import ClassificationReport
from neonish.transforms import CrossEntropyMulti, Softmax, TopKMisclassification
from tests.runs import small

pytestmark = pytest.mark.usefixtures("cpu")


def test_the_summary_counts_parameters_and_flops():
    model = Model([Conv((3, 3, 4), name="c"), Pooling(2), Affine(5, name="out")], (2, 8, 8))
    freeze(model)
    summary = model.summary()
    assert [tuple(row)[2:] for row in summary.rows] == [
        ((4, 6, 6), 72, 2 * 72 * 36),
        ((4, 3, 3), 0, 0),
        ((5,), 180, 2 * 180),
    ]
    assert (summary.parameters, summary.trainable, summary.flops) == (252, 180, 5544)
    assert "5,544" in summary


def test_a_layer_that_needs_integers_is_initialized_from_a_shape():
    class Ids(Layer):
        def build(self, in_shape):
            self.table = self.parameter((7, 2), 1.0)

        def forward(self, x):
            return ops.embedding(x, self.table)

    assert Model([Ids()], 3).out_shape == (3, 2)


def test_fit_takes_arrays_and_generators():
    cost, (X, y) = GeneralizedCost(CrossEntropyMulti()), small.arrays()
    for data in ((X, y), (batch for batch in [(X, y)])):
        history = Model([Affine(3, activation=Softmax())]).fit(data, cost, Adam(), 1)
        assert history.epochs[0].samples == len(X)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cost": CrossEntropyMulti()}, "GeneralizedCost"),
        ({"optimizer": Adam}, "an object such as Adam"),
        ({"num_epochs": 1.5}, "whole number"),
        ({"callbacks": [print]}, "subclass of Callback"),
    ],
)
def test_wrong_arguments_of_fit_are_named(changes, message):
    arguments = {"cost": GeneralizedCost(CrossEntropyMulti()), "optimizer": Adam(), "num_epochs": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        small.model().fit(small.data(), **arguments | changes)


def test_per_class_figures_worked_by_hand():
    outputs = np.array([[5, 3, 2], [2, 5, 3], [1, 8, 1], [4, 4, 2], [np.nan] * 3])
    report = ClassificationReport.of([(outputs, np.array([0, 0, 1, 1, 0]))], "abc")
    assert [report.error(k) for k in (1, 2)] == [3 / 5, 2 / 5]
    report = ClassificationReport.of([(outputs[:4], np.eye(3)[[0, 0, 1, 0]])], "abc")
    assert report.confusion.tolist() == [[2, 1, 0], [0, 1, 0], [0, 0, 0]]
    np.testing.assert_allclose(report.precision, [1, 1 / 2, np.nan])
    np.testing.assert_allclose(report.recall, [2 / 3, 1, np.nan])
    np.testing.assert_allclose(report.f1, [0.8, 2 / 3, np.nan])
    assert str(report).splitlines()[1].split() == ["a", "3", "100.0%", "66.7%", "80.0%", "b"]


def test_the_classification_report_agrees_with_eval():
    model, data = small.model(), small.data()
    small.fit(model, 1)  # so that no outputs tie, which the two treat differently
    report = model.classification_report(data)
    _, *errors = model.eval(data, TopKMisclassification(2))
    assert [report.error(1), report.error(2)] == pytest.approx(errors)


def test_a_model_is_not_moved_to_a_backends_name(cpu):
    model = small.linear()
    with pytest.raises(TypeError, match=r"gen_backend\('mkl'\), not 'mkl'"):
        model.to("mkl")
    assert model.be is cpu
