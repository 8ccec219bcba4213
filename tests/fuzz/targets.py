"""The readers under test.

A target gets an empty folder and a `random.Random`. It writes damaged files there, and returns the
function that reads them.
"""

import gzip
import io
import json
import lzma
import math
import pickle
import shutil
import struct
import warnings
from functools import cache, partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest import mock

import h5py
import numpy as np

from neonish.backends import create_backend
from neonish.core import tree
from neonish.data import cifar, load, pack
from neonish.files import pickles
from neonish.formats import checksummed
from neonish.formats.checkpoint import Checkpoint
from neonish.models import Model
from tests.data import test_array_files as arrays
from tests.data import test_tables as tables
from tests.data.samples import everything, idx, photos, pixels, save, tar_of
from tests.data.test_records import VERSION_1 as RECORDS
from tests.fuzz import mutations
from tests.neon.helpers import GOLDEN
from tests.runs.test_checkpoint import VERSION_1 as CHECKPOINT
from tests.runs.test_checkpoint import Gate

NEON_FILES = sorted(GOLDEN.glob("*.end.prm"))


def attempt(target, number, folder):
    """Run one case. Returns whether it was refused; what is no clear error is raised."""
    (folder / "set").mkdir(parents=True)
    with warnings.catch_warnings(), mock.patch("neonish.data.download.user_cache", lambda: folder):
        warnings.simplefilter("ignore")
        read = TARGETS[target](folder / "set", Random(f"{target} {number}"))
        try:
            read()
        except (ValueError, FileNotFoundError) as error:
            assert str(folder) in str(error), "the error does not name the file"
            assert not _ran_out_of_memory(error), "only the memory's end stopped it"
            return True
    return False


def _ran_out_of_memory(error):
    return isinstance(error, MemoryError) or (error and _ran_out_of_memory(error.__context__))


def _put(path, content):
    path.write_bytes(content)
    return path


# Models


def _open_model(path, **options):
    with create_backend("cpu"):
        Model(path, **options)


@cache
def _checkpoints():
    """With a custom layer and its graph; with convolutions, branches and recurrences; in int8."""
    found = [checksummed.read(CHECKPOINT)]
    with TemporaryDirectory() as folder, create_backend("cpu", rng_seed=0):
        for name in ("conv_batchnorm", "mergebroadcast_depth", "lookup_lstm_stateful"):
            Model(GOLDEN / f"{name}.end.prm").save_params(Path(folder) / name)
            found.append(checksummed.read(Path(folder) / name))
    int8 = Checkpoint.read(CHECKPOINT.with_name("version2-int8.h5"))
    return [*found, (int8.manifest, int8.arrays)]


def checkpoint(folder, rng):
    """Mostly with a valid checksum, since otherwise only the checksum would be tested."""
    path, how = folder / "model.h5", rng.random()
    manifest, stored = _checkpoints()[rng.choice((0, 0, 0, 1, 2, 3, 4))]
    if how < 0.05:
        _put(path, mutations.of_bytes(CHECKPOINT.read_bytes(), rng))
    elif how < 0.8:
        checksummed.write(path, mutations.of_tree(manifest, rng), stored)
    else:
        name = rng.choice(list(stored))
        checksummed.write(path, manifest, stored | {name: mutations.of_array(stored[name], rng)})
    return partial(_open_model, path, classes=rng.choice(([], [Gate])))


def prm(folder, rng):
    source = rng.choice(NEON_FILES)
    if rng.random() < 0.3:
        content = mutations.of_bytes(source.read_bytes(), rng)
    else:
        content = pickle.dumps(mutations.of_tree(pickles.load(source), rng), rng.choice((0, 2, 5)))
    return partial(_open_model, _put(folder / "model.prm", content))


# Data


def _load(path, intact=None, **options):
    batch = everything(load(path, validation=0, workers=0, **options).train)
    assert all(np.isfinite(array).all() for array in tree.flatten(batch)[0]), (
        "a value is not finite"
    )
    assert intact is None or all(map(np.array_equal, batch, intact)), "the samples changed"


def _compressed(path, content, rng):
    """Perhaps compressed, and then perhaps damaged in its compressed form."""
    if rng.random() < 0.7:
        return _put(path, content)
    suffix, content = rng.choice(
        ((".gz", gzip.compress(content, 1, mtime=0)), (".xz", lzma.compress(content, preset=0)))
    )
    content = mutations.of_bytes(content, rng) if rng.random() < 0.5 else content
    return _put(path.with_name(path.name + suffix), content)


def _any_idx(rng):
    code, itemsize = rng.choice(((8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8), (10, 1)))
    sizes = (0, 1, 1, 2, 3, 6, 6, 2**16, 2**32 - 1)
    shape = [rng.choice((6, 6, rng.choice(sizes))), *rng.choices(sizes, k=rng.randint(0, 5))]
    header = struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)
    return header + rng.randbytes(min(math.prod(shape) * itemsize, 1 << 19))


