"""A record file's test part is scored without the copies of training images."""

import pytest
from PIL import Image

from neonish.data import ImageRecordIter
from neonish.data.packing import pack


def test_the_iterator_leaves_them_out(cpu, tmp_path):
    for part, greys in {"train": range(6), "test": range(4, 10)}.items():
        for grey in greys:
            folder = tmp_path / "photos" / part / "ab"[grey % 2]
            folder.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), grey).save(folder / f"{grey}.png")
    pack(tmp_path / "photos", tmp_path / "photos.h5")
    with pytest.warns(UserWarning, match="left out 2 of 6 test samples"):
        test = ImageRecordIter(tmp_path / "photos.h5", "test", batch_size=8, standardize="none")
    assert (255 * next(iter(test))[0].get()[:, 0, 0, 0]).round().tolist() == [6, 8, 7, 9]
