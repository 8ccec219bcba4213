"""Metrics over a whole set, against scikit-learn's. This module is also what each rank runs."""

import numpy as np
import pytest
from sklearn import metrics

from neonish.backends import gen_backend
from neonish.callbacks import Callbacks, PatienceCallback, SaveBestStateCallback
from neonish.data import ArrayIterator, Sequences
from neonish.distributed import alone, world
from neonish.layers import Activation
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import (
    ROCAUC,
    Accuracy,
    AveragePrecision,
    DatasetMetric,
    Identity,
    RSquared,
    TopKMisclassification,
)
from tests.distributed.jobs import run_ranks
from tests.neon.helpers import assert_close, normal
from tests.selection.test_weights import ENTROPY, LABELS, WEIGHTS, X, classifier, trained

RANDOM = np.random.RandomState(0)
TIED = RANDOM.multinomial(4, [0.3, 0.3, 0.4], 41) / 4  # probabilities with five different values
CLASSES = np.array([RANDOM.choice(3, p=(row + 0.2) / 1.6) for row in TIED])
BINARY, SEVERAL = np.minimum(CLASSES, 1), (RANDOM.rand(41, 3) < TIED).astype(float)
UNEVEN = RANDOM.rand(41) * (RANDOM.rand(41) > 0.2)
RANKINGS = [
    (ROCAUC(), metrics.roc_auc_score),
    (AveragePrecision(), metrics.average_precision_score),
]


def score(outputs, targets, metric, batch_size=7, **options):
    data = ArrayIterator(outputs, targets, make_onehot=False, batch_size=batch_size, **options)
    return Model([Activation(Identity())]).eval(data, metric)


