"""What pandas hands over is understood by its names and values, whatever its order and type."""

import warnings
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neonish.callbacks import Callbacks
from neonish.cli.results import evaluate
from neonish.data import load
from neonish.layers import Affine, GeneralizedCost, GeneralizedCostMask
from neonish.models import Model, train
from neonish.optimizers import Adam
from neonish.transforms import (
    ROCAUC,
    Accuracy,
    CrossEntropyMulti,
    MeanSquared,
    RSquared,
    Softmax,
)

INPUTS, TARGETS = ["area", "age"], ["price", "rent"]


@pytest.fixture
def houses():
    random = np.random.RandomState(0)
    area, age, noise = random.uniform(-2, 4, (3, 120))
    return pd.DataFrame(
        {"area": area, "age": age, "price": 900 * area + 9 * noise, "rent": noise / 9 - age}
    )


@pytest.fixture
def valuer(houses, cpu):
    return train(load(houses, label=TARGETS), epochs=8, lr=0.03, audit=False)


def test_a_frame_of_targets_is_matched_by_name(houses, valuer):
    score = float(valuer.eval((houses[INPUTS], houses[TARGETS].to_numpy()), RSquared()))
    assert score > 0.9
    assert float(valuer.eval((houses[INPUTS], houses[TARGETS[::-1]]), RSquared())) == score
    with pytest.raises(ValueError, match="no column 'price'"):
        valuer.eval((houses[INPUTS], houses[["rent", "area"]]), RSquared())


def test_a_frame_by_itself_has_its_targets_and_is_not_its_own(houses, valuer):
    """With as many targets as features, the inputs would pass for the targets."""
    apart = float(valuer.eval((houses[INPUTS], houses[TARGETS]), RSquared()))
    assert float(valuer.eval(houses, RSquared())) == pytest.approx(apart)
    record = dict(valuer.metadata)
    valuer.fit(houses, optimizer=Adam(), num_epochs=2)
    assert (valuer.ndata, valuer.metadata) == (len(houses), record)
    assert float(valuer.eval(houses, RSquared())) > 0.9
    with pytest.raises(ValueError, match="price"):
        valuer.eval(houses[INPUTS], RSquared())


def test_a_frame_as_eval_set_is_prepared(houses, valuer):
    held_out = houses[INPUTS], houses[TARGETS]
    hooks = Callbacks(valuer, eval_set=held_out, metric=RSquared(), progress_bar=False)
    history = valuer.fit(held_out, optimizer=Adam(), num_epochs=1, callbacks=hooks)
    (name,) = RSquared().metric_names
    assert history.epochs[-1].scores[name] == pytest.approx(
        float(valuer.eval(held_out, RSquared()))
    )


def test_rows_with_names_are_matched_by_them(houses, valuer):
    expected, turned = valuer.predict(houses[:2]).values, houses[INPUTS[::-1]]
    rows = [namedtuple("Row", turned.columns)(*row) for row in turned[:2].to_numpy()]
    for given in (rows, [turned.iloc[0], turned.iloc[1]], turned[:2].itertuples(index=False)):
        np.testing.assert_array_equal(valuer.predict(given).values, expected)
    np.testing.assert_allclose(valuer.predict(rows[0]).values, expected[:1], 1e-5)


def test_a_bad_request_is_not_told_to_train_otherwise(valuer):
    with pytest.raises(ValueError, match=r"column 'age': 'old' is not a number that can be used$"):
        valuer.predict({"area": 1, "age": "old"})


def test_a_pandas_series_is_forecast_like_its_frame(cpu):
    days = pd.date_range("2024-01-01", periods=60)
    units = pd.Series(np.sin(np.arange(60) / 3), days, name="units")
    model = train(load(units, time="day", window=5), epochs=1, audit=False)
    found = model.predict(units)
    assert found.times.tolist() == [[pd.Timestamp("2024-03-01").date()]]
    np.testing.assert_array_equal(found.values, model.predict(units.to_frame()).values)
    with pytest.raises(ValueError, match="no column 'day'"):
        load(units.reset_index(drop=True), time="day", window=5)


