"""Images that a sample of the set misses, and copies that span its classes."""

import numpy as np
import pytest
from PIL import Image

from neonish.data import fitting, load
from neonish.data.labels import split

pytestmark = pytest.mark.usefixtures("cpu")


def grey_set(folder):
    for number in range(20):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (4, 4), number).save(folder / "ab"[number % 2] / f"{number}.png")


def test_a_rare_image_keeps_its_depth_and_colour(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "PROBED_IMAGES", 1)
    grey_set(tmp_path)
    Image.fromarray(np.full((4, 4), 100, np.uint16)).save(tmp_path / "a/deep.png")
    Image.new("RGB", (4, 4), "red").save(tmp_path / "b/red.png")
    data = load(tmp_path, validation=0, standardize="none", batch_size=22)
    pixels = next(iter(data.train))[0].get()[:, :, 0, 0]
    assert [1, 0, 0] in pixels.round(4).tolist()
    assert np.isclose(pixels, 100 / 65535).all(axis=1).sum() == 1


@pytest.mark.parametrize("keys", [[0] * 10 + [1], [1] * 10 + [0]])
def test_of_groups_that_are_too_large_the_smallest_is_held_out(keys):
    labels, keys = np.array([0, 1] * 5 + [0]), np.array(keys)
    assert split(11, 0.02, labels, keys, keys)[1].tolist() == [10]


def test_a_class_within_one_mixed_group_is_trained_on():
    labels, groups = np.array([0, 1, *[0] * 8]), np.array([0, 0, *range(1, 9)])
    assert split(10, 0.2, labels, groups, groups)[1].tolist() == [2, 3]
