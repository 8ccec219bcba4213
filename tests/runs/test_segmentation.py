"""From a folder of images and masks to a model, and from new images to their masks."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from neonish.cli import main
from neonish.data import load
from neonish.layers import Activation, Conv, GeneralizedCost
from neonish.models import Model, train
from neonish.optimizers import Adam
from neonish.transforms import CrossEntropyMulti, PixelwiseSoftmax
from tests.data.test_masks import colour, grey, palette, scene, write


def run(*arguments):
    return main([str(argument) for argument in arguments])


def per_pixel(classes):
    return Model([Conv((1, 1, classes), bias=True), Activation(PixelwiseSoftmax())])


def agreement(mask, wanted):
    """Above the strip that had no class in training."""
    assert (mask.size, mask.mode) == (wanted.size, wanted.mode)
    assert mask.getpalette() == wanted.getpalette()
    return (np.asarray(mask) == np.asarray(wanted))[: mask.height * 7 // 8].mean()


def test_the_commands_learn_score_and_write_masks(mkl, tmp_path, capsys, monkeypatch):
    write(tmp_path / "a", seeds=range(20), mask="drawn/{}.png", size=(18, 21))
    monkeypatch.chdir(tmp_path / "a")
    flags = "-b", "mkl", "-r", 0, "-s", "run.h5", "-z", 4, "--json"
    assert run("train", "--data", "images", "--masks", "drawn", "-e", 15, *flags) == 0
    assert json.loads(capsys.readouterr().out)["results"]["mean_iou"] > 0.85
    monkeypatch.chdir(tmp_path)
    assert run("train", "-b", "mkl", "-s", "a/run.h5", "--resume", "--per-class") == 0
    assert "Class 2: IoU" in capsys.readouterr().out

    write(tmp_path, seeds=[30], image="new/{}.png", size=(90, 70))
    write(tmp_path, seeds=[30], image="new/{}.bmp", size=(90, 70))
    write(tmp_path, seeds=range(31, 40), image="new/deep/{}.jpg", size=(40, 52))
    predict = "predict", "a/run.h5", "new", "-b", "mkl", "-o"
    assert run(*predict, "out") == 0
    for name, seed in (("30.png.png", 30), ("30.bmp.png", 30), ("deep/39.png", 39)):
        with Image.open(f"out/{name}") as mask, Image.open(f"masks/{seed}.png") as wanted:
            assert agreement(mask, wanted) > 0.9
    assert run(*predict, "out") != 0
    assert "give --overwrite" in capsys.readouterr().err
    assert run(*predict, "out", "--overwrite") == 0
    before = (tmp_path / "new/30.png").read_bytes()
    assert run("predict", "a/run.h5", "new/30.png", "-o", "new", "--overwrite") != 0
    assert "also an input" in capsys.readouterr().err
    assert (tmp_path / "new/30.png").read_bytes() == before


@pytest.mark.parametrize(
    "as_mask", [palette, colour, grey(0, 255, 255, 0), grey(7, 300, 999, 7, dtype=np.uint16)]
)
def test_predictions_have_the_values_of_the_training_masks(cpu, tmp_path, as_mask):
    data = load(write(tmp_path / "set", as_mask))
    model = train(data, per_pixel(len(data.classes)), lr=0.3, epochs=20)
    model.save_params(tmp_path / "model.h5")
    shutil.rmtree(tmp_path / "set")
    model, (pixels, labels) = Model(tmp_path / "model.h5"), scene(9, (48, 33))
    turned, exif = Image.fromarray(np.rot90(pixels)), Image.Exif()
    exif[274] = 6
    turned.save(tmp_path / "turned.png", exif=exif)
    for raw in (pixels, Image.fromarray(pixels), tmp_path / "turned.png"):
        found = model.predict(raw)
        assert found.probabilities.shape == (1, len(data.classes), 16, 20)
        (path,) = found.save(tmp_path / "out", overwrite=True)
        with Image.open(path) as mask:
            np.testing.assert_array_equal(mask, found.masks[0])
            assert agreement(mask, as_mask(labels)) > 0.93
    with pytest.raises(FileExistsError):
        found.save(tmp_path / "out")


def test_a_model_of_plain_arrays_predicts_labels(cpu):
    labels = np.random.RandomState(0).randint(3, size=(8, 5, 4)).astype(np.uint8)
    x, model = np.eye(3, dtype="f")[labels].transpose(0, 3, 1, 2) * 4 - 2, per_pixel(3)
    cost = GeneralizedCost(CrossEntropyMulti())
    model.fit((x, labels), cost, Adam(learning_rate=0.3), 20)
    np.testing.assert_array_equal(model.predict(x).masks, labels)


def test_a_model_and_data_of_different_kinds_are_refused(tmp_path, capsys):
    assert run("train", "resnet20", "--data", write(tmp_path), "-b", "cpu") != 0
    assert "try --model unet" in capsys.readouterr().err
    assert run("train", "unet", "-b", "cpu") != 0
    assert "gives a label for each pixel" in capsys.readouterr().err
