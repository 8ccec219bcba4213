"""Damaged files give data or an error that names them. NEONISH_FUZZ_ROUNDS asks for more."""

import gzip
import os
import random
import shutil

import numpy as np
import pytest

from neonish.core import tree
from neonish.data import load, pack
from tests.data import test_array_files as arrays
from tests.data.samples import everything, photos, pixels, save
from tests.data.test_catalog import tar_of
from tests.data.test_records import VERSION_1
from tests.data.test_tables import CLEAN, GERMAN, as_table, table

ROUNDS = int(os.environ.get("NEONISH_FUZZ_ROUNDS", 30))
PIECES = (b"\0", b"\xff\xff\xff\x7f", b'"', b",", b";", b"\n", b"\t", b"-", b"1e9", b".", b" ")


def image(suffix):
    return lambda folder: (folder, save(photos(folder, 1) / "cat" / f"x.{suffix}", pixels(0)))


def alone(write):
    return lambda folder: (write(folder),) * 2


def image_list(folder):
    rows = "file,x1,y1,x2,y2,label\ncat/000.png,0,1,5,6,a\ndog/000.png,2,2,8,8,b\n"
    return table(photos(folder, 1), rows)


def npy_header(folder):
    return arrays.npy_files(folder), folder / "y_train.npy"


def zipped(folder):
    shutil.make_archive(folder / "set", "zip", photos(folder / "p", 1))
    return folder / "set.zip"


def raw_records(folder):
    pack(photos(folder / "p", 1), folder / "set.h5", encoding="raw")
    return folder / "set.h5"


#: Each writes a data set, and returns its path and the file in it to damage.
SETS = {
    **{suffix: image(suffix) for suffix in ("png", "jpg", "gif", "bmp", "tif", "webp", "ppm")},
    "csv": alone(lambda folder: table(folder, CLEAN)),
    "semicolons": alone(lambda folder: table(folder, "Title\n" + GERMAN)),
    "gzip": alone(lambda folder: table(folder, gzip.compress(CLEAN.encode(), mtime=0), "t.csv.gz")),
    "text": alone(as_table),
    "list": alone(image_list),
    "idx": lambda folder: (arrays.idx_files(folder), folder / "train-labels-idx1-ubyte"),
    "npy": npy_header,
    "npz": alone(lambda folder: arrays.npz(folder, x=arrays.GREY[:, :2], y=arrays.LABELS)),
    "hdf5": alone(arrays.neon_hdf5),
    "records": alone(lambda folder: shutil.copy(VERSION_1, folder / "set.h5")),
    "raw records": alone(raw_records),
    "zip": alone(zipped),
    "tar": alone(lambda folder: table(folder, tar_of({"t.csv": CLEAN.encode()}), "t.tar.gz")),
}


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, piece, how = rng.randrange(len(content) + 1), rng.choice(PIECES), rng.random()
        if how < 0.4:
            content[at : at + 1] = rng.randbytes(1)
        elif how < 0.7:
            content[at : at + len(piece)] = piece
        elif how < 0.9:
            content[at : at + rng.randint(0, 6)] = piece
        else:
            del content[at:]
    return content


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SETS)
def test_a_damaged_file_gives_data_or_a_clear_error(tmp_path, isolated, kind):
    path, victim = SETS[kind](tmp_path)
    content, rng, refusals = victim.read_bytes(), random.Random(kind), 0
    intact = everything(load(path, validation=0).train)
    for _ in range(ROUNDS):
        victim.unlink()  # a new file, since HDF5 shares what it knows of one that is still open
        victim.write_bytes(damaged(content, rng))
        try:
            batch = everything(load(path, validation=0).train)
        except (ValueError, FileNotFoundError) as error:
            assert str(tmp_path) in str(error) or str(isolated) in str(error), repr(error)
            refusals += 1
            continue
        assert all(np.isfinite(array).all() for array in tree.flatten(batch)[0])
        if "records" in kind:  # these have checksums
            assert all(map(np.array_equal, batch, intact))
    assert refusals
