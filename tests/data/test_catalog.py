import gzip
import hashlib
import os
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from neonish.data import catalog, limits, load
from neonish.data.archives import unpacked
from neonish.data.download import Published
from tests.data.samples import PLAIN, as_bytes, everything, idx, photos, tar_of, write_signs

IMAGES = np.random.RandomState(0).randint(256, size=(10, 28, 28))


def md5(content):
    return hashlib.md5(content).hexdigest()


def publish(server, name, content):
    server.files[name] = content
    return Published(server.url + name, md5(content))


@pytest.fixture
def small_mnist(server, monkeypatch):
    contents = [idx(IMAGES), idx(np.arange(10)), idx(IMAGES[:2]), idx(np.arange(2))]
    for name, content in zip(catalog._IDX_NAMES, contents, strict=True):
        server.files[f"{name}.gz"] = gzip.compress(content)
    checksums = tuple(zip(map(md5, server.files.values()), map(md5, contents), strict=True))
    small = replace(catalog.MNIST, url=server.url, checksums=checksums)
    monkeypatch.setitem(catalog.CATALOG, "mnist", small)


def test_the_digits_come_with_the_package():
    data = load()
    assert (data.train.ndata, data.validation.ndata, data.shape) == (1438, 359, (1, 8, 8))
    x, t = everything(load(**PLAIN).train)
    assert np.bincount(t).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert (x[0, 0, 0] * 16).tolist() == [0, 0, 5, 13, 9, 1, 0, 0]


def test_a_set_is_downloaded_once_into_the_chosen_folder(
    small_mnist, server, tmp_path, isolated, monkeypatch
):
    load("mnist", **PLAIN)
    monkeypatch.setenv("NEONISH_DATA", str(tmp_path / "variable"))
    load("mnist", **PLAIN)
    for _ in range(2):
        data = load("mnist", tmp_path / "given", **PLAIN)
    for folder in (isolated / "data", tmp_path / "variable", tmp_path / "given"):
        assert len(list((folder / "mnist").iterdir())) == 4
    assert len(server.requests) == 12
    assert_array_equal(as_bytes(everything(data.train)[0])[..., 0], IMAGES)


def test_unpacked_files_are_used_but_not_those_of_another_set(small_mnist, server, tmp_path):
    for name, content in server.files.items():
        (tmp_path / name.removesuffix(".gz")).write_bytes(gzip.decompress(content))
    assert load("mnist", tmp_path, **PLAIN).test.ndata == 2 and not server.requests
    with pytest.raises(ValueError, match="train-images-idx3-ubyte is not the published file"):
        load("fashion-mnist", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "windows-1252"])
def test_polarity_as_published_or_converted(tmp_path, encoding):
    for name in ("neg", "pos"):
        (tmp_path / f"rt-polarity.{name}").write_text(f"a cliché\nno cliché , {name}\n", encoding)
    assert "cliché" in load("polarity", tmp_path, validation=0).preprocessing["vocabulary"]


def test_cifar10_from_its_archive(server, tmp_path, monkeypatch):
    records = np.random.RandomState(0).randint(10, size=(6, 3073)).astype(np.uint8)
    batches = dict(zip(catalog.CIFAR10_BATCHES, map(bytes, records), strict=True))
    archive = tar_of({f"cifar-10-batches-bin/{name}": each for name, each in batches.items()})
    monkeypatch.setattr(catalog, "CIFAR10_ARCHIVE", publish(server, "cifar.tar.gz", archive))
    monkeypatch.setattr(catalog, "CIFAR10_BATCHES", {n: md5(b) for n, b in batches.items()})
    x, t = everything(load("cifar10", tmp_path, **PLAIN).train)
    assert_array_equal(np.column_stack([t, np.round(x * 255).reshape(5, -1)]), records[:5])


def test_gtsrb_from_its_three_archives(server, tmp_path, monkeypatch):
    signs, archives = write_signs(tmp_path / "signs"), []
    for number, part in enumerate(
        ("GTSRB/Final_Training", "GTSRB/Final_Test", "GT-final_test.csv")
    ):
        path = shutil.make_archive(str(tmp_path / str(number)), "zip", signs, part)
        with open(path, "rb") as file:
            archives.append(publish(server, f"{number}.zip", file.read()))
    monkeypatch.setattr(catalog, "GTSRB_ARCHIVES", archives)
    data = load("gtsrb", tmp_path / "data", validation=0)
    assert (data.train.ndata, data.test.ndata, data.shape) == (24, 1, (3, 48, 48))


def test_a_subset_is_never_taken_for_the_whole_set(tmp_path):
    (tmp_path / "train-2.bin").write_bytes(bytes(3073) + bytes([1]) * 3073)
    (tmp_path / "gtsrb-subset").mkdir()
    for name in ("cifar10", "gtsrb"):
        with pytest.raises(ValueError, match="only a subset"):
            load(name, tmp_path)
    assert "a subset of CIFAR-10" in str(load("cifar10-subset", tmp_path, **PLAIN))


def test_an_archive_of_photos_reads_like_its_folder(tmp_path):
    folder = photos(tmp_path / "photos")
    archive = shutil.make_archive(str(folder), "zip", tmp_path, "photos")
    assert_array_equal(everything(load(archive).train)[0], everything(load(folder).train)[0])


@pytest.mark.parametrize("member", [{"../out": b"x"}, {"a/../../out": b"x"}, {"link": ".."}, None])
def test_nothing_is_unpacked_outside_the_folder(tmp_path, isolated, member):
    if member is None:
        with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as bundle:
            bundle.writestr(zipfile.ZipInfo(str(tmp_path / "out")), "x")
    else:
        (path := tmp_path / "set.tar.gz").write_bytes(tar_of({"fine": b"x"} | member))
    with pytest.raises(ValueError, match="not a plain file inside it"):
        unpacked(path)
    assert not list((isolated / "unpacked").iterdir()) and not (tmp_path / "out").exists()


def test_an_archive_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100)
    (tmp_path / "set.tgz").write_bytes(tar_of({"a": bytes(60), "b": bytes(60)}))
    with pytest.raises(ValueError, match="limit of 100 bytes"):
        load(tmp_path / "set.tgz")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"data": "mnsit"}, "no file or folder 'mnsit'.*digits, mnist"),
        ({"validation": 1}, "validation is a share"),
        ({"image_size": "0x3"}, "image_size is a side"),
        ({"image_size": 9, "resize": 8}, "must be at least"),
        ({"standardize": "imagenet"}, "does not suit"),
        ({"agument": "flip"}, "no option 'agument'"),
        ({"classes": list("012345678")}, "does not know: 9"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        load(**arguments)


@pytest.mark.parametrize(
    "name, folder, counts, classes",
    [
        ("mnist", "", [54_000, 6_000, 10_000], 10),
        ("cifar10-subset", "", [2_250, 250, 500], 10),
        ("polarity", "text", [8_530, 2_132], 2),
    ],
)
def test_the_real_sets(name, folder, counts, classes):
    if not (home := os.environ.get("NEONISH_SHARED_DATA")):
        pytest.skip("they are too large for the repository; NEONISH_SHARED_DATA names their folder")
    data = load(name, os.path.join(home, folder))
    assert [part.ndata for part in (data.train, data.validation, data.test) if part] == counts
    assert len(data.classes) == classes
