"""Images of more than 8 bits, after they are decoded."""

import numpy as np
from numpy.testing import assert_allclose
from PIL import Image

from neonish.data import load, pack
from tests.data.samples import PLAIN, everything, save

RAMP = np.arange(64).reshape(8, 8)


def test_a_record_file_keeps_levels_and_pages(tmp_path):
    pages = np.stack([RAMP * 100, RAMP.T]).astype(np.uint16)
    for name in "ab":
        more = [Image.fromarray(pages[1])]
        save(tmp_path / "set" / name / "1.tif", pages[0], save_all=True, append_images=more)
    pack(tmp_path / "set", tmp_path / "set.h5")
    x, _ = everything(load(tmp_path / "set.h5", frames=2, **PLAIN).train)
    assert_allclose(x[0], pages / 8192, rtol=2e-5)


def test_jitter_keeps_negative_values(tmp_path):
    for name in "ab":
        save(tmp_path / name / "1.tif", (RAMP * 50 - 1000).astype(np.int32))
    x, _ = everything(load(tmp_path, augment="jitter=0.1", **PLAIN).train, epoch=0)
    assert x.min() < -0.1
