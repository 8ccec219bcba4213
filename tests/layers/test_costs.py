"""A cost or metric either means what it says, or is refused."""

import numpy as np
import pytest

from neonish import autograd, ops, transforms
from neonish.data import ArrayIterator, Sequences
from neonish.layers import (
    Activation,
    Affine,
    BranchNode,
    GeneralizedCost,
    GeneralizedCostMask,
    Multicost,
    SingleOutputTree,
)
from neonish.models import Model
from neonish.optimizers import Adam
from neonish.transforms import (
    Accuracy,
    CrossEntropyBinary,
    CrossEntropyMulti,
    Identity,
    Logistic,
    LogLoss,
    PrecisionRecall,
    Rectlin,
    Softmax,
    SumSquared,
    TopKMisclassification,
)
from tests.neon.helpers import assert_close, normal

LABELS = np.arange(6) % 2
PIXELS = np.eye(2, dtype=np.float32)[np.arange(54).reshape(6, 3, 3) % 2].transpose(0, 3, 1, 2)


def ending(*activations):
    return Model([Activation(activation) for activation in activations])


MEANINGLESS = {
    "logits": ([Identity()], (2,), LABELS, CrossEntropyMulti(), "Softmax"),
    "unnormalised": ([lambda x: x * 0 + 0.9], (2,), LABELS, CrossEntropyMulti(), "more than 1"),
    "independent": ([Logistic()], (2,), LABELS, CrossEntropyMulti(), "every output is 1"),
    "softmax twice": ([Softmax()] * 2, (2,), LABELS, CrossEntropyMulti(), "softmax of a softmax"),
    "softmax of one": ([Softmax()], (1,), LABELS, CrossEntropyBinary(), "always 1"),
    "one class": ([Logistic()], (1,), LABELS, CrossEntropyMulti(), "CrossEntropyBinary"),
    "negative": ([Softmax()], (2,), normal(6, 2), CrossEntropyMulti(), "negative"),
    "binary logits": ([Rectlin()], (2,), LABELS, CrossEntropyBinary(), "Logistic"),
    "1 and 2": ([Logistic()], (1,), LABELS + 1, CrossEntropyBinary(), "0 and 1.* row 1"),
    "-1 and 1": ([Logistic()], (1,), 2 * LABELS - 1, CrossEntropyBinary(), "0 and 1.* row 0"),
    "probabilities": ([Softmax()], (2,), LABELS, ops.cross_entropy, "takes logits"),
    "broadcast": ([Identity()], (1,), LABELS, lambda y, t: (y - t[:, 0]) ** 2, "broadcast"),
    "channels last": ([Identity()], (2, 3, 3), normal(6, 3, 3, 2), SumSquared(), "targets are"),
    "pixels": ([Softmax()], (2, 3, 3), PIXELS, CrossEntropyMulti(), "whole image"),
    "pixel logits": ([Identity()], (1, 3, 3), PIXELS[:, :1], ops.cross_entropy, "find the classes"),
    "a mask": ([Identity()], (2,), [LABELS, LABELS], SumSquared(), "GeneralizedCostMask"),
}


@pytest.mark.parametrize("case", MEANINGLESS)
def test_a_meaningless_cost_is_refused(cpu, case):
    activations, shape, t, function, message = MEANINGLESS[case]
    with pytest.raises(ValueError, match=message):
        ending(*activations).eval([(normal(6, *shape), t)], GeneralizedCost(function))


def test_a_step_on_logits_changes_no_weight(backend):
    model = Model([Affine(2)], (3,))
    before = model.state_dict()["Linear_0.W"]
    with pytest.raises(ValueError, match=r"Softmax\(\)"):
        model.fit((normal(6, 3), LABELS), GeneralizedCost(CrossEntropyMulti()), Adam(), 1)
    assert np.array_equal(model.state_dict()["Linear_0.W"], before)


@pytest.mark.parametrize(
    "shape, t, metric, message",
    [
        ((2,), LABELS, LogLoss(), "not logits"),
        ((2,), LABELS, TopKMisclassification(2), "not logits"),
        ((1,), LABELS + 1, Accuracy(), "0 and 1"),
        ((2,), np.ones((6, 2)), Accuracy(), "no one true class"),
        ((2, 3, 3), PIXELS, Accuracy(), "no one true class"),
    ],
)
def test_a_meaningless_metric_is_refused(cpu, shape, t, metric, message):
    with pytest.raises(ValueError, match=message):
        ending(Identity()).eval((normal(6, *shape), t), metric)


def test_probabilities_need_not_come_from_a_softmax_of_their_own(cpu):
    x = normal(6, 2, 3, 3)
    per_pixel = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    cost = GeneralizedCost(CrossEntropyMulti())
    total = -(PIXELS * np.log(per_pixel)).sum()
    assert_close(ending(Identity()).eval((per_pixel, PIXELS), cost), [total / 6])
    got = ending(lambda x: ops.softmax(x, axis=1)).eval((x, PIXELS), cost)
    assert_close(got, [total / (6 * 3 * 3)])  # only this is known to have a class for each pixel


def test_class_weights_may_be_a_dict(cpu):
    y, labels = np.full((3, 3), 1 / 3), np.arange(3)
    assert_close(CrossEntropyMulti(class_weights={2: 5, 0: 3})(y, labels) / np.log(3), [3, 1, 5])
    with pytest.raises(ValueError, match="has the class 3"):
        CrossEntropyMulti(class_weights={3: 5})(y, labels)
    with pytest.raises(TypeError, match="classes' numbers"):
        CrossEntropyMulti(class_weights={"cat": 5})
    with pytest.raises(ValueError, match="as many weights"):
        Multicost([GeneralizedCost(SumSquared())] * 2, {0: 1, 1: 3})


