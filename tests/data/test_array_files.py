import gzip
import io
import pickle
import struct
import zipfile

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from neonish.data import DataWarning, cifar, limits, load, read_inputs
from neonish.files import pickles
from tests.data.samples import PLAIN, allocating_under, as_bytes, everything, idx, pixels, save

IMAGES = np.array([pixels(seed) for seed in range(6)])
GREY, LABELS = IMAGES[..., 0], np.array([0, 1, 2, 2, 1, 0])


def npz(folder, **arrays):
    np.savez(folder / "set.npz", **arrays)
    return folder / "set.npz"


def hdf5(folder, **arrays):
    with h5py.File(folder / "set.h5", "w") as file:
        file.update(arrays)
    return folder / "set.h5"


def neon_hdf5(folder):
    path = hdf5(folder, input=GREY.reshape(6, 64), output=LABELS[:, None])
    with h5py.File(path, "a") as file:
        file["input"].attrs["lshape"] = 1, 8, 8
    return path


def hdf5_with_a_latin_1_name(folder):
    with h5py.File(hdf5(folder, x=GREY, y=LABELS), "a") as file:
        file["größe".encode("latin-1")] = [8, 8]
    return folder / "set.h5"


def idx_files(folder):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(GREY)))
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    return folder


def npy_files(folder):
    np.save(folder / "X_train.npy", np.asfortranarray(GREY))
    np.save(folder / "y_train.npy", LABELS.astype(">f4"))
    return folder


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: npz(folder, x=GREY, y=LABELS),
        lambda folder: npz(folder, images=GREY[..., None], labels=np.eye(3)[LABELS]),
        lambda folder: npz(folder, X_train=GREY[:, None], y_train=LABELS.astype(str)),
        lambda folder: hdf5(folder, **{"train/x": GREY, "train/y": LABELS.astype("S")}),
        neon_hdf5,
        hdf5_with_a_latin_1_name,
        idx_files,
        npy_files,
    ],
)
@pytest.mark.parametrize("cached_bytes", [0, 1 << 20])
def test_each_layout_gives_the_same_images(tmp_path, monkeypatch, write, cached_bytes):
    monkeypatch.setattr(limits, "CACHED_BYTES", cached_bytes)
    data = load(write(tmp_path), **PLAIN)
    order = np.random.RandomState([0, 0]).permutation(6)
    x, t = everything(data.train, 0)
    assert_array_equal(as_bytes(x)[..., 0], GREY[order])
    assert (data.classes, t.tolist()) == (["0", "1", "2"], LABELS[order].tolist())


@pytest.mark.parametrize("kind", ["idx", "cifar"])
def test_a_file_that_is_there_both_packed_and_unpacked_counts_once(tmp_path, kind):
    records = b"".join(bytes([label]) * cifar.RECORD_BYTES for label in range(6))
    files = {"train-images-idx3-ubyte": idx(GREY), "train-labels-idx1-ubyte": idx(LABELS)}
    for name, content in (files if kind == "idx" else {"data_batch_1.bin": records}).items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    with pytest.warns(DataWarning, match="the unpacked form is there too"):
        assert load(tmp_path, **PLAIN).train.ndata == 6


def test_a_file_that_a_browser_unpacked_may_keep_its_name(tmp_path):
    (idx_files(tmp_path) / "train-images-idx3-ubyte.gz").write_bytes(idx(GREY))
    assert_array_equal(as_bytes(everything(load(tmp_path, **PLAIN).train)[0])[..., 0], GREY)


def test_parts_class_names_and_groups(tmp_path):
    arrays = {"x": IMAGES, "y": LABELS % 2, "x_test": 255 - IMAGES[:1], "y_test": [1]}
    data = load(npz(tmp_path, classes=["b", "a"], groups=[0, 1, 2, 2, 1, 0], **arrays))
    assert (data.classes, data.shape, data.validation.ndata) == (["b", "a"], (3, 8, 8), 2)
    assert everything(data.held_out)[1].tolist() == [1]


def test_a_model_of_arrays_takes_image_files_only_if_their_scale_is_known(tmp_path):
    picture = save(tmp_path / "new.png", IMAGES[0])
    data = load(npz(tmp_path, x=IMAGES / 255, y=LABELS), validation=0)
    x = everything(read_inputs(data.preprocessing, picture))[0]
    np.testing.assert_allclose(x[0], everything(data.train)[0][0], atol=1e-5)
    with pytest.raises(ValueError, match="white is not known"):
        read_inputs(load(npz(tmp_path, x=IMAGES - 9.0, y=LABELS)).preprocessing, picture)


def unwritten(folder, shape=(6, 4), **options):
    with h5py.File(hdf5(folder, y=LABELS), "a") as file:
        file.create_dataset("x", shape, "f4", **options)
    return folder / "set.h5"