@pytest.mark.parametrize("weights", [None, UNEVEN], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("metric, reference", RANKINGS, ids=["ROCAUC", "AveragePrecision"])
def test_rankings_with_ties(backend, metric, reference, weights):
    pair, one_hot = np.stack([TIED[:, 0], 1 - TIED[:, 0]], 1), np.eye(3)[CLASSES]
    for outputs, targets, (y_true, y_score) in [
        (pair[:, 1:], BINARY, (BINARY, pair[:, 1])),
        (pair, BINARY, (BINARY, pair[:, 1])),
        (pair, np.eye(2)[BINARY], (BINARY, pair[:, 1])),
        (TIED, CLASSES, (one_hot, TIED)),
        (TIED, SEVERAL, (SEVERAL, TIED)),
    ]:
        found = score(outputs, targets, metric, 41, sample_weight=weights)
        assert_close(found, [reference(y_true, y_score, sample_weight=weights)], 1e-6)


def test_the_batch_size_does_not_matter(cpu):
    expected = metrics.roc_auc_score(CLASSES, TIED, multi_class="ovr")
    for size in (1, 7, 64):
        assert_close(score(TIED, CLASSES, ROCAUC(), size), [expected], 1e-6)


def test_logits_rank_as_their_softmax(cpu):
    logits = normal(41, 3)
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert_close(score(logits + 9 * normal(41, 1), CLASSES, ROCAUC()), ROCAUC()(shares, CLASSES))


def test_a_class_that_does_not_occur_is_left_out_of_the_mean():
    expected = metrics.roc_auc_score(np.eye(2)[BINARY], TIED[:, :2])
    assert_close(ROCAUC()(TIED, BINARY), [expected])
    with pytest.raises(ValueError, match="two classes"):
        ROCAUC()(TIED, 0 * BINARY)


@pytest.mark.parametrize("weights", [None, UNEVEN], ids=["unweighted", "weighted"])
def test_r_squared(backend, weights):
    t = np.float32([1e4, 0, 0.1, 0.1]) + normal(41, 4) * np.float32([1, 1e-3, 0, 0])
    y = t + normal(41, 4, seed=1) * np.float32([0.5, 2e-3, 1, 0])
    varying = metrics.r2_score(t[:, :2].astype(float), y[:, :2], sample_weight=weights)
    assert_close(score(y, t, RSquared(), sample_weight=weights), [(2 * varying + 0 + 1) / 4])


def test_padding_and_masks_do_not_count(cpu):
    y, t, lengths = TIED[:40].reshape(10, 4, 3), CLASSES[:40].reshape(10, 4), np.arange(10) % 5
    real, model = np.arange(4) < lengths[:, None], Model([Activation(Identity())])
    expected = ROCAUC()(y[real], t[real])
    assert_close(model.eval((Sequences(y, lengths), t), ROCAUC()), expected)
    assert_close(model.eval([(y, [t, real])], ROCAUC()), expected)
    known = normal(41, 3) > -1
    each = [metrics.roc_auc_score(SEVERAL[k, c], TIED[k, c]) for c, k in enumerate(known.T)]
    found = Model([Activation(Identity())]).eval([(TIED, [SEVERAL, known])], ROCAUC())
    assert_close(found, [np.mean(each)])


def sees_all_rows_in_order(outputs, targets):
    np.testing.assert_array_equal(outputs, TIED)
    np.testing.assert_array_equal(targets, CLASSES)
    return len(outputs), metrics.f1_score(targets, outputs.argmax(1), average="macro")


def test_a_function_of_your_own(cpu):
    metric = DatasetMetric(sees_all_rows_in_order, ["Rows", "F1"])
    assert_close(score(TIED, CLASSES, metric), sees_all_rows_in_order(TIED, CLASSES))
    with pytest.raises(ValueError, match=r"a number for each of \['sees_all_rows_in_order'\]"):
        score(TIED, CLASSES, DatasetMetric(sees_all_rows_in_order))
    with pytest.raises(TypeError, match="sample_weight"):
        score(TIED, CLASSES, metric, sample_weight=UNEVEN)


@pytest.mark.parametrize("sign", [1, -1])
def test_callbacks_go_by_a_metric(cpu, tmp_path, sign):
    values = iter([1, 3, 2, 4, 4, 3, 9, 9])
    metric = DatasetMetric(lambda y, t: sign * next(values), "Gain", higher_is_better=sign > 0)
    model = classifier()
    callbacks = Callbacks(model, eval_set=(X, LABELS), metric=ROCAUC(), progress_bar=False)
    callbacks.add_callback(PatienceCallback(2, monitor=metric))
    callbacks.add_callback(SaveBestStateCallback(tmp_path / "best.h5", monitor=metric))
    history = model.fit((X, LABELS), ENTROPY, GradientDescentMomentum(0.1, 0), 8, callbacks)
    assert [sign * epoch.scores["Gain"] for epoch in history.epochs] == [1, 3, 2, 4, 4, 3]
    assert Model(tmp_path / "best.h5").epoch_index == 4
    assert_close(history.epochs[-1].scores["ROCAUC"], ROCAUC()(model.get_outputs(X), LABELS))


@pytest.mark.parametrize(
    "metric", [DatasetMetric(max), TopKMisclassification(2), "ROCAUC"], ids=str
)
def test_a_monitored_metric_must_say_what_is_better(metric):
    with pytest.raises(ValueError, match="higher_is_better"):
        PatienceCallback(2, monitor=metric)


def test_on_three_ranks():
    ended = run_ranks(3, "-m", __name__)
    assert ended.returncode == 0, ended.stderr[-3000:]


def results():
    """The last batches, of one and of two rows, leave ranks without a share."""
    data = ArrayIterator(X, LABELS, 3, shuffle=True, batch_size=3, sample_weight=WEIGHTS)
    own_rows = ArrayIterator(TIED, CLASSES, 3, batch_size=5).shard(world().rank, world().size)
    in_order = DatasetMetric(sees_all_rows_in_order, ["Rows", "F1"])
    return [
        *trained(data, class_weight="balanced", accumulate=2),
        *(classifier().eval(data, measure)[0] for measure in (ENTROPY, Accuracy(), ROCAUC())),
        *score(TIED, CLASSES, in_order, 5),
        *Model([Activation(Identity())]).eval(own_rows, in_order),
    ]


if __name__ == "__main__":
    gen_backend("cpu", rng_seed=0)
    together = results()
    with alone():
        assert_close(together, results())