FORMS = {
    "smoothed": CrossEntropyMulti(label_smoothing=0.2),
    "each row": lambda y, t: ops.softplus(y - t).sum(-1),
    "each output": lambda y, t: ops.softplus(y - t),
    "each sample": lambda y, t: ops.softplus(y - t).sum((1, 2)),
    "mean": lambda y, t: ops.softplus(y - t).sum(-1).mean(),
    "mean of logs": lambda y, t: CrossEntropyMulti()(y, t).mean(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("by", ["mask", "lengths"])
def test_no_form_of_cost_charges_for_steps_that_do_not_count(cpu, form, by):
    lengths = np.array([3, 1])
    real, labels = np.arange(3) < lengths[:, None], np.array([[0, 1, 1], [1, -7, -7]])

    def total_and_gradient(x, cost, t):
        x = cpu.array(x)
        x.attach_grad()
        with autograd.record():
            total = cost.terms(ops.softmax(x), t).total
        return total, autograd.gradients(total, [x])[0].get()

    x, plain = normal(2, 3, 2), GeneralizedCost(FORMS[form])
    wanted, wanted_gradient = total_and_gradient(x[real][None], plain, labels[real][None])
    if by == "mask":
        got, gradient = total_and_gradient(x, GeneralizedCostMask(FORMS[form]), (labels, real))
    else:
        got, gradient = total_and_gradient(x, plain, Sequences(labels, lengths))
    assert_close(got, wanted)
    assert_close(gradient[real], wanted_gradient[0])
    assert not gradient[~real].any()


@pytest.mark.parametrize(
    "function",
    [
        lambda y, t: ((y - t) ** 2).sum(),
        lambda y, t: ops.sqrt(((y - t) ** 2).mean()),
        lambda y, t: ((y - t) ** 2).mean((1, 2)),
        lambda y, t: ((y - t) ** 2 * np.arange(3.0)[:, None]).mean(),
    ],
    ids=["sum", "root", "each sample's mean", "weighted steps"],
)
def test_a_cost_that_padding_would_change_is_refused(cpu, function):
    t = Sequences(normal(2, 3, 2, seed=1), np.array([3, 1]))
    with pytest.raises(ValueError, match="not a mean over the rows"):
        GeneralizedCost(function)(cpu.array(normal(2, 3, 2)), t)


@pytest.mark.parametrize("metric", [Accuracy(), LogLoss(), PrecisionRecall(3)], ids=repr)
def test_metrics_leave_out_what_the_mask_does(backend, metric):
    x, labels = normal(4, 5, 3), np.arange(20).reshape(4, 5) % 3
    real, model = normal(4, 5, seed=1) > 0, ending(Softmax())
    masked = [(x, (np.where(real, labels, -1), real.astype(np.float32)))]
    assert_close(model.eval(masked, metric), model.eval((x[real], labels[real]), metric))
    assert model.classification_report(masked).support.sum() == real.sum()


def test_the_second_target_of_a_tree_is_no_mask(cpu):
    node, y = BranchNode(), np.eye(2)[[0, 0, 0, 0, 0, 0]]
    model = Model(SingleOutputTree([[node], [node]]))
    assert_close(model.eval([(y, [LABELS, LABELS])], Accuracy()), [0.5])


@pytest.mark.parametrize("batch_size", [1, 4, 10])
def test_precision_and_recall_are_those_of_the_whole_set(backend, batch_size):
    true, guessed = np.array([[0] * 7 + [1] * 3, [0] * 5 + [1] * 4 + [0]])
    outputs = np.eye(3)[guessed] * 0.1 + 0.3  # the third class never occurs
    for order in (np.arange(10), np.random.RandomState(0).permutation(10)):
        data = ArrayIterator(outputs[order], true[order], 3, batch_size=batch_size)
        scores = ending(Identity()).eval(data, PrecisionRecall(3))
        assert_close(scores, [(5 / 6 + 2 / 4) / 2, (5 / 7 + 2 / 3) / 2])


def test_logistic_outputs_may_predict_several_classes(cpu):
    t = np.array([[1.0, 1.0], [0.0, 0.0], [0.0, 1.0]])
    assert_close(ending(Logistic()).eval((t - 0.5, t), PrecisionRecall(2)), [1, 1])


@pytest.mark.parametrize(
    "activation, cost",
    [
        (Softmax(), CrossEntropyMulti(scale=2, label_smoothing=0.1)),
        (Logistic(shortcut=True), CrossEntropyBinary(scale=2)),
        *[
            (activation, SumSquared())
            for activation in (
                *(Identity(), Logistic(), Rectlin(), Rectlin(0.2), transforms.Tanh()),
                *(transforms.Explin(0.5), transforms.Rectlinclip(xcut=1), transforms.Normalizer()),
            )
        ],
    ],
    ids=repr,
)
def test_the_bprops_of_a_cost_and_an_activation_multiply_to_the_gradient(cpu, activation, cost):
    x = cpu.array(normal(6, 2))
    x.attach_grad()
    with autograd.record():
        objective = GeneralizedCost(cost).terms(activation(x), LABELS).objective
    y = activation(x)
    assert_close(cost.bprop(y, LABELS) * activation.bprop(y), autograd.gradients(objective, [x])[0])
