"""From raw samples to labels and values: with the default recipe, and with one's own layers."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from neonish.cli import main
from neonish.data import DataWarning, load, read_inputs
from neonish.layers import Affine, GeneralizedCost, LookupTable, RecurrentMean
from neonish.models import Model, recipes, train
from neonish.optimizers import Adam, GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Logistic, MeanSquared, Rectlin, Softmax
from tests.data.samples import everything, photos

pytestmark = pytest.mark.usefixtures("cpu")
RNG = np.random.RandomState(0)
TOWN, AREA, AGE = (
    RNG.randint(120, size=1500),
    RNG.uniform(30, 200, 1500),
    RNG.randint(80, size=1500),
)
HOUSES = pd.DataFrame(
    {
        "town": [f"town {number}" for number in TOWN],
        "area": AREA,
        "age": np.where(np.arange(1500) % 10, AGE, np.nan),
        "price": 300_000 + 1000 * AREA + 100_000 * (TOWN % 2),
        "rate": 0.05 - AREA / 10_000,
    }
)
TARGETS = ["price", "rate"]


def r2(values, frame=HOUSES):
    return 1 - np.mean((values - frame[TARGETS].values) ** 2, 0) / frame[TARGETS].values.var(0)


def own_layers():
    return [Affine(32, bias=True, activation=Rectlin()), Affine(2, bias=True)]


def classifier(data, *below):
    model = Model([*below, Affine(len(data.classes), bias=True, activation=Softmax())])
    model.fit(data.train, GeneralizedCost(CrossEntropyMulti()), Adam(learning_rate=0.1), 5)
    return model


@pytest.fixture
def sizes():
    frame = HOUSES[["area", "age"]].assign(size=np.where(AREA > 110, "large", "small"))[:300]
    return classifier(load(frame, label="size")), frame


def test_own_layers_get_embeddings_and_scaled_targets_and_keep_them(backend, tmp_path):
    data, model = load(HOUSES, label=TARGETS, batch_size=32), Model(own_layers())
    model.fit(data.train, GeneralizedCost(MeanSquared()), GradientDescentMomentum(0.05, 0.9), 12)
    found = model.predict(HOUSES)
    assert found.targets == TARGETS and r2(found.values).min() > 0.9
    model.save_params(path := tmp_path / "run.h5")
    again = [Model(path), Model(own_layers()), Model(own_layers(), data.train)]
    for other in again[1:]:
        other.load_params(path)
    for other in (*again, pickle.loads(pickle.dumps(model))):
        assert_allclose(other.predict(HOUSES).values, found.values, 1e-5)
    assert again[0].fit(data.train, num_epochs=13).epoch_costs[0] < 0.05
    model.export_onnx(tmp_path / "run.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "run.onnx")
    x = everything(read_inputs(data.preprocessing, HOUSES))[0]
    assert_allclose(session.run(None, {session.get_inputs()[0].name: x})[0], found.values, 1e-4)


def test_a_model_that_cannot_take_ids_is_refused():
    data = load(HOUSES, label=TARGETS)
    with pytest.raises(ValueError, match=r"ColumnEmbedding\(data.id_counts\)"):
        Model(own_layers(), data.shape).fit(data.train, GeneralizedCost(MeanSquared()), Adam(), 1)


def test_weights_that_learnt_raw_targets_are_not_rescaled(tmp_path):
    data = load(HOUSES, label=TARGETS, ignore="town")
    old = Model(own_layers(), data.shape)
    old.save_params(tmp_path / "old.h5")
    (new := Model(own_layers(), data.train)).load_params(tmp_path / "old.h5")
    for model in (new, Model(tmp_path / "old.h5", data.train)):
        assert_array_equal(model.get_outputs(data.train), old.get_outputs(data.train))


def test_the_default_recipe_stops_early_at_its_best_epoch():
    noise = {"a": RNG.randn(200), "b": RNG.randn(200), "label": RNG.randint(2, size=200)}
    model = train(data := load(noise), patience=3)
    losses = [epoch.scores["loss"] for epoch in model.journal.epochs]
    assert len(losses) == np.argmin(losses) + 4
    assert float(model.eval(data.validation, model.cost)) == pytest.approx(min(losses))


def test_every_form_of_a_row_gives_the_same(sizes, tmp_path):
    model, frame = sizes
    found = model.predict(frame)
    assert found.classes == ["large", "small"] and np.mean(found.labels == frame["size"]) > 0.9
    assert_array_equal(found.probabilities, model.get_outputs(frame))
    rows = frame[:2].drop(columns="size")
    rows.to_csv(path := tmp_path / "new.csv", index=False)
    lists = rows.values.tolist()
    several = [
        rows,
        pl.DataFrame(rows.to_dict("list")),
        rows.to_dict("records"),
        rows.values,
        lists,
    ]
    for raw in (*several, path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert_allclose(model.predict(raw).probabilities, found.probabilities[:2], atol=1e-6)
    for raw in ({"age": None, "area": AREA[0]}, rows.values[0], lists[0], rows.iloc[0][::-1]):
        assert_allclose(model.predict(raw).probabilities, found.probabilities[:1], atol=1e-6)
    with pytest.raises(AttributeError, match=r"use \.labels"):
        _ = found.values


@pytest.mark.parametrize(
    "raw, message",
    [
        ({"area": 50}, "has no column 'age'"),
        ({"aera": 50, "age": 3}, "has no column 'area'; it has 'aera'"),
        ({"area": "big", "age": 3}, "column 'area': 'big' is not a number"),
        ({"area": True, "age": 3}, "column 'area': 'True' is not a number"),
        ([{"area": 50, "age": 3}, {"area": 50}], "row 1 has no column 'age'"),
        ([], "no files or samples"),
    ],
)
def test_a_missing_or_mistyped_column_is_named(sizes, raw, message):
    with pytest.raises(ValueError, match=message):
        sizes[0].predict(raw)


def test_an_extra_column_is_named(sizes):
    with pytest.warns(DataWarning, match="does not know the column 'garden'"):
        assert sizes[0].predict({"area": 199, "age": 3, "garden": 1}).labels.tolist() == ["large"]


def test_threads_get_their_own_answers(backend):
    model = classifier(load(HOUSES[["area"]].assign(label=AREA > 110)))
    requests = [[{"area": area} for area in AREA[i : i + 1 + i % 3]] for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(model.predict, requests))
    for request, answer in zip(requests, found, strict=True):
        assert_array_equal(answer.probabilities, model.predict(request).probabilities)


@pytest.mark.parametrize("suffix, mode", [("jpg", "RGB"), ("png", "RGBA"), ("tif", "CMYK")])
def test_an_image_in_memory_is_prepared_like_its_file(tmp_path, suffix, mode):
    model = classifier(load(photos(tmp_path / "train"), image_size=6))
    exif, path = Image.Exif(), tmp_path / f"new.{suffix}"
    exif[0x0112] = 6  # turned on its side
    Image.frombytes(mode, (90, 60), RNG.bytes(90 * 60 * len(mode))).save(path, exif=exif)
    expected = model.get_outputs(read_inputs(model.metadata["preprocessing"], path))
    with Image.open(path) as image, Image.open(io.BytesIO(path.read_bytes())) as upload:
        for raw in (path, str(path), path.read_bytes(), image, upload):
            assert_array_equal(model.predict(raw).probabilities, expected)
        assert len(model.predict([image, path, path.read_bytes()])) == 3
        pixels = image.convert("RGB").resize((20, 30))
    pixels.info.clear()
    for raw in (np.asarray(pixels), [np.asarray(pixels)]):
        assert_allclose(model.predict(raw).probabilities, model.predict(pixels).probabilities, 1e-5)


def test_a_text_is_never_taken_for_a_path(tmp_path):
    words = ["good", "bad"] * 20
    data = load({"text": [f"so {word} {i}" for i, word in enumerate(words)], "label": words})
    model = classifier(data, LookupTable(data.vocabulary_size, 4), RecurrentMean())
    (path := tmp_path / "secret.txt").write_text("so good\nso bad\n")
    for raw in (
        ["so good", b"so bad"],
        path,
        {"text": ["so good", "so bad"]},
        pd.Series(words[:2]),
    ):
        assert model.predict(raw).labels.tolist() == ["good", "bad"]
    assert len(model.predict(str(path))) == len(model.predict("")) == 1


@pytest.mark.parametrize("outputs, activation", [(1, Logistic()), (1, None), (2, None)])
def test_logits_and_a_lone_output_become_probabilities(outputs, activation):
    weights = np.array([[-1.0], [0]] if outputs == 2 else [[1.0]])
    model = Model([Affine(outputs, weights, activation=activation)], (1,))
    model.metadata["classes"] = ["no", "yes"]
    assert_allclose(model.predict([np.log(3)]).probabilities, [[0.25, 0.75]], 1e-6)


def command(capsys, *args):
    assert main([*map(str, args), "-b", "cpu", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_commands_report_each_target_in_its_own_units(tmp_path, capsys):
    HOUSES.to_csv(data := tmp_path / "t.csv", index=False)
    labels, path = ("--label", "price", "--label", "rate"), tmp_path / "run.h5"
    run = command(capsys, "train", "--data", data, "--regression", *labels, "-s", path, "-r", 0)
    losses = [epoch["loss"] for epoch in run["epochs"]]
    assert run["best_epoch"] == np.argmin(losses)
    for row, name in zip(run["results"]["targets"], TARGETS, strict=True):
        assert row["name"] == name and 0.001 < row["rmse"] / HOUSES[name].std() < 0.25
    rows = command(capsys, "predict", path, data)
    assert r2(np.array([[row[name] for name in TARGETS] for row in rows])).min() > 0.95


def test_a_run_that_stopped_early_can_go_on_with_all_its_rows(tmp_path, capsys):
    HOUSES[["area", "rate"]][:50].to_csv(data := tmp_path / "t.csv", index=False)
    command(capsys, "train", "--data", data, "--regression", "-s", path := tmp_path / "run.h5")
    run = command(capsys, "train", "-s", path, "--resume", "--validation", 0, "-e", 101)
    assert len(run["epochs"]) == Model(path).epoch_index == 101


@pytest.mark.parametrize("name", ["mlp", "gru"])
def test_several_series_with_categories_forecast_several_labels(backend, name, tmp_path):
    frame = HOUSES.assign(step=np.arange(1500) // 2, side=["a", "b"] * 750)
    data = load(frame, time="step", group="side", label=TARGETS, window=4, horizon=3)
    model = train(data, recipes.build_model(name, data), epochs=1)
    model.save_params(tmp_path / "run.h5")
    found = Model(tmp_path / "run.h5").predict(frame)
    assert data.id_counts and (found.names, found.times.tolist()) == (
        ["a", "b"],
        [[750, 751, 752]] * 2,
    )
    assert (
        found.values.shape == (2, 3, 2)
        and abs(found.values[..., 1]).max() < 1 < found.values[..., 0].min()
    )
    assert_array_equal(found.values, model.predict(frame[-8:]).values)


def test_a_forecast_follows_a_trend_beyond_its_training(tmp_path, capsys):
    steps, days = np.arange(404), pd.date_range("2020-01-01", periods=404)
    units = 1000 + steps + 20 * np.sin(steps / 3) + np.random.RandomState(0).randn(404)
    pd.DataFrame({"day": days, "units": units})[:400].to_csv(
        data := tmp_path / "t.csv", index=False
    )
    flags, path = ("--time", "day", "--window", 20, "--horizon", 4), tmp_path / "run.h5"
    run = command(capsys, "train", "--data", data, *flags, "-s", path, "-r", 0)
    (row,) = run["results"]["targets"]
    assert row["rmse"] < row["naive_rmse"] / 4
    found = Model(path).predict(pd.read_csv(data)[-20:])
    assert_array_equal(found.times, [days[400:]])
    assert_allclose(found.values, [units[400:]], atol=6)
    rows = command(capsys, "predict", path, data)
    assert [row["time"] for row in rows] == days[400:].strftime("%Y-%m-%d").tolist()
    assert_allclose([[row["output"] for row in rows]], found.values, 1e-6)