def huge_npz(folder):
    with zipfile.ZipFile(folder / "set.npz", "w") as bundle, bundle.open("x.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**4)}
        np.lib.format.write_array_header_1_0(member, header)
    return folder / "set.npz"


def idx_header(folder, *shape):
    (folder / "set.idx").write_bytes(struct.pack(">HBB3I", 0, 8, 3, *shape))
    return folder / "set.idx"


@pytest.mark.parametrize(
    "write, message",
    [
        (lambda f: npz(f, x=np.array([{}]), y=[1]), "pickled objects"),
        (lambda f: npz(f, a=GREY, b=LABELS), "no array called x.*it has a, b"),
        (lambda f: npz(f, x=GREY), "no labels"),
        (lambda f: npz(f, x=GREY, y=LABELS[:5]), r"labels of \(5,\)"),
        (lambda f: npz(f, x=[[1.0], [np.nan]], y=[0, 1]), "not finite in row 1"),
        (lambda f: npz(f, x=[[1], [2]], y=[0, np.nan]), "row 1 is not finite"),
        (lambda f: npz(f, x=[[1], [2]], y=[0.5, 1e39]), "row 1 is not finite in float32"),
        (lambda f: npz(f, x=GREY, y=LABELS, classes=["a", "b"]), "label 2 in row 2"),
        (huge_npz, "the limit is"),
        (lambda f: idx_header(f, 2**32 - 1, 28, 28), "the limit is"),
        (lambda f: idx_header(f, 60_000, 28, 28), "has only 0"),
        (unwritten, "would be read as zeros"),
        (lambda f: unwritten(f, chunks=(2, 2)), "would be read as zeros"),
        (lambda f: unwritten(f, (6, 10**10), chunks=(1, 8)), "the limit is"),
        (lambda f: unwritten(f, external=[(str(f / "other"), 0, 96)]), "other files"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, write, message):
    with pytest.raises(ValueError, match=rf"set\..*{message}"):
        load(write(tmp_path))


def test_a_part_with_other_channels_is_named(tmp_path):
    path = npz(tmp_path, x=GREY, y=LABELS, x_test=IMAGES[..., :2], y_test=LABELS)
    with pytest.raises(ValueError, match=r"test part of .*set\.npz has images of 2 channels"):
        load(path)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_version_of_npy_is_read(tmp_path, version):
    with open(npy_files(tmp_path) / "y_train.npy", "wb") as file:
        np.lib.format.write_array(file, LABELS + 5, version)
    assert load(tmp_path, **PLAIN).classes == ["5", "6", "7"]


def test_no_memory_is_taken_for_a_header_that_is_only_declared(tmp_path):
    (tmp_path / "set.npy").write_bytes(np.lib.format.magic(2, 0) + struct.pack("<I", 1 << 30))
    with allocating_under(1 << 26), pytest.raises(ValueError, match=r"set\.npy is damaged.*header"):
        load(tmp_path / "set.npy")


@pytest.mark.parametrize("kind", ["soft", "hard", "group", "twice"])
def test_links_within_an_hdf5_file_are_followed(tmp_path, kind):
    x = np.arange(8.0).reshape(4, 2)
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file["raw/x"], file["raw/y"] = x, [0, 1, 0, 1]
        if kind == "group":
            file["train"] = h5py.SoftLink("raw")
        else:
            file["x"] = file["raw/x"] if kind == "hard" else h5py.SoftLink("/raw/x")
            file["y"] = h5py.SoftLink("raw/y")
        if kind == "twice":
            file["inputs"] = h5py.SoftLink("x")
    assert_array_equal(everything(load(tmp_path / "set.h5", **PLAIN).train)[0], x)


@pytest.mark.parametrize("target, message", [("outer/x", "another file"), ("x", "circle")])
def test_a_soft_link_cannot_lead_out_of_the_file(tmp_path, target, message):
    with h5py.File(tmp_path / "other.h5", "w") as other, h5py.File(tmp_path / "a.h5", "w") as file:
        other["x"], file["y"] = np.ones((2, 2)), [0, 1]
        file["outer"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
        file["x"] = h5py.SoftLink(target)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "a.h5")


def test_class_names_as_utf_8_bytes(tmp_path):
    names = np.array([b"chat", "élan".encode()])
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[0, 1], classes=names)
    np.savez(tmp_path / "b.npz", x=np.eye(2), y=names)
    for name in ("a.npz", "b.npz"):
        assert load(tmp_path / name, **PLAIN).classes == ["chat", "élan"]


@pytest.mark.parametrize("protocol", range(6))
def test_a_transposed_array_in_every_pickle_protocol(protocol):
    array = np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)
    assert_array_equal(pickles.load(io.BytesIO(pickle.dumps(array, protocol))), array)
