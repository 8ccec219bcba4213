"""`neonish eval`, and the weights of `neonish train`."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics

from neonish.data import Weighted, load
from neonish.models import Model, recipes
from neonish.transforms import Accuracy
from tests.conftest import start_default
from tests.neon.helpers import assert_close
from tests.runs.test_cli import neonish
from tests.selection.test_weights import LABELS, X, classifier, trained


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def houses(path, rows, seed):
    random = np.random.RandomState(seed)
    area, noise, weight = 100 + 30 * random.randn(rows), random.randn(rows), 3 * random.rand(rows)
    frame = pd.DataFrame({"area": area, "town": random.choice(["Ulm", "Gap"], rows), "w": weight})
    frame["price"], frame["rent"] = 3e3 * area + 4e4 * noise, 0.1 * area - noise
    frame["sold"] = np.where(area + 20 * noise > 120, "yes", "no")
    frame.to_csv(path, index=False)
    return frame


def results_of(*arguments):
    status, out, err = neonish(*arguments, "-b", "cpu", "--json")
    assert status == 0, err
    start_default("cpu")  # in place of the command's
    return json.loads(out)


def train(*flags):
    houses("old.csv", 80, 0)
    usual = "--data", "old.csv", "--features", "area,town", "-e", 2, "-r", 0, "--no-audit"
    return results_of("train", *usual, "-s", "run.h5", *flags)


def test_a_classifier_on_a_new_table(cpu):
    own = train("--label", "sold")["results"]
    new = houses("new.csv", 50, 1)
    shares, truth = Model("run.h5").predict(new).probabilities[:, 1], new["sold"] == "yes"
    for flags, weights in (((), None), (("--sample-weight", "w"), new["w"])):
        found = results_of("eval", "run.h5", "--data", "new.csv", *flags)
        assert (found["part"], found["samples"]) == ("new", 50)
        for name, reference, predicted in [
            ("weighted_accuracy" if flags else "accuracy", metrics.accuracy_score, shares > 0.5),
            ("log_loss", metrics.log_loss, shares),
            ("roc_auc", metrics.roc_auc_score, shares),
            ("average_precision", metrics.average_precision_score, shares),
        ]:
            assert_close(found[name], reference(truth, predicted, sample_weight=weights))

    pd.read_csv("old.csv")[::-1].to_csv("copy.csv", index=False)
    for flags in ((), ("--data", "copy.csv")):  # training samples would flatter it
        assert own.items() <= results_of("eval", "run.h5", *flags).items()
    assert results_of("eval", "run.h5", "--data", "copy.csv", "--validation", 0)["samples"] == 80

    new[truth].to_csv("sold.csv", index=False)
    out = neonish("eval", "run.h5", "--data", "sold.csv", "-b", "cpu", "--per-class")[1]
    assert "Log loss" in out and "Precision" in out and "ROC AUC" not in out
    new.drop(columns="sold").to_csv("unlabelled.csv", index=False)
    status, _, err = neonish("eval", "run.h5", "--data", "unlabelled.csv", "-b", "cpu")
    assert status == 1 and "no column 'sold'" in err


def test_each_target_is_scored_in_its_own_units(cpu):
    train("--label", "price", "--label", "rent", "--sample-weight", "w")
    new = houses("new.csv", 50, 1)
    values = Model("run.h5").predict(new).values
    for flags, weights in (((), None), (("--sample-weight", "w"), new["w"])):
        targets = results_of("eval", "run.h5", "--data", "new.csv", *flags)["targets"]
        for found, name, predicted in zip(targets, ["price", "rent"], values.T, strict=True):
            references = (
                metrics.root_mean_squared_error,
                metrics.mean_absolute_error,
                metrics.r2_score,
            )
            expected = [score(new[name], predicted, sample_weight=weights) for score in references]
            assert found["name"] == name
            assert_close([found["rmse"], found["mae"], found["r2"]], expected)


def test_a_folder_that_lacks_a_class_and_has_another_size(cpu, tmp_path):
    random = np.random.RandomState(0)
    for folder, classes, side in (("old", "abc", 4), ("new", "bc", 6)):
        for name in classes:
            (tmp_path / folder / name).mkdir(parents=True)
            for number in range(6):
                pixels = random.randint(0, 50, (side, side)) + 100 * "abc".index(name)
                Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{name}/{number}.png")
    results_of("train", "--data", "old", "--model", "mlp", "-e", 8, "-r", 0, "-s", "run.h5")
    found = results_of("eval", "run.h5", "--data", "new")
    assert [row["samples"] for row in found["classes"]] == [0, 6, 6]
    labels = Model("run.h5").predict(sorted(tmp_path.glob("new/*/*"))).labels
    assert found["accuracy"] == np.mean(labels == np.repeat(["b", "c"], 6))


def test_new_images_with_their_masks(cpu, tmp_path):
    random = np.random.RandomState(0)
    for folder, count in (("old", 5), ("new", 3)):
        for kind in ("photos", "labels"):
            (tmp_path / folder / kind).mkdir(parents=True)
        for number in range(count):
            pixels = random.randint(0, 256, (16, 16)).astype(np.uint8)
            Image.fromarray(pixels).save(f"{folder}/photos/{number}.png")
            Image.fromarray(pixels // 128).save(f"{folder}/labels/{number}.png")
    flags = "--data", "old/photos", "--masks", "old/labels", "-e", 0, "-r", 0, "-s", "run.h5"
    own = results_of("train", *flags)["results"]
    assert own.items() <= results_of("eval", "run.h5").items()
    found = results_of("eval", "run.h5", "--data", "new/photos", "--masks", "new/labels")
    assert found["samples"] == 3 and found.keys() == {"checkpoint", "data", *own}


def test_a_model_of_plain_arrays_takes_them_as_they_are(cpu):
    trained((9 * X + 5, LABELS), model := classifier())
    model.save_params("run.h5")
    np.savez("new.npz", x=9 * X + 5, y=LABELS)
    found = results_of("eval", "run.h5", "--data", "new.npz")
    assert_close([found["log_loss"]], model.eval((9 * X + 5, LABELS), model.cost))


def test_train_weighs_classes_and_samples_also_when_resumed(cpu):
    train(
        "--label", "sold", "--class-weight", "balanced", "--sample-weight", "w", "--validation", 0
    )
    old = pd.read_csv("old.csv")
    totals = old.groupby("sold")["w"].sum()
    results_of("train", "-s", "run.h5", "--resume", "-e", 3)
    assert_close(Model("run.h5").cost.costfunc.class_weights, totals.sum() / 2 / totals)


def test_a_column_of_weights_is_no_feature_and_follows_the_split(cpu):
    frame = houses("old.csv", 40, 0)[["area", "w", "sold"]]
    data, bare = (load(frame, **how) for how in ({"sample_weight": "w"}, {"ignore": "w"}))
    assert data.shape == (1,)
    model = recipes.train(data, epochs=1, audit=False)
    expected = model.eval(bare.validation, model.cost, sample_weight=frame["w"])
    assert_close(model.eval(data.validation, model.cost), expected)
    assert_close(model.journal.current.scores["loss"], expected[0])
    whole = model.eval((frame, Weighted(frame["sold"], frame["w"])), Accuracy())
    predicted = model.predict(frame).labels
    assert_close(
        whole, [metrics.accuracy_score(frame["sold"], predicted, sample_weight=frame["w"])]
    )
    with pytest.raises(ValueError, match="row 3, column 'w': a negative weight"):
        load(frame.assign(w=np.where(frame.index == 3, -1, 1)), sample_weight="w")
    with pytest.raises(ValueError, match="digits has no column 'w' that weighs"):
        load("digits", sample_weight="w")
