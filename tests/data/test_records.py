import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from neonish.cli import main
from neonish.data import ImageRecordIter, load, pack
from tests.data.samples import (
    PLAIN,
    allocating_under,
    as_bytes,
    everything,
    photos,
    pixels,
    write_signs,
)

#: Written by the first release from `photos(folder, 2)`. It must stay readable.
VERSION_1 = Path(__file__).parent / "records-v1.h5"


def test_a_file_of_version_1_is_read():
    data = ImageRecordIter(VERSION_1, standardize="none")
    x, t = everything(data)
    assert_array_equal(as_bytes(x), [pixels(seed) for seed in range(4)])
    assert (data.classes, t.tolist()) == (["cat", "dog"], [0, 0, 1, 1])


@pytest.mark.parametrize("encoding", ["original", "raw", "png"])
def test_a_record_file_trains_like_its_source(tmp_path, encoding):
    source = write_signs(tmp_path) / "GTSRB"
    assert pack(source, tmp_path / "signs.h5", encoding=encoding) == {"train": 24, "test": 1}
    options = {"augment": "shift=2", "batch_size": 5, "validation": 0.25}
    expected, packed = load(source, **options), load(tmp_path / "signs.h5", workers=2, **options)
    assert packed.preprocessing == expected.preprocessing
    for part in ("train", "validation", "test"):
        pairs = zip(*(everything(getattr(d, part), 0) for d in (expected, packed)), strict=True)
        for wanted, found in pairs:
            assert_array_equal(found, wanted)


def test_the_command_resizes_and_reports(tmp_path, capsys):
    out = tmp_path / "small.h5"
    flags = ["--resize", "8", "--encoding", "jpeg", "--channels", "1", "--json"]
    assert main(["pack", str(photos(tmp_path / "photos")), str(out), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == {"train": 12}
    assert load(out, **PLAIN).shape == (1, 7, 7)


def test_a_packed_window_keeps_its_share_of_the_image(tmp_path):
    pack(photos(tmp_path / "photos"), tmp_path / "set.h5", resize=8, image_size=6)
    for asked, side, resize in ((None, 6, 8), (3, 3, 4), (12, 12, 16)):
        data = load(tmp_path / "set.h5", image_size=asked)
        assert (data.shape, data.preprocessing["resize"]) == ((3, side, side), resize)


def test_a_failed_pack_names_the_image_and_keeps_the_old_file(tmp_path, capsys):
    out, path = shutil.copy(VERSION_1, tmp_path / "old.h5"), photos(tmp_path / "p") / "dog/001.png"
    path.write_bytes(path.read_bytes()[:100])
    assert main(["pack", str(tmp_path / "p"), str(out), "--overwrite"]) == 1
    assert "dog/001.png" in capsys.readouterr().err
    assert out.read_bytes() == VERSION_1.read_bytes() and len(list(tmp_path.iterdir())) == 2
    with pytest.raises(ValueError, match="its own input"):
        pack(out, out)


def test_a_changed_byte_names_its_image_and_a_newer_version_is_refused(tmp_path):
    path = shutil.copy(VERSION_1, tmp_path / "set.h5")
    with h5py.File(path, "a") as file:
        file["train/images/bytes"][-20] ^= 1
    with pytest.raises(ValueError, match=r"dog/001.png in .*set.h5 is damaged"):
        everything(ImageRecordIter(path))
    path = shutil.copy(VERSION_1, tmp_path / "new.h5")
    with h5py.File(path, "a") as file:
        file.attrs["version"] = 2
    with pytest.raises(ValueError, match="format version 2"):
        load(path)


@pytest.mark.parametrize(
    "change",
    [
        {"fallback_size": [{}, 8]},
        {"standardize": []},
        {"resize": 3, "fallback_size": 8},
        {"white": [1, 2]},
        {"white": 0},
        {"classes": "ab"},
        {"shape": [3, 8.0, 8]},
    ],
    ids=str,
)
def test_a_header_that_makes_no_sense_is_blamed_on_the_file(tmp_path, change):
    with h5py.File(shutil.copy(VERSION_1, tmp_path / "set.h5"), "a") as file:
        header = json.loads(file.pop("header")[()].tobytes()) | change
        file["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with pytest.raises(ValueError, match=r"set\.h5 has a damaged header"):
        load(tmp_path / "set.h5")


def test_a_pass_holds_a_few_batches_and_a_rank_reads_only_its_rows(tmp_path, monkeypatch):
    images = np.zeros((600, 3, 64, 64), np.uint8)
    np.savez(tmp_path / "set.npz", x=images, y=np.arange(600) % 2)
    pack(tmp_path / "set.npz", tmp_path / "set.h5")
    with allocating_under(images.nbytes / 4):
        data = ImageRecordIter(tmp_path / "set.h5", shuffle=True, batch_size=4, standardize="none")
        assert sum(len(t) for _, t in data.batches(0)) == 600
    reads = []
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda *a: reads.append(1) or images[0].ravel()
    )
    assert len(everything(data.shard(1, 4), 0)[1]) == len(reads) == 150
