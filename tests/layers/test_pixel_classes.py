"""Costs and metrics of outputs with a class for each pixel, beside PyTorch and scikit-learn."""

import numpy as np
import pytest

from neonish import autograd, ops
from neonish.data import ArrayIterator
from neonish.layers import Activation, Conv, GeneralizedCost, UNet
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import (
    Accuracy,
    CrossEntropyMulti,
    DiceLoss,
    DiceScore,
    Logistic,
    MeanIoU,
    PixelwiseSoftmax,
    Softmax,
)

torch = pytest.importorskip("torch", reason='PyTorch is not installed: pip install ".[peers]"')
metrics = pytest.importorskip("sklearn.metrics")
F = torch.nn.functional

RNG = np.random.RandomState(0)
LOGITS = RNG.randn(7, 4, 5, 6).astype("f") * 3
LOGITS[:, 3] -= 100  # never predicted, and never true
LABELS = np.where(RNG.rand(7, 5, 6) < 0.5, LOGITS.argmax(1), RNG.randint(-1, 3, (7, 5, 6)))
LABELS[1], LABELS[2] = -1, np.minimum(LABELS[2], 1)
REAL = LABELS >= 0
ONE_HOT = (LABELS[:, None] == np.arange(4)[:, None, None]).astype("f")


def peer_cross_entropy(x, **options):
    return F.cross_entropy(x, torch.tensor(LABELS), ignore_index=-1, reduction="sum", **options)


def peer_dice(x):
    total = 0
    for y, labels in zip(x.softmax(1), torch.tensor(LABELS), strict=True):
        y, labels = y[:, labels >= 0], labels[labels >= 0]
        for c in (present := labels.unique()):
            dice = 2 * y[c][labels == c].sum() / (y[c].sum() + (labels == c).sum())
            total = total + (1 - dice) * len(labels) / len(present)
    return total


@pytest.mark.parametrize("t", [LABELS, LABELS[:, None], ONE_HOT], ids=["map", "channel", "one-hot"])
@pytest.mark.parametrize(
    ("activation", "function", "peer"),
    [
        (PixelwiseSoftmax(), CrossEntropyMulti(), peer_cross_entropy),
        (
            lambda x: ops.softmax(x, axis=1),
            CrossEntropyMulti(label_smoothing=0.1),
            lambda x: peer_cross_entropy(x, label_smoothing=0.1),
        ),
        (lambda x: x, ops.cross_entropy, peer_cross_entropy),
        (PixelwiseSoftmax(), DiceLoss(), peer_dice),
        (PixelwiseSoftmax(), DiceLoss(2), lambda x: peer_dice(x) + 2 * peer_cross_entropy(x)),
    ],
    ids=["cross-entropy", "smoothed", "logits", "dice", "both"],
)
def test_costs_and_gradients_leave_out_ignored_pixels(backend, activation, function, peer, t):
    x, peer_x = backend.array(LOGITS), torch.tensor(LOGITS, requires_grad=True)
    x.attach_grad()
    with autograd.record():
        cost = GeneralizedCost(function)(activation(x), t)
    cost.backward()
    (wanted := peer(peer_x) / REAL.sum()).backward()
    np.testing.assert_allclose(cost.get(), wanted.detach(), rtol=1e-5)
    np.testing.assert_allclose(x.grad.get(), peer_x.grad, atol=1e-7, rtol=1e-4)


def test_fit_descends_the_mean_over_all_pixels(backend):
    model = Model([Conv((1, 1, 4), activation=PixelwiseSoftmax())])
    data = ArrayIterator(x := np.tanh(LOGITS), LABELS, 4)
    model.initialize(data)
    (weights,) = model.parameters()
    start = torch.tensor(weights.get(), requires_grad=True)
    (total := peer_cross_entropy(F.conv2d(torch.tensor(x), start))).backward()
    history = model.fit(
        data, GeneralizedCost(CrossEntropyMulti()), GradientDescentMomentum(1, 0), 1
    )
    assert history.costs == pytest.approx([total.item() / REAL.sum()], rel=1e-5)
    np.testing.assert_allclose(weights.get(), start.detach() - start.grad / REAL.size, atol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_metrics_are_pooled_over_the_whole_set(backend, batch_size):
    model = Model([Activation(PixelwiseSoftmax())])
    data = ArrayIterator(LOGITS, LABELS, 4, batch_size=batch_size)
    pairs = LABELS[REAL], LOGITS.argmax(1)[REAL]
    each = metrics.jaccard_score(*pairs, average=None)
    np.testing.assert_allclose(
        model.eval(data, MeanIoU("abcd")), [each.mean(), *each, np.nan], 1e-6
    )
    dice = metrics.f1_score(*pairs, average="macro")
    assert float(model.eval(data, DiceScore())) == pytest.approx(dice)
    assert float(model.eval(data, Accuracy())) == pytest.approx(metrics.accuracy_score(*pairs))
    confusion = metrics.confusion_matrix(*pairs, labels=range(4))
    np.testing.assert_array_equal(model.classification_report(data).confusion, confusion)
    assert MeanIoU()(model(LOGITS), LABELS)[0].get() == pytest.approx(each.mean())


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
def test_a_single_channel_is_the_second_of_two_classes(backend, dtype):
    x, t = LOGITS[:, :1], (LABELS == 0).astype(dtype)
    model = Model([Activation(Logistic())])
    wanted = metrics.jaccard_score(t.ravel(), x.ravel() > 0, average="macro")
    assert float(model.eval((x, t), MeanIoU())) == pytest.approx(wanted)
    both, cost = np.concatenate([0 * x, x], 1), GeneralizedCost(DiceLoss(1))
    same = cost(PixelwiseSoftmax()(backend.array(both)), t.astype(int))
    assert float(model.eval((x, t), cost)) == pytest.approx(float(same))


def test_what_would_be_wrong_is_refused(cpu):
    x, cost = cpu.array(LOGITS), GeneralizedCost(CrossEntropyMulti())
    for t in (LABELS, ONE_HOT):
        with pytest.raises(ValueError, match="end the model with PixelwiseSoftmax"):
            cost(Softmax()(x), t)
    with pytest.raises(ValueError, match="label 255 in row 0"):
        cost(PixelwiseSoftmax()(x), np.where(REAL, LABELS, 255))
    with pytest.raises(ValueError, match="can leave out an ignored pixel"):
        Accuracy()(PixelwiseSoftmax()(x), LABELS)
    with pytest.raises(ValueError, match="takes probabilities and not logits"):
        GeneralizedCost(DiceLoss())(x, LABELS)


def test_a_unet_takes_any_size(cpu):
    net = UNet(3, width=2, depth=3)
    for size in ((1, 1), (13, 7), (16, 34)):
        assert net(np.ones((2, 1, *size), "f")).shape == (2, 3, *size)