def idx_files(folder, rng):
    for part in rng.choice((["train"], ["train", "t10k"])):
        for name, array in (("images-idx3", arrays.GREY), ("labels-idx1", arrays.LABELS)):
            content, how = idx(array), rng.random()
            if how < 0.25:
                content = _any_idx(rng)
            elif how < 0.4:
                content = mutations.of_bytes(content[:24], rng) + content[24:]
            if how < 0.97:
                _compressed(folder / f"{part}-{name}-ubyte", content, rng)
    return partial(_load, folder)


def cifar_files(folder, rng):
    for name in rng.sample(("data_batch_1", "data_batch_2", "train-3", "test_batch"), 3):
        labels = rng.choices(range(11 if rng.random() < 0.2 else 10), k=rng.choice((0, 1, 2, 3, 3)))
        content = b"".join(bytes([n]) + rng.randbytes(cifar.RECORD_BYTES - 1) for n in labels)
        content = mutations.of_bytes(content, rng) if rng.random() < 0.3 else content
        _compressed(folder / f"{name}.bin", content, rng)
    return partial(_load, folder)


TABLES = (
    (tables.CLEAN, ","),
    ("Title\n" + tables.GERMAN, ";"),
    ("1,2,0\n3,4,1\n5,6,0\n7,8,1", ","),
    ("id\tsex\ttarget\n1\tf\t0\n2\tm\t1\n3\tm\t0\n4\tf\t1", "\t"),
    ('text,label\n"a dull film",bad\nit is not at all good,bad\na good film to see,good', ","),
    ("file,x1,y1,x2,y2,label\ncat/000.png,0,1,5,6,a\ndog/000.png,2,2,8,8,b", ","),
)


def table(folder, rng):
    text, delimiter = rng.choice(TABLES)
    if ".png" in text:
        photos(folder, 1)
    if rng.random() < 0.3:
        content = mutations.of_bytes(text.encode(), rng)
    else:
        content = mutations.of_table(text, delimiter, rng)
    options = rng.choice(({}, {}, {}, {"regression": True}, {"decimal": ","}, {"label": "1"}))
    return partial(_load, _compressed(folder / "table.csv", content, rng), **options)


@cache
def _record_files():
    """The contents of a file of images and of one of raw pixels, and the batch that both hold."""
    with TemporaryDirectory() as folder:
        pack(RECORDS, Path(folder) / "raw.h5", encoding="raw")
        contents = RECORDS.read_bytes(), (Path(folder) / "raw.h5").read_bytes()
    return contents, everything(load(RECORDS, validation=0).train)


def records(folder, rng):
    contents, intact = _record_files()
    if rng.random() < 0.4:  # which the checksums must notice, unless it changes nothing
        content = mutations.of_bytes(rng.choice(contents), rng)
        return partial(_load, _put(folder / "set.h5", content), intact)
    with h5py.File(image := io.BytesIO(rng.choice(contents)), "r+") as file:
        file.visit((names := []).append)
        name = rng.choice([*names, *["header"] * 5])
        values = file[name][()] if isinstance(file[name], h5py.Dataset) else np.zeros(2)
        del file[name]
        if name == "header":
            text = json.dumps(mutations.of_tree(json.loads(values.tobytes()), rng))
            file[name] = np.frombuffer(text.encode(), np.uint8)
        elif rng.random() < 0.9:
            file[name] = mutations.of_array(values, rng)
    return partial(_load, _put(folder / "set.h5", image.getvalue()))


def _damaged(path, rng):
    return _put(path, mutations.of_bytes(path.read_bytes(), rng))


def array_files(folder, rng):
    named = {"x": arrays.GREY[:, :2], "y": arrays.LABELS, "groups": np.arange(6)}
    write = rng.choice((arrays.npz, arrays.hdf5))
    if (how := rng.random()) < 0.5:
        name = rng.choice(list(named))
        path = write(folder, **named | {name: mutations.of_array(named[name], rng)})
    elif how < 0.8:
        path = _damaged(rng.choice((partial(write, **named), arrays.neon_hdf5))(folder), rng)
    else:
        path = _damaged(arrays.npy_files(folder) / "y_train.npy", rng).parent
    return partial(_load, path)


def images(folder, rng):
    suffix = rng.choice(("png", "jpg", "gif", "bmp", "tif", "webp", "ppm"))
    _damaged(save(photos(folder, 1) / "cat" / f"x.{suffix}", pixels(0)), rng)
    return partial(_load, folder)


def archives(folder, rng):
    if rng.random() < 0.5:
        path = _put(folder / "set.tar.gz", tar_of({"t.csv": tables.CLEAN.encode()}))
    else:
        path = Path(shutil.make_archive(folder / "set", "zip", photos(folder / "p", 1)))
    return partial(_load, _damaged(path, rng))


TARGETS = {
    "checkpoint": checkpoint,
    "prm": prm,
    "idx": idx_files,
    "cifar": cifar_files,
    "tables": table,
    "records": records,
    "arrays": array_files,
    "images": images,
    "archives": archives,
}