def test_images_and_arrays_may_be_mixed(cpu, tmp_path):
    pixels = np.random.RandomState(0).randint(0, 256, (12, 8, 8, 3), np.uint8)
    np.savez(tmp_path / "images.npz", x=pixels, y=np.arange(12) % 2)
    model = train(load(tmp_path / "images.npz"), epochs=1, audit=False)
    found = model.predict([Image.fromarray(pixels[0]), pixels[1]])
    np.testing.assert_allclose(found.probabilities, model.predict(pixels[:2]).probabilities, 1e-5)
    assert list(found.names) == ["0", "1"]


def classifier():
    return Model([Affine(3, bias=True, activation=Softmax())])


X, LABELS = np.random.RandomState(0).randn(24, 4).astype("f"), np.arange(24) % 5 % 3


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_whole_numbers_as_floats_are_labels(make_backend, shape):
    def results(y):
        with make_backend(rng_seed=0):
            model, cost = classifier(), GeneralizedCost(CrossEntropyMulti())
            costs = model.fit((X, y), cost, Adam(), 2, class_weight="balanced").costs
            scores = [float(model.eval((X, y), metric)) for metric in (Accuracy(), ROCAUC())]
            return list(costs), scores, model.classification_report((X, y)).confusion.tolist()

    assert results(LABELS.astype(float).reshape(shape)) == results(LABELS)


@pytest.mark.parametrize("wrong", [0.5, 3.0, -1.0, np.nan])
def test_other_floats_are_no_labels_unless_masked(cpu, wrong):
    model, y, mask = classifier(), np.r_[wrong, LABELS[1:]], np.arange(24) > 0
    with pytest.raises(ValueError, match=r"whole number|out of range"):
        model.fit((X, y), GeneralizedCost(CrossEntropyMulti()), Adam(), 1)
    cost = GeneralizedCostMask(CrossEntropyMulti())
    assert model.eval([(X, (y, mask))], cost) == model.eval([(X, (LABELS, mask))], cost)


def test_floats_are_no_labels_for_real_outputs(cpu):
    with pytest.raises(ValueError, match=r"the targets are \(24,\)"):
        Model([Affine(3)]).fit((X, LABELS * 1.0), GeneralizedCost(MeanSquared()), Adam(), 1)


def test_two_classes_have_no_top_3_error(houses, cpu, capsys):
    data = load(houses[INPUTS].assign(label=houses.price > 0))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # nor is there any about the epochs, if none were asked for
        model = train(data, epochs=0)
    evaluate(model, data, per_class=False)
    assert [line[:5] for line in capsys.readouterr().out.splitlines()[1:]] == ["Top-1"]


def test_a_model_fitted_on_plain_frames_reads_later_ones_by_name(houses, cpu, tmp_path):
    houses = (houses / houses.std()).astype(np.float32)
    model = Model([Affine(2)])
    model.fit((houses[INPUTS], houses[TARGETS]), GeneralizedCost(MeanSquared()), Adam(), 1)
    model.save_params(tmp_path / "run.h5")
    model = Model(tmp_path / "run.h5")
    expected = model.get_outputs(houses[INPUTS].to_numpy())
    score = model.eval((houses[INPUTS], houses[TARGETS]), RSquared())
    backwards = houses[INPUTS[::-1]]

    assert np.array_equal(model.get_outputs(backwards), expected)
    assert np.array_equal(model.get_outputs(houses[[*TARGETS, *INPUTS]]), expected)
    assert np.allclose(model.predict(backwards).values, expected)
    assert np.allclose(model.predict(backwards.iloc[3].to_dict()).values, expected[3])
    assert np.allclose(model.predict(houses[INPUTS].to_numpy()).values, expected)
    assert model.eval((backwards, houses[TARGETS[::-1]]), RSquared()) == score
    for read in (model.get_outputs, model.predict):
        with pytest.raises(ValueError, match="no column 'age'"):
            read(houses[["area", "rent"]])

    twin = Model(tmp_path / "run.h5")
    in_order = model.fit((houses[INPUTS], houses[TARGETS]), num_epochs=2)
    assert twin.fit((backwards, houses[TARGETS[::-1]]), num_epochs=2).costs == in_order.costs


def test_errors_in_different_units_are_not_averaged(houses, valuer):
    found = evaluate(valuer, load(houses, like=valuer.metadata), per_class=False)
    price, rent = found["targets"]
    assert found["rmse"] is found["mae"] is None and price["rmse"] > 10 * rent["rmse"]
    assert found["r2"] == pytest.approx((price["r2"] + rent["r2"]) / 2)
